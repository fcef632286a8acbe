"""The watches against simulated queues, whose capacity is known."""

from collections import Counter

import numpy as np
import pytest
from loadgen.run.watch import FailureWatch, OverloadWatch, overloaded
from loadgen.stats.samples import Samples

from loadgen.stats.histogram import Histogram
from loadgen.stats.spans import Span

TICK_S = 0.25
SEEDS = range(20)


def queue(rate, capacity, seed, *, poisson=True, varied=False, stalls=(), delay_s=0.0, length_s=30):
    """The ticks of one server that takes requests in turn. A stall is a start and a length."""
    rng, count = np.random.default_rng(seed), int(rate * length_s * 1.2) + 50
    due = np.cumsum(rng.exponential(1 / rate, count) if poisson else np.full(count, 1 / rate))
    work = rng.exponential(1 / capacity, count) if varied else rng.uniform(0.9, 1.1, count) / capacity
    for start_s, stall_s in stalls:
        work[np.searchsorted(due, start_s)] += stall_s
    total = np.cumsum(work)
    done = total + np.maximum.accumulate(due - (total - work)) + delay_s
    starts_s = np.arange(done[0], length_s, TICK_S)  # As in a run, what comes before the first reply is left out.
    edges = np.searchsorted(done, starts_s, "right")
    for start_s, first, end in zip(starts_s, edges, edges[1:], strict=False):
        duration_ns = round((done[end - 1] - done[first - 1]) * 1e9)
        latency = Histogram.of((done[first:end] - due[first:end]) * 1e9)
        yield Span(start_s, (Samples(duration_ns, round(TICK_S * 1e9), latency),))


def noticed_s(rate, spans):
    watch = OverloadWatch(rate)
    return next((span.start_s for span in spans if watch.add(span)), None)


@pytest.mark.parametrize("varied", [False, True])
@pytest.mark.parametrize("capacity", [2, 10, 100, 1000])
def test_poisson_arrivals_at_nine_tenths_of_capacity_are_no_overload(capacity, varied):
    rate = 0.9 * capacity
    for seed in SEEDS:
        spans = list(queue(rate, capacity, seed, varied=varied))
        assert noticed_s(rate, spans) is None and not overloaded(spans, rate), seed


@pytest.mark.parametrize(
    "trouble",
    [
        {"stalls": [(0, 3)]},
        {"stalls": [(0, 0.01), (0.02, 3)]},
        {"stalls": [(5, 4)]},
        {"stalls": [(start_s, 0.4) for start_s in range(0, 30, 2)]},
        {"delay_s": 5},
    ],
    ids=["cold start", "cold second request", "one long stall", "regular stalls", "long latency"],
)
def test_stalls_and_cold_starts_are_no_overload(trouble):
    for seed in SEEDS[:8]:
        spans = list(queue(70, 100, seed, poisson=bool(seed % 2), **trouble))
        assert noticed_s(70, spans) is None and not overloaded(spans, 70), seed


@pytest.mark.parametrize(("capacity", "poisson"), [(10, False), (100, False), (100, True), (1000, True)])
def test_five_percent_over_capacity_is_an_overload(capacity, poisson):
    rate = 1.05 * capacity
    for seed in SEEDS:
        spans = list(queue(rate, capacity, seed, poisson=poisson))
        assert noticed_s(rate, spans) is not None or overloaded(spans, rate), seed


@pytest.mark.parametrize(("capacity", "within_s"), [(1, 12), (10, 3.5), (100, 3.5)])
def test_a_hundred_times_capacity_is_noticed_at_once(capacity, within_s):
    assert noticed_s(100 * capacity, queue(100 * capacity, capacity, 0, length_s=15)) <= within_s


def test_one_endpoint_of_two_that_falls_behind_is_an_overload_even_beside_an_idle_worker():
    pairs = zip(queue(100, 500, 0), queue(100, 80, 1), strict=False)
    spans = (Span(first.start_s, first.workers + second.workers + tick().workers) for first, second in pairs)
    assert noticed_s(200, spans) < 10


def tick(successes=0, **errors):
    latency, messages = Histogram.of([10**6] * successes), {cause: f"words of {cause}" for cause in errors}
    return Span(0, (Samples(0, round(TICK_S * 1e9), latency, errors=Counter(errors), messages=messages),))


def failed(spans, oldest_s=0.0):
    """When the watch gives up, and why."""
    watch = FailureWatch(timeout_s=10)
    reasons = ((number * TICK_S, watch.add(span, oldest_s)) for number, span in enumerate(spans, 1))
    return next((each for each in reasons if each[1]), None)


def test_two_seconds_of_refusals_fail_the_level_with_the_commonest_words():
    assert failed([tick(5)] * 4 + [tick(http_400=1, http_503=9)] * 40) == (3, "every request failed: words of http_503")


def test_a_lost_connection_is_named_before_other_causes():
    assert failed([tick(connection=1, http_503=9)] * 40) == (2, "the connection was lost: words of connection")


def test_an_occasional_success_keeps_the_level_going():
    assert failed(([tick(http_503=9)] * 7 + [tick(1)]) * 20) is None


def test_refusals_do_not_fail_a_level_whose_slow_requests_may_yet_succeed():
    assert failed([tick(http_503=9)] * 20, oldest_s=6) is None


def test_silence_fails_the_level_once_it_has_lasted_for_the_timeout():
    assert failed([tick(5), *[tick()] * 39, tick(timeout=4)]) == (10.25, "no request succeeded for 10 s (--timeout)")
    assert failed([tick(5), tick(timeout=1), *[tick()] * 20, tick(5)]) is None


def test_a_server_that_restarts_after_a_quiet_spell_gets_its_two_seconds():
    assert failed([*[tick()] * 30, tick(connection=8), *[tick()] * 3, tick(5)]) is None


def test_a_few_failures_in_a_row_at_a_low_rate_are_chance_until_the_timeout():
    def second(**outcome):
        return [tick(**outcome), *[tick()] * 3]

    assert failed((second(successes=1) + second(http_500=1) * 4) * 10) is None
    assert failed(second(successes=1) + (second(http_500=1) + second()) * 20)[0] == 11
