import pytest

from tests.simulation.harness import simulate
from tests.simulation.servers import Server, exponential


@pytest.fixture(scope="package")
def poisson_search():
    """A search under a virtual clock, whose loads lie close together and end in all three ways."""
    flags = "--slo p90<600ms --request-distribution poisson --request-rate-range 20:50 --seed 2"
    return simulate(Server(exponential(0.1), instances=4, seed=1), flags).run
