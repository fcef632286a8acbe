"""The observer of a run: it writes the output files as each level ends, and shows what is going on."""

from collections.abc import Callable

from loadgen.load.spool import Rows
from loadgen.reports.files import Outputs
from loadgen.reports.perf_analyzer import text
from loadgen.reports.terminal import LiveView
from loadgen.result import Level, Run, Window
from loadgen.run.record import Observer


class Progress(Observer):
    """With only `outputs`, it shows nothing.

    show_text: takes perf_analyzer's text, piece by piece. `verbose` adds a line for each window.
    warn:      takes each warning, once.
    """

    def __init__(
        self,
        outputs: Outputs,
        *,
        live: LiveView | None = None,
        show_text: Callable[[str], None] | None = None,
        verbose: bool = False,
        warn: Callable[[str], None] | None = None,
    ) -> None:
        self.outputs = outputs
        self._live, self._show_text, self._verbose, self._warn = live, show_text, verbose, warn
        self._warnings: set[str] = set()
        # `loadgen explain` measures each route as a run of its own. This then gives the run that holds them all.
        self.whole_run: Callable[[], Run | None] | None = None

    def began(self, run: Run) -> None:
        # The routes so far are saved before the next, since a server in this process can crash it.
        if self.whole_run and (whole := self.whole_run()):
            self.outputs.write(whole)
        if self._show_text:
            self._show_text(text.header(run))

    def level_began(self, run: Run, level: Level, reported: bool) -> None:
        if self._show_text and reported:
            self._show_text(text.level_heading(run, level.concurrency, level.rate, level.variant))
        if self._live and self.whole_run:
            self._live.begin(self.whole_run() or run, str(level.variant))
        elif self._live and run.plan.load.burst:
            self._live.begin(run, f"burst {level.repeat + 1}")
        elif self._live:
            self._live.begin(run, level.label if reported or run.others else f"a first guess, {level.label}")

    def ticked(self, latest: Window, errors: int, state: str) -> None:
        if self._live:
            self._live.update(latest.start_s, latest.throughput, latest.latency_us.get("mean"), errors, state)

    def window_ended(self, run: Run, number: int, window: Window) -> None:
        if self._show_text and self._verbose:
            self._show_text(text.window_line(run, number, window))

    def level_ended(self, run: Run, rows: Rows) -> None:
        try:
            self._show_level(run, run.levels[-1])
        finally:  # A reader of the text who has gone away must not cost the files their level.
            if self.whole_run is None:
                self.outputs.add_level(run, rows)

    def _show_level(self, run: Run, level: Level) -> None:
        if self._show_text:
            if not run.plan.measurement.rule.endswith("_windows"):  # The other rules settle their windows at the end.
                for number, window in enumerate(level.windows, 1):
                    self.window_ended(run, number, window)
            self._show_text(text.level_report(run, level, self._verbose))

    def warned(self, message: str) -> None:
        if self._warn and message not in self._warnings:
            self._warnings.add(message)
            self._warn(message)
