"""All that a release offered to programs is still offered. surface.txt is from c2921d9."""

from surface import PROMISES, surface


def test_every_released_name_is_still_there(request, tmp_path):
    released = set((PROMISES / "surface.txt").read_text().splitlines())
    assert sorted(released - surface(request.config.rootpath, tmp_path)) == []
