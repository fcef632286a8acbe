"""Tests against other people's programs: `make test-peers`. The fixtures of tests/conftest.py work here too."""

import os

import pytest

from tests.peers.install import conda_environment, private_network


def pytest_collection_modifyitems(items):
    """The first test of a peer may have to download it."""
    for item in items:
        if item.path.parent.name == "peers" and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="module")
def network():
    """The words that run a command in this module's own network, for a server that binds every interface."""
    with private_network() as prefix:
        yield prefix


@pytest.fixture
def open_mpi(monkeypatch):
    """Puts Open MPI's mpiexec on the path of what this test starts, and has mpi4py load its library."""
    programs = conda_environment("openmpi", "openmpi=5.0")
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("MPI4PY_LIBMPI", str(programs.parent / "lib/libmpi.so"))
    monkeypatch.setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")  # A host may have fewer cores.
    monkeypatch.setenv("OMPI_MCA_pml", "ob1")  # With the next, ranks talk through shared memory, and not a network.
    monkeypatch.setenv("OMPI_MCA_btl", "self,sm")
