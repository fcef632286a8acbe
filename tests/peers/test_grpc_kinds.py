"""The real perf_analyzer and loadgen on TensorFlow Serving's protocol and on a gRPC service of our own."""

import base64
import json
import subprocess

import pytest

from benchmarks.tools import perf_analyzer
from tests.peers.side_by_side import side_by_side, taking
from tests.targets.dynamic_grpc.server import SERVICE, generator, word, words_server
from tests.targets.tfserving.server import tf_serving

FLOATS = [{"x": [1.0, 2.0]}, {"x": [3.0, 4.0]}, {"x": [5.0, 6.5]}]
WORDS = [{"words": ["a", "", "é"], "ids": [-1, 70000]}]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("-b 1", FLOATS),
        ("-b 2 -x canary --grpc-compression-algorithm gzip -H x-team:a", FLOATS),
        ("--shape x:5,2 --input-data zero", None),
        ("-b 2 --model-signature-name text --shape words:3", WORDS),
        ("--model-signature-name any_rank --shape x:2,3 --input-data zero", None),
    ],
)
def test_tensorflow_serving_receives_the_same_requests_from_both_tools(tmp_path, flags, steps):
    if steps:
        (tmp_path / "data.json").write_text(json.dumps({"data": steps}))
        flags += " --input-data data.json"
    with tf_serving() as server:
        flags += f" --service-kind tfserving -i grpc -m echo -u {server.url} --request-count 4"
        theirs, ours = side_by_side(flags, tmp_path, taking(server.requests))
    assert len(ours.received) == 4 and ours.received == theirs.received
    assert [each.get("x-team") for each in server.headers] == ["a" if "-H" in flags else None] * 8


def test_without_a_batch_size_only_loadgen_sends_the_values_of_a_file(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps({"data": [{"x": [1.0, 2.0], "rate": [0.5]}]}))
    with tf_serving() as server:
        flags = f"--service-kind tfserving -i grpc -m echo -u {server.url} --model-signature-name scalar --shape x:1,2"
        theirs, ours = side_by_side(
            f"{flags} --input-data data.json --request-count 1", tmp_path, taking(server.requests)
        )
    [request] = ours.received
    assert {name: list(each.float_val) for name, each in request.inputs.items()} == {"x": [1, 2], "rate": [0.5]}
    for tensor in request.inputs.values():
        tensor.ClearField("float_val")
    assert theirs.received == [request]


@pytest.mark.parametrize("method", ["Echo", "Join"])
def test_a_grpc_service_receives_the_same_calls_from_both_tools(tmp_path, method):
    calls = [[word("a"), word("b" * 100_000, times=2)], [word("c")], [word("d")]]
    steps = [generator(tmp_path / str(number), *call) for number, call in enumerate(calls)]
    generator(tmp_path / "1", word("c"), word(), word("after a length of 0"))
    steps[2] = {"message_generator": {"b64": base64.b64encode((tmp_path / "2").read_bytes()).decode()}}
    (tmp_path / "data.json").write_text(json.dumps({"data": steps}))
    with words_server(None) as server:
        flags = f"--service-kind=dynamic_grpc -u {server.url} --input-data=data.json --grpc-method={SERVICE}/{method}"
        theirs, ours = side_by_side(f"{flags} --request-count 6", tmp_path, taking(server.calls))
    assert ours.received == theirs.received == [(method, call) for call in calls] * 2


def test_only_loadgen_notices_that_every_call_ends_in_an_error(tmp_path, loadgen):
    (tmp_path / "data.json").write_text(json.dumps({"data": [generator(tmp_path / "out", word("fail"))]}))
    with words_server(None) as server:
        flags = f"--service-kind dynamic_grpc -u {server.url} --input-data data.json --grpc-method {SERVICE}/Echo"
        flags = [*flags.split(), "--request-count", "3"]
        theirs = subprocess.run([*perf_analyzer(), *flags], cwd=tmp_path, capture_output=True, text=True, timeout=120)
        ours = loadgen(*flags)
    assert (theirs.returncode, "Request count: 3" in theirs.stdout) == (0, True)
    assert (ours.code, "planned failure" in ours.err) == (3, True)
