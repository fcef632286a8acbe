"""Seeded servers with known answers, cut into spans as the workers cut them."""

import math
from collections import Counter
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from loadgen.stats.samples import Samples

from loadgen.plan import Measurement
from loadgen.stats import intervals
from loadgen.stats.histogram import Histogram
from loadgen.stats.spans import Span
from loadgen.stats.stabilizers import PrecisionStabilizer

TICK_S = 0.25
LENGTH_S = 40
PERCENTILES = (50, 90, 99)
FIGURES = ("throughput", "mean", "p50", "p90", "p99")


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


def jitter(rng, count, sigma):
    """Lognormal, with a mean of 1."""
    return rng.lognormal(-(sigma**2) / 2, sigma, count)


# A server takes a generator and a length of time, and gives each request's completion time and latency.


def independent(rng, length_s, sigma=0.2, service_s=0.005):
    latency_s = service_s * jitter(rng, int(length_s / service_s), sigma)
    return np.cumsum(latency_s), latency_s


def queue(rng, length_s, service_s=0.002):
    """M/M/1 at 70% load, from empty, by Lindley's recursion."""
    count = int(length_s * 0.7 / service_s)
    arrivals_s, work_s = np.cumsum(rng.exponential(service_s / 0.7, count)), rng.exponential(service_s, count)
    worked_s = np.cumsum(work_s)
    done_s = worked_s + np.maximum.accumulate(arrivals_s - worked_s + work_s)
    return done_s, done_s - arrivals_s


def batches(rng, length_s):
    """Eight requests finish together every 245 ms, give or take 1%."""
    done_s, latency_s = independent(rng, length_s, 0.01, 0.245)
    return np.repeat(done_s, 8), np.repeat(latency_s, 8)


def varying(rng, length_s, slowness, sigma=0.1):
    """One request at a time, of 5 ms times `slowness`, which is a function of an array of times."""
    grid_s = np.arange(0, length_s, 0.005)
    work_s = np.cumsum(0.005 / slowness(grid_s))
    done_s = np.interp(
        independent(rng, work_s[-1] * 0.98, sigma)[0], np.append(0, work_s), np.append(0, grid_s + 0.005)
    )
    latency_s = np.diff(done_s, prepend=0)
    return done_s[latency_s > 0], latency_s[latency_s > 0]


def wander(rng, length_s, deviation=0.03):
    """The speed in one tick correlates at 0.8 with that in the last."""
    levels = [rng.normal()]
    for shock in rng.normal(0, 0.6, int(length_s / TICK_S)):
        levels.append(0.8 * levels[-1] + shock)
    return varying(rng, length_s, lambda at_s: np.exp(deviation * np.array(levels))[(at_s / TICK_S).astype(int)])


def stalls(rng, length_s, every_s=5):
    """Of 200 ms, at random."""
    latency_s = independent(rng, length_s)[1]
    latency_s += 0.2 * (rng.random(len(latency_s)) < 0.005 / every_s)
    return np.cumsum(latency_s), latency_s


def cold_start(rng, length_s, slower=2.0):
    return varying(rng, length_s, lambda at_s: np.where(at_s < 3, slower, 1.0))


def drifting(rng, length_s, per_s=0.01):
    return varying(rng, length_s, lambda at_s: 1 + per_s * at_s)


def phases(rng, length_s, phase_s=2.0, slower=1.3):
    offset_s = rng.uniform(0, 2 * phase_s)
    return varying(rng, length_s, lambda at_s: np.where((at_s + offset_s) // phase_s % 2, slower, 1.0))


def lognormal_truth(sigma=0.2, service_s=0.005, together=1):
    scores = [NormalDist().inv_cdf(percent / 100) for percent in PERCENTILES]
    percentiles = [service_s * 1e6 * math.exp(sigma * score - sigma**2 / 2) for score in scores]
    return dict(zip(FIGURES, (together / service_s, service_s * 1e6, *percentiles), strict=True))


def queue_truth(service_s=0.002):
    """The time in an M/M/1 system is exponential."""
    mean_us = service_s * 1e6 / 0.3
    percentiles = [-mean_us * math.log(1 - percent / 100) for percent in PERCENTILES]
    return dict(zip(FIGURES, (0.7 / service_s, mean_us, *percentiles), strict=True))


def long_run_truth(server):
    done_s, latency_s = server(np.random.default_rng(2**32), 20_000)
    values = (len(done_s) / done_s[-1], latency_s.mean() * 1e6, *np.percentile(latency_s * 1e6, PERCENTILES))
    return dict(zip(FIGURES, values, strict=True))


@dataclass
class Trial:
    verdict: object
    estimates: dict


def trial(server, seed, statistic="mean", **options):
    """One level under the default rule."""
    source = spans(*server(np.random.default_rng(seed), LENGTH_S))
    verdict = settle(PrecisionStabilizer(Measurement(), statistic, 1, **options), source)
    latency = intervals.times(verdict.pooled, lambda span: span.latency, PERCENTILES)
    return Trial(verdict, {"throughput": intervals.throughput(verdict.pooled, 1), **latency})


def coverage(trials, truth, figure):
    """The share of the intervals given that hold the true value, or None where few were given."""
    given = [each.estimates[figure] for each in trials if each.estimates[figure].low is not None]
    return np.mean([each.low <= truth[figure] <= each.high for each in given]) if len(given) >= 20 else None
