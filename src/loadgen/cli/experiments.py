"""Runs `loadgen explain` or `loadgen burst`. Their levels make sense only together, so the report comes at the end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from loadgen.cli import screen
from loadgen.cli.conduct import conduct
from loadgen.cli.given import Given
from loadgen.cli.recording import checked_outputs
from loadgen.reports import terminal
from loadgen.reports.files import Outputs
from loadgen.reports.live import LiveView
from loadgen.reports.perf_analyzer import text as perf_text
from loadgen.result import Level, Run, Window
from loadgen.run.explain import Bursts, Explainer
from loadgen.run.record import Observer


class _Observer(Observer):
    experiment: Explainer | Bursts

    def __init__(self, outputs: Outputs, live: LiveView | None) -> None:
        self._outputs, self._live = outputs, live
        self._warned: set[str] = set()

    def began(self, run: Run) -> None:
        """What is known so far is saved before each route, in case that one brings the process down."""
        if (whole := self.experiment.run) is not None and whole.levels:
            self._outputs.write(whole)

    def level_began(self, run: Run, level: Level, reported: bool) -> None:
        if self._live is not None:
            self._live.begin(self.experiment.run or run, level.variant or f"burst {level.repeat + 1}")

    def ticked(self, latest: Window, errors: int, state: str) -> None:
        if self._live is not None:
            self._live.update(latest.start_s, latest.throughput, latest.latency_us.get("mean"), errors, state)

    def warned(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            screen.complain("warning", message)


def run_experiment(given: Given, make: Callable[[Observer], Explainer | Bursts]) -> int:
    outputs, stack, as_table = checked_outputs(given), ExitStack(), screen.wants_table(given.get("format"))
    live = LiveView(screen.console()) if as_table and sys.stdout.isatty() else None
    observer = _Observer(outputs, live)
    observer.experiment = make(observer)
    for warning in given.warnings:
        observer.warned(warning)

    def show(run: Run) -> None:
        run = replace(run, warnings=(), error=None)  # Standard error has these.
        screen.draw(terminal.render(run)) if as_table else screen.show(perf_text.report(run))

    if live is not None:
        stack.enter_context(live)
    return conduct(observer.experiment, stack, show, outputs)
