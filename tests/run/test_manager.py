"""How levels start and end, against real Triton."""

import json
import os
import signal
import time

import pytest

from tests.proxy import answered, finish, saved, until
from tests.support import echo


def listing(folder, *models):
    tables = ("[[models]]\n" + "".join(f"{key} = {json.dumps(one[key])}\n" for key in one) for one in models)
    (folder / "models.toml").write_text("".join(tables))
    return "--profile", "models.toml", "-o", "run.json"


def test_a_model_that_fails_ends_the_others_which_are_not_called_stable_alone(loadgen, triton, own_triton, tmp_path):
    doomed = own_triton(["left"])
    flags = listing(tmp_path, {"model": "paced", "url": triton.http}, {"model": "left", "url": doomed.http})
    process = loadgen.start(*flags, "--duration", 3600)
    until(lambda: answered(doomed, "left") > 20, process)
    os.killpg(doomed.process.pid, signal.SIGKILL)
    assert finish(process, 30).code == 99
    paced, left = saved(loadgen)["levels"]
    assert (paced["status"], left["status"]) == ("interrupted", "failed") and "left ended first" in paced["reason"]


def test_a_signal_keeps_a_level_for_each_model(loadgen, triton, tmp_path):
    flags = listing(tmp_path, {"model": "paced"}, {"model": "left", "request-rate-range": 40})
    before, process = answered(triton, "left"), loadgen.start(*flags, "-u", triton.http, "--duration", 3600)
    until(lambda: answered(triton, "left") > before + 20, process)
    process.send_signal(signal.SIGINT)
    assert finish(process, 30).code == 130
    levels = saved(loadgen)["levels"]
    assert [(level["variant"], level["status"]) for level in levels] == [
        ("paced", "interrupted"),
        ("left", "interrupted"),
    ]


def test_no_model_is_measured_before_the_load_of_all_has_begun(loadgen, triton, tmp_path):
    flags = listing(tmp_path, {"model": "paced"}, {"model": "left", "request-rate-range": 1})  # It starts after 1 s.
    assert loadgen(*flags, "-u", triton.http, "--duration", 0.5).code in (0, 2)
    assert saved(loadgen)["levels"][0]["windows"][0]["start_s"] > 0.7


@pytest.mark.parametrize("load", [("--request-rate-range", 40), ("--concurrency-range", 2)], ids=["open", "closed"])
def test_no_workers_wait_for_its_first_reply_is_measured(loadgen, own_triton, load):
    prompt, tardy = own_triton({"mine": echo()}), own_triton({"mine": echo(first_ms=1000)})
    flags = "-u", f"{prompt.http},{tardy.http}", "--duration", 0.5, "-o", "run.json"  # The probe goes to the first.
    assert loadgen("-m", "mine", *load, *flags).code in (0, 2)
    assert saved(loadgen)["levels"][0]["windows"][0]["start_s"] >= 1


def test_a_warm_up_that_fails_by_chance_does_not_end_the_level(loadgen, own_triton):
    server = own_triton({"half": echo(fail_every=2)})
    flags = "--warmup-request-count", 1, "--duration", 0.3, "--max-error-rate", "60%"  # The probe is the first.
    done = loadgen("-m", "half", "-u", server.http, *flags, "-o", "run.json")
    assert done.code in (0, 2), done.err
    assert saved(loadgen)["levels"][0]["requests"] > 1


def test_an_endpoint_that_stalls_at_the_end_is_not_credited_with_its_earlier_rate(loadgen, triton, own_triton):
    frozen = own_triton(["paced"])
    flags = "--concurrency-range", 2, "--duration", 3, "-o", "run.json"
    process = loadgen.start("-m", "paced", "-u", f"{triton.http},{frozen.http}", *flags)
    until(lambda: answered(frozen, "paced") > 60, process)
    os.killpg(frozen.process.pid, signal.SIGSTOP)
    time.sleep(4)
    os.killpg(frozen.process.pid, signal.SIGCONT)
    finish(process)
    sound, stalled = saved(loadgen)["levels"][0]["endpoints"]
    assert stalled["throughput"] < 0.6 * sound["throughput"]


def test_a_signal_between_levels_leaves_no_report_that_says_passed(loadgen, own_triton, tmp_path):
    server = own_triton({"mine": echo(sleep_ms=100)})
    # The first level has its verdict after 1 s, and then drains for 5 s.
    flags = "--request-rate-range", "1000:2000:1000", "--duration", 0.5, "--max-in-flight", 55, "-o", "run.json"
    process = loadgen.start("-m", "mine", "-u", server.http, *flags, "-o", "gate.xml")
    until(lambda: answered(server, "mine") > 25, process)
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    assert "interrupted" in saved(loadgen)["error"] and "<failure" in (tmp_path / "gate.xml").read_text()


def test_the_other_target_of_versus_does_not_start_behind_an_abandoned_queue(loadgen, own_triton):
    server = own_triton({"mine": echo(sleep_ms=100)})
    flags = "--request-rate-range", 1000, "--duration", 0.5, "--max-in-flight", 55, "--timeout", 5, "--repeat", 1
    loadgen("-m", "mine", "-u", server.http, "--versus", "mine", *flags, "-o", "run.json")
    assert saved(loadgen)["levels"][1]["latency_us"]["min"]["value"] < 2.5e6
