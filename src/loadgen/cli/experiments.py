"""Runs `loadgen explain` or `loadgen burst`. Their levels make sense only together, so the report comes at the end."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import uvloop

from loadgen.cli import exits, screen
from loadgen.cli.given import Given
from loadgen.cli.measuring import _Signals
from loadgen.errors import LoadgenError
from loadgen.explain import Bursts, Explainer
from loadgen.reporters import plain, table
from loadgen.reporters.files import Outputs
from loadgen.reporters.live import LiveView
from loadgen.result import Level, Run, Window
from loadgen.runner import Observer, Rows


class _Observer:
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

    def window_ended(self, run: Run, number: int, window: Window) -> None:
        """Windows are not shown."""

    def level_ended(self, run: Run, rows: Rows) -> None:
        """Nor is a level by itself."""

    def warned(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            screen.complain("warning", message)


def conduct(given: Given, make: Callable[[Observer], Explainer | Bursts]) -> int:
    outputs = Outputs(None, False, [Path(path) for path in given.get("output", ())])
    outputs.check(keep=[Path(path) for path in given.get("input_data", ())])
    as_table, signals, errors = screen.wants_table(given.get("format")), _Signals(), []
    with ExitStack() as stack:
        live = stack.enter_context(LiveView(screen.console())) if as_table and sys.stdout.isatty() else None
        observer = _Observer(outputs, live)
        experiment = observer.experiment = make(observer)
        for warning in given.warnings:
            observer.warned(warning)
        try:
            uvloop.run(signals.run(experiment))  # type: ignore[arg-type]
        except LoadgenError as error:
            if experiment.run is None or not experiment.run.levels:
                raise
            errors.append(str(error))
    run = experiment.run
    if run is None or not run.levels:
        return 128 + signals.number
    run = replace(run, warnings=(*given.warnings, *run.warnings))
    for step in (partial(_show, as_table=as_table), partial(outputs.write, final=True)):
        try:
            step(run)
        except LoadgenError as error:
            errors.append(str(error))
    code, message = exits.judge(replace(run, error=run.error or next(iter(errors), None)))
    for each in dict.fromkeys(filter(None, (message, *errors))):
        screen.complain("error", each)
    return 128 + signals.number if signals.number else code


def _show(run: Run, as_table: bool) -> None:
    run = replace(run, warnings=(), error=None)  # Standard error has these.
    screen.draw(table.render(run)) if as_table else screen.show(plain.report(run))
