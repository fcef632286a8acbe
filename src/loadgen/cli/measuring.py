"""Runs a plan from the command line: shows progress, writes files as levels end, and answers signals."""

import asyncio
import os
import signal
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType

import uvloop

from loadgen.cli import exits, screen
from loadgen.cli.given import Given
from loadgen.cli.planning import make_plans
from loadgen.errors import LoadgenError
from loadgen.reporters import plain, table
from loadgen.reporters.files import Outputs
from loadgen.reporters.live import LiveView
from loadgen.reporters.profile_export import ProfileExport
from loadgen.reporters.result_file import load_run
from loadgen.result import Level, Run, Window
from loadgen.runner import Rows, Runner


class _Observer:
    """perf_analyzer's text as the run goes, or a live view on a terminal."""

    def __init__(self, given: Given, outputs: Outputs, export: ProfileExport | None, stack: ExitStack) -> None:
        self._outputs, self._export, self._stack = outputs, export, stack
        self._plain, self._verbose = not screen.wants_table(given.get("format")), "verbose" in given
        self._live: LiveView | None = None

    def began(self, run: Run) -> None:
        if self._plain:
            screen.show(plain.header(run))
        elif sys.stdout.isatty():
            self._live = self._stack.enter_context(LiveView(screen.console()))

    def level_began(self, run: Run, level: Level, reported: bool) -> None:
        if self._live is not None:
            self._live.begin(run, level.label if reported else f"a first guess, {level.label}")
        elif self._plain and reported:
            screen.show(plain.level_heading(run, level.concurrency, level.rate, level.variant))

    def ticked(self, latest: Window, errors: int, state: str) -> None:
        if self._live is not None:
            self._live.update(latest.start_s, latest.throughput, latest.latency_us.get("mean"), errors, state)

    def window_ended(self, run: Run, number: int, window: Window) -> None:
        if self._plain and self._verbose:
            screen.show(plain.window_line(run, number, window))

    def level_ended(self, run: Run, rows: Rows) -> None:
        level = run.levels[-1]
        with ExitStack() as after:  # Each is tried, whichever of the others fails.
            after.callback(self._outputs.write, run)
            if self._export is not None:
                after.callback(self._export.add, run, rows)
            if not run.plan.measurement.rule.endswith("_windows"):
                for number, window in enumerate(level.windows, 1):
                    self.window_ended(run, number, window)
            if self._plain:
                screen.show(plain.level_report(run, level, self._verbose))

    def warned(self, message: str) -> None:
        screen.complain("warning", message)

    def ended(self, run: Run) -> None:
        if self._plain:
            screen.show(plain.summary(run))
        else:
            screen.draw(table.render(run, problems=False))


class _Signals:
    """The first signal cancels the run, which drains and cleans up. A second one leaves at once."""

    def __init__(self) -> None:
        self.number = 0

    async def run(self, runner: Runner) -> None:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def handle(number: int, _: FrameType | None) -> None:
            if self.number:
                if sys.stdout.isatty():
                    os.write(1, b"\x1b[?25h\n")  # The live view hides the cursor.
                os._exit(128 + number)
            self.number = number
            if not loop.is_closed():
                loop.call_soon_threadsafe(task.cancel)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handle)
        with suppress(asyncio.CancelledError):
            await runner.measure()


def measure(given: Given) -> int:
    plans, together = make_plans(given)
    if "csv" not in given:
        given.idle("without -f", "verbose_csv")
    csv_path = Path(given["csv"]) if "csv" in given else None
    outputs = Outputs(csv_path, "verbose_csv" in given, [Path(path) for path in given.get("output", ())])
    read = [*given.get("input_data", ()), given.get("baseline"), given.get("request_intervals")]
    outputs.check(keep=[Path(path) for path in read if path])
    baseline = (given["baseline"], load_run(Path(given["baseline"]))) if "baseline" in given else None
    export_path = Path(given["profile_export_file"]) if "profile_export_file" in given else None
    signals, stack, errors = _Signals(), ExitStack(), []
    export = stack.enter_context(closing(ProfileExport(export_path))) if export_path else None
    observer = _Observer(given, outputs, export, stack)
    runner = Runner(plans, observer, baseline, export_path.parent if export_path else None, together, given.arguments())
    try:
        with stack:
            for warning in given.warnings:
                runner.warn(warning, warning)
            uvloop.run(signals.run(runner))
    except LoadgenError as error:
        if runner.run is None or not runner.run.levels:
            raise
        errors.append(str(error))
    if runner.run is None or not runner.run.levels:
        return 128 + signals.number
    run = replace(runner.run, error=runner.run.error or next(iter(errors), None))
    for step in (observer.ended, lambda run: outputs.write(run, final=True)):
        try:
            step(run)
        except LoadgenError as error:
            errors.append(str(error))
    code, message = exits.judge(replace(run, error=run.error or next(iter(errors), None)))
    for each in dict.fromkeys(filter(None, (message, *errors))):
        screen.complain("error", each)
    return 128 + signals.number if signals.number else code
