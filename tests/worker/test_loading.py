import pytest

import tiny
from twinpool.engine.loader import storage_for
from twinpool.worker import loading
from weight_formats import stored_as


@pytest.mark.parametrize(
    ("precision", "formats", "expected"),
    [
        ("int8", None, "int6"),
        ("int4", None, "int6"),
        ("float32", None, "float32"),
        ("int4", {"down_proj": "Q4_0"}, "int8"),
    ],
)
def test_a_draft_model_has_six_bits_unless_it_keeps_its_own_or_its_target_has_floats(
    target, drafter, caplog, precision, formats, expected
):
    checkpoints = {"target": target, "drafter": stored_as(drafter, formats) if formats else drafter}
    own = storage_for(target, tiny.processor(), precision, None)
    storages = loading._storages(checkpoints, tiny.processor(), own)
    assert (storages["target"].precision, storages["drafter"].precision) == (precision, expected)
    assert not caplog.records
