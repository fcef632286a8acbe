"""Sees a run through on the command line: answers signals, and whatever ends it, reports and gives the exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Protocol

import uvloop

from loadgen.cli import exits, screen
from loadgen.errors import LoadgenError
from loadgen.reports.files import Outputs
from loadgen.result import Run


class Work(Protocol):
    @property
    def run(self) -> Run | None: ...

    async def measure(self) -> None: ...


class _Signals:
    """The first signal cancels the run, which drains and cleans up. A second one leaves at once."""

    def __init__(self) -> None:
        self.number = 0

    async def run(self, work: Work) -> None:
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
            await work.measure()


def conduct(work: Work, stack: ExitStack, show: Callable[[Run], None], outputs: Outputs) -> int:
    """The stack is closed before the report is shown. An error before the first level is raised, and writes nothing."""
    signals, errors = _Signals(), []
    try:
        with stack:
            uvloop.run(signals.run(work))
    except LoadgenError as error:
        if work.run is None or not work.run.levels:
            raise
        errors.append(str(error))
    if work.run is None or not work.run.levels:
        return 128 + signals.number
    run = replace(work.run, error=work.run.error or next(iter(errors), None))
    for step in (show, partial(outputs.write, final=True)):
        try:
            step(run)
        except LoadgenError as error:
            errors.append(str(error))
    code, message = exits.judge(replace(run, error=run.error or next(iter(errors), None)))
    for each in dict.fromkeys(filter(None, (message, *errors))):
        screen.complain("error", each)
    return 128 + signals.number if signals.number else code
