"""Arrays in and arrays out, copied or in a borrowed slice, against a real Triton."""

import asyncio
import gc
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from loadgen import Client, LoadgenError
from tests.client.helpers import (
    MEMORIES,
    PROTOCOLS,
    WAYS,
    answered,
    calling,
    connect,
    eventually,
    four,
)
from tests.proxy import Reply, http_proxy
from tests.support import DATATYPES


def sample(datatype, random):
    if datatype == "BYTES":
        return np.array([[b"", b"a\0", random.bytes(9)], ["é".encode(), b"\xff", b"x"]], object)
    dtype = ml_dtypes.bfloat16 if datatype == "BF16" else triton_to_np_dtype(datatype)
    return random.integers(0, 2 if datatype == "BOOL" else 100, (3, 2)).astype(dtype).T  # Not contiguous.


@PROTOCOLS
@WAYS
@pytest.mark.parametrize(("memory", "room"), [(None, None), ("system", None), ("system", 64)])
def test_every_datatype_arrives_and_returns_exactly(triton, protocol, way, memory, room):
    random, parameters = np.random.default_rng(0), {"a": True, "b": np.int32(-3), "c": 0.5, "d": "é"}
    requests = [{datatype: sample(datatype, random) for datatype in DATATYPES} for _ in range(2)]
    triton.records("recorder")
    client = connect(triton, "recorder", protocol, shared_memory=memory, output_shared_memory_size=room)
    with calling(way) as infer, client:
        replies = [infer(client, inputs, parameters=parameters) for inputs in requests]
    for inputs, outputs, record in zip(requests, replies, triton.records("recorder"), strict=True):
        assert record["parameters"] == parameters
        for name, sent in inputs.items():
            raw = serialize_byte_tensor(sent).item() if name == "BYTES" else sent.tobytes()
            assert record["inputs"][name]["sha256"] == hashlib.sha256(raw).hexdigest()
            got = outputs[f"OUT_{name}"]
            assert (got.dtype, got.tolist(), got.flags.writeable) == (sent.dtype, sent.tolist(), True)


@PROTOCOLS
@WAYS
@MEMORIES
def test_results_outlive_later_requests_and_the_client_as_shapes_change(triton, protocol, way, memory):
    sent = [np.arange(size, dtype=np.int32)[None] + turn for size in (1, 0, 5, 1_500_000, 5) for turn in range(2)]
    regions = len(triton.regions())
    client = connect(triton, "batcher", protocol, shared_memory=memory, output_shared_memory_size=6_000_000)
    with calling(way) as infer, client:
        got = [infer(client, {"IN": array})["OUT"] for array in sent]
        assert len(triton.regions()) - regions == bool(memory)
    for array, output in zip(sent, got, strict=True):
        np.testing.assert_array_equal(output, array, strict=True)


@PROTOCOLS
@MEMORIES
def test_threads_and_loops_share_a_client_and_each_gets_its_own_answer(triton, protocol, memory):
    def blocking(first):
        return [client.infer({"IN": four(first + step)["IN"][None]})["OUT"][0, 0] for step in range(40)]

    async def tasks(first):
        calls = (client.infer_async({"IN": four(first + step)["IN"][None]}) for step in range(40))
        return [outputs["OUT"][0, 0] for outputs in await asyncio.gather(*calls)]

    before, regions = answered(triton, "quick"), len(triton.regions())
    with (
        connect(triton, "quick", protocol, shared_memory=memory, max_in_flight=5) as client,
        ThreadPoolExecutor(6) as pool,
    ):
        results = pool.map(lambda n: asyncio.run(tasks(n)) if n % 80 else blocking(n), range(0, 320, 40))
        assert [value for values in results for value in values] == list(range(320))
        assert len(triton.regions()) - regions == (5 if memory else 0)
    eventually(lambda: answered(triton, "quick") - before == 320)


def test_blocking_calls_work_inside_a_running_loop(triton):
    async def cell():
        with connect(triton, "paced", shared_memory="system") as client:
            return client.infer(four(1))["OUT"].tolist(), (await client.infer_async(four(2)))["OUT"].tolist()

    assert asyncio.run(cell()) == ([1] * 4, [2] * 4)


@PROTOCOLS
def test_versions_sequences_text_and_optional_inputs(triton, protocol):
    counts = lambda: [int(triton.stats("versioned", each)["inference_count"]) for each in (1, 2)]  # noqa: E731
    first, second = counts()
    with connect(triton, "versioned", protocol, model_version=1) as client:
        client.infer(four(0))
    eventually(lambda: counts() == [first + 1, second])
    with connect(triton, "tally", protocol) as client:
        steps = [{"sequence_id": 77, "sequence_start": step == 0, "sequence_end": step == 2} for step in range(3)]
        assert [client.infer({"IN": np.int32([[5]])}, parameters=step)["SUM"].item() for step in steps] == [5, 10, 15]
    with connect(triton, "text", protocol) as client:
        assert client.infer({"TEXT": [["ab"], [b"c\0"]]})["UPPER"].tolist() == [[b"AB"], [b"C\0"]]
        assert client.infer({"TIMES": np.int32([[2]]), "TEXT": np.array([["ab"]])})["UPPER"].tolist() == [[b"ABAB"]]


def test_an_array_that_speaks_only_dlpack_is_taken(triton):
    array = np.float32([1, 2, 3, 4])

    class Foreign:
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with connect(triton, "paced") as client:
        assert client.infer({"IN": Foreign()})["OUT"].tolist() == [1, 2, 3, 4]
        Foreign.__dlpack_device__ = lambda _: (2, 0)
        with pytest.raises(LoadgenError, match="is on a GPU"):
            client.infer({"IN": Foreign()})


def test_wrong_inputs_are_explained_and_never_sent(triton):
    text, times = np.array([["a"]]), np.int32([[1]])
    mistakes = {
        "must be a dictionary": text,
        "has no input 'text'. It takes 'TEXT', 'TIMES'": {"text": text},
        "also needs input 'TEXT'": {"TIMES": times},
        r"'TIMES' is int64, but the model takes INT32.\n.*astype\('int32'\)": {"TEXT": text, "TIMES": np.int64([[1]])},
        "'TIMES' is >i4": {"TEXT": text, "TIMES": times.astype(">i4")},
        r"shape \[1\], but the model takes \[-1,1\].\nThe first dimension is the batch": {"TEXT": ["a"]},
        r"shape \[1,2\], but the model takes \[-1,1\].$": {"TEXT": [["a", "b"]]},
        "the batch size is 9, but model 'text' takes 1 to 8": {"TEXT": [["a"]] * 9},
        "'TEXT' has 2, 'TIMES' has 1": {"TEXT": [["a"]] * 2, "TIMES": times},
        "must be bytes or str": {"TEXT": times},
        "'TIMES' cannot be used as an array": {"TEXT": text, "TIMES": [[1], []]},
    }
    before = triton.stats("text")["inference_stats"]["fail"]
    with connect(triton, "text", max_in_flight=1) as client:
        for words, inputs in mistakes.items():
            with pytest.raises(LoadgenError, match=words):
                client.infer(inputs)
        for value in (None, 2**63, float("nan"), [1]):
            with pytest.raises(LoadgenError, match="parameter 'p' must be"):
                client.infer({"TEXT": text}, parameters={"p": value})
        assert client.infer({"TEXT": text})["UPPER"].item() == b"A"
    assert triton.stats("text")["inference_stats"]["fail"] == before
    with pytest.raises(LoadgenError, match="the client is closed"):
        client.infer({"TEXT": text})


def test_a_server_with_no_binary_tensors_gets_json(triton):
    kinds = []

    def rule(request):
        if request.path.endswith("/infer"):
            kinds.append((request.headers["content-type"], "inference-header-content-length" in request.headers))
        return Reply(200, json.dumps({"name": "plain", "extensions": []}).encode()) if request.path == "/v2" else None

    with http_proxy(triton.http, rule) as address, Client("text", url=address) as client:
        assert client.infer({"TEXT": [["ab"]], "TIMES": np.int32([[2]])})["UPPER"].tolist() == [[b"ABAB"]]
    assert kinds == [("application/json", False)]


@PROTOCOLS
@WAYS
def test_a_loan_is_written_and_read_in_place(triton, protocol, way):
    with calling(way) as infer, connect(triton, "quick", protocol, shared_memory="system") as client:
        with client.borrow({"IN": (2, 4)}) as loan:
            loan.inputs["IN"][...] = 1
            first = infer(loan)["OUT"]
            assert first.tolist() == [[1] * 4] * 2
            loan.inputs["IN"][1] = 2
            assert infer(client, {"IN": np.zeros((2, 4), np.float32)})["OUT"].sum() == 0  # In another slice.
            infer(loan)
            assert first.tolist() == [[1] * 4, [2] * 4]
            with pytest.raises(TypeError):
                loan.inputs["IN"] = first
        with pytest.raises(LoadgenError, match="only inside its block"):
            infer(loan)
    del client, loan
    gc.collect(1)
    assert first.sum() == 12  # A view that is kept too long must not crash.


@pytest.mark.parametrize(
    ("model", "memory", "shapes", "words"),
    [
        ("quick", None, None, "Make the client with shared_memory="),
        ("batcher", "system", None, r"'IN' needs a shape.*\n.*to fit \[-1,-1\]"),
        ("quick", "system", {"in": (1, 4)}, "has no input 'in'"),
        ("quick", "system", {"IN": (1, 5)}, r"the model takes \[-1,4\]"),
        ("text", "system", None, "BYTES, which has no fixed size"),
    ],
)
def test_what_cannot_be_lent_is_explained(triton, model, memory, shapes, words):
    client = connect(triton, model, shared_memory=memory)
    with client, pytest.raises(LoadgenError, match=words), client.borrow(shapes):
        pass


@pytest.mark.gpu
@PROTOCOLS
@WAYS
def test_contiguous_gpu_arrays_go_in_and_come_out_with_no_kernel(triton, monkeypatch, protocol, way):
    import cupy

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    monkeypatch.setattr(cupy.cuda.compiler, "_compile_module_with_cache", pytest.fail)
    client = connect(triton, "paced", protocol, shared_memory="cuda")
    with calling(way) as infer, client, cupy.cuda.Stream(non_blocking=True):
        strided_on_host = np.arange(8, dtype=np.float32)[::2]
        given = cupy.asarray(four(1)["IN"]), Foreign(cupy.asarray(four(2)["IN"])), strided_on_host
        got = [infer(client, {"IN": each})["OUT"] for each in given]
        with client.borrow() as loan:
            loan.inputs["IN"].set(four(7)["IN"])
            assert infer(loan)["OUT"].tolist() == [7] * 4
    assert all(isinstance(array, cupy.ndarray) for array in got)
    assert [array.tolist() for array in got] == [[1] * 4, [2] * 4, [0, 2, 4, 6]]


@pytest.mark.gpu
@pytest.mark.kernel
def test_strided_gpu_arrays_and_work_on_other_streams_arrive_whole(triton):
    import cupy

    with connect(triton, "paced", shared_memory="cuda") as client, cupy.cuda.Stream(non_blocking=True):
        assert client.infer({"IN": cupy.arange(8, dtype=cupy.float32)[::2]})["OUT"].tolist() == [0, 2, 4, 6]
        with client.borrow() as loan:
            with cupy.cuda.Stream(non_blocking=True):
                loan.inputs["IN"].fill(7)
            assert loan.infer()["OUT"].tolist() == [7] * 4


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_strided_gpu_array_with_no_compiler_names_what_to_install(triton):
    import cupy

    strided = cupy.asarray(np.arange(8, dtype=np.float32))[::2]
    with connect(triton, "paced", shared_memory="cuda", max_in_flight=1) as client:
        with pytest.raises(LoadgenError, match=r"(?s)not contiguous.*pip install 'cupy-cuda12x\[ctk\]'"):
            client.infer({"IN": strided})
        assert client.infer(four(1))["OUT"].tolist() == [1] * 4


@pytest.mark.gpu
def test_an_output_that_came_in_the_reply_is_on_the_gpu_too(triton):
    import cupy

    with connect(triton, "batcher", shared_memory="cuda") as client:
        output = client.infer({"IN": cupy.asarray(np.int32([[1, 2, 3]]))})["OUT"]
    assert isinstance(output, cupy.ndarray) and output.tolist() == [[1, 2, 3]]
