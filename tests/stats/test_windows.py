from itertools import cycle, repeat

import numpy as np
import pytest
from loadgen.stats.windows import WindowStabilizer

from loadgen.plan import Measurement
from loadgen.stats.spans import join
from tests.stats.simulation import elapsed_s, one_at_a_time, settle, span_of


def stabilizer(statistic="mean", least=1, rule="time_windows", **settings):
    return WindowStabilizer(Measurement(rule=rule, **settings), statistic, least)


def whole_windows(*latencies_ms):
    return [span_of(each, wall_s=6) for each in latencies_ms]


def test_a_steady_model_takes_three_windows_of_six_seconds():
    verdict = settle(stabilizer(), repeat(span_of([10] * 25)))
    assert (verdict.status, verdict.cut, verdict.reason) == ("stable", (), None)
    assert [window.wall_s for window in verdict.pooled] == [6, 6, 6]


@pytest.mark.parametrize("tick_s", [0.248, 0.252])
def test_tick_jitter_adds_no_span_to_a_window(tick_s):
    verdict = settle(stabilizer(), repeat(span_of([10], wall_s=tick_s)))
    assert [window.requests for window in verdict.pooled] == [24, 24, 24]


@pytest.mark.parametrize(
    ("third", "stable"),
    [([11] * 100, True), ([11.1] * 100, False), ([10] * 110, True), ([10] * 111, False), ([10] * 90, False)],
)
def test_the_largest_may_be_ten_percent_over_the_smallest(third, stable):
    verdict = settle(stabilizer(max_windows=3), whole_windows([10] * 100, [10] * 100, third))
    assert verdict.status == ("stable" if stable else "unstable")


def test_a_percentile_takes_the_place_of_the_mean():
    windows = whole_windows([10] * 100, [10] * 100, [10] * 99 + [500])
    assert settle(stabilizer("p95", max_windows=3), windows).status == "stable"
    assert settle(stabilizer("mean", max_windows=3), windows).status == "unstable"


def test_windows_before_the_last_three_are_cut():
    rule = stabilizer()
    verdict = settle(rule, whole_windows([50], [20], [10], [10], [10]))
    assert [window.latency.mean for window in verdict.cut] == [50e6, 20e6]
    assert join(verdict.pooled).latency.mean == 10e6
    assert rule.windows == [*verdict.cut, *verdict.pooled]


def test_an_unstable_level_gives_its_spreads():
    rule = stabilizer()
    verdict = settle(rule, cycle(whole_windows([10] * 120, [15] * 100)))
    assert (verdict.status, len(verdict.cut), len(verdict.pooled)) == ("unstable", 7, 3)
    assert "throughput varied by 20.0% and mean latency by 50.0%" in verdict.reason
    assert "spread 50.0%" in rule.progress


def test_two_windows_can_never_pass():
    verdict = settle(stabilizer(max_windows=2), repeat(span_of([10])))
    assert (verdict.status, len(verdict.pooled)) == ("unstable", 2)
    assert "takes 3 windows" in verdict.reason


@pytest.mark.parametrize("tick_s", [0.248, 0.252])
def test_a_count_window_ends_at_the_first_whole_second_with_enough(tick_s):
    verdict = settle(stabilizer(rule="count_windows"), repeat(span_of([10] * 6, wall_s=tick_s)))
    assert [window.requests for window in verdict.pooled] == [72, 72, 72]  # 48 after two seconds.


def test_a_window_stretches_for_a_model_slower_than_it():
    verdict = settle(stabilizer(least=2, window_ms=500), one_at_a_time(np.full(20, 1.6)))
    assert verdict.status == "stable"
    assert [window.requests for window in verdict.pooled] == [2, 2, 2]
    assert join(verdict.pooled).rate == pytest.approx(1 / 1.6)
    assert elapsed_s(verdict) == 9.75


def test_a_window_of_failures_waits_for_a_success():
    rule = stabilizer()
    rule.add(span_of([], wall_s=6, errors=5))
    assert rule.windows == []
    rule.add(span_of([10]))
    assert [window.total.completions for window in rule.windows] == [6]
