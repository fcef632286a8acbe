import re

import numpy as np
import pytest

from loadgen.analysis.parsing import parse_threshold
from loadgen.analysis.thresholds import check
from loadgen.plan import Plan
from loadgen.result import Estimate
from tests.analysis.builders import around, level

P99 = parse_threshold("p99<30ms")
PLAN = Plan("m")


def outcome(text, level):
    return check(PLAN, parse_threshold(text), level).outcome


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
    found = check(PLAN, P99, level(latency_us=Estimate(1000), requests=50))
    assert found.outcome == "undecided" and "50 samples" in found.message and "1,000" in found.message


def test_halving_an_interval_takes_four_times_the_samples():
    assert "8,001 samples" in check(PLAN, P99, level(latency_us=Estimate(29_000, 27_000, 31_000))).message


@pytest.mark.parametrize("status", ["unstable", "overloaded", "failed", "interrupted"])
def test_a_level_that_did_not_settle_can_fail_but_never_pass(status):
    unsettled = level(status=status)
    assert [outcome(text, unsettled) for text in ("p99<1s", "errors<=0", "p99<1ms")] == ["undecided"] * 2 + ["failed"]


def test_an_overloaded_level_past_the_limit_fails_without_an_interval():
    assert check(PLAN, P99, level(latency_us=Estimate(2e6), status="overloaded", requests=300)).outcome == "failed"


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
    message = check(PLAN, parse_threshold("errors<0.1%"), level()).message
    assert int(re.search(r"about ([\d,]+)", message)[1].replace(",", "")) == pytest.approx(3688, rel=0.02)


def test_repeats_that_each_pass_are_undecided_when_they_disagree():
    found = check(PLAN, P99, *(level(latency_us=us) for us in (23_000, 26_000, 29_000)))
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
    assert check(PLAN, P99, *repeats).outcome == expected


def test_a_server_right_at_the_limit_seldom_passes_despite_narrow_intervals_within_runs():
    draws = np.random.default_rng(0).normal(30_000, 900, (400, 4)).tolist()
    found = [check(PLAN, P99, *(level(latency_us=us) for us in runs)).outcome for runs in draws]
    assert found.count("passed") <= 20
