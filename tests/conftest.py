"""Fixtures around a real Triton. tests/support.py has its models."""

from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

from loadgen.demo.fetch import fetch
from tests.support import MODELS, Loadgen, start_triton

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            import cupy
        except ModuleNotFoundError:
            pytest.skip("CuPy is not installed")
        if not cupy.cuda.is_available():
            pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def installation():
    return fetch(lambda line: None)


@pytest.fixture(scope="session")
def triton(installation):
    """One server for all tests, with every model of MODELS loaded. Leave it as you found it."""
    with start_triton(installation, list(MODELS)) as running:
        yield running


@pytest.fixture
def own_triton(installation):
    """Starts servers that this test may kill or freeze: own_triton(["paced"]), own_triton({"mine": Model(...)})."""
    with ExitStack() as stack:
        yield lambda models, **options: stack.enter_context(start_triton(installation, models, **options))


@pytest.fixture
def loadgen(tmp_path):
    with closing(Loadgen(tmp_path)) as runner:
        yield runner
