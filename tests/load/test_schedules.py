from heapq import merge
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from loadgen.load.schedules import Constant, Fixed, Gamma, Intervals, Poisson

WORKERS = st.integers(1, 7)


def arrivals(schedule, workers, count):
    return list(islice(merge(*(schedule.times(worker, workers) for worker in range(workers))), count))


@given(st.floats(1e-3, 1e6), WORKERS)
def test_a_constant_rate_is_even_from_its_first_request_whatever_the_workers(rate, workers):
    assert arrivals(Constant(rate), workers, 50) == pytest.approx(np.arange(1, 51) * 1e9 / rate, abs=1, rel=0)


def test_a_gap_that_is_no_whole_number_does_not_drift():
    assert next(islice(Constant(30_000).times(0, 1), 299_999, None)) == 10 * 10**9


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_workers_poisson_streams_add_up_to_independent_exponential_gaps(workers):
    gaps_ms = np.diff([0, *arrivals(Poisson(200, "seed"), workers, 20_000)]) / 1e6
    assert gaps_ms.mean() == pytest.approx(5, rel=0.02)
    assert stats.kstest(gaps_ms, "expon", args=(0, 5)).pvalue > 0.01
    assert abs(np.corrcoef(gaps_ms[:-1], gaps_ms[1:])[0, 1]) < 0.03


@pytest.mark.parametrize(("shape", "workers"), [(0.25, 1), (0.25, 4), (9, 3)])
def test_gamma_gaps_keep_their_rate_and_their_shape_whatever_the_workers(shape, workers):
    gaps_ms = np.diff([0, *arrivals(Gamma(200, shape, "seed"), workers, 20_000)]) / 1e6
    assert (gaps_ms.mean(), gaps_ms.std()) == pytest.approx((5, 5 / shape**0.5), rel=0.05)
    assert np.median(gaps_ms) == pytest.approx(stats.gamma.median(shape, scale=5 / shape), rel=0.1)


def test_a_seed_repeats_its_arrivals_and_another_does_not():
    assert arrivals(Poisson(10, "a"), 2, 20) == arrivals(Poisson(10, "a"), 2, 20) != arrivals(Poisson(10, "b"), 2, 20)


@given(st.lists(st.integers(0, 10**12), min_size=1, max_size=9), WORKERS)
def test_intervals_cycle_and_the_first_gap_precedes_the_first_request(gaps_ns, workers):
    assert arrivals(Intervals(tuple(gaps_ns)), workers, 40) == np.cumsum(np.resize(gaps_ns, 40)).tolist()


@given(st.lists(st.integers(0, 10**12), max_size=20).map(sorted), WORKERS)
def test_a_fixed_schedule_gives_each_time_once(times_ns, workers):
    assert arrivals(Fixed(tuple(times_ns)), workers, 100) == times_ns
