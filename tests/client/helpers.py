"""What the client's tests share."""

import asyncio
import signal
import time
from contextlib import contextmanager

import numpy as np
import pytest

from loadgen import Client

PROTOCOLS = pytest.mark.parametrize("protocol", ["grpc", "http"])
MEMORIES = pytest.mark.parametrize("memory", [None, "system"])
KINDS = pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
WAYS = pytest.mark.parametrize("way", ["blocking", "asyncio"])


def connect(triton, model, protocol="grpc", **options):
    return Client(model, url=f"{protocol}://{triton.url(protocol)}", **options)


@contextmanager
def calling(way):
    """Yields infer(client or loan, ...), which returns when the request has. The loop runs only meanwhile."""
    with asyncio.Runner() as runner:
        if way == "blocking":
            yield lambda target, *inputs, **options: target.infer(*inputs, **options)
        else:
            yield lambda target, *inputs, **options: runner.run(target.infer_async(*inputs, **options))


def four(value):
    return {"IN": np.full(4, value, np.float32)}


def answered(triton, model):
    return int(triton.stats(model)["inference_stats"]["success"]["count"])


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def names(triton, kind="system"):
    return {region["name"] for region in triton.regions(kind)}
