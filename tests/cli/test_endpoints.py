"""Several servers: by their addresses, on a shared port, and behind a balancer."""

import os
import signal

import pytest

from loadgen.demo.server import free_ports
from tests.proxy import TRANSPORTS, answered, balancer, finish, first_levels, over, saved, together
from tests.support import echo

LOAD = ("--concurrency-range", 8, "--request-count", 160)


def test_each_endpoint_has_its_figures_and_they_add_up(loadgen, own_triton):
    names = "http", "stream"
    servers = [own_triton({name: echo(sleep_ms=sleep_ms) for name in names}) for sleep_ms in (5, 25)]
    urls = {name: [server.url(TRANSPORTS[name][0]) for server in servers] for name in names}
    load = "--concurrency-range", 2, "--request-count", 40, "--shared-memory", "system"
    outcomes = together(loadgen, {name: ["-m", name, *over(name, ",".join(urls[name])), *load] for name in names})
    for name, outcome in outcomes.items():
        assert (outcome.code, outcome.err) == (0, "")
        (level,) = saved(loadgen, name)["levels"]
        parts = level["endpoints"]
        assert [part["endpoint"] for part in parts] == urls[name] and all(url in outcome.out for url in urls[name])
        assert [part["requests"] for part in parts] == [answered(server, name) for server in servers]
        assert level["requests"] == level["server"]["requests"] == 40
        assert sum(part["throughput"] for part in parts) == pytest.approx(level["throughput"]["value"])
        assert parts[0]["latency_us"]["min"]["value"] < 25_000 < parts[1]["latency_us"]["min"]["value"]
    assert [server.regions() for server in servers] == [[], []]


def test_one_endpoint_that_dies_ends_the_sweep_and_is_named(loadgen, triton, own_triton):
    doomed = own_triton(["paced"])
    load = "--concurrency-range", "2:500", "--duration", 0.3
    process = loadgen.start("-m", "paced", "-u", f"{triton.http},{doomed.http}", *load, "-o", "run.json")
    (first, *_) = first_levels(loadgen, process)
    os.killpg(doomed.process.pid, signal.SIGKILL)
    outcome, levels = finish(process, 30), saved(loadgen)["levels"]
    assert outcome.code == 99 and "was lost" in outcome.err and doomed.http in outcome.err.splitlines()[-1]
    assert levels[0] == first and levels[-1]["status"] == "failed"
    assert first["throughput"]["value"] == pytest.approx(sum(part["throughput"] for part in first["endpoints"]))


def test_connections_spread_over_servers_that_share_a_port(loadgen, own_triton):
    (port,) = free_ports([0])
    servers = []
    for _ in range(2):
        http, metrics = free_ports([0, 0])
        servers.append(own_triton(["quick"], ports=(http, port, metrics), flags=["--reuse-grpc-port=true"]))
    # The kernel picks a server at random for each, so 8 would all go to one in 1 run of 128.
    outcome = loadgen("-m", "quick", *over("unary", servers[0]), *LOAD, "--connections", 24, "-o", "run.json")
    counts = [answered(server, "quick") for server in servers]
    assert outcome.code == 0 and sum(counts) == 160 and min(counts) > 0
    figures = saved(loadgen)["levels"][0]["server"]  # Control calls have one connection, so they see one server.
    assert figures["requests"] in counts and "other servers share the load" in figures["doubt"]
    assert outcome.err.count("warning:") == 1


def test_eight_connections_spread_behind_a_balancer_and_one_does_not(loadgen, own_triton):
    runs = {"one": ("unary", 1), "unary": ("unary", 8), "stream": ("stream", 8)}
    servers = [own_triton({name: echo() for name in runs}) for _ in range(2)]
    upstreams = [server.grpc for server in servers]
    with balancer(*upstreams) as first, balancer(*upstreams) as second, balancer(*upstreams) as third:
        flags = {
            name: ["-m", name, *over(transport, address), *LOAD, "--connections", connections]
            for (name, (transport, connections)), address in zip(runs.items(), (first, second, third), strict=True)
        }
        outcomes = together(loadgen, flags)
    for name, outcome in outcomes.items():
        fewer, more = sorted(answered(server, name) for server in servers)
        assert outcome.code == 0 and fewer + more == 160
        assert fewer == 0 if name == "one" else fewer >= 4
