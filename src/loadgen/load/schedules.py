"""When requests are due, in nanoseconds from the start. Each worker takes its share of one schedule."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, cycle, islice
from typing import Protocol


class Schedule(Protocol):
    def times(self, worker: int, workers: int) -> Iterator[int]: ...


@dataclass(frozen=True)
class Constant:
    """A gap comes before the first request too, so that N requests take N gaps."""

    rate: float

    def times(self, worker: int, workers: int) -> Iterator[int]:
        gap_ns = 1e9 / self.rate
        return (round(number * gap_ns) for number in count(worker + 1, workers))


@dataclass(frozen=True)
class Poisson:
    """Independent Poisson streams add up to one."""

    rate: float
    seed: str

    def times(self, worker: int, workers: int) -> Iterator[int]:
        draw, rate = random.Random(f"{self.seed} {worker}").expovariate, self.rate / workers / 1e9
        return map(round, accumulate(draw(rate) for _ in count()))


@dataclass(frozen=True)
class Gamma:
    """Gaps whose squared coefficient of variation is 1 / shape.

    Independent gamma streams would add up to one nearer Poisson's, so every worker draws the whole stream.
    """

    rate: float
    shape: float
    seed: str

    def times(self, worker: int, workers: int) -> Iterator[int]:
        draw, scale_ns = random.Random(self.seed).gammavariate, 1e9 / self.rate / self.shape
        return map(round, islice(accumulate(draw(self.shape, scale_ns) for _ in count()), worker, None, workers))


@dataclass(frozen=True)
class Intervals:
    gaps_ns: tuple[int, ...]

    def times(self, worker: int, workers: int) -> Iterator[int]:
        return islice(accumulate(cycle(self.gaps_ns)), worker, None, workers)


@dataclass(frozen=True)
class Fixed:
    times_ns: tuple[int, ...]

    def times(self, worker: int, workers: int) -> Iterator[int]:
        return iter(self.times_ns[worker::workers])
