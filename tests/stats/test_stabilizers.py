from functools import partial
from itertools import chain, cycle, repeat

import numpy as np
import pytest

from loadgen.plan import Measurement
from loadgen.stats.spans import join
from loadgen.stats.stabilizers import DurationStabilizer, PrecisionStabilizer
from tests.stats import simulation as sim
from tests.stats.simulation import elapsed_s, one_at_a_time, settle, span_of, trial

STEADY = span_of([10] * 25)
SLOW = span_of([25] * 10)


def precision(statistic="mean", least=1, enough=None, judge_throughput=True, **settings):
    return PrecisionStabilizer(Measurement(**settings), statistic, least, enough, judge_throughput=judge_throughput)


def duration(duration_s):
    return DurationStabilizer(Measurement(rule="duration", duration_s=duration_s), "mean", 1)


def statuses(server, count=10):
    return [trial(server, seed).verdict.status for seed in range(count)]


@pytest.mark.parametrize(
    ("server", "truth", "figures"),
    [
        (partial(sim.independent, service_s=0.002), sim.lognormal_truth(service_s=0.002), sim.FIGURES),
        (sim.queue, sim.queue_truth(), sim.FIGURES),
        (sim.batches, sim.lognormal_truth(0.01, 0.245, 8), sim.FIGURES[:-1]),  # Too few requests for a p99.
    ],
    ids=["independent", "M/M/1", "batches"],
)
def test_intervals_cover_the_truth_nine_times_in_ten(server, truth, figures):
    trials = [trial(server, seed, judge_throughput=server is not sim.queue) for seed in range(80)]
    covered = {figure: sim.coverage(trials, truth, figure) for figure in figures}
    assert min(covered.values()) >= 0.9, covered
    assert np.mean([each.verdict.status == "stable" for each in trials]) >= 0.95


def test_a_steady_model_is_quick_and_within_two_percent():
    trials = [trial(partial(sim.independent, sigma=0.1), seed) for seed in range(30)]
    assert np.mean([elapsed_s(each.verdict) for each in trials]) <= 3.75
    for each in trials:
        assert each.estimates["throughput"].value == pytest.approx(200, rel=0.02)
        assert each.estimates["mean"].value == pytest.approx(5000, rel=0.02)


@pytest.mark.parametrize("slower", [1.1, 2, 20])
def test_a_cold_start_of_three_seconds_is_cut(slower):
    for seed in range(5):
        found = trial(partial(sim.cold_start, slower=slower), seed)
        assert found.verdict.status == "stable"
        assert found.verdict.pooled[0].start_s >= 3
        assert found.estimates["mean"].value == pytest.approx(5000, rel=0.02)


def test_a_first_reply_that_takes_three_seconds_is_cut():
    verdict = settle(precision(), one_at_a_time(np.array([3.0] + [0.01] * 1000)))
    assert (verdict.status, join(verdict.pooled).latency.highest) == ("stable", 10e6)
    assert elapsed_s(verdict) < 7


def test_a_stall_in_mid_run_is_neither_warm_up_nor_drift():
    latency_s = 0.01 * sim.jitter(np.random.default_rng(0), 3500, 0.1)
    latency_s[800] = 2
    verdict = settle(duration(30), one_at_a_time(latency_s))
    assert (verdict.status, verdict.cut) == ("stable", ())
    assert join(verdict.pooled).rate == pytest.approx(2800 / 30, rel=0.01)


def test_a_stall_across_the_time_limit_is_waited_for_and_counted():
    verdict = settle(duration(5), one_at_a_time(np.array([0.01] * 400 + [4.1, 0.5])))
    assert join(verdict.pooled).rate == pytest.approx(401 / 8.1)


@pytest.mark.parametrize(
    "server",
    [
        partial(sim.drifting, per_s=0.02),
        partial(sim.drifting, per_s=-0.02),
        partial(sim.phases, phase_s=1),
        partial(sim.phases, phase_s=2.5),
    ],
    ids=["slowing", "quickening", "1 s phases", "2.5 s phases"],
)
def test_a_drifting_or_two_phase_server_is_not_called_stable(server):
    assert statuses(server, 5) == ["unstable"] * 5


def test_the_reason_names_the_figure_and_how_it_moved():
    verdict = settle(precision(), cycle([STEADY] * 8 + [SLOW] * 8))
    assert "mean latency moved between two phases 150% apart" in verdict.reason
    verdict = settle(duration(12), chain([STEADY] * 32, repeat(SLOW)))
    assert verdict.reason == (
        "throughput fell 60.0% about 8 s into the level; mean latency rose 150.0% about 8 s into the level"
    )


@pytest.mark.parametrize("server", [partial(sim.drifting, per_s=0.002), sim.wander, partial(sim.phases, slower=1.05)])
def test_a_few_percent_of_drift_or_wander_is_stable_even_at_the_limit(server):
    for seed in range(5):
        assert trial(server, seed, enough=lambda pooled: False).verdict.status == "stable"


def test_a_noisy_level_is_stable_at_the_limit_with_a_wider_interval():
    found = trial(sim.queue, 0)
    assert (found.verdict.status, elapsed_s(found.verdict)) == ("stable", 30)
    assert found.estimates["mean"].high > 1.03 * found.estimates["mean"].value


def test_a_percentile_waits_for_the_samples_that_support_it():
    rule = precision("p99")
    verdict = settle(rule, repeat(STEADY))
    assert 1000 <= join(verdict.pooled).requests <= 1500
    assert "aiming for 3.0%" in rule.progress


def test_the_noise_of_arrivals_can_be_left_out():
    def poisson():
        return [span_of([10] * count) for count in np.random.default_rng(0).poisson(10, 130)]

    assert elapsed_s(settle(precision(), poisson())) == 30
    assert elapsed_s(settle(precision(judge_throughput=False), poisson())) == 3.5


def test_enough_takes_the_place_of_the_precision_test():
    looks = []

    def enough(pooled):
        looks.append(join(pooled).wall_s)
        return len(looks) == 3

    assert settle(precision(enough=enough), repeat(STEADY)).status == "stable"
    assert looks == [3.5, 5.25, 7.75]


@pytest.mark.parametrize(("latency_s", "limit_s", "requests"), [(1.5, 30, 8), (1.5, 2, 4), (20, 30, 4)])
def test_a_slow_model_stretches_the_minimum_and_the_limit(latency_s, limit_s, requests):
    verdict = settle(precision(max_duration_s=limit_s), one_at_a_time(np.full(12, latency_s + 0.001)))
    assert (verdict.status, join(verdict.pooled).requests) == ("stable", requests)
    assert join(verdict.pooled).rate == pytest.approx(1 / latency_s, rel=0.001)


def test_requests_that_finish_in_a_bunch_stay_in_one_block():
    done_s = (2 * np.arange(1, 20)[:, None] + np.linspace(-0.61, -0.01, 8)).ravel() + 0.01
    verdict = settle(precision(least=8), sim.spans(done_s, np.full(len(done_s), 2.0)))
    assert join(verdict.pooled).rate == pytest.approx(4)


def test_a_limit_below_the_minimum_holds():
    assert elapsed_s(settle(precision(max_duration_s=2), repeat(STEADY))) == 2


def test_a_server_that_starts_to_fail_ends_unstable():
    verdict = settle(duration(10), chain([STEADY] * 28, repeat(span_of([], errors=25))))
    assert (verdict.status, elapsed_s(verdict)) == ("unstable", 10)
    assert "throughput fell" in verdict.reason


def test_a_soak_keeps_few_spans_loses_nothing_and_does_not_take_a_late_change_for_warm_up():
    rule, most = duration(1800), 0
    for span in chain([STEADY] * 2400, repeat(SLOW)):
        most = max(most, len(rule.windows))
        if verdict := rule.add(span):
            break
    assert most <= 128
    assert (verdict.status, elapsed_s(verdict), rule.progress) == ("unstable", 1800, "1800 of 1800 s")
    assert join(verdict.cut + verdict.pooled).requests == 2400 * 25 + 4800 * 10
