from dataclasses import replace

import pytest

from loadgen.analysis.conclusions import conclusions
from loadgen.analysis.parsing import parse_threshold
from loadgen.plan import Load
from loadgen.result import Estimate
from tests.analysis.builders import level, run

SLO = Load("rate", end=None, slo=(parse_threshold("p99<30ms"),))


def sweep(loads, instances, **fields):
    """Of a server whose instances take 10 ms each."""
    return [level(100 * min(n, instances), 10_000 * max(1, n / instances), concurrency=n, **fields) for n in loads]


@pytest.mark.parametrize(
    ("loads", "instances", "words"),
    [
        ([1, 2, 4, 8, 16], 4, "knee is at concurrency 4:"),
        ([1, 2, 4, 8, 16], 4, "400 infer/s to 400 infer/s and mean latency from 10 ms to 40 ms"),
        ([4, 8, 16], 2, "at or below concurrency 4:"),
        ([1, 2, 4], 4, "did not pass the knee: throughput still grew from 200 infer/s at concurrency 2 to 400"),
        (range(1, 101), 1000, "did not pass the knee"),
        ([100, 101, 102], 1000, "too narrow"),
    ],
)
def test_the_knee_is_where_the_instances_run_out(loads, instances, words):
    (found,) = conclusions(run(*sweep(loads, instances)))
    assert words in found


def test_an_overloaded_rate_is_already_past_the_knee():
    levels = [
        level(min(rate, 93), rate=rate, status="overloaded" if rate > 93 else "stable") for rate in (80, 100, 120)
    ]
    assert "between 80 requests/s and 100 requests/s" in conclusions(run(*levels))[0]


def test_no_knee_is_named_from_levels_that_are_hardly_known():
    levels = [replace(each, throughput=Estimate(100, 60, 160)) for each in sweep([1, 2, 4], 1)]
    assert "too noisy" in conclusions(run(*levels))[0]


def test_a_knee_takes_three_loads_that_were_measured():
    assert conclusions(run(*sweep([1, 2, 1, 2], 1), level(concurrency=3, status="interrupted"))) == ()


def test_each_variant_has_its_own_knee():
    first, second = conclusions(run(*sweep([1, 2, 4, 8], 2, variant="a"), *sweep([1, 2, 4, 8], 4, variant="b")))
    assert first.startswith("a: The knee is at concurrency 2") and second.startswith("b: The knee is at concurrency 4")


def test_capacity_comes_with_the_margin_of_its_worse_run_and_goodput():
    passed = [level(90, us, rate=90.4, goodput=89.5, within_limit=True) for us in (21_000, 24_000)]
    assert conclusions(
        run(level(95, 40_000, rate=94.9, within_limit=False), *passed, load=SLO, capacity={"rate": 90.4})
    ) == (
        "Capacity is 90.4 requests/s for p99<30ms: p99 latency is 24 ms, 20% under the limit. Goodput is 89.5 infer/s. "
        "It passed in 2 runs, of 40 s in all. The next load tried, 94.9 requests/s, failed (missed p99<30ms).",
    )


def test_an_answer_at_the_top_of_the_range_says_so():
    load = Load(end=8, binary_search=True, latency_limit_ms=40)
    (found,) = conclusions(run(*sweep([1, 8], 8, within_limit=True), load=load, capacity={"concurrency": 8}))
    assert "concurrency 8 for mean<40ms" in found and "75% under" in found and "top of the range" in found


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (level(latency_us=45_000, rate=20), "lowest tried was 20 requests/s: p99 latency is 45 ms, 50% over"),
        (level(latency_us=Estimate(9000), rate=20, requests=600), "needs 1,000 samples and had 600"),
        (level(latency_us=Estimate(28_000, 25_000, 33_000), rate=20), "25 ms to 33 ms), which straddles the limit"),
        (level(rate=20, status="interrupted"), "ended before it had an answer"),
    ],
)
def test_a_search_with_no_answer_says_why(last, words):
    assert words in conclusions(run(level(rate=90), last, load=SLO))[0]
