import asyncio
import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from loadgen import Client, LoadgenError
from tests.client.ways import PROTOCOLS, WAYS, answered, calling, connect, eventually, four
from tests.support import DATATYPES

MEMORIES = pytest.mark.parametrize("memory", [None, "system"])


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


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": "ftp://host"}, "is not an address"),
        ({"protocol": "GRPC"}, "neither 'http' nor 'grpc'"),
        ({"shared_memory": "gpu"}, "none of 'system', 'cuda' and None"),
        ({"timeout": 0}, "not a number of seconds"),
        ({"max_in_flight": 0}, "not a whole number of 1 or more"),
        ({"ca_file": "ca.pem"}, "url has no TLS"),
        ({"headers": {"key": "a\r\nb: c"}}, "holds a line break"),
        ({"model_version": "1/infer"}, "is not a version"),
        ({"model_version": 9}, "Choose with model_version= from: 1"),
        ({"model": "pace"}, "Did you mean: paced"),
        ({"model": "tokens"}, "is decoupled"),
        ({"protocol": "grpc"}, "speaks HTTP, not gRPC.\nUse protocol='http'"),
    ],
)
def test_wrong_settings_are_explained(triton, options, words):
    with pytest.raises(LoadgenError, match=words), Client(**{"model": "paced", "url": triton.http} | options):
        pass


def test_a_script_need_not_close_and_a_forked_child_is_refused(triton):
    code = f"""
import asyncio, os, numpy, loadgen
client = loadgen.Client("paced", url="{triton.http}", shared_memory="system")
inputs = {{"IN": numpy.ones(4, "f")}}
asyncio.run(client.infer_async(inputs))
if os.fork() == 0:
    try:
        client.infer(inputs)
    except loadgen.LoadgenError as error:
        print(error, flush=True)
    client.close()
    os._exit(0)
os.wait()
print(client.infer(inputs)["OUT"], asyncio.run(client.infer_async(inputs))["OUT"])
"""
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=60).splitlines() == [
        "this client was made before a fork. Make one in each process.",
        "[1. 1. 1. 1.] [1. 1. 1. 1.]",
    ]
