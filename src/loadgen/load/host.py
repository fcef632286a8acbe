"""Runs a worker for a pool in another process: calls go in one at a time, and plain values come out."""

import asyncio
import resource
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from loadgen.errors import LoadgenError
from loadgen.load.worker import Worker

Answer = tuple[str | None, Any]  # What went wrong, or else the value.


class Host:
    """Made on the loop that it serves."""

    def __init__(self) -> None:
        self.worker = Worker()
        self._turn = asyncio.Lock()
        self._faults: list[str] = []
        # An exception in a callback loses a request, so no figure after it can be trusted.
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._note(context.get("exception") or RuntimeError(context["message"]))
        )
        with suppress(ValueError, OSError):  # HTTP takes a descriptor for each request in flight.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    async def call(self, method: str, arguments: Sequence[object]) -> Answer:
        async with self._turn:
            value = None
            try:
                value = await getattr(self.worker, method)(*arguments)
            except Exception as error:
                self._note(error)
            faults, self._faults = self._faults, []
            return next(iter(faults), None), value

    def _note(self, error: BaseException) -> None:
        places = [f" in {frame.name}, line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
        ours = isinstance(error, LoadgenError)
        self._faults.append(str(error) if ours else f"a worker failed: {error!r}{''.join(places[-1:])}")
