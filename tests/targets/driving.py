"""Drives a sender in this process, and makes tensors without the code under test."""

import asyncio
import hashlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import uvloop

from loadgen.errors import Failure
from loadgen.inputs.workload import Tensor
from loadgen.plan import Connection, Data, Endpoint, Plan, Transport
from loadgen.targets import make_sender
from loadgen.targets.base import Job

NUMPY = {
    "BOOL": np.bool_,
    **{f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits}") for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
}
HALVES = ("FP16", "BF16")
CLIENTS = ("loadgen", "tritonclient")
WAYS = {
    "grpc": ("grpc", Transport()),
    "stream": ("grpc", Transport(streaming=True)),
    **{
        f"{inputs}-{outputs}": ("http", Transport(input_format=inputs, output_format=outputs))
        for inputs in ("binary", "json")
        for outputs in ("binary", "json")
    },
}


def strings(elements):
    return b"".join(len(each).to_bytes(4, "little") + each for each in elements)


def sample(datatype, size, seed=0, text=False):
    """A row of about `size` bytes for the recorder's input of this datatype. With `text`, JSON holds it exactly."""
    random = np.random.default_rng(seed)
    if datatype == "BYTES":
        awkward = 'é"\\\n😀'.encode() if text else b"\xff\x00"
        filler = b"" if size < 32 else random.integers(32, 127, size - 21, np.uint8).tobytes()
        elements = [awkward, b"", filler] if filler else [b""]
        return Tensor(datatype, datatype, (1, len(elements)), (strings(elements),))
    count = max(1, size // np.dtype(NUMPY[datatype]).itemsize)
    if datatype == "BOOL":
        data = random.integers(0, 2, count, np.uint8).tobytes()
    elif text and datatype.startswith("FP"):  # Short decimals, which any parser reads exactly.
        data = (random.integers(-(2**20), 2**20, count) / 64).astype(NUMPY[datatype]).tobytes()
    else:
        data = random.bytes(count * np.dtype(NUMPY[datatype]).itemsize)
    return Tensor(datatype, datatype, (1, count), (data,))


def described(tensor):
    return tensor.datatype, list(tensor.shape), hashlib.sha256(b"".join(tensor.chunks)).hexdigest()


def received(record):
    """A recorder's inputs, each in the form of `described`."""
    return {name: (each["datatype"], each["shape"], each["sha256"]) for name, each in record["inputs"].items()}


def job_for(triton, way, client, requests, outputs, model="recorder", parameters=None, **transport):
    protocol, base = WAYS[way]
    host, port = triton.url(protocol).split(":") if triton else ("localhost", 1)
    endpoint = Endpoint(host, int(port))
    plan = Plan(
        model,
        connection=Connection(protocol, (endpoint,)),
        transport=replace(base, client=client, **transport),
        data=Data(parameters=parameters or {}),
    )
    return Job(plan, endpoint, tuple(requests), tuple(outputs))


class Waiter:
    def __init__(self, slots):
        self.outcomes = [asyncio.get_running_loop().create_future() for _ in range(slots)]

    def done(self, slot, at_ns, outcome):
        self.outcomes[slot].set_result(outcome)


async def send_rounds(job, rounds, replies):
    sender = make_sender(job)
    sender.reading = True
    try:
        for requests in rounds:
            waiter = Waiter(len(requests))
            assert await sender.open(len(requests), len(requests), waiter) is None
            for slot, request in enumerate(requests):
                sender.send(slot, request, None)
            sender.flush()
            replies += await asyncio.wait_for(asyncio.gather(*waiter.outcomes), 60)
    finally:
        await sender.close()


def exchange(job, rounds=((0,),)):
    """A round has a request for each slot, all in flight at once. Gives each one's reply, not yet decoded."""
    replies = []  # Not the task's result, of which asyncio.run builds a repr.
    uvloop.run(send_rounds(job, rounds, replies))
    assert not (failures := [each for each in replies if isinstance(each, Failure)]), failures
    return replies
