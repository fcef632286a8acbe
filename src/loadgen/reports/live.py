"""What a terminal shows while a level is measured.

This process's CPU counts towards the cost of a request. So nothing is drawn between calls, and the table of
finished levels is laid out once for each level.
"""

import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from loadgen.reports import tables, terminal
from loadgen.reports.escaping import one_line
from loadgen.reports.wording import count, duration, number
from loadgen.result import Run

_BARS, _ASCII_BARS = "▁▂▃▄▅▆▇█", "_.-:=+*#"
_HISTORY = 120
_FIGURE_WIDTH = 31
_OTHER_LINES = 14  # The title, the table's head and the current level, with room to wrap.


class LiveView:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            vertical_overflow="crop",
            redirect_stderr=sys.stderr is not None and sys.stderr.isatty(),  # Warnings then appear above the view.
        )
        self._finished = SegmentLines([])
        self._label = ""
        self._throughputs: deque[float | None] = deque(maxlen=_HISTORY)
        self._latencies_us: deque[float | None] = deque(maxlen=_HISTORY)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._live.stop()

    def begin(self, run: Run, label: str) -> None:
        shown = Group(terminal.title(run), Text())
        if run.levels:
            grid = tables.levels(run, latest=max(1, self._console.height - _OTHER_LINES))
            shown.renderables.extend((terminal.Fitted(grid), Text()))
        self._finished = SegmentLines(self._console.render_lines(shown, pad=False), new_lines=True)
        self._label = one_line(label, 200)
        self._throughputs.clear()
        self._latencies_us.clear()
        self._draw(Text.assemble((self._label, "bold"), ("  starting", "dim")))

    def update(self, elapsed_s: float, throughput: float, latency_us: float | None, errors: int, progress: str) -> None:
        self._throughputs.append(throughput)
        self._latencies_us.append(latency_us)
        now = Text.assemble((self._label, "bold"), f"  {elapsed_s:.1f} s  ")
        now.append(count(errors, "error"), "bold red" if errors else "dim")
        bars = _ASCII_BARS if self._console.options.ascii_only else _BARS
        room = max(1, self._console.width - _FIGURE_WIDTH - 1)
        for figure, history, style in (
            (f"throughput   {number(throughput):>8} infer/s", self._throughputs, "cyan"),
            ("mean latency {:>8} {}".format(*duration(latency_us).partition(" ")[::2]), self._latencies_us, "magenta"),
        ):
            now.append(f"\n{figure:{_FIGURE_WIDTH}}")
            now.append(sparkline(list(history)[-room:], bars), style)
        self._draw(now.append(f"\n{one_line(progress, 200)}", "dim"))

    def _draw(self, now: Text) -> None:
        now.no_wrap, now.overflow = True, "crop"
        with suppress(OSError):  # A terminal that has closed must not end the run before its results are saved.
            self._live.update(Group(self._finished, now), refresh=True)


def sparkline(values: Sequence[float | None], bars: str = _BARS) -> str:
    """From zero, so that a steady figure looks steady. Where nothing was answered there is a gap."""
    top = max((value for value in values if value), default=1.0)
    return "".join(bars[round(value / top * (len(bars) - 1))] if value else " " for value in values)
