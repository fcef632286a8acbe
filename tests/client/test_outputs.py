"""Asking for some outputs, and outputs of variable shape in shared memory."""

from dataclasses import replace

import numpy as np
import pytest

from loadgen import Client, LoadgenError
from loadgen.client.codec import RequestLayouts
from loadgen.client.settings import Settings
from loadgen.inputs.signature import Signature, TensorSpec
from loadgen.plan import Connection
from tests.client.helpers import KINDS, MEMORIES, PROTOCOLS, WAYS, calling, connect
from tests.proxy import http_proxy


def up_to(count):
    return {"N": np.array([count], np.int32)}


@PROTOCOLS
@WAYS
@MEMORIES
def test_only_the_outputs_that_are_asked_for_come_back(triton, protocol, way, memory):
    with calling(way) as infer, connect(triton, "counting", protocol, shared_memory=memory) as client:
        for names in (["SAME"], None, ["RANGE"], ("SAME", "RANGE"), ["SAME"]):
            got = {name: array.tolist() for name, array in infer(client, up_to(3), outputs=names).items()}
            assert got == {name: {"RANGE": [0, 1, 2], "SAME": [3]}[name] for name in names or ("RANGE", "SAME")}


@pytest.mark.parametrize(
    ("names", "words"),
    [(["OUT"], "no output 'OUT'. It gives 'RANGE', 'SAME'"), ("SAME", "not a list"), ([], "not a list")],
)
def test_a_mistake_in_the_outputs_is_named(triton, names, words):
    with connect(triton, "counting") as client, pytest.raises(LoadgenError, match=words):
        client.infer(up_to(1), outputs=names)


@PROTOCOLS
@KINDS
def test_an_output_is_right_as_it_outgrows_its_room(triton, protocol, kind):
    counts = (5, 5, 0, 100_000, 100_000, 7, 900_000, 900_000)
    with connect(triton, "counting", protocol, shared_memory=kind) as client:
        got = [client.infer(up_to(count))["RANGE"] for count in counts]
        (region,) = triton.regions(kind)
    assert 3_600_000 < int(region["byte_size"]) < 3 * 3_600_000
    for count, array in zip(counts, got, strict=True):
        assert array.tolist() == list(range(count))


def test_a_request_runs_twice_only_where_the_same_inputs_gave_more(triton):
    """Of each request that reaches the server: whether its output of variable shape was to go in shared memory."""
    shared = []

    def note(request):
        if request.path.endswith("/infer"):
            shared.append(request.body.count(b"shared_memory_region") == 2)

    with http_proxy(triton.http, note) as address:
        with Client("batcher", url=address, shared_memory="system") as client:
            for size in (9, 9, 2, 50_000, 50_000, 9):
                assert client.infer({"IN": np.ones((1, size), np.int32)})["OUT"].sum() == size
        assert shared == [False, True, True, False, True, True]
        shared.clear()
        with Client("counting", url=address, shared_memory="system") as client:
            for count in (9, 50_000, 50_000):
                assert len(client.infer(up_to(count), outputs=["RANGE"])["RANGE"]) == count
        assert shared == [False, True, False, True]


def test_a_loan_keeps_its_slice_and_the_next_one_has_the_room(triton):
    with connect(triton, "counting", shared_memory="system") as client:
        for counts, copies in (
            ((9, 9), [True, True]),
            ((9, 50_000, 50_000), [False, True, True]),
            ((50_000,), [False]),
        ):
            with client.borrow() as loan:
                for count, copied in zip(counts, copies, strict=True):
                    loan.inputs["N"][...] = count
                    (array,) = loan.infer(outputs=["RANGE"]).values()
                    assert (array.tolist(), array.flags.owndata) == (list(range(count)), copied)


def test_a_given_size_is_never_grown(triton):
    client = connect(triton, "counting", shared_memory="system", output_shared_memory_size=64)
    with client, pytest.raises(LoadgenError, match="at least 400 bytes"):
        client.infer(up_to(100))


@pytest.mark.parametrize("sequences", [False, True])
def test_a_step_of_a_sequence_never_risks_running_twice(sequences):
    signature = Signature("m", (TensorSpec("N", "INT32", (1,)),), (TensorSpec("OUT", "INT32", (-1,)),))
    settings = Settings("m", "", Connection(), "system", 0, None, None, 1)
    layouts = RequestLayouts(replace(signature, sequences=sequences), settings, None)
    layouts.learn(layouts.of_arrays(up_to(1))[0], {"OUT": np.zeros(9, np.int32)})
    assert (layouts.of_arrays(up_to(1))[0].outputs["OUT"].offset is None) == sequences
