"""A slot is room for one request in flight, with a slice of shared memory if the client uses any.

When a caller stops waiting, a request with no slice is cancelled. One with a slice stays open and keeps its slot,
because only its reply says that the server has stopped writing. After an interrupt, which may have cut the request
anywhere, the slot is free at once and its slice is retired.
"""

import asyncio
import threading
from collections import OrderedDict
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from loadgen.errors import BAD_REPLY, CONNECTION, TIMEOUT, Failure
from loadgen.memory.cuda import GpuArrays
from loadgen.memory.regions import Region
from loadgen.plan import Endpoint
from loadgen.targets.connection import http_url, refusal
from loadgen.wire.http1 import Head

T = TypeVar("T")
Reply = tuple[bytes, bytes | None]  # The body, and over HTTP the header that gives the size of its JSON.
Outcome = Reply | Failure

CLOSED = Failure(CONNECTION, "the client is closed.")
GIVEN_UP = Failure(TIMEOUT, "the request was given up")
LATE_REPLY_S = 60.0  # How long a reply that nobody waits for may keep its slot.

# After these failures the server may still be at work: the request was lost, or a proxy answered in its place.
_MAY_STILL_RUN = {CONNECTION, BAD_REPLY, TIMEOUT, "grpc_unavailable", "grpc_deadline_exceeded", "grpc_cancelled"}
_MAY_STILL_RUN |= {f"http_{status}" for status in (408, 502, 503, 504)}


def grpc_outcome(failure: Failure | None, message: bytes | None) -> Outcome:
    if failure is not None or message is None:
        return failure or Failure(BAD_REPLY, "the call ended with no reply")
    return message, None


def http_outcome(endpoint: Endpoint, head: Head, body: bytes) -> Outcome:
    if head.status == 200:
        return body, head.headers.get(b"inference-header-content-length")
    words = refusal(head.status, body.decode(errors="replace"), http_url(endpoint, endpoint.prefix))
    return Failure(f"http_{head.status}", words)


def resume(woken: "asyncio.Future[None]") -> None:
    if not woken.done():
        woken.set_result(None)


async def result_of(future: Future[T], blocking: bool, deadline: float) -> T:
    """Waits for another thread's result, without suspending if `blocking`. A timeout does not cancel the future."""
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


class Slice:
    """The shared memory of one slot: a region of its own, registered once and used for many requests."""

    def __init__(self, region: Region, gpu: GpuArrays | None) -> None:
        self.region, self.name, self.size = region, region.handle.name, region.handle.size
        self.retired = False  # The server may yet write to it, or no longer knows it. It is never used again.
        self.view = region.memory.view  # It keeps the memory mapped for a caller, even once the region is closed.
        self._gpu = gpu

    def write(self, offset: int, array: Any) -> None:
        """The data has arrived when this returns."""
        if self._gpu is None:
            self.view(offset, array.dtype, array.shape)[...] = array
        else:
            self._gpu.assign(self.view(offset, array.dtype, array.shape), array)

    def synchronize(self) -> None:
        """Waits for any GPU work that the caller has started on views of the slice."""
        if self._gpu is not None:
            self._gpu.synchronize()


class Slot:
    def __init__(self) -> None:
        self.holder: Claim | None = None
        self.slice: Slice | None = None
        self.busy = False  # From the start of a request until `end`.
        self.pending: Future[Any] | None = None  # What may outlast the caller: a late reply, or a registration.

    def end(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failure) and outcome.cause in _MAY_STILL_RUN and self.slice is not None:
            self.slice.retired = True
        self.busy = False


class Claim:
    """One caller's wait for a slot, and then its hold on it."""

    slot: Slot | None = None
    loop_thread: int | None = None  # The caller's thread, if an event loop is running there.


class SlotPool:
    """Admits `most` requests at a time, in order of arrival. The slot that was used last is taken first.

    A KeyboardInterrupt may leave any method half done. `Slot.holder` is therefore the record of who has a slot, and
    `abandon` rebuilds the rest from it.
    """

    def __init__(self, most: int) -> None:
        self.slots: list[Slot] = []
        self._most, self._closed = most, False
        self._free: list[Slot] = []
        self._waiting: OrderedDict[Claim, Future[Slot]] = OrderedDict()
        self._lock = threading.RLock()  # The garbage collector may abandon a dropped call while this is held.

    async def take(self, claim: Claim, blocking: bool, deadline: float) -> Slot:
        """Raises TimeoutError. The caller ends its claim with `release`, or after any exception with `abandon`."""
        if not blocking or asyncio._get_running_loop() is not None:
            claim.loop_thread = threading.get_ident()
        with self._lock:
            if self._has_room() or (blocking and self._blocks_a_claim()):
                return self._assign(claim)
            turn = self._waiting[claim] = Future()
        return await result_of(turn, blocking, deadline)

    def _has_room(self) -> bool:
        return len(self.slots) - len(self._free) < self._most or self._closed

    def _blocks_a_claim(self) -> bool:
        """Whether a task of this thread holds or awaits a slot, which it could not release while the thread waits."""
        claims, thread = (*(slot.holder for slot in self.slots), *self._waiting), threading.get_ident()
        return any(claim is not None and claim.loop_thread == thread for claim in claims)

    def _assign(self, claim: Claim) -> Slot:
        while claim.slot is None:
            if not self._free:
                self.slots.append(Slot())
                self._free.append(self.slots[-1])
            if (slot := self._free.pop()).holder is None:
                slot.holder, claim.slot = claim, slot
        return claim.slot

    def _admit(self) -> None:
        while self._waiting:
            claim, turn = next(iter(self._waiting.items()))
            if claim.slot is None and not self._has_room():
                break
            if not turn.done():
                turn.set_result(self._assign(claim))
            self._waiting.pop(claim, None)

    def release(self, claim: Claim) -> None:
        """Frees the claim's slot, as soon as nothing is pending on it. Releasing twice is harmless."""
        with self._lock:
            if (slot := claim.slot) is None:
                return
            if slot.pending is not None and not slot.pending.done():
                slot.pending.add_done_callback(lambda _: self.release(claim))
                return
            if slot.busy:
                slot.end(GIVEN_UP)
            slot.pending = slot.holder = claim.slot = None
            self._free.append(slot)
            if self._waiting:
                self._admit()

    def abandon(self, claim: Claim) -> None:
        """Ends a claim, wherever an exception left it."""
        with self._lock:
            self._waiting.pop(claim, None)
            self._free = [slot for slot in reversed(self.slots) if slot.holder is None]
            self.release(claim)
            self._admit()

    def close(self) -> None:
        """Admits every caller that waits, so that it hears that the client is closed."""
        with self._lock:
            self._closed = True
            self._admit()
