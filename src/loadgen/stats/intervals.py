"""Figures from pooled samples, with 95% intervals from batch means over consecutive spans. See docs/intervals.md."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from loadgen.plan import percentile_key
from loadgen.result import Estimate, Times
from loadgen.stats.histogram import EMPTY, Histogram
from loadgen.stats.samples import Samples
from loadgen.stats.spans import Span

Floats = NDArray[np.float64]

_LEAST_SPANS = 3
_BATCHES = (5, 12)  # Few long ones absorb correlation, and many short ones are seldom alike by luck. The wider counts.
_MOST_CORRELATION = 0.8
_BEYOND = 10
_CLUMPED = 0.7  # The margin in log odds that about ten independent samples beyond a percentile give.
RESOLUTION = 0.0005  # The histogram's, as a share of the value. No interval is narrower on either side.
_Z = 1.96
# Student's t at 97.5%, by degrees of freedom. Importing scipy would cost 0.4 s of CPU in the middle of a level.
STUDENT_T = (math.inf, 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201)


def samples_needed(percent: float) -> int:
    """For a percentile to have an interval: ten must lie beyond it, on the side that has fewer."""
    tail = min(percent, 100 - percent) / 100
    return math.ceil(round(_BEYOND / max(tail, 1e-15), 3))


def throughput(
    spans: Sequence[Span], batch_size: int, count: Callable[[Samples], int] = lambda worker: worker.latency.count
) -> Estimate:
    """Successful inferences, or another count, a second: the sum of the workers' rates, each over its own time."""
    spans = [span for span in spans if span.total.duration_ns or span.requests]
    if not spans:
        return Estimate(0.0)
    counts = np.array([[count(worker) for worker in span.workers] for span in spans], float)
    seconds = np.array([[worker.duration_ns / 1e9 for worker in span.workers] for span in spans])
    timed = seconds.sum(axis=0) > 0
    counts, seconds = counts[:, timed], seconds[:, timed]
    rates = counts.sum(axis=0) / seconds.sum(axis=0)
    rate = float(rates.sum())
    if len(spans) < _LEAST_SPANS or not rate:
        return Estimate(rate * batch_size)
    errors = ((counts - rates * seconds) / seconds.sum(axis=0)).sum(axis=1)
    return _around(rate * batch_size, _margin(errors, seconds.sum(axis=1)) / rate)


def times(spans: Sequence[Span], pick: Callable[[Span], Histogram], percentiles: Iterable[float]) -> Times:
    """In microseconds."""
    parts = [part for part in map(pick, spans) if part.count]
    pooled = reduce(add, parts, EMPTY)
    if not parts:
        return {}
    found = {"mean": _mean(parts)}
    found |= {percentile_key(percent): _percentile(parts, pooled, percent) for percent in percentiles}
    exact = {"std": pooled.deviation, "min": pooled.lowest, "max": pooled.highest}
    return found | {key: Estimate(value_ns / 1000) for key, value_ns in exact.items()}


def _mean(parts: list[Histogram]) -> Estimate:
    counts = np.array([part.count for part in parts], float)
    totals = np.array([part.total / 1000 for part in parts])
    mean = float(totals.sum() / counts.sum())
    if len(parts) < _LEAST_SPANS or not mean:
        return Estimate(mean)
    return _around(mean, _margin((totals - mean * counts) / counts.sum(), counts) / mean)


def _percentile(parts: list[Histogram], pooled: Histogram, percent: float) -> Estimate:
    """Woodruff's method: an interval for the share of samples up to the value, read back through the histogram."""
    value = pooled.percentile(percent)
    if len(parts) < _LEAST_SPANS or pooled.count < samples_needed(percent) or not pooled.highest:
        return Estimate(value / 1000)
    counts = np.array([part.count for part in parts], float)
    below = np.array([part.count_up_to(value) for part in parts], float)
    margin = _margin((below - below.sum() / pooled.count * counts) / pooled.count, counts)
    share = percent / 100
    log_odds_margin = margin / (share * (1 - share))
    odds, factor = share / (1 - share), _factor(log_odds_margin)
    binomial = _Z * math.sqrt(share * (1 - share) / pooled.count) + 2 / pooled.count  # 2 covers its skew and rounding.
    low = pooled.percentile(100 * min(odds / (odds + factor), share - binomial))
    high = pooled.percentile(100 * max(odds / (odds + 1 / factor), share + binomial))
    if log_odds_margin > _CLUMPED and percent > 50:
        # The tail came in a few clumps, so the truth may lie past the largest sample. Extend the slope from the median.
        slope = (value - pooled.percentile(50)) / math.log(odds)
        high = max(high, value + 2 * slope * log_odds_margin)
    step = max(value * RESOLUTION, 1)
    return Estimate(value / 1000, max(0, min(low, value - step)) / 1000, max(high, value + step) / 1000)


def _margin(errors: Floats, sizes: Floats) -> float:
    """Half the interval of a ratio, from what each span adds to its error and each span's part of the denominator."""
    margins = []
    for batches in {min(most, len(errors)) for most in _BATCHES}:
        starts = np.arange(batches) * len(errors) // batches
        weights = np.add.reduceat(sizes, starts) / sizes.sum()
        sums = np.add.reduceat(errors, starts)
        variance = np.sum(sums**2 / np.maximum(1 - weights, 1e-12))
        if batches > _BATCHES[0] and variance:
            correlation = np.clip(sums[1:] @ sums[:-1] / (sums @ sums), 0, _MOST_CORRELATION)
            variance *= (1 + correlation) / (1 - correlation)
        margins.append(STUDENT_T[batches - 1] * math.sqrt(variance))
    return max(margins)


def _around(value: float, share: float) -> Estimate:
    """On a scale of logarithms, which leans the way that times are skewed and keeps a bound above zero."""
    factor = _factor(max(share, RESOLUTION))
    return Estimate(value, value / factor, value * factor)


def _factor(exponent: float) -> float:
    return math.exp(min(exponent, 20))
