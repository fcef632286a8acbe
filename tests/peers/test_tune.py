"""Whole runs of `loadgen tune` on a real Triton. They take too long for `make test`."""

import os
import shlex
import signal

import numpy as np
import pytest

from loadgen.inputs.recording import RecordedRequest, Recorder
from loadgen.inputs.tensors import from_array
from loadgen.reports.result_file import load_run
from tests.support import Model, ensemble, start_triton

MODELS = {
    "m": Model(max_batch_size=8, parameters={"sleep_ms": 40}),
    "slow": Model(parameters={"sleep_ms": 5000}),
    "step": Model("picky.py"),
    "outer": ensemble(("step", {"IN": "IN"}, "OUT")),
}


@pytest.fixture(scope="module")
def server(installation):
    with start_triton(installation, MODELS) as running:
        yield running


@pytest.fixture(autouse=True)
def left_as_it_was(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    before = [server.call(f"models/{name}/config") for name in MODELS]
    yield
    assert [server.call(f"models/{name}/config") for name in MODELS] == before
    assert not list(tmp_path.glob("state/loadgen/*"))


def under_way(loadgen, server, *more):
    """A run that has measured its first candidate."""
    process = loadgen.start("tune", "-m", "m", "-u", server.http, "--allow-other-clients", *more)
    assert "will be reloaded" in process.stderr.readline()
    assert any("dynamic-batching on" in line for line in process.stderr)
    return process


def test_the_best_config_is_confirmed_reported_and_loads_as_it_is(loadgen, server, own_triton, tmp_path):
    tries = ("--try", "instances=1", "--try", "max-batch-size=8", "--try", "queue-delay-us=0")
    done = loadgen("tune", "-m", "m", "-u", f"grpc://{server.grpc}", *tries, "-o", "best.pbtxt", "-o", "run.json")
    assert done.code == 0, done.err
    assert "Best settings: dynamic-batching on." in done.out and "new dynamic_batching {" in done.out
    assert load_run(tmp_path / "run.json").tuning.gains[0].change.value > 2  # Eight rows take the time of one.
    assert loadgen("report", "run.json").out == done.out

    other = own_triton({"m": MODELS["m"]})
    (other.repository / "m/config.pbtxt").write_bytes((tmp_path / "best.pbtxt").read_bytes())
    other.call("repository/models/m/load", {})
    loaded = other.call("models/m/config")
    assert loaded.pop("dynamic_batching")["preferred_batch_size"] == [8]
    assert loaded == server.call("models/m/config")


def test_a_step_that_fails_to_load_or_to_answer_is_recorded_and_skipped(loadgen, server):
    tries = ("--try", "step:parameters.mode=unloadable,failing,short", "--try", "step:instances=1")
    done = loadgen("tune", "-m", "outer", "-u", server.http, *tries)
    assert done.code == 0, done.err
    assert "Keep the present config: every other candidate failed." in done.out
    assert "step:parameters.mode unloadable: failed: it did not load: MemoryError: no room" in done.out
    assert "step:parameters.mode failing: failed:" in done.out and "out of memory" in done.out
    assert "step:parameters.mode short: failed: model 'outer' answers, but" in done.out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_restores_the_config_and_keeps_the_trials_but_recommends_nothing(loadgen, server, tmp_path, number):
    process = under_way(loadgen, server, "-o", "run.json", "-o", "best.pbtxt")
    process.send_signal(number)
    process.communicate(timeout=60)
    tuning = load_run(tmp_path / "run.json").tuning
    assert (process.returncode, tuning.restored, tuning.outcome) == (128 + number, True, "undecided")
    assert len(tuning.trials) >= 2 and not (tmp_path / "best.pbtxt").exists()


def test_a_signal_before_the_first_trial_has_ended_says_why_there_is_no_report(loadgen, server):
    process = loadgen.start("tune", "-m", "slow", "-u", server.http, "--allow-other-clients")
    assert "will be reloaded" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert (process.returncode, out) == (130, "") and "interrupted before the first trial had ended" in err


def test_a_batch_size_with_no_room_for_a_recorded_request_is_refused(loadgen, server, tmp_path):
    recorder = Recorder(tmp_path / "traffic")
    for at_ns, rows in enumerate((1, 4)):
        recorder.add(RecordedRequest("m", "", at_ns, (from_array("IN", "FP32", np.zeros((rows, 4))),)))
    recorder.close()
    done = loadgen("tune", "-m", "m", "-u", server.http, "--input-data", "traffic", "--try", "max-batch-size=2,8")
    assert done.code == 99 and "max-batch-size=2 is too small: a request needs 4" in done.err


def test_an_error_restores_the_config(loadgen, server, tmp_path):
    (tmp_path / "out").mkdir()
    process = under_way(loadgen, server, "-o", "out/run.json")
    (tmp_path / "out").rename(tmp_path / "gone")
    _, err = process.communicate(timeout=60)
    assert process.returncode == 99 and "cannot write out/run.json" in err


def test_after_a_kill_the_next_run_gives_a_command_that_restores_the_config(loadgen, server):
    process = under_way(loadgen, server, "-o", "run.json")
    process.kill()
    process.wait()
    assert "ended before it had an answer" in loadgen("report", "run.json").out
    refused = loadgen("tune", "-m", "m", "-u", f"grpc://{server.grpc}")
    assert refused.code == 99 and "was killed" in refused.err
    restored = loadgen(*shlex.split(refused.err.partition("with: loadgen ")[2]))
    assert (restored.code, restored.err) == (0, "Model 'm' has its own config again.\n")


def test_a_server_that_dies_is_an_error_and_nothing_is_recommended(loadgen, own_triton, tmp_path):
    doomed = own_triton({"m": MODELS["m"]})
    process = loadgen.start("tune", "-m", "m", "-u", doomed.http, "-o", "best.pbtxt", env={"XDG_STATE_HOME": tmp_path})
    assert any("dynamic-batching on" in line for line in process.stderr)
    os.killpg(doomed.process.pid, signal.SIGKILL)  # With its Python processes, which would keep its ports open.
    out, err = process.communicate(timeout=60)
    assert process.returncode == 99 and "error: while trying " in err and "Traceback" not in err
    assert "ended before it had an answer" in out and not (tmp_path / "best.pbtxt").exists()


@pytest.mark.parametrize("path", ["m/config.pbtxt", "m/1/run.json", "best.pbtxt"])
def test_nothing_is_written_into_the_repository(loadgen, server, path):
    done = loadgen("tune", "-m", "m", "-u", server.http, "-o", server.repository / path)
    assert done.code == 99 and "never writes into a model repository" in done.err
