"""`loadgen.run`: the measuring command as a function."""

import asyncio
import os
import threading
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import uvloop

from loadgen.cli import exits
from loadgen.cli.given import Given
from loadgen.cli.planning import make_plans
from loadgen.cli.profiles import read_flags
from loadgen.errors import LoadgenError
from loadgen.reporters.files import Outputs
from loadgen.reporters.profile_export import ProfileExport
from loadgen.reporters.result_file import load_run
from loadgen.result import Level, Run, Window
from loadgen.runner import Rows, Runner


def run(model: str | None = None, **flags: object) -> Run:
    """Measures a model, and blocks until it is done. It prints nothing.

    Keywords are the command line's flags: `concurrency_range="1:8"`, `streaming=True`, and a list for one that is
    repeated. None leaves a flag out. The model may come from `profile=` instead.

    Raises LoadgenError where the command would exit with 3 or 99. A gate that fails is no error: see `Run.checks`
    and `Run.comparison`.
    """
    given = _given({"model": model, **flags})
    given.idle("in loadgen.run, which prints nothing", "format", "verbose")
    plans, together = make_plans(given)
    if "csv" not in given:
        given.idle("without -f", "verbose_csv")
    csv_path = Path(given["csv"]) if "csv" in given else None
    outputs = Outputs(csv_path, "verbose_csv" in given, [Path(path) for path in given.get("output", ())])
    read = [*given.get("input_data", ()), given.get("baseline"), given.get("request_intervals")]
    outputs.check(keep=[Path(path) for path in read if path])
    baseline = (given["baseline"], load_run(Path(given["baseline"]))) if "baseline" in given else None
    export_path = Path(given["profile_export_file"]) if "profile_export_file" in given else None
    with ExitStack() as stack:
        export = stack.enter_context(closing(ProfileExport(export_path))) if export_path else None
        folder = export_path.parent if export_path else None
        runner = Runner(plans, _Writer(outputs, export), baseline, folder, together, given.arguments())
        for warning in given.warnings:
            runner.warn(warning, warning)
        try:
            _measure(runner)
        finally:
            if runner.run is not None and runner.run.levels:
                outputs.write(runner.run, final=True)
    assert runner.run is not None
    code, message = exits.judge(runner.run)
    if code in (exits.NOTHING_COMPLETED, exits.ERROR):
        raise LoadgenError(message or "no request completed.")
    return runner.run


def _given(flags: dict[str, object]) -> Given:
    table = {key: _plain(value) for key, value in flags.items() if value is not None}
    profile = {"profile": str(table.pop("profile"))} if "profile" in table else {}
    return Given(read_flags(table, "loadgen.run", Path()) | profile)


def _plain(value: object) -> object:
    """As a profile would hold it."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _measure(runner: Runner) -> None:
    """On a thread of its own, which needs no signal handler and leaves any loop of the caller's alone."""
    ended: Future[None] = Future()
    stop: Future[None] = Future()

    async def measure() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(runner.measure())

        def cancel(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(task.cancel)

        stop.add_done_callback(cancel)
        await task

    def work() -> None:
        try:
            uvloop.run(measure())
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    threading.Thread(target=work, name="loadgen.run", daemon=True).start()
    try:
        ended.exception()
    except BaseException:  # Such as KeyboardInterrupt. The run drains and cleans up, unless a second one comes.
        stop.set_result(None)
        ended.exception()
        raise
    ended.result()


class _Writer:
    """Watches a run only to write its files as levels end."""

    def __init__(self, outputs: Outputs, export: ProfileExport | None) -> None:
        self._outputs, self._export = outputs, export

    def level_ended(self, run: Run, rows: Rows) -> None:
        try:
            if self._export is not None:
                self._export.add(run, rows)
        finally:
            self._outputs.write(run)

    def began(self, run: Run) -> None: ...

    def level_began(self, run: Run, level: Level, reported: bool) -> None: ...

    def ticked(self, latest: Window, errors: int, state: str) -> None: ...

    def window_ended(self, run: Run, number: int, window: Window) -> None: ...

    def warned(self, message: str) -> None: ...
