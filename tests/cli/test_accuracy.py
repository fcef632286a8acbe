import pytest

from tests.load.running import TRANSPORTS, measure, served


@pytest.mark.parametrize(("transport", "workers"), [*((name, 1) for name in TRANSPORTS), ("grpc", 2), ("http", 2)])
def test_the_figures_agree_with_the_servers_counters_and_with_littles_law(triton, loadgen, transport, workers):
    before, flags = served(triton, "paced"), f"-m paced --concurrency-range 41 --workers {workers}"
    # A deep queue dwarfs the time outside the server, and a long measurement the requests in flight at its edges.
    run, _ = measure(loadgen, triton, f"{flags} -p 2000 -s 1000", transport)
    (level,) = run.levels
    throughput, server = level.throughput.value, level.server

    assert served(triton, "paced") - before == level.attempts + 1  # And the one whose reply is checked.
    assert (level.status, level.errors, level.client.workers, server.doubt) == ("stable", {}, workers, None)
    assert throughput == pytest.approx(41 / server.request_us * 1e6, rel=0.03)
    assert throughput * level.latency_us["mean"].value / 1e6 == pytest.approx(41, rel=0.03)
    assert throughput < 100 < server.compute_infer_us / 100  # The model sleeps 10 ms.
    assert server.queue_us == pytest.approx(40 * 1e6 / throughput, rel=0.05)  # Behind the forty others.
