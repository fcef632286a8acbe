"""Seeded servers with known answers, cut into spans as the workers cut them."""

from collections import Counter

import numpy as np

from loadgen.histogram import Histogram
from loadgen.load.samples import Samples
from loadgen.measure.span import Span

TICK_S = 0.25


def span_of(latencies_ms, wall_s=TICK_S, duration_s=None, errors=0, start_s=0.0):
    if duration_s is None:
        duration_s = wall_s if len(latencies_ms) or errors else 0
    latency = Histogram.of(np.asarray(latencies_ms) * 1e6)
    failures = +Counter(timeout=errors)
    return Span(start_s, (Samples(round(duration_s * 1e9), round(wall_s * 1e9), latency, errors=failures),))


def spans(done_s, latency_s, tick_s=TICK_S):
    """From requests in the order of their completion. The clock starts at a completion, as after the lead-in."""
    last_s, first = 0.0, 0
    for tick in range(int(done_s[-1] / tick_s)):
        end = np.searchsorted(done_s, (tick + 1) * tick_s, side="right")
        cut_s = done_s[end - 1] if end > first else last_s
        yield span_of(latency_s[first:end] * 1e3, tick_s, cut_s - last_s, start_s=tick * tick_s)
        last_s, first = cut_s, end


def settle(stabilizer, source):
    for span in source:
        if verdict := stabilizer.add(span):
            return verdict
    raise AssertionError("the simulation ended before a verdict")


def elapsed_s(verdict):
    return sum(span.wall_s for span in verdict.cut + verdict.pooled)


def one_at_a_time(latency_s):
    return spans(np.cumsum(latency_s), latency_s)
