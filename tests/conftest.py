import gc
import io
import os
import runpy
import shutil
from contextlib import redirect_stdout, suppress
from unittest.mock import Mock, patch

os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.
# Several files run at once. A thread that spins while it waits would take another's core.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process compiles twinpool anew.

import pytest
from hypothesis import settings

import tiny
from twinpool.checkpoint.files import find

with suppress(ImportError):  # Triton runs only on Linux.
    import interpreter  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    gc.freeze()  # Or each full collection walks all of torch and transformers.
    with pytest.MonkeyPatch.context() as environment:
        for name in [name for name in os.environ if name.startswith("TWINPOOL_")]:
            environment.delenv(name)
        cache = tmp_path_factory.mktemp("cache")
        environment.setenv("TWINPOOL_CACHE", str(cache))
        yield
    shutil.rmtree(cache)


@pytest.fixture(scope="session")
def find_in_process():
    """`find` asks transformers about an unknown model in a process, which spends 5 s on imports."""

    def run_here(command, input, **_):
        with patch("sys.stdin", io.BytesIO(input)), redirect_stdout(io.StringIO()) as output:
            runpy.run_module(command[-1], run_name="__main__")
        return Mock(returncode=0, stdout=output.getvalue().encode())

    return patch("twinpool.checkpoint.reading.subprocess", Mock(run=run_here))(find)


@pytest.fixture
def wide_recipe(monkeypatch):
    """Gives a tiny model the formats of a large one."""
    monkeypatch.setattr("twinpool.engine.quantization.recipe.NARROW_HIDDEN_SIZE", 0)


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
