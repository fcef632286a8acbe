"""A rate that is 100 times what the server can answer."""

import signal
import threading
from itertools import count
from pathlib import Path

import pytest

from tests.proxy import TRANSPORTS, answered, finish, grpc_proxy, http_proxy, over, saved, until
from tests.support import echo


def peak_kb(process):
    (worker,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return int(Path(f"/proc/{worker}/status").read_text().partition("VmHWM:")[2].split()[0])


def test_a_huge_rate_is_capped_in_flight_and_memory_and_ends_as_overloaded(loadgen, own_triton):
    server = own_triton({name: echo(sleep_ms=10) for name in [*TRANSPORTS, "absurd"]})
    rates = dict.fromkeys(TRANSPORTS, 10_000) | {"absurd": 5_000_000}
    runs = {}
    for name, rate in rates.items():
        load = "--request-rate-range", rate, "--max-in-flight", 20
        runs[name] = loadgen.start(
            "-m", name, *over(name.replace("absurd", "unary"), server), *load, "-o", f"{name}.json"
        )
    until(lambda: answered(server, "absurd") > 20, runs["absurd"])
    early_kb, early = peak_kb(runs["absurd"]), answered(server, "absurd")
    until(lambda: answered(server, "absurd") > early + 50, runs["absurd"])
    assert peak_kb(runs["absurd"]) - early_kb < 10_000  # Millions of requests have fallen due in between.
    for name, process in runs.items():
        outcome, (level,) = finish(process), saved(loadgen, name)["levels"]
        assert (outcome.code, level["status"], level["errors"]) == (0, "overloaded", {}), (name, outcome.err)
        achieved = level["throughput"]["value"]
        assert achieved <= 100 and level["duration_s"] < 10  # Far short of --max-duration.
        assert f"{rates[name]:.6g} requests a second were asked for, and {achieved:.4g} were answered" in outcome.out
        assert achieved * level["server"]["request_us"] / 1e6 < 20 * 1.5  # Little's law: the number in the server.
        assert level["latency_us"]["max"]["value"] > 2e6  # The wait for a free slot counts.
        assert answered(server, name) == level["attempts"] + 1  # With the probe. Nothing is left in its queue.


def test_a_deep_queue_is_abandoned_and_outwaited_and_a_signal_in_a_drain_keeps_the_level(loadgen, own_triton):
    server = own_triton({name: echo(sleep_ms=100) for name in ("deep", "signalled")})
    load = *over("http", server), "--request-rate-range", 1000, "--duration", 0.5, "--max-in-flight", 55  # 5.5 s.
    deep = loadgen.start("-m", "deep", *load, "--timeout", 5, "--repeat", 2, "-o", "deep.json")
    signalled = loadgen.start("-m", "signalled", *load, "-o", "signalled.json")
    until(lambda: answered(server, "signalled") > 25, signalled)
    signalled.send_signal(signal.SIGINT)
    assert finish(signalled).code == 130
    outcome, levels = finish(deep), saved(loadgen, "deep")["levels"]
    assert outcome.code == 0 and "abandoned in the server's queue" in outcome.err
    assert levels[1]["latency_us"]["min"]["value"] < 3.5e6  # It did not start behind the first level's queue.
    levels += saved(loadgen, "signalled")["levels"]
    assert [(level["status"], level["errors"]) for level in levels] == [("overloaded", {})] * 3


@pytest.mark.parametrize("transport", ["http", "unary"])
def test_replies_that_an_overloaded_server_drops_are_given_up_and_named(loadgen, own_triton, transport):
    server, over_and_done, numbers = own_triton({"mine": echo(sleep_ms=10)}), threading.Event(), count()

    def swallow(request):
        if request.path.endswith(("/infer", "/ModelInfer")) and next(numbers) in (5, 6):
            over_and_done.wait()

    with http_proxy(server.http, swallow) if transport == "http" else grpc_proxy(server.grpc, swallow) as proxy:
        try:
            load = "--request-rate-range", 1000, "--max-in-flight", 8, "--duration", 1.5, "--timeout", 3600
            outcome = loadgen("-m", "mine", *over(transport, proxy), *load, "-o", "run.json")
        finally:
            over_and_done.set()
    assert saved(loadgen)["levels"][0]["status"] == "overloaded"
    assert "2 requests were still unanswered" in outcome.err and "server's queue" not in outcome.err
    assert ("HTTP" in outcome.err) == (transport == "http")
