"""A slot is one request in flight, with a slice if there is shared memory.

A caller owns a slot from `take` to `give`. When it stops waiting, a request with no slice is cancelled. One with a
slice stays open, and keeps the slot, because only its reply says that the server has stopped writing.
"""

import threading
from collections import deque
from concurrent.futures import Future
from typing import Any

from loadgen.client.slices import Slice
from loadgen.client.waiting import result_of
from loadgen.errors import BAD_REPLY, CONNECTION, TIMEOUT, Failure
from loadgen.plan import Endpoint
from loadgen.targets.connection import http_url, refusal
from loadgen.wire.http1 import Head

Reply = tuple[bytes, bytes | None]  # The body, and over HTTP the header that gives the size of its JSON.
Outcome = Reply | Failure

CLOSED = Failure(CONNECTION, "the client is closed.")
GIVEN_UP = Failure(TIMEOUT, "the request was given up")
LATE_S = 60.0  # How long a reply that nobody waits for may keep its slot.

# After these the server may still be at work: the request was lost, or a proxy answered in its place.
_UNSURE = {CONNECTION, BAD_REPLY, TIMEOUT, "grpc_unavailable", "grpc_deadline_exceeded", "grpc_cancelled"}
_UNSURE |= {f"http_{status}" for status in (408, 502, 503, 504)}


def grpc_outcome(failure: Failure | None, message: bytes | None) -> Outcome:
    if failure is not None or message is None:
        return failure or Failure(BAD_REPLY, "the call ended with no reply")
    return message, None


def http_outcome(endpoint: Endpoint, head: Head, body: bytes) -> Outcome:
    if head.status == 200:
        return body, head.headers.get(b"inference-header-content-length")
    words = refusal(head.status, body.decode(errors="replace"), http_url(endpoint, endpoint.prefix))
    return Failure(f"http_{head.status}", words)


class Slot:
    def __init__(self) -> None:
        self.slice: Slice | None = None
        self.busy = False  # From the start of a request until `end`.
        self.pending: Future[Any] | None = None  # What may outlast the caller: a late reply, or a registration.

    def end(self, outcome: Outcome) -> None:
        if isinstance(outcome, Failure) and outcome.cause in _UNSURE and self.slice is not None:
            self.slice.spoiled = True
        self.busy = False


class Pool:
    """Slots are made as they are needed. The one that was used last is taken first, so that few are."""

    def __init__(self, most: int) -> None:
        self.closed = False
        self.slots: list[Slot] = []
        self._most = most
        self._free: list[Slot] = []
        self._queue: deque[Future[Slot]] = deque()
        self._lock = threading.RLock()  # The collector may end a dropped call, which gives, while this is held.

    async def take(self, blocking: bool, deadline: float) -> Slot:
        """Raises TimeoutError."""
        with self._lock:
            if self._free:
                return self._free.pop()
            if len(self.slots) < self._most or self.closed:
                self.slots.append(slot := Slot())
                return slot
            turn: Future[Slot] = Future()
            self._queue.append(turn)
        try:
            return await result_of(turn, blocking, deadline)
        except BaseException:
            if not turn.cancel():
                turn.add_done_callback(lambda _: self.give(turn.result()))
            raise

    def give(self, slot: Slot) -> None:
        if slot.pending is not None:
            pending, slot.pending = slot.pending, None
            pending.add_done_callback(lambda _: self.give(slot))
            return
        with self._lock:
            while self._queue:
                if (turn := self._queue.popleft()).set_running_or_notify_cancel():
                    break
            else:
                self._free.append(slot)
                return
        turn.set_result(slot)

    def close(self) -> None:
        """Whoever waits for a slot gets one, only to hear that the client is closed."""
        with self._lock:
            self.closed, turns, self._queue = True, self._queue, deque()
        for turn in turns:
            if turn.set_running_or_notify_cancel():
                turn.set_result(Slot())
