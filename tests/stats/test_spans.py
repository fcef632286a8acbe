import numpy as np
import pytest
from loadgen.run.scaling import saturated
from loadgen.stats.samples import Samples

from loadgen.stats.histogram import Histogram
from loadgen.stats.spans import MOST_SPANS, History, Span, join

SECOND = 10**9


def test_the_histograms_of_many_workers_and_ticks_equal_that_of_one_process():
    times = np.random.default_rng(7).lognormal(15, 1.5, (5, 8, 400)).astype(int)
    ticks = [Span(0, tuple(Samples(SECOND, SECOND, Histogram.of(each)) for each in tick)) for tick in times]
    merged, alone = join(ticks).latency, Histogram.of(times.ravel())
    assert merged.encode() == alone.encode()
    assert (merged.total, merged.lowest, merged.highest) == (times.sum(), times.min(), times.max())
    assert merged.deviation == pytest.approx(times.std(ddof=1))


@pytest.mark.parametrize("ticks", [1, 127, 128, 129, 256, 1001])
def test_a_long_history_keeps_every_tick_in_few_spans_of_one_length(ticks):
    history = History()
    for second in range(ticks):
        history.add(Span(second, (Samples(SECOND, SECOND, Histogram.of([5])),)))
    *whole, last = counts = [span.requests for span in history.spans]
    assert min(ticks, MOST_SPANS // 2) <= len(counts) <= MOST_SPANS and sum(counts) == ticks
    assert len(set(whole)) <= 1 and last <= counts[0]
    assert [span.start_s for span in history.spans] == list(range(0, ticks, counts[0]))


def test_the_rate_is_the_sum_of_each_workers_over_its_own_time():
    workers = Samples(SECOND, latency=Histogram.of([1] * 100)), Samples(2 * SECOND, latency=Histogram.of([1] * 60))
    assert Span(0, workers).rate == pytest.approx(130)


@pytest.mark.parametrize(
    ("cpu", "lag_ms", "expected"), [(0.95, 0, True), (0.6, 20, True), (0.6, 1, False), (0.1, 20, False)]
)
def test_one_worker_near_its_limit_saturates_a_span(cpu, lag_ms, expected):
    worker = Samples(wall_ns=SECOND, cpu_ns=int(cpu * SECOND), loop_lag=Histogram.of([lag_ms * 10**6] * 10))
    assert saturated(Span(0, (Samples(wall_ns=SECOND), worker))) is expected


def test_a_worker_with_no_share_of_the_load_is_not_at_its_limit():
    assert not saturated(Span(0, (Samples(wall_ns=300_000, cpu_ns=300_000),)))
