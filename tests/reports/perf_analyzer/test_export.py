"""--profile-export-file, held against what was sent and the server's own records."""

import json
import time
from itertools import pairwise

import pytest

from loadgen.errors import LoadgenError
from loadgen.reports.perf_analyzer.export import ProfileExport


@pytest.fixture
def export(loadgen, triton, tmp_path):
    """Runs with this data file, checks what every export has in common, and gives its experiments."""

    def run(model, protocol, data, *flags):
        (tmp_path / "d.json").write_text(json.dumps({"data": data}))
        start_ns = time.time_ns()
        outcome = loadgen(
            *("-m", model, "-i", protocol, "-u", triton.url(protocol), "--input-data", "d.json", *flags),
            *("--profile-export-file", "e.json"),
        )
        assert outcome.code == 0, outcome.err
        assert sorted(path.name for path in tmp_path.iterdir()) == ["d.json", "e.json"]
        document = json.loads((tmp_path / "e.json").read_text(), parse_constant=pytest.fail)
        experiments = document.pop("experiments")
        assert document == {"version": "0.0.0", "service_kind": "triton", "endpoint": ""}
        for experiment in experiments:
            assert list(experiment) == ["experiment", "requests", "window_boundaries"]
            rows = [[each["timestamp"], *each["response_timestamps"]] for each in experiment["requests"]]
            for times in (*rows, experiment["window_boundaries"]):
                assert len(times) > 1
                assert all(type(each) is int for each in times)
                assert all(one <= other for one, other in pairwise([start_ns, *times, time.time_ns()]))
        return experiments

    return run


def test_a_sweep_has_an_experiment_for_each_level_with_every_request(export, triton):
    before = triton.stats("quick")["inference_stats"]["success"]["count"]
    steps = [{"IN": [float("nan"), float("inf"), 0.5, 1]}, {"IN": [1, 2, 3, 4]}]
    experiments = export(
        "quick", "http", steps, "-b", 2, "--concurrency-range", "1:2", "--workers", 2, "-p", 50, "-s", 10_000
    )
    assert [each["experiment"] for each in experiments] == [{"mode": "concurrency", "value": value} for value in (1, 2)]
    assert all(len(each["window_boundaries"]) >= 4 for each in experiments)
    first, second = ([request["timestamp"] for request in each["requests"]] for each in experiments)
    assert max(first) < min(second)
    served = triton.stats("quick")["inference_stats"]["success"]["count"] - before
    assert len(first) + len(second) == served - 1  # One request checks the reply before the clock starts.
    for request in (request for each in experiments for request in each["requests"]):
        assert list(request) == ["timestamp", "request_inputs", "response_timestamps", "response_outputs"]
        assert request["request_inputs"] == {"IN": [None, None, 0.5, 1]}  # The batch's first item.
        assert request["response_outputs"] == [{"OUT": [None, None, 0.5, 1, 1, 2, 3, 4]}]


def test_shared_memory_gives_each_request_its_own_output_and_the_warm_up_is_left_out(export):
    words = ["a", "bb", "cccé"]
    [experiment] = export(
        *(
            "text",
            "grpc",
            [{"TEXT": [word]} for word in words],
            "--shared-memory",
            "system",
            "--client",
            "tritonclient",
        ),
        *("--concurrency-range", 4, "--warmup-request-count", 7, "--request-count", 12),
    )
    requests = sorted(experiment["requests"], key=lambda each: each["timestamp"])
    assert [(each["request_inputs"], each["response_outputs"]) for each in requests] == [
        ({"TEXT": word}, [{"UPPER": upper}]) for word, upper in zip(words, ["A", "BB", "CCCé"], strict=True)
    ] * 4
    last_ns = max(each["response_timestamps"][0] for each in requests)
    assert experiment["window_boundaries"] == [requests[0]["timestamp"], last_ns]


def test_sequences_carry_their_ids(export):
    streams = [[{"IN": [value]} for value in (1, 2, 3)]]
    flags = "--request-rate-range", 100, "--request-count", 9, "--num-of-sequences", 1, "--sequence-id-range", 501
    [experiment] = export("tally", "http", streams, *flags)
    assert experiment["experiment"] == {"mode": "request_rate", "value": 100.0}
    requests = sorted(experiment["requests"], key=lambda each: each["timestamp"])
    assert [(each["sequence_id"], each["request_inputs"], each["response_outputs"]) for each in requests] == [
        (number, {"IN": value}, [{"SUM": total}])
        for number in (501, 502, 503)
        for value, total in ((1, 1), (2, 3), (3, 6))
    ]


@pytest.mark.parametrize("client", ["loadgen", "tritonclient"])
def test_a_decoupled_request_has_each_response_with_its_time(export, client):
    flags = "--streaming", "--client", client, "--concurrency-range", 2, "--request-count", 3
    [experiment] = export("tokens", "grpc", [{"IN": [1]}], *flags)
    assert len(experiment["requests"]) == 3
    for request in experiment["requests"]:
        assert request["response_outputs"] == [{"TOKEN": token} for token in range(8)]
        waits_ms = [(at_ns - request["timestamp"]) / 1e6 for at_ns in request["response_timestamps"]]
        assert all(wait_ms >= least for wait_ms, least in zip(waits_ms, range(40, 111, 10), strict=True))


def test_an_existing_path_is_refused_before_any_load(loadgen, triton, tmp_path):
    (tmp_path / "e.json").write_text("mine")
    before = triton.stats("quick")["inference_count"]
    outcome = loadgen("-m", "quick", "-u", triton.http, "--profile-export-file", "e.json")
    assert (outcome.code, triton.stats("quick")["inference_count"]) == (99, before)
    assert "e.json already exists" in outcome.err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("e.json", "mine")]


def test_an_unfinished_export_has_no_file_to_leave_behind(tmp_path):
    export = ProfileExport(tmp_path / "e.json")
    assert not list(tmp_path.iterdir())
    export.close()
    assert not list(tmp_path.iterdir())
    with pytest.raises(LoadgenError, match=r"cannot write .*missing/e.json: No such file"):
        ProfileExport(tmp_path / "missing/e.json")
