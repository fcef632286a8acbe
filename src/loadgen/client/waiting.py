"""Whatever a caller does is written once, as a coroutine. When `blocking`, it never suspends and needs no loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")


def complete(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call was suspended")


def resume(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


async def result_of(future: Future[T], blocking: bool, deadline: float) -> T:
    """Raises TimeoutError. Leaving early does not cancel the future."""
    if blocking or future.done():
        return future.result(max(0, deadline - monotonic()))
    woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The task is gone with its loop.
            woken.get_loop().call_soon_threadsafe(resume, woken)

    future.add_done_callback(wake)
    timer = woken.get_loop().call_later(deadline - monotonic(), resume, woken)
    try:
        await woken
    finally:
        timer.cancel()
    return future.result(0)
