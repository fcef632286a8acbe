"""Signals at each stage of a run. SIGINT goes to the whole process group, as a terminal sends it."""

import fcntl
import os
import signal
import termios
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from tests.proxy import answered, finish, first_levels, http_proxy, over, refusal, saved, until
from tests.support import echo, region_files

SHARED = ("--shared-memory", "system")
START, END = 1, 2  # Triton's flags of a sequence's requests.


def interrupt(process):
    os.killpg(process.pid, signal.SIGINT)


def workers(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def regions_of(process, server):
    return [region["name"] for region in server.regions() if f"-{process.pid}-" in region["name"]]


class Gate:
    """A proxy's rule that holds the requests whose path ends so, until it is opened."""

    def __init__(self, ending):
        self.ending, self.reached, self.opened = ending, threading.Event(), threading.Event()

    def __call__(self, request):
        if request.path.endswith(self.ending):
            self.reached.set()
            self.opened.wait(60)


@pytest.mark.parametrize(("transport", "number"), [("http", 2), ("unary", 15), ("stream", 1)])
def test_a_signal_closes_sequences_unregisters_and_writes_results(loadgen, triton, transport, number):
    triton.records("seq_recorder")
    before = answered(triton, "seq_recorder")
    load = "--concurrency-range", "3:9", "--duration", 600, "--sequence-length", 10**6
    process = loadgen.start("-m", "seq_recorder", *over(transport, triton), *load, *SHARED, "-o", "run.json")
    until(lambda: answered(triton, "seq_recorder") > before + 600, process)
    assert len(regions_of(process, triton)) == 2
    os.killpg(process.pid, number)
    outcome, (level,) = finish(process), saved(loadgen)["levels"]
    assert (outcome.code, outcome.err) == (128 + number, "")
    assert (level["status"], level["errors"]) == ("interrupted", {})
    records = triton.records("seq_recorder")
    assert level["attempts"] == len(records) - 1  # Less the probe.
    starts, ends = (Counter(each["correlation_id"] for each in records if each["flags"] & bit) for bit in (START, END))
    assert starts == ends and len(starts) == 4
    assert regions_of(process, triton) == region_files(process.pid) == []


def test_a_signal_during_start_up_ends_quietly_and_leaves_no_worker(loadgen, triton):
    with http_proxy(triton.http, gate := Gate("/v2")) as address:
        process = loadgen.start("-m", "quick", "-u", address, "-o", "run.json")
        until(gate.reached.is_set, process)
        children = workers(process)
        interrupt(process)
        outcome = finish(process, 20)
        gate.opened.set()
    assert (outcome.code, outcome.err) == (130, "")
    assert children and all(map(gone, children)) and not list(loadgen.folder.iterdir())


def test_a_signal_during_the_probe_waits_for_its_answer_and_unregisters(loadgen, triton):
    with http_proxy(triton.http, gate := Gate("/infer")) as address:
        process = loadgen.start("-m", "quick", "-u", address, *SHARED)
        until(gate.reached.is_set, process)
        process.terminate()
        time.sleep(0.3)
        assert len(regions_of(process, triton)) == 2
        gate.opened.set()
        outcome = finish(process)
    assert (outcome.code, outcome.err) == (143, "")
    assert regions_of(process, triton) == region_files(process.pid) == []


def test_a_signal_during_the_clean_up_does_not_cut_it_short(loadgen, triton):
    asked, signalled = threading.Event(), threading.Event()

    def refuse_at_first(request):
        if request.path.endswith("/unregister") and f"-{process.pid}-" in request.path and not signalled.is_set():
            asked.set()
            signalled.wait(60)
            return refusal(400, "still in use")
        return None

    with http_proxy(triton.http, refuse_at_first) as address:
        process = loadgen.start("-m", "quick", "-u", address, *SHARED, "--request-count", 5, "-o", "run.json")
        until(asked.is_set, process)
        interrupt(process)
        signalled.set()
        outcome = finish(process)
    assert (outcome.code, outcome.err) == (130, "")
    assert saved(loadgen)["levels"][0]["status"] == "counted"
    assert regions_of(process, triton) == []


def test_the_drain_is_bounded_and_a_second_signal_does_not_wait_for_it(loadgen, own_triton):
    server = own_triton({name: echo(sleep_ms=5) for name in ("once", "twice")})
    flags = *over("unary", server), "--concurrency-range", 4, "--duration", 600, "--timeout", 600
    once, twice = (loadgen.start("-m", name, *flags, "-o", f"{name}.json") for name in ("once", "twice"))
    until(lambda: answered(server, "once") > 100 < answered(server, "twice"), once)
    os.killpg(server.process.pid, signal.SIGSTOP)
    children = workers(twice)
    interrupt(once)
    interrupt(twice)
    time.sleep(0.5)  # Two signals at one moment would count as one.
    interrupt(twice)
    assert twice.wait(30) == 130 and not (loadgen.folder / "twice.json").exists()
    assert finish(once, 30).code == 130
    (level,) = saved(loadgen, "once")["levels"]
    assert level["status"] == "interrupted" and level["requests"] > 0
    assert all(map(gone, children))


def test_after_sigkill_levels_are_on_disk_and_the_next_run_removes_only_the_dead_runs_regions(loadgen, own_triton):
    server = own_triton(["paced", "parallel"])
    sweep = "--concurrency-range", "1:500", "--duration", 0.3
    dead = loadgen.start("-m", "paced", *over("unary", server), *SHARED, *sweep, "--workers", 2, "-o", "run.json")
    live = loadgen.start("-m", "parallel", *over("http", server), *SHARED, "--duration", 600, "-o", "live.json")
    levels, children = first_levels(loadgen, dead), workers(dead)
    until(lambda: answered(server, "parallel") > 2, live)
    dead.kill()
    dead.wait()
    until(lambda: all(map(gone, children)))
    assert len(children) == 2 and saved(loadgen)["levels"][: len(levels)] == levels
    assert region_files(dead.pid) == [] and len(regions_of(dead, server)) == 2

    assert loadgen("-m", "paced", *over("unary", server), *SHARED, "--request-count", 1).code == 0
    assert len(server.regions()) == len(regions_of(live, server)) == 2
    interrupt(live)
    assert finish(live).code == 130 and saved(loadgen, "live")["levels"][0]["errors"] == {}


def test_regions_of_a_run_that_was_killed_while_registering_go_with_the_next_run(loadgen, triton):
    gate = Gate("-outputs/register")

    def hold_the_reply(request):
        reply = request.forward()  # Before the kill, after which any other run on this host may remove the file.
        gate(request)
        return reply

    with http_proxy(triton.http, hold_the_reply) as address:
        process = loadgen.start("-m", "quick", "-u", address, *SHARED)
        until(gate.reached.is_set, process)
        assert len(region_files(process.pid)) == 1
        process.kill()
        process.wait()
        gate.opened.set()
    assert len(regions_of(process, triton)) == 2
    assert loadgen("-m", "quick", "-u", triton.http, *SHARED, "--request-count", 1).code == 0
    assert regions_of(process, triton) == region_files(process.pid) == []


def test_closing_the_terminal_unregisters_and_writes_results(loadgen, triton):
    window, terminal = os.openpty()
    before = answered(triton, "quick")
    process = loadgen.start(
        *("-m", "quick", "-u", triton.http, *SHARED, "--duration", 600, "-o", "run.json"),
        stdout=terminal,
        stderr=terminal,
        preexec_fn=lambda: fcntl.ioctl(terminal, termios.TIOCSCTTY),
        env={"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    while b"infer/s" not in shown or answered(triton, "quick") < before + 100:
        shown += os.read(window, 65536)
    os.close(window)
    assert process.wait(60) == 128 + signal.SIGHUP
    assert saved(loadgen)["levels"][0]["status"] == "interrupted"
    assert regions_of(process, triton) == region_files(process.pid) == []


def test_a_run_under_nohup_outlives_sighup(loadgen, triton):
    with http_proxy(triton.http, gate := Gate("/infer")) as address:
        ignore = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
        process = loadgen.start("-m", "quick", "-u", address, "--request-count", 3, preexec_fn=ignore)
        until(gate.reached.is_set, process)
        os.killpg(process.pid, signal.SIGHUP)
        gate.opened.set()
        assert finish(process).code == 0
