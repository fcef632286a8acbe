import math
import statistics

import numpy as np
import pytest
from hdrh.histogram import HdrHistogram
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.stats.histogram import EMPTY, Histogram

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)
edges = st.builds(lambda power, offset: 2**power + offset, st.integers(1, 49), st.integers(-2, 2))
duration = st.integers(0, 5000) | st.integers(0, 10**10) | edges
durations = st.lists(duration, min_size=1, max_size=60)


def at_rank(values, percent):
    """perf_analyzer's percentile."""
    return np.sort(values)[math.floor(percent / 100 * (len(values) - 1) + 0.5)]


def recorded(values):
    histogram = HdrHistogram(1, max(2, *values), 3)
    assert all(histogram.record_value(value) for value in values)
    return histogram


def contents(histogram):
    counts = np.ctypeslib.as_array(histogram.counts)
    return {int(index): int(counts[index]) for index in np.flatnonzero(counts)}


@seeded
@given(durations, st.floats(0, 100))
def test_a_percentile_is_within_a_twentieth_of_a_percent(values, percent):
    histogram = Histogram.of(values)
    for each in (percent, 50, 90, 99):
        assert histogram.percentile(each) == pytest.approx(at_rank(values, each), rel=0.0005)
    assert (histogram.percentile(0), histogram.percentile(100)) == (min(values), max(values))


def test_a_large_sample_agrees_with_numpy():
    values = np.random.default_rng(0).lognormal(15, 1.5, 200_000).astype(np.int64)
    histogram = sum(map(Histogram.of, np.array_split(values, 37)), EMPTY)
    for percent in (0.1, 50, 99, 99.9, 99.999):
        assert histogram.statistic(f"p{percent}") == pytest.approx(at_rank(values, percent), rel=0.0005)
    assert histogram.statistic("mean") == int(values.sum()) / values.size
    assert histogram.deviation == pytest.approx(values.std(ddof=1), rel=1e-9)


@seeded
@given(durations)
def test_the_mean_is_exact_and_the_deviation_is_the_samples(values):
    histogram = Histogram.of(values)
    assert histogram.mean == sum(values) / len(values)
    assert histogram.deviation == pytest.approx(statistics.stdev(values) if values[1:] else 0, rel=1e-6, abs=0.2)


def test_counts_outgrow_each_integer_type_without_loss():
    histogram = Histogram.of([7, 7, 7, 2**50])
    for doublings in range(1, 41):
        histogram += histogram
        assert (histogram.count_up_to(7), histogram.count_up_to(2**50)) == (3 << doublings, 4 << doublings)
        assert (histogram.percentile(70), histogram.percentile(90)) == (7, 2**50)


def test_the_mean_is_exact_when_the_sum_is_beyond_64_bits():
    assert Histogram.of([2**50 - 1] * 20_000).mean == 2**50 - 1


@seeded
@given(st.lists(st.lists(duration, max_size=20), max_size=5))
def test_merging_equals_one_histogram(parts):
    merged, whole = sum(map(Histogram.of, parts), EMPTY), Histogram.of([value for part in parts for value in part])
    for name in ("buckets", "counts", "count", "total", "lowest", "highest"):
        assert np.array_equal(getattr(merged, name), getattr(whole, name))
    assert merged.deviation == pytest.approx(whole.deviation, rel=1e-6, abs=0.2)


@settings(seeded, max_examples=40)
@given(durations)
def test_hdrh_decodes_what_it_would_have_recorded(values):
    decoded = HdrHistogram.decode(Histogram.of(values).encode())
    assert (contents(decoded), decoded.get_total_count()) == (contents(recorded(values)), len(values))


@seeded
@given(durations, duration)
def test_counting_up_to_a_value_errs_by_its_bucket_at_most(values, limit):
    count = Histogram.of(values).count_up_to(limit)
    assert sum(value <= limit for value in values) <= count <= sum(value <= limit * 1.001 for value in values)


def test_counting_up_to_a_limit_out_of_range_gives_none_or_all():
    assert [Histogram.of([0, 5, 10**9]).count_up_to(limit) for limit in (-1e9, -1, math.inf)] == [0, 0, 3]


@pytest.mark.parametrize("value", [0, 1, 2047, 2048, 123_456_789, 2**50])
def test_one_sample_is_every_statistic(value):
    histogram = Histogram.of([value])
    assert {histogram.statistic(key) for key in ("mean", "p0", "p50", "p99.9", "p100")} == {value}
    assert histogram.deviation == 0
    assert contents(HdrHistogram.decode(histogram.encode())) == contents(recorded([value]))


def test_durations_out_of_range_are_counted_at_its_ends():
    histogram = Histogram.of([-5, 2**60])
    assert (histogram.count, histogram.lowest, histogram.highest) == (2, 0, 2**50)


def test_an_empty_histogram_counts_nothing_and_has_no_statistics():
    empty = Histogram.of([]) + EMPTY
    assert (empty.count, empty.count_up_to(1e9), HdrHistogram.decode(empty.encode()).get_total_count()) == (0, 0, 0)
    for key in ("mean", "p50"):
        with pytest.raises(ZeroDivisionError if key == "mean" else ValueError):
            empty.statistic(key)
