import gc
import threading

import pytest

from tests.client.helpers import eventually
from tests.support import start_triton


@pytest.fixture(autouse=True)
def leaves_nothing(triton, caplog):
    before = triton.regions(), triton.regions("cuda")
    yield
    assert (triton.regions(), triton.regions("cuda")) == before
    eventually(lambda: not any(thread.name.startswith("loadgen.Client") for thread in threading.enumerate()))
    gc.collect(1)
    assert [record.getMessage() for record in caplog.get_records("call")] == []


@pytest.fixture(scope="package")
def server(installation):
    """A Triton whose model answers after 200 ms. Freezing it makes sure that a short timeout comes first."""
    with start_triton(installation, ["parallel"]) as running:
        yield running
