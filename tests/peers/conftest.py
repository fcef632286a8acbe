"""Tests against other people's programs: `make test-peers`. The fixtures of tests/conftest.py work here too."""

import pytest

from tests.peers.install import private_network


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
