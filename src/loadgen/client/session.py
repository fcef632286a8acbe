"""A client's thread, and what lives on it: the control calls and the registry."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import uvloop

from loadgen.client.forms import Forms
from loadgen.client.loops import Loops
from loadgen.client.messages import GrpcMessages, HttpMessages
from loadgen.client.replies import Replies
from loadgen.client.settings import Settings
from loadgen.client.slices import Registry
from loadgen.client.slots import CLOSED, Pool, Slot
from loadgen.client.sockets import Sockets
from loadgen.client.waiting import result_of
from loadgen.errors import LoadgenError
from loadgen.targets.connection import address
from loadgen.targets.kserve.control import Control, describe_model, read_server_metadata

T = TypeVar("T")

_DRAIN_S = 5.0  # Triton can crash when a client leaves with requests in flight.

_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


def _disown() -> None:
    """A forked child would share its parent's connections and slices, and get the wrong replies."""
    for session in _sessions:
        session.model = None


os.register_at_fork(after_in_child=_disown)


@dataclass(frozen=True)
class Model:
    """What a call needs, once the server has described the model."""

    forms: Forms
    messages: GrpcMessages | HttpMessages
    replies: Replies


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model: Model | None = None
        self.pool = Pool(settings.max_in_flight)
        where = address(settings.connection, settings.endpoint)
        self.loops, self.sockets = Loops(settings, where), Sockets(settings, where)
        self._control: Control | None = None
        self._registry: Registry | None = None
        self._opening: Future[Model] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._lock = threading.RLock()
        self.closed = False
        self._stop = asyncio.Event()
        self._ended: Future[None] = Future()
        self._loop = uvloop.new_event_loop()
        self.thread = threading.Thread(target=self._work, name="loadgen.Client", daemon=True)
        self.thread.start()
        _sessions.add(self)

    # For callers.

    async def open(self, blocking: bool, deadline: float) -> Model:
        """After a failure, the next call tries again."""
        if not self.closed and not self.thread.is_alive():
            raise LoadgenError("this client was made before a fork. Make one in each process.")
        with self._lock:
            opening = self._opening
            if self.closed or opening is None or (opening.done() and opening.exception()):
                opening = self._opening = self._submit(self._open)
        return await result_of(opening, blocking, deadline)

    async def resize(self, slot: Slot, size: int, blocking: bool, deadline: float) -> None:
        slot.pending = self._submit(partial(self._resize, slot, size))
        try:
            await result_of(slot.pending, blocking, deadline)
        finally:
            if slot.pending.done():
                slot.pending = None

    async def close(self, blocking: bool) -> None:
        if not self.thread.is_alive():  # In a forked child, all of it is the parent's.
            return
        with self._lock:
            if not self.closed:
                self.closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        if threading.current_thread() is not self.thread:  # The collector may call from there.
            with suppress(TimeoutError):
                await result_of(self._ended, blocking, monotonic() + 3 * _DRAIN_S)

    def _submit(self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        async def guarded() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._tasks.add(task)
            try:
                return await work()
            except LoadgenError as error:
                raise self.settings.error(error) from None
            except asyncio.CancelledError:
                raise LoadgenError(CLOSED.message) from None
            finally:
                self._tasks.discard(task)

        with self._lock:
            if self.closed:
                raise LoadgenError(CLOSED.message)
            return asyncio.run_coroutine_threadsafe(guarded(), self._loop)

    # On the thread.

    def _work(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._serve())
        finally:
            self._ended.set_result(None)

    async def _open(self) -> Model:
        settings = self.settings
        control = self._control = self._control or Control(settings.connection, settings.endpoint)
        if settings.memory is not None:
            self._registry = Registry(settings, settings.memory, control)
        server = await read_server_metadata(control)
        signature = (await describe_model(control, settings.model, settings.version)).signature
        if signature.decoupled:
            raise LoadgenError(f"model '{settings.model}' is decoupled, and Client takes one response to a request.")
        if self._registry is not None:
            await self._registry.open()
        messages: GrpcMessages | HttpMessages
        if settings.grpc:
            messages = GrpcMessages(settings)
        else:
            messages = HttpMessages(settings, "binary_tensor_data" in (server.get("extensions") or ()))
        device = self._registry.device if self._registry else None
        self.model = Model(Forms(signature, settings, device), messages, Replies(settings.grpc, device))
        return self.model

    async def _resize(self, slot: Slot, size: int) -> None:
        assert self._registry is not None
        old, slot.slice = slot.slice, None
        slot.slice = await self._registry.replace(old, size)

    async def _serve(self) -> None:
        await self._stop.wait()
        self.pool.close()
        slots = self.pool.slots
        deadline = self._loop.time() + _DRAIN_S
        while (self.model and self._tasks) or any(slot.busy for slot in slots):
            if self._loop.time() > deadline:
                break
            await asyncio.sleep(0.005)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.loops.close()
        self.sockets.close()
        for slot in slots:
            slot.slice = None
        if self._registry is not None:
            await self._registry.close()
        if self._control is not None:
            await self._control.close()
