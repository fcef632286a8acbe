"""What the manager knows of its workers, wherever they run: in processes, on Ray, or in this very process."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, Protocol

from loadgen.errors import LoadgenError
from loadgen.load.worker import Worker


class WorkerLostError(LoadgenError):
    pass


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    async def room(self) -> range:
        """From the number of workers to start with, to the most that have a core each. Called first."""

    async def grow(self, size: int) -> None:
        """A new worker needs a call of `open`, and so do the others, whose shares have changed."""

    async def call_each(self, method: str, arguments: Sequence[Sequence[object]]) -> list[Any]:
        """Calls a method of `Worker` in all at once. Raises LoadgenError, or WorkerLostError."""

    async def close(self) -> None: ...


async def call_all(pool: Pool, method: str, *arguments: object) -> list[Any]:
    return await pool.call_each(method, [arguments] * pool.size)


async def all_answers(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Waits for every call before it raises the first error, so that none is left unanswered."""
    answers = await asyncio.gather(*calls, return_exceptions=True)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise answer
    return answers


class LocalPool:
    """One worker on the manager's own loop, for a server that lives in this process."""

    size = 1

    def __init__(self) -> None:
        self._worker = Worker()

    async def room(self) -> range:
        return range(1, 2)

    async def grow(self, size: int) -> None:
        """It has its one worker."""

    async def call_each(self, method: str, arguments: Sequence[Sequence[object]]) -> list[Any]:
        return [await getattr(self._worker, method)(*arguments[0])]

    async def close(self) -> None:
        await self._worker.close()
