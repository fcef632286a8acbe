"""Models and servers that perf_analyzer measures, although they bend the protocol or their own config."""

import json
from collections import defaultdict

import pytest

from tests.load.running import arguments, measure, run_here, served
from tests.proxy import Reply, http_proxy, page
from tests.support import MODELS, STRING_SEQUENCES, Model, start_triton

START, END = 1, 2  # A sequence's flags.
UNUSUAL = {
    "graph": Model(
        "functions.py", ("A INT64 [-1, 3]", "B FP32 [-1]"), ("OUT INT64 [2]",), parameters={"function": "count_values"}
    ),
    "flat": Model("functions.py", ("IN BYTES [1]",), ("OUT BYTES [1]",), 8, parameters={"function": "flat_text"}),
    "sink": Model("functions.py", outputs=(), parameters={"function": "nothing"}),
    "mute": Model("functions.py", parameters={"function": "nothing"}),
    "named": Model("recorder.py", ("IN INT32 [1]",), ("OUT INT32 [1]",), 8, STRING_SEQUENCES),
    "caller": Model("recorder.py", ("IN INT32 [1]",), ("OUT INT32 [1]",), 8),
    "quick": MODELS["quick"],
}


@pytest.fixture(scope="module")
def server(installation):
    with start_triton(installation, UNUSUAL) as running:
        yield running


@pytest.mark.parametrize(("transport", "use"), [("grpc", "reuse"), ("http", "copy"), ("grpc", "register")])
def test_an_empty_first_input_goes_through_shared_memory(server, loadgen, transport, use):
    steps = [{"A": {"content": [7] * 3 * rows, "shape": [rows, 3]}, "B": [0.5]} for rows in (0, 2)]
    expected = [{"OUT": [0, 1]}, {"OUT": [6, 1]}]
    (loadgen.folder / "d.json").write_text(json.dumps({"data": steps, "validation_data": expected}))
    flags = f"-m graph --input-data d.json --shared-memory system --shared-memory-use {use} --request-count 4"
    (level,) = measure(loadgen, server, flags, transport)[0].levels
    assert (level.requests, level.errors) == (4, {})


@pytest.mark.parametrize(("transport", "rule"), [("grpc", "--request-count 3"), ("http", "--duration 0.2")])
def test_a_flat_list_of_strings_is_measured_with_one_warning(server, loadgen, transport, rule):
    outcome = run_here(loadgen.folder, *arguments(server, f"-m flat -b 3 {rule}", transport))
    assert outcome.code in (0, 2), outcome.err
    assert outcome.err.count("warning: output 'OUT' of model 'flat' has the shape [3], but") == 1


@pytest.mark.parametrize("transport", ["http", "stream", "shared-memory", "tritonclient-http"])
def test_a_model_that_declares_no_outputs_is_measured(server, loadgen, transport):
    assert measure(loadgen, server, "-m sink --request-count 3", transport)[0].levels[0].requests == 3


def test_a_model_that_withholds_a_declared_output_is_refused(server, loadgen):
    outcome = run_here(loadgen.folder, *arguments(server, "-m mute --request-count 3"))
    assert (outcome.code, "lacks output 'OUT'" in outcome.err) == (3, True)


def sequences(server, model):
    found = defaultdict(list)
    for record in server.records(model):
        found[record["correlation_id"]].append(record["flags"])
    return found


SEQUENCES = "--sequence-id-range 5:50 --sequence-length 3 --sequence-length-variation 0 --request-count 6"
TWO_SEQUENCES = {digit.zfill(128): [START, 0, END] for digit in "56"}


@pytest.mark.parametrize("transport", ["http", "stream", "tritonclient-grpc"])
def test_a_model_with_a_string_correlation_id_gets_strings(server, loadgen, transport):
    measure(loadgen, server, f"-m named {SEQUENCES}", transport)
    assert sequences(server, "named") == TWO_SEQUENCES


def test_a_model_that_calls_a_sequence_model_gets_its_sequences(server, loadgen):
    measure(loadgen, server, f"-m caller --bls-composing-models named {SEQUENCES}")
    assert sequences(server, "caller") == TWO_SEQUENCES


def through_bare_server(server, loadgen, binary_when_listed, flags):
    """Triton, made to look like OpenVINO's server: no config or extensions, and JSON for outputs that are not listed.

    Gives the saved run, standard error, and whether each reply was binary.
    """
    binary = []
    answer = {"outputs": [{"name": "OUT", "datatype": "FP32", "shape": [1, 4], "data": [0.5] * 4}]}

    def rule(request):
        if request.path == "/v2":
            return Reply(200, b'{"name": "bare", "version": "1"}')
        if request.path.endswith("/config"):
            return page(404, "Not Found")
        if request.path.endswith("/infer"):
            listed = json.loads(request.body[: int(request.headers["inference-header-content-length"])]).get("outputs")
            binary.append(binary_when_listed and listed == [{"name": "OUT", "parameters": {"binary_data": True}}])
            return None if binary[-1] else Reply(200, json.dumps(answer).encode())
        return None

    with http_proxy(server.http, rule) as address:
        outcome = run_here(loadgen.folder, *f"-m quick -u {address} --request-count 4 -o r.json {flags}".split())
    assert outcome.code == 0, outcome.err
    return json.loads((loadgen.folder / "r.json").read_text()), outcome.err, binary


BINARY = "--input-tensor-format binary --output-tensor-format binary"


@pytest.mark.parametrize(("flags", "trials"), [("", [False, True]), (BINARY, [])])
def test_outputs_are_listed_for_a_server_that_needs_that_to_answer_in_binary(server, loadgen, flags, trials):
    before = served(server, "quick")
    run, err, binary = through_bare_server(server, loadgen, True, flags)
    assert binary == trials + [True] * 4
    assert served(server, "quick") - before == sum(binary)
    assert (run["plan"]["transport"]["output_format"], "answers in JSON" in err) == ("binary", False)


def test_a_server_that_answers_only_in_json_is_not_reported_as_binary(server, loadgen):
    run, err, _ = through_bare_server(server, loadgen, False, "")
    assert (run["plan"]["transport"]["output_format"], err.count("answers in JSON")) == ("json", 1)
    assert "so the figures are for JSON" in through_bare_server(server, loadgen, False, BINARY)[1]
