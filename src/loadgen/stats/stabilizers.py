"""Rules that cut the warm-up, then measure for a fixed time or until the figures are known. See docs/intervals.md."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from loadgen.plan import Measurement
from loadgen.result import Estimate
from loadgen.stats import drift, intervals
from loadgen.stats.spans import MOST_SPANS, Span, Verdict, in_pairs

MINIMUM_S = 3.5  # Long enough to see a cold start of 3 s end.
_LEAST_POOLED_S = 2.9  # Twelve ticks, less their jitter.
_LEAST_POOLED_BLOCKS = 8
_LOOK_GROWTH = 1.5  # Each look is a chance to stop on an interval that is narrow by luck, so they are few.
_LEAST_BLOCKS = 4  # The time limit stretches to hold these.


class _Blocks:
    """A level so far, in a bounded number of blocks of like length that each end on a completion."""

    def __init__(
        self, measurement: Measurement, statistic: str, least_completions: int, limit_s: float, judge_throughput: bool
    ) -> None:
        self.windows: list[Span] = []  # The finished blocks. Neighbours merge as the level grows.
        self._precision = measurement.precision_percent / 100
        self._statistic = statistic
        self._least = least_completions
        self._limit_s = limit_s
        self._judge_throughput = judge_throughput
        self._open: Span | None = None
        self._block_s = 0.25
        self._elapsed_s = 0.0

    def add(self, span: Span) -> Verdict | None:
        self._elapsed_s += span.wall_s
        slack_s = span.wall_s / 2  # A time is reached at the tick nearest to it.
        over = self._elapsed_s + slack_s >= self._limit_s
        block = self._open = span if self._open is None else self._open + span
        # A stall is counted by the completion that ends it, so there is no verdict in the middle of one.
        if span.stalled or not span.total.completions or block.total.completions < self._least:
            return None
        if block.wall_s + slack_s < self._block_s and not over:
            return None
        self._close(block)
        if over and len(self.windows) >= _LEAST_BLOCKS:
            return self._judge(final=True)
        return self._look(self._elapsed_s + slack_s)

    def _look(self, now_s: float) -> Verdict | None:
        return None

    def _close(self, block: Span) -> None:
        self._open = None
        if block.wall_s < self._block_s / 2 and len(self.windows) >= _LEAST_BLOCKS:
            block = self.windows.pop() + block
        self.windows.append(block)
        if len(self.windows) == MOST_SPANS:
            self.windows = in_pairs(self.windows)
            self._block_s = float(np.median([each.wall_s for each in self.windows]))

    def _judge(self, final: bool) -> Verdict:
        starts_s = np.cumsum([0.0, *(block.wall_s for block in self.windows[:-1])])
        figures = drift.series(self.windows, self._statistic, self._judge_throughput)
        cut = max((drift.warmup(values, starts_s, self._precision) for values in figures.values()), default=0)
        cut = min(cut, len(self.windows) - _LEAST_BLOCKS)
        reasons = [
            f"{name} {change}"
            for name, values in figures.items()
            if (change := drift.change(values[cut:], starts_s[cut:], self._precision, self._limit_s, final))
        ]
        before, pooled = tuple(self.windows[:cut]), tuple(self.windows[cut:])
        return Verdict("unstable" if reasons else "stable", before, pooled, "; ".join(reasons) or None)


class DurationStabilizer(_Blocks):
    def __init__(
        self, measurement: Measurement, statistic: str, least_completions: int, *, judge_throughput: bool = True
    ) -> None:
        assert measurement.duration_s is not None
        super().__init__(measurement, statistic, least_completions, measurement.duration_s, judge_throughput)

    @property
    def progress(self) -> str:
        return f"{self._elapsed_s:.0f} of {self._limit_s:.10g} s"


class PrecisionStabilizer(_Blocks):
    """`enough` takes the precision test's place, or joins it. It gets the pooled spans at each look with no drift."""

    def __init__(
        self,
        measurement: Measurement,
        statistic: str,
        least_completions: int,
        enough: Callable[[Sequence[Span]], bool] | None = None,
        *,
        judge_throughput: bool = True,
        also_precise: bool = False,
    ) -> None:
        super().__init__(measurement, statistic, least_completions, measurement.max_duration_s, judge_throughput)
        self._tests = [self._precise] if enough is None else [self._precise, enough] if also_precise else [enough]
        self._look_s = MINIMUM_S
        self._state = "measuring"

    @property
    def progress(self) -> str:
        return f"{self._state}, {self._elapsed_s:.0f} of at most {self._limit_s:.10g} s"

    def _look(self, now_s: float) -> Verdict | None:
        if now_s < self._look_s or len(self.windows) < _LEAST_POOLED_BLOCKS:
            return None
        verdict = self._judge(final=False)
        if len(verdict.pooled) < _LEAST_POOLED_BLOCKS or sum(each.wall_s for each in verdict.pooled) < _LEAST_POOLED_S:
            self._state = "warming up"
            return None
        self._look_s = self._elapsed_s * _LOOK_GROWTH
        self._state = "still changing" if verdict.reason else "measuring"
        return verdict if not verdict.reason and all(test(verdict.pooled) for test in self._tests) else None

    def _precise(self, pooled: Sequence[Span]) -> bool:
        percentiles = [] if self._statistic == "mean" else [float(self._statistic[1:])]
        width = _width(intervals.times(pooled, lambda span: span.latency, percentiles).get(self._statistic))
        if self._judge_throughput:
            width = max(width, _width(intervals.throughput(pooled, 1)))
        self._state = f"within {width:.1%}, aiming for {self._precision:.1%}" if width < math.inf else "too few samples"
        return width <= self._precision


def _width(estimate: Estimate | None) -> float:
    """The longer side of its interval, as a share of the value."""
    if estimate is None or estimate.low is None or estimate.high is None or not estimate.value:
        return math.inf
    return max(estimate.high / estimate.value - 1, 1 - estimate.low / estimate.value)
