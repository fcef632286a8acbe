import re
from dataclasses import replace

import numpy as np
import pytest

from loadgen.analysis.parsing import parse_threshold
from loadgen.analysis.thresholds import check, check_run
from loadgen.plan import Gates, Load
from loadgen.result import Estimate
from tests.analysis.builders import around, level, run

P99 = parse_threshold("p99<30ms")
GATES = Gates(requirements=(P99,))


def outcome(text, level):
    return check(parse_threshold(text), level).outcome


def outcomes(run):
    return [(one.level, one.outcome) for one in check_run(run)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("p99<12ms", "passed"),
        ("p99<=11ms", "passed"),
        ("p99<11ms", "undecided"),
        ("p99<9.5ms", "undecided"),
        ("p99<9ms", "failed"),
        ("throughput>=90", "passed"),
        ("throughput>=95", "undecided"),
        ("throughput>110", "failed"),
        ("p99.9<1s", "undecided"),
        ("ttft.p99<1s", "undecided"),
    ],
)
def test_the_whole_interval_decides(text, expected):
    assert outcome(text, level(Estimate(100, 90, 110), Estimate(10_000, 9000, 11_000))) == expected


def test_too_few_samples_are_undecided_and_say_how_many_are_needed():
    found = check(P99, level(latency_us=Estimate(1000), requests=50))
    assert found.outcome == "undecided" and "50 samples" in found.message and "1,000" in found.message


def test_halving_an_interval_takes_four_times_the_samples():
    assert "8,001 samples" in check(P99, level(latency_us=Estimate(29_000, 27_000, 31_000))).message


@pytest.mark.parametrize("status", ["unstable", "overloaded", "failed", "interrupted"])
def test_a_level_that_did_not_settle_can_fail_but_never_pass(status):
    unsettled = level(status=status)
    assert [outcome(text, unsettled) for text in ("p99<1s", "errors<=0", "p99<1ms")] == ["undecided"] * 2 + ["failed"]


def test_an_overloaded_level_past_the_limit_fails_without_an_interval():
    assert check(P99, level(latency_us=Estimate(2e6), status="overloaded", requests=300)).outcome == "failed"


@pytest.mark.parametrize(
    ("text", "errors", "attempts", "expected"),
    [
        ("errors<0.1%", 0, 3688, "passed"),  # 0.999 ** 3688 is just under 0.025.
        ("errors<0.1%", 0, 3687, "undecided"),
        ("errors<11.3%", 5, 100, "passed"),  # Tables give 1.64% to 11.28% for 5 in 100.
        ("errors<11.2%", 5, 100, "undecided"),
        ("errors<1.7%", 5, 100, "undecided"),
        ("errors<1.6%", 5, 100, "failed"),
        ("errors<50%", 100, 100, "failed"),
        ("errors<0", 0, 10, "passed"),
        ("errors<=0%", 1, 10**6, "failed"),
        ("errors<=0%", 0, 0, "undecided"),
    ],
)
def test_errors_have_an_exact_interval_and_a_zero_limit_counts_them(text, errors, attempts, expected):
    assert outcome(text, level(requests=0, attempts=attempts, errors={"timeout": errors})) == expected


def test_an_undecided_error_rate_says_how_many_requests_would_decide():
    message = check(parse_threshold("errors<0.1%"), level()).message
    assert int(re.search(r"about ([\d,]+)", message)[1].replace(",", "")) == pytest.approx(3688, rel=0.02)


def test_every_level_of_a_sweep_is_judged_but_the_one_over_the_latency_limit():
    levels = level(), level(latency_us=40_000, concurrency=2), level(concurrency=3, within_limit=False)
    assert outcomes(run(*levels, gates=GATES)) == [("concurrency 1", "passed"), ("concurrency 2", "failed")]
    assert outcomes(run(levels[2], gates=GATES)) == outcomes(run(gates=GATES)) == [("no level", "undecided")]


@pytest.mark.parametrize("load", [Load(slo=(P99,)), Load(binary_search=True)])
def test_a_search_is_judged_at_its_answer(load):
    levels = level(rate=95, latency_us=1e6), level(rate=90), level(rate=90)
    assert outcomes(run(*levels, load=load, gates=GATES, capacity={"rate": 90})) == [("rate 90/s", "passed")]


def test_an_slo_that_nothing_met_fails_unless_the_search_was_cut_short():
    load = Load(slo=(P99,))
    for latency_us in (40_000, Estimate(40_000)):
        assert outcomes(run(level(latency_us=latency_us, within_limit=False), load=load)) == [("search", "failed")]
    assert outcomes(run(level(status="interrupted"), load=load)) == [("search", "undecided")]


@pytest.mark.parametrize(
    ("other", "status", "expected"),
    [
        ("throughput>50", "stable", "undecided"),
        ("throughput>500", "stable", "failed"),
        ("throughput>50", "overloaded", "failed"),
    ],
)
def test_an_slo_is_undecided_when_its_lowest_load_only_straddles_it(other, status, expected):
    lowest = level(latency_us=Estimate(28_000, 25_000, 33_000), rate=20, status=status, within_limit=False)
    higher = level(latency_us=90_000, rate=40, within_limit=False)
    (found,) = check_run(run(higher, lowest, load=Load(slo=(P99, parse_threshold(other)))))
    assert (found.outcome, "straddles" in found.message) == (expected, expected == "undecided")


def test_repeats_that_each_pass_are_undecided_when_they_disagree():
    (found,) = check_run(run(*(level(latency_us=us) for us in (23_000, 26_000, 29_000)), gates=GATES))
    assert found.outcome == "undecided"
    assert "between 3 runs: 18.55 ms to 33.45 ms" in found.message  # 26 and 4.303 * 3 / sqrt(3).


@pytest.mark.parametrize(
    ("repeats", "expected"),
    [
        ([level(), level(latency_us=25_000)], "passed"),
        ([level(), level(latency_us=40_000)], "undecided"),
        ([level(latency_us=40_000)] * 2, "failed"),
        ([level(), level(), level(status="unstable")], "undecided"),
        ([level(), level(), level(latency_us=Estimate(10_000))], "undecided"),
        ([level(latency_us=around(29_000, 0.2))] * 4, "undecided"),
    ],
)
def test_repeats_pass_only_on_the_evidence_of_all(repeats, expected):
    assert outcomes(run(*repeats, gates=GATES)) == [("concurrency 1", expected)]


def test_a_server_right_at_the_limit_seldom_passes_despite_narrow_intervals_within_runs():
    draws = np.random.default_rng(0).normal(30_000, 900, (400, 4)).tolist()
    found = [check_run(run(*(level(latency_us=us) for us in runs), gates=GATES))[0].outcome for runs in draws]
    assert found.count("passed") <= 20


def test_an_slo_that_only_lacked_samples_is_undecided():
    short = replace(level(within_limit=False), requests=97, latency_us={"p99": Estimate(5000)})
    (found,) = check_run(run(short, load=Load(slo=(P99,))))
    assert found.outcome == "undecided"
    assert "97 samples are too few" in found.message


def test_the_latency_limit_hides_neither_a_slow_repeat_nor_a_slow_model_from_a_gate():
    slow = level(latency_us=40_000, within_limit=False)
    assert outcomes(run(level(within_limit=True), slow, gates=GATES)) == [("concurrency 1", "undecided")]
    models = run(level(variant="a", within_limit=True), replace(slow, variant="b"), gates=GATES)
    assert outcomes(models) == [("a, concurrency 1", "passed"), ("b", "undecided")]
