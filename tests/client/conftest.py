import gc
import threading

import pytest

from tests.client.ways import eventually


@pytest.fixture(autouse=True)
def leaves_nothing(triton, caplog):
    before = triton.regions()
    yield
    assert triton.regions() == before
    eventually(lambda: not any(thread.name.startswith("loadgen.Client") for thread in threading.enumerate()))
    gc.collect(1)
    assert [record.getMessage() for record in caplog.get_records("call")] == []
