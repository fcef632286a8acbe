"""Several servers: by their addresses, on a shared port, and behind a balancer."""

import os
import signal

import numpy as np
import pytest

from loadgen.demo.server import free_ports
from tests.load.running import run_here
from tests.proxy import TRANSPORTS, answered, balancer, finish, first_levels, over, saved
from tests.support import echo, start_triton

LOAD = ("--concurrency-range", 8, "--request-count", 160)


@pytest.fixture(scope="module")
def servers(installation):
    """Two with the same models, of which `uneven` is slower on the second."""
    fast, slow = ({"even": echo(), "uneven": echo(sleep_ms=sleep_ms)} for sleep_ms in (1, 40))
    with start_triton(installation, fast) as first, start_triton(installation, slow) as second:
        yield first, second


def counts(servers, model):
    return np.array([answered(server, model) for server in servers])


@pytest.mark.parametrize("transport", ["http", "stream"])
def test_each_endpoint_has_its_figures_and_they_add_up(loadgen, servers, transport):
    urls, before = [server.url(TRANSPORTS[transport][0]) for server in servers], counts(servers, "uneven")
    load = "--concurrency-range", 2, "--request-count", 40, "--shared-memory", "system"
    outcome = run_here(loadgen.folder, "-m", "uneven", *over(transport, ",".join(urls)), *load, "-o", "run.json")
    assert (outcome.code, outcome.err) == (0, "")
    (level,) = saved(loadgen)["levels"]
    parts = level["endpoints"]
    assert [part["endpoint"] for part in parts] == urls and all(url in outcome.out for url in urls)
    assert [part["requests"] for part in parts] == list(counts(servers, "uneven") - before)
    assert level["requests"] == level["server"]["requests"] == 40
    assert sum(part["throughput"] for part in parts) == pytest.approx(level["throughput"]["value"])
    assert parts[0]["latency_us"]["min"]["value"] < parts[1]["latency_us"]["min"]["value"] > 40_000
    assert [server.regions() for server in servers] == [[], []]


def test_one_endpoint_that_dies_ends_the_sweep_and_is_named(loadgen, triton, own_triton):
    doomed = own_triton(["paced"])
    load = "--concurrency-range", "2:500", "--duration", 0.3
    process = loadgen.start("-m", "paced", "-u", f"{triton.http},{doomed.http}", *load, "-o", "run.json")
    (first, *_) = first_levels(loadgen, process)
    os.killpg(doomed.process.pid, signal.SIGKILL)
    outcome, levels = finish(process, 30), saved(loadgen)["levels"]
    assert outcome.code == 99 and "could not be reached" in outcome.err
    assert doomed.http in outcome.err.splitlines()[-1]
    assert levels[0] == first and levels[-1]["status"] == "failed"
    assert first["throughput"]["value"] == pytest.approx(sum(part["throughput"] for part in first["endpoints"]))


def test_connections_spread_over_servers_that_share_a_port(loadgen, own_triton):
    (port,) = free_ports([0])
    servers = []
    for _ in range(2):
        http, metrics = free_ports([0, 0])
        servers.append(own_triton(["quick"], ports=(http, port, metrics), flags=["--reuse-grpc-port=true"]))
    # The kernel picks a server at random for each, so 8 would all go to one in 1 run of 128.
    flags = *over("unary", servers[0]), *LOAD, "--connections", 24
    outcome = run_here(loadgen.folder, "-m", "quick", *flags, "-o", "run.json")
    each = list(counts(servers, "quick"))
    assert outcome.code == 0 and sum(each) == 160 and min(each) > 0
    figures = saved(loadgen)["levels"][0]["server"]  # Control calls have one connection, so they see one server.
    assert figures["requests"] in each and "other servers share the load" in figures["doubt"]
    assert outcome.err.count("warning:") == 1


@pytest.mark.parametrize(("transport", "connections"), [("unary", 1), ("unary", 8), ("stream", 8)])
def test_eight_connections_spread_behind_a_balancer_and_one_does_not(loadgen, servers, transport, connections):
    before = counts(servers, "even")
    with balancer(*(server.grpc for server in servers)) as address:
        outcome = run_here(loadgen.folder, "-m", "even", *over(transport, address), *LOAD, "--connections", connections)
    fewer, more = sorted(counts(servers, "even") - before)
    assert outcome.code == 0 and fewer + more == 160
    assert fewer == 0 if connections == 1 else fewer >= 4
