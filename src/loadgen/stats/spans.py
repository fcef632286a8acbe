"""A stretch of a level, as all the workers and the server saw it. Stabilizers take spans and give a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add
from typing import Any, Literal, Protocol

from loadgen.stats.histogram import Histogram
from loadgen.stats.samples import Samples

MOST_SPANS = 128  # A level that has this many merges them in pairs, so its memory is bounded.


@dataclass(frozen=True)
class Span:
    start_s: float  # From the start of the level's load.
    workers: tuple[Samples, ...]
    parent_cpu_ns: int = 0
    before: Any = field(default=None, repr=False)  # The server's counters at either end, where they could be read.
    after: Any = field(default=None, repr=False)
    stalled: bool = False  # It ends in a worker's stall, which only the completion that ends the stall will count.

    def __add__(self, later: "Span") -> "Span":
        workers = tuple(map(add, self.workers, later.workers))
        cpu_ns = self.parent_cpu_ns + later.parent_cpu_ns
        return Span(self.start_s, workers, cpu_ns, self.before, later.after, later.stalled)

    @cached_property
    def total(self) -> Samples:
        """Its durations are sums over the workers."""
        return reduce(add, self.workers)

    @property
    def latency(self) -> Histogram:
        return self.total.latency

    @property
    def requests(self) -> int:
        return self.total.latency.count

    @property
    def wall_s(self) -> float:
        return self.total.wall_ns / len(self.workers) / 1e9

    @cached_property
    def duration_s(self) -> float:
        """Each worker's time is cut at its own completions. This is the one time that gives the sum of their rates."""
        rate = sum(worker.latency.count / worker.duration_ns for worker in self.workers if worker.duration_ns)
        return (self.requests / rate if rate else self.total.duration_ns / len(self.workers)) / 1e9

    @property
    def rate(self) -> float:
        """Successful requests a second."""
        return self.requests / self.duration_s if self.duration_s else 0.0


def join(spans: Iterable[Span]) -> Span:
    return reduce(add, spans)


def in_pairs(spans: Sequence[Span]) -> list[Span]:
    return [first + second for first, second in zip(spans[::2], spans[1::2], strict=True)]


class History:
    """Every tick so far, in a bounded number of spans that hold equally many, but for the last."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._ticks = 0
        self._ticks_each = 1

    def add(self, tick: Span) -> None:
        if self._ticks % self._ticks_each:
            tick = self.spans.pop() + tick
        self.spans.append(tick)
        self._ticks += 1
        if self._ticks == MOST_SPANS * self._ticks_each:
            self.spans, self._ticks_each = in_pairs(self.spans), 2 * self._ticks_each


@dataclass(frozen=True)
class Verdict:
    status: Literal["stable", "unstable"]
    cut: tuple[Span, ...]  # The windows before those that count: the warm-up.
    pooled: tuple[Span, ...]  # The windows that count, one after another.
    reason: str | None = None  # Why it is unstable, with the figures.


class Stabilizer(Protocol):
    def add(self, span: Span) -> Verdict | None:
        """Takes the next span, a quarter of a second or less and perhaps empty. A verdict ends the level."""

    @property
    def progress(self) -> str:
        """A few words on how near a verdict is, for the live view."""
