"""Open loops. The recorder's clock says when requests really arrived."""

import json
from itertools import islice

import numpy as np
import pytest

from loadgen.load.schedules import Poisson
from tests.load.running import measure, rows

WORKERS = pytest.mark.parametrize("workers", [1, 2])


def record(triton, loadgen, flags, steps=({"INT32": [0]},)):
    """The Run, and each request's time of arrival in milliseconds and its value."""
    (loadgen.folder / "data.json").write_text(json.dumps({"data": list(steps)}))
    triton.records("recorder")
    run, _ = measure(loadgen, triton, f"-m recorder --input-data data.json {flags}")
    records = triton.records("recorder")
    values = [int.from_bytes(bytes.fromhex(each["inputs"]["INT32"]["hex"]), "little") for each in records]
    return run, np.array([each["at_ns"] for each in records]) / 1e6, values


def lateness_ms(arrived_ms, due_ms):
    """The median, against the most punctual. A busy machine delays some requests, and a wrong schedule most."""
    late_ms = arrived_ms - due_ms
    return np.median(late_ms - late_ms.min())


@WORKERS
def test_every_level_is_even_from_its_start(triton, loadgen, workers):
    flags = f"--request-rate-range 25:50:25 -p 150 -s 100000 --workers {workers} -f a.csv"
    run, arrived_ms, _ = record(triton, loadgen, flags)
    assert [row["Request Rate"] for row in rows(loadgen.folder / "a.csv")] == ["25", "50"]
    # The first request is the one whose reply is checked.
    for level, times_ms in zip(run.levels, np.split(arrived_ms[1:], [run.levels[0].attempts]), strict=True):
        assert len(times_ms) == level.attempts
        for count in (5, len(times_ms)):
            assert lateness_ms(times_ms[:count], np.arange(count) * 1000 / level.rate) < 15


@WORKERS
def test_poisson_arrivals_follow_the_seed(triton, loadgen, workers):
    flags = f"--request-rate-range 50 --request-distribution poisson --seed 3 --request-count 40 --workers {workers}"
    _, arrived_ms, _ = record(triton, loadgen, flags)
    due_ns = [at for each in range(workers) for at in islice(Poisson(50, "3 0").times(each, workers), 40 // workers)]
    due_ms = np.sort(due_ns) / 1e6
    assert lateness_ms(arrived_ms, due_ms) < 10 < lateness_ms(np.arange(40) * 20, due_ms)


@WORKERS
def test_intervals_are_cycled(triton, loadgen, workers):
    (loadgen.folder / "gaps").write_bytes(b"\xef\xbb\xbf100000\r\n\r\n10000\r\n10000\r\n")
    flags = f"--request-intervals gaps --request-count 15 --workers {workers} -f a.csv"
    run, arrived_ms, _ = record(triton, loadgen, flags)
    assert lateness_ms(arrived_ms, np.cumsum([100, 10, 10] * 5)) < 10
    assert run.levels[0].duration_s >= 0.6
    assert rows(loadgen.folder / "a.csv")[0]["Request Rate"] == "25"


@WORKERS
def test_a_fixed_schedule_sends_each_step_once_and_its_first_are_the_warm_up(triton, loadgen, workers):
    times_ms = [300, 0, 60, 120, 700, 200, 520, 600]
    steps = [{"INT32": [at], "timestamp": [at]} for at in times_ms]
    flags = f"--fixed-schedule --warmup-request-count 3 --workers {workers}"
    run, arrived_ms, values = record(triton, loadgen, flags, steps)
    assert sorted(values[:3]) + sorted(values[3:]) == sorted(times_ms)
    assert lateness_ms(arrived_ms[3:], values[3:]) < 15
    assert (run.levels[0].status, run.levels[0].requests, run.levels[0].server.requests) == ("counted", 5, 5)


def test_a_slow_model_that_serves_in_parallel_gets_the_whole_rate(triton, loadgen):
    run, _ = measure(loadgen, triton, "-m parallel --request-rate-range 100 --precision 20 --sync --max-threads 1")
    (level,) = run.levels
    assert level.throughput.value == pytest.approx(100, rel=0.02)
    assert level.pacing.sent_per_s == pytest.approx(100, rel=0.02)
    assert 200_000 < level.latency_us["p50"].value < 250_000


def test_a_stall_shows_in_every_request_that_was_due_during_it(own_triton, loadgen):
    # Two of every ten requests wait for up to 400 ms, though only one can be in flight.
    flags = "-m stalling --request-rate-range 50 --request-count 200 --max-in-flight 1"
    run, outcome = measure(loadgen, own_triton(["stalling"]), flags)
    (level,) = run.levels
    assert 150_000 < level.latency_us["p90"].value < 300_000
    assert level.latency_us["p50"].value < 50_000
    assert level.pacing.lag_us["max"].value > 350_000
    assert "not able to keep up with the desired request rate" in outcome.out


def test_an_open_range_of_rates_ends_where_the_queue_grows(triton, loadgen):
    run, _ = measure(loadgen, triton, "-m paced --request-rate-range 30:0:120 -l 100 -p 200 -s 100000")
    assert [(level.rate, level.within_limit) for level in run.levels] == [(30, True), (150, False)]
    assert run.levels[1].throughput.value < 100
