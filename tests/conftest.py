import os
import shutil

os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.

import pytest
from hypothesis import settings

import tiny
from twinpool.checkpoint.files import find

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TWINPOOL_")]:
            patch.delenv(name)
        cache = tmp_path_factory.mktemp("cache")
        patch.setenv("TWINPOOL_CACHE", str(cache))
        yield
    shutil.rmtree(cache)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("target"))))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("drafter"), blur=0.006)))


@pytest.fixture(scope="session")
def wrong_drafter(tmp_path_factory):
    return find(str(tiny.save_model(tmp_path_factory.mktemp("wrong"), seed=1, hidden_size=64)))


@pytest.fixture(scope="session")
def need():
    """Skips a test whose program is missing, except in CI, which installs them all."""

    def check(present, package, installer="apt install"):
        if not present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs: {installer} {package}")
        return present

    return check
