"""Durations in nanoseconds, in HdrHistogram's buckets of three significant digits, with exact sums beside them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_HALF_BITS = 10  # Three digits take 2,048 buckets at first, then 1,024 for each doubling.
_HIGHEST_NS = 2**50  # Thirteen days.

Wholes = NDArray[np.integer[Any]]


def _nothing() -> Wholes:
    return np.empty(0, np.uint8)


def _narrow(values: Wholes) -> Wholes:
    """In the smallest type that holds them, since a level keeps a few hundred histograms."""
    return values.astype(np.min_scalar_type(values.max()))


@dataclass(frozen=True, eq=False)
class Histogram:
    """Only the buckets that hold something are kept, so the size does not grow with the count."""

    buckets: Wholes = field(default_factory=_nothing)  # Ascending.
    counts: Wholes = field(default_factory=_nothing)
    count: int = 0
    total: int = 0
    squares: float = 0.0  # Of the distances from the mean.
    lowest: int = 0
    highest: int = 0

    @classmethod
    def of(cls, durations_ns: ArrayLike) -> "Histogram":
        values = np.clip(np.asarray(durations_ns, np.int64), 0, _HIGHEST_NS)
        if not values.size:
            return EMPTY
        buckets, counts = np.unique(_bucket(values), return_counts=True)
        squares = float(values.var()) * values.size
        total = (int((values >> 25).sum()) << 25) + int((values & (2**25 - 1)).sum())  # In halves, lest it overflow.
        return cls(_narrow(buckets), _narrow(counts), values.size, total, squares, int(values.min()), int(values.max()))

    def __add__(self, other: "Histogram") -> "Histogram":
        if not self.count or not other.count:
            return self if self.count else other
        buckets, places = np.unique(np.concatenate((self.buckets, other.buckets)), return_inverse=True)
        counts = np.bincount(places, np.concatenate((self.counts, other.counts))).astype(np.int64)
        count = self.count + other.count
        squares = self.squares + other.squares + (self.mean - other.mean) ** 2 * self.count * other.count / count
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        return Histogram(buckets, _narrow(counts), count, self.total + other.total, squares, lowest, highest)

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else 0.0

    def percentile(self, percent: float) -> float:
        """The value at perf_analyzer's rank, to within 0.05%."""
        if not self.count:
            raise ValueError("no samples, so no percentile")
        rank = math.floor(percent / 100 * (self.count - 1) + 0.5)
        if rank <= 0 or rank >= self.count - 1:
            return float(self.lowest if rank <= 0 else self.highest)
        bucket = int(self.buckets[np.searchsorted(self.counts.cumsum(), rank, side="right")])
        shift = max(0, (bucket >> _HALF_BITS) - 1)
        middle = ((bucket - (shift << _HALF_BITS)) << shift) + ((1 << shift) - 1) / 2
        return float(min(max(middle, self.lowest), self.highest))

    def values(self) -> list[float]:
        """Every sample, ascending, each to within 0.05%. For a handful of them."""
        return [self.percentile(100 * rank / max(1, self.count - 1)) for rank in range(self.count)]

    def statistic(self, key: str) -> float:
        """By its key in a result: "mean", or such as "p99"."""
        return self.mean if key == "mean" else self.percentile(float(key[1:]))

    def count_up_to(self, value_ns: float) -> int:
        """Counts the value's own bucket in."""
        if value_ns < 0:
            return 0
        bucket = _bucket(np.array([min(value_ns, _HIGHEST_NS)], np.int64))[0]
        return int(self.counts[self.buckets <= bucket].sum())

    def encode(self) -> str:
        """HdrHistogram's compressed form in base64, which its libraries and plotters read."""
        from hdrh.histogram import HdrHistogram

        histogram = HdrHistogram(1, max(2, self.highest), 3)
        np.ctypeslib.as_array(histogram.counts)[self.buckets] = self.counts
        histogram.total_count, histogram.min_value, histogram.max_value = self.count, self.lowest, self.highest
        return str(histogram.encode(), "ascii")


EMPTY = Histogram()


def _bucket(values: NDArray[np.int64]) -> NDArray[np.int64]:
    shift = np.maximum(np.frexp(values)[1].astype(np.int64) - (_HALF_BITS + 1), 0)
    return (shift << _HALF_BITS) + (values >> shift)
