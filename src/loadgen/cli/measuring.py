"""The measuring command: perf_analyzer's text as the run goes, or a live view and a table on a terminal."""

import sys
from contextlib import ExitStack

from loadgen.cli import screen
from loadgen.cli.conduct import conduct
from loadgen.cli.given import Given
from loadgen.cli.recording import Recorder
from loadgen.load.spool import Rows
from loadgen.reports import terminal
from loadgen.reports.live import LiveView
from loadgen.reports.perf_analyzer import text as perf_text
from loadgen.result import Level, Run, Window


class _Shown(Recorder):
    def warned(self, message: str) -> None:
        screen.complain("warning", message)


class _AsText(_Shown):
    def __init__(self, given: Given, stack: ExitStack) -> None:
        super().__init__(given, stack)
        self._verbose = "verbose" in given

    def began(self, run: Run) -> None:
        screen.show(perf_text.header(run))

    def level_began(self, run: Run, level: Level, reported: bool) -> None:
        if reported:
            screen.show(perf_text.level_heading(run, level.concurrency, level.rate, level.variant))

    def window_ended(self, run: Run, number: int, window: Window) -> None:
        if self._verbose:
            screen.show(perf_text.window_line(run, number, window))

    def level_ended(self, run: Run, rows: Rows) -> None:
        level = run.levels[-1]
        try:
            if not run.plan.measurement.rule.endswith("_windows"):  # The other rules settle their windows at the end.
                for number, window in enumerate(level.windows, 1):
                    self.window_ended(run, number, window)
            screen.show(perf_text.level_report(run, level, self._verbose))
        finally:
            super().level_ended(run, rows)

    def ended(self, run: Run) -> None:
        screen.show(perf_text.summary(run))


class _AsTable(_Shown):
    def __init__(self, given: Given, stack: ExitStack) -> None:
        super().__init__(given, stack)
        self._stack = stack
        self._live: LiveView | None = None

    def began(self, run: Run) -> None:
        if sys.stdout.isatty():
            self._live = self._stack.enter_context(LiveView(screen.console()))

    def level_began(self, run: Run, level: Level, reported: bool) -> None:
        if self._live is not None:
            self._live.begin(run, level.label if reported or run.others else f"a first guess, {level.label}")

    def ticked(self, latest: Window, errors: int, state: str) -> None:
        if self._live is not None:
            self._live.update(latest.start_s, latest.throughput, latest.latency_us.get("mean"), errors, state)

    def ended(self, run: Run) -> None:
        screen.draw(terminal.render(run, problems=False))


def measure(given: Given) -> int:
    stack = ExitStack()
    shown = (_AsTable if screen.wants_table(given.get("format")) else _AsText)(given, stack)
    return conduct(shown.runner, stack, shown.ended, shown.outputs)
