"""The figures against Triton's own counters, over every transport."""

import pytest

from tests.load.running import STABLE_OR_NOT, TRANSPORTS, measure, served


@pytest.mark.parametrize(("transport", "workers"), [*((name, 1) for name in TRANSPORTS), ("grpc", 2), ("http", 2)])
def test_the_figures_agree_with_the_servers_counters_and_with_littles_law(triton, loadgen, transport, workers):
    # A count gives both sides the very same requests, and a deep queue dwarfs the time outside the server.
    before, flags = served(triton, "paced"), f"-m paced --concurrency-range 61 --workers {workers} --request-count 100"
    (level,) = measure(loadgen, triton, flags, transport)[0].levels
    throughput, mean_us, server = level.throughput.value, level.latency_us["mean"].value, level.server

    assert served(triton, "paced") - before == level.attempts == level.requests == server.requests == 100
    assert (level.status, level.errors, level.client.workers, server.doubt) == ("counted", {}, workers, None)
    assert throughput < 1e6 / server.compute_infer_us < 100  # The model sleeps 10 ms, for one request at a time.
    outside = 0.25 if transport.startswith("tritonclient") else 0.1  # Its 61 threads wait for one another.
    assert server.request_us < mean_us == pytest.approx(server.request_us, rel=outside)
    # The model ends the requests evenly, with 61 in flight for the first 40, and then 60, 59 and so on down to 1.
    in_flight = (40 * 61 + 60 * 61 / 2) / 100
    assert throughput * mean_us / 1e6 == pytest.approx(in_flight, rel=0.1)
    assert server.queue_us / server.request_us == pytest.approx(1 - 1 / in_flight, rel=0.02)


@pytest.mark.parametrize(("transport", "workers"), [("grpc", 1), ("http", 2)])
def test_a_steady_level_accounts_for_every_request_and_for_its_concurrency(triton, loadgen, transport, workers):
    before, flags = served(triton, "paced"), f"-m paced --concurrency-range 11 --workers {workers} --duration 2"
    (level,) = measure(loadgen, triton, flags, transport, STABLE_OR_NOT)[0].levels
    latency_s = {key: each.value / 1e6 for key, each in level.latency_us.items()}
    # What the requests in flight at the level's two edges can add or take away.
    slack = 0.01 + (latency_s["max"] - latency_s["min"]) / level.duration_s

    assert served(triton, "paced") - before == level.ledger.sent + 1  # And the one whose reply is checked.
    assert (level.errors, level.server.doubt) == ({}, None)
    assert level.throughput.value * latency_s["mean"] == pytest.approx(11, rel=slack)
    assert level.throughput.value < (1 + slack) * 1e6 / level.server.compute_infer_us
