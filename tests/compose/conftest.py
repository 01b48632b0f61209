"""`make test-compose` runs these, once it has made the wheel folder and the stand-in images."""

from contextlib import ExitStack

import pytest

from containers import DEFAULT, THROUGH_TRANSFORMERS, Project, docker, inspect
from hub import serving_hub
from processes import SMALL

NETWORK = "twinpool-test-lan"


@pytest.fixture(scope="session")
def offline():
    return {
        "BASE_IMAGE": "twinpool-stand-in:python-slim",
        "BUILD_IMAGE": "twinpool-stand-in:python",
        "WHEELS": "wheels",
    }


@pytest.fixture(scope="session")
def host():
    """An address of this machine that every project reaches, on a network of the tests' own."""
    docker("network", "rm", NETWORK, check=False)
    docker("network", "create", NETWORK)
    yield inspect(NETWORK)["IPAM"]["Config"][0]["Gateway"]
    docker("network", "rm", NETWORK)


@pytest.fixture(scope="session")
def hub(host):
    with serving_hub(host, [SMALL, DEFAULT, THROUGH_TRANSFORMERS]) as server:
        yield server


@pytest.fixture(scope="module")
def projects(offline, hub, tmp_path_factory):
    """Makes projects that are built and not started, and have no volumes yet."""
    shared = offline | {"HF_ENDPOINT": hub.url, "PROMETHEUS_IMAGE": "twinpool-stand-in:prometheus"}
    with ExitStack() as exits:

        def make(name, *overrides, **settings):
            project = Project(name, tmp_path_factory.mktemp(name), overrides, shared | settings)
            project.remove()  # What an interrupted run left.
            exits.callback(project.remove)
            project.compose("--profile", "demo", "build")
            return project

        yield make
