"""perf_analyzer's rule: a level is stable once three windows in a row agree."""

import math

from loadgen.plan import Measurement
from loadgen.stats.spans import Span, Verdict

_COMPARED = 3
_STRETCH = 1.2  # perf_analyzer's windows last this many times -p.


class WindowStabilizer:
    def __init__(self, measurement: Measurement, statistic: str, least_completions: int) -> None:
        self.windows: list[Span] = []  # The finished ones.
        self._measurement = measurement
        self._statistic = statistic
        self._counted = measurement.rule == "count_windows"
        self._least = max(least_completions, measurement.window_requests if self._counted else 0)
        self._open: Span | None = None
        self._seconds = 0  # Whole ones in the open window.

    def add(self, span: Span) -> Verdict | None:
        window = self._open = span if self._open is None else self._open + span
        due = self._due(window, span.wall_s)
        if not due or span.stalled or window.total.completions < self._least or not window.requests:
            return None
        self.windows.append(window)
        self._open, self._seconds = None, 0
        cut, pooled = tuple(self.windows[:-_COMPARED]), tuple(self.windows[-_COMPARED:])
        if len(pooled) == _COMPARED and max(self._spreads()) <= self._measurement.stability_percent / 100 + 1e-12:
            return Verdict("stable", cut, pooled)
        if len(self.windows) >= self._measurement.max_windows:
            return Verdict("unstable", cut, pooled, self._reason())
        return None

    @property
    def progress(self) -> str:
        place = f"window {len(self.windows) + 1} of at most {self._measurement.max_windows}"
        return place if len(self.windows) < 2 else f"{place}, spread {max(self._spreads()):.1%}"

    def _due(self, window: Span, tick_s: float) -> bool:
        """Ticks jitter, so a window ends at the one nearest to its time, which may be a little early."""
        length_s = 1.0 if self._counted else _STRETCH * self._measurement.window_ms / 1000
        lengths = math.floor((window.wall_s + min(tick_s / 2, length_s / 10)) / length_s)
        if not self._counted:
            return lengths >= 1
        earlier, self._seconds = self._seconds, max(self._seconds, lengths)
        return lengths > earlier

    def _spreads(self) -> tuple[float, float]:
        last = self.windows[-_COMPARED:]
        latencies = [window.latency.statistic(self._statistic) for window in last]
        return _spread([window.rate for window in last]), _spread(latencies)

    def _reason(self) -> str:
        if len(self.windows) < _COMPARED:
            return f"stability takes {_COMPARED} windows, and -r allows {self._measurement.max_windows}"
        throughput, latency = self._spreads()
        return (
            f"over the last {_COMPARED} of {len(self.windows)} windows, throughput varied by {throughput:.1%} and "
            f"{self._statistic} latency by {latency:.1%}; -s allows {self._measurement.stability_percent:g}%"
        )


def _spread(values: list[float]) -> float:
    return max(values) / min(values) - 1 if min(values) else math.inf
