"""Worker processes: how many there are, and how each of their ends reaches the user."""

import os
import signal
import subprocess
import time

import psutil
import pytest

import loadgen
from loadgen.inputs.tensors import DTYPES
from loadgen.load import processes
from loadgen.stats import saturation
from tests.load.running import measure
from tests.proxy import answered, finish, saved, until

SHAPES = [f"{name}:16" for name in DTYPES]


@pytest.fixture
def run(triton, monkeypatch):
    """A real worker's load depends on the machine, so the mark at which it counts as full is lowered."""
    monkeypatch.setattr(saturation, "_FULL", 0)
    monkeypatch.setattr(processes, "usable_cores", lambda: 2)
    return lambda **flags: loadgen.run("recorder", url=triton.grpc, protocol="grpc", shape=SHAPES, **flags)


def test_workers_are_added_up_to_the_cores_and_the_level_is_measured_again(run, triton):
    triton.records("recorder")
    result = run(concurrency_range="4:5", duration=0.5, vary_inputs=True, shared_memory="system")
    assert [(level.concurrency, level.client.workers, level.client.bound) for level in result.levels] == [
        (4, 2, True),
        (5, 2, True),
    ]
    assert "client-bound" in [finding.code for finding in result.findings]
    sent = [tuple(each["sha256"] for each in record["inputs"].values()) for record in triton.records("recorder")]
    assert len(set(sent)) == len(sent) > sum(level.attempts for level in result.levels)


def test_a_counted_level_is_never_measured_again(run, triton):
    triton.records("recorder")
    (level,) = run(concurrency_range=4, request_count=50).levels
    assert (level.client.workers, len(triton.records("recorder"))) == (1, 50)


def test_a_number_of_workers_is_kept(run, triton):
    (level,) = run(concurrency_range=4, duration=0.5, workers=1).levels
    triton.records("recorder")
    assert (level.client.workers, level.client.bound) == (1, True)


def test_models_that_are_loaded_at_once_are_all_measured_again(run, triton, tmp_path):
    profile = tmp_path / "both.toml"
    profile.write_text('[[models]]\nmodel = "paced"\n[[models]]\nmodel = "left"\nconcurrency-range = 3')
    result = loadgen.run(profile=profile, url=triton.http, duration=0.6)
    assert [(level.variant, level.client.workers) for level in result.levels] == [("paced", 1), ("left", 2)]
    assert all(level.ledger.warm_up > level.concurrency and level.warm_up_s > 0.3 for level in result.levels)


def test_workers_exit_by_themselves_at_a_normal_end(loadgen, triton, monkeypatch):
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            started.extend([self] if "loadgen.load.worker_main" in command else [])

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    monkeypatch.setattr(processes, "_EXIT_S", 60)
    measure(loadgen, triton, "-m quick --concurrency-range 2 --workers 2 --request-count 9", "shared-memory")
    assert [worker.returncode for worker in started] == [0, 0]


def test_a_stopped_worker_ends_the_run_after_the_timeout_or_soon_after_sigterm(loadgen, triton):
    flags = "-u", triton.http, "--concurrency-range", 2, "--workers", 2, "--shared-memory", "system", "--duration", 3600
    timeouts, runs, stopped = {"paced": 6, "left": 3600}, {}, {}
    before = {model: answered(triton, model) for model in timeouts}
    for model, timeout_s in timeouts.items():
        runs[model] = loadgen.start("-m", model, *flags, "--timeout", timeout_s, "-o", f"{model}.json")
    for model, process in runs.items():
        until(lambda model=model: answered(triton, model) > before[model] + 30, process)
        stopped[model] = psutil.Process(process.pid).children()[0].pid, time.monotonic()
        os.kill(stopped[model][0], signal.SIGSTOP)
    runs["left"].terminate()

    outcome, (worker, since_s) = finish(runs["paced"]), stopped["paced"]
    assert outcome.code == 99 and f"worker process {worker} was lost: it has not answered" in outcome.err
    assert time.monotonic() - since_s > 5.5
    assert finish(runs["left"]).code == 128 + signal.SIGTERM
    for model, status in {"paced": "failed", "left": "interrupted"}.items():
        (level,) = saved(loadgen, model)["levels"]
        assert level["status"] == status and level["requests"] > 0
        assert not psutil.pid_exists(stopped[model][0])
    assert triton.regions() == []


FAULT = """
import sys
if "loadgen.load.worker_main" in sys.orig_argv:
    from loadgen.load.loops import ClosedLoop
    done, turns = ClosedLoop.done, iter(range(20))
    def faulty(*arguments):
        if next(turns, None) is None:
            raise ZeroDivisionError("planned fault")
        done(*arguments)
    ClosedLoop.done = faulty
"""


@pytest.mark.parametrize("transport", ["http", "shared-memory"])
def test_an_exception_inside_a_worker_keeps_the_level_as_failed(loadgen, triton, monkeypatch, transport):
    (loadgen.folder / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(loadgen.folder), prepend=os.pathsep)
    result, outcome = measure(loadgen, triton, "-m quick --duration 3600", transport, code=99)
    (level,) = result.levels
    assert (level.status, level.ledger.sent, level.requests, level.given_up) == ("failed", 21, 20, 1)
    assert "a worker failed: ZeroDivisionError('planned fault')" in level.reason and level.reason in outcome.err
    assert triton.regions() == []
