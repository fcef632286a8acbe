"""Open loops over real sockets. The recorder's clock says when requests arrived, which is never before they were due.

tests/run/test_level_load.py checks the exact times, under a virtual clock.
"""

import json
from itertools import islice

import numpy as np
import pytest

from loadgen.load.schedules import Poisson
from tests.load.running import STABLE_OR_NOT, measure, rows


def record(triton, loadgen, flags, steps=({"INT32": [0]},)):
    """The Run, and each request's time of arrival in milliseconds and its value."""
    (loadgen.folder / "data.json").write_text(json.dumps({"data": list(steps)}))
    triton.records("recorder")
    run, _ = measure(loadgen, triton, f"-m recorder --input-data data.json {flags}", code=STABLE_OR_NOT)
    records = triton.records("recorder")
    values = [int.from_bytes(bytes.fromhex(each["inputs"]["INT32"]["hex"]), "little") for each in records]
    return run, np.array([each["at_ns"] for each in records]) / 1e6, values


def test_each_level_of_a_sweep_keeps_to_its_rate(triton, loadgen):
    flags = "--request-rate-range 25:50:25 --warmup-request-count 1 --duration 0.3 --workers 2 -f a.csv"
    run, arrived_ms, _ = record(triton, loadgen, flags)
    assert [row["Request Rate"] for row in rows(loadgen.folder / "a.csv")] == ["25", "50"]
    levels_ms = np.split(arrived_ms[1:], [run.levels[0].attempts])  # The first is the one whose reply is checked.
    for level, (warm_up_ms, *times_ms) in zip(run.levels, levels_ms, strict=True):
        assert len(times_ms) == level.attempts - 1
        assert all(times_ms - warm_up_ms >= np.arange(1, level.attempts) * 1000 / level.rate)


def test_poisson_arrivals_follow_the_seed(triton, loadgen):
    flags = "--request-rate-range 50 --request-distribution poisson --seed 3 --request-count 30"
    _, (warm_up_ms, *arrived_ms), _ = record(triton, loadgen, f"{flags} --warmup-request-count 1")
    assert all((arrived_ms - warm_up_ms) * 1e6 >= list(islice(Poisson(50, "3 0").times(0, 1), 30)))


def test_intervals_are_cycled(triton, loadgen):
    (loadgen.folder / "gaps").write_bytes(b"\xef\xbb\xbf100000\r\n\r\n10000\r\n10000\r\n")
    flags = "--request-intervals gaps --warmup-request-count 1 --request-count 15 -f a.csv"
    run, (warm_up_ms, *arrived_ms), _ = record(triton, loadgen, flags)
    assert all(arrived_ms - warm_up_ms >= np.cumsum([100, 10, 10] * 5))
    assert run.levels[0].duration_s >= 0.6
    assert rows(loadgen.folder / "a.csv")[0]["Request Rate"] == "25"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_fixed_schedule_sends_each_step_once_and_its_first_are_the_warm_up(triton, loadgen, workers):
    times_ms = [300, 0, 60, 120, 700, 200, 520, 600]
    steps = [{"INT32": [at], "timestamp": [at]} for at in times_ms]
    flags = f"--fixed-schedule --warmup-request-count 3 --workers {workers}"
    run, arrived_ms, values = record(triton, loadgen, flags, steps)
    assert sorted(values[:3]) + sorted(values[3:]) == sorted(times_ms)
    assert all(arrived_ms[3:] - arrived_ms[2] >= np.array(values[3:]) - 120)
    assert (run.levels[0].status, run.levels[0].requests, run.levels[0].server.requests) == ("counted", 5, 5)


def test_the_wait_for_a_free_slot_is_part_of_the_latency(triton, loadgen):
    # All are due within 0.1 s, and each takes 0.2 s, so the fifth ends at least 0.9 s after it was due.
    flags = "-m parallel --request-rate-range 50 --request-count 5 --max-in-flight 1"
    run, outcome = measure(loadgen, triton, flags)
    assert run.levels[0].latency_us["max"].value > 900_000 and run.levels[0].pacing.lag_us["max"].value > 700_000
    assert "not able to keep up with the desired request rate" in outcome.out
