import numpy as np
import pytest
from scipy import stats

from loadgen.result import Estimate
from loadgen.stats import intervals
from loadgen.stats.spans import Span, join
from tests.stats.simulation import one_at_a_time, span_of


def latency(spans, *percentiles):
    return intervals.times(spans, lambda span: span.latency, percentiles)


def test_the_table_of_students_t_is_right():
    table = intervals.STUDENT_T[1:]
    assert table == pytest.approx(stats.t.ppf(0.975, range(1, len(table) + 1)), abs=0.001)


@pytest.mark.parametrize(("percent", "needed"), [(50, 20), (90, 100), (99, 1000), (99.9, 10_000), (1, 1000), (97, 334)])
def test_a_percentile_needs_ten_samples_beyond_it(percent, needed):
    assert intervals.samples_needed(percent) == needed
    for count in (needed - 1, needed):
        spans = [span_of(part) for part in np.array_split(np.random.default_rng(0).uniform(1, 2, count), 6)]
        assert (latency(spans, percent)[f"p{percent}"].low is not None) == (count == needed)


def test_values_come_from_the_pooled_samples():
    spans = [span_of([1] * 90, 1), span_of([], 1), span_of([100] * 10, 1, duration_s=2, errors=5)]
    found = {key: each.value for key, each in latency(spans, 50, 99.9).items()}
    deviation = np.std([1000] * 90 + [100_000] * 10, ddof=1)
    expected = {"mean": 10_900, "p50": 1000, "p99.9": 100_000, "std": deviation, "min": 1000, "max": 100_000}
    assert found == pytest.approx(expected, rel=0.0005)
    assert intervals.throughput(spans, 4) == Estimate(pytest.approx(400 / 3))


def test_nothing_measured_gives_no_times():
    for spans in ([], [span_of([])] * 5, [span_of([], errors=1)] * 5):
        assert latency(spans, 50) == {}
        assert intervals.throughput(spans, 1) == Estimate(0)


def test_three_windows_give_the_textbook_t_interval():
    margin = stats.t.ppf(0.975, 2) * stats.sem([99, 100, 101]) / 100
    mean = latency([span_of([each] * 10) for each in (99, 100, 101)])["mean"]
    rate = intervals.throughput([span_of([1] * each, 1) for each in (99, 100, 101)], 1000)
    for found in (mean, rate):
        assert (found.low, found.high) == pytest.approx(100_000 * np.exp([-margin, margin]), rel=1e-5)


def test_workers_rates_add_up_and_an_idle_worker_adds_nothing():
    def both(fast, slow):
        parts = span_of([1] * fast, duration_s=fast / 100), span_of([1] * slow, duration_s=slow / 3), span_of([])
        return Span(0, tuple(part.total for part in parts))

    spans = [both(25, 0), both(24, 1), both(26, 2), both(25, 0), both(25, 1)]
    found = intervals.throughput(spans, 1)
    assert found.value == pytest.approx(103) == join(spans).rate
    assert found.high == pytest.approx(103, rel=0.001)


def test_identical_spans_give_the_histograms_resolution_and_not_zero():
    spans = [span_of([245] * 8, duration_s=0.245)] * 14
    found = latency(spans, 50)
    for each in (found["mean"], found["p50"], intervals.throughput(spans, 1)):
        assert (each.low / each.value, each.high / each.value) == pytest.approx((0.9995, 1.0005))


@pytest.mark.parametrize(("percent", "count"), [(50, 8), (50, 300), (90, 40), (99, 340), (99.9, 3400), (10, 40)])
def test_a_percentile_is_no_surer_than_its_order_statistics(percent, count):
    values_ms = np.geomspace(1, 1000, count * 3)
    found = latency([span_of(values_ms[start::3]) for start in range(3)], percent)[f"p{percent}"]
    fewest, most = map(int, stats.binom.interval(0.95, len(values_ms), percent / 100))
    assert found.low <= values_ms[fewest - 1] * 1000 * 1.0005
    assert found.high >= values_ms[most] * 1000 * 0.9995


@pytest.mark.parametrize("seed", range(30))
def test_bounds_are_finite_not_negative_and_around_the_value(seed):
    rng = np.random.default_rng(seed)
    spans = list(one_at_a_time(np.minimum(rng.lognormal(-6, rng.uniform(1, 3), 1500), 1)))
    found = latency(spans, 5, 50, 99)
    for each in (intervals.throughput(spans, 1), found["mean"], found["p5"], found["p50"], found["p99"]):
        assert 0 <= each.low < each.value < each.high < np.inf
