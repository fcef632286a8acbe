"""Our own HTTP senders: one keep-alive connection for each slot. KServe's is here, and OpenAI's builds on the same."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic_ns
from typing import Generic, TypeVar

from loadgen.errors import CONNECTION, Failure
from loadgen.targets.base import Job, SequenceStep, Sink
from loadgen.targets.heads import http_url
from loadgen.targets.kserve.http_messages import Messages, decode, refusal
from loadgen.targets.wired import WiredSender
from loadgen.wire.framing import Buffer
from loadgen.wire.http1 import Head, Http1
from loadgen.wire.link import DialError, Link, Wire

_DIALS_AT_ONCE = 64  # Far below any listen backlog.
_CROSSING_NS = 1_000_000_000  # A close that comes later than this did not cross the request on the way.


class Line:
    """A connection, dialed whenever it is needed. A subclass says what a reply means."""

    on_piece: Callable[[Buffer, int], None] | None = None
    _framing = Http1

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._link: Link[Http1] | None = None
        self._dialing: asyncio.Task[None] | None = None

    async def connect(self) -> Link[Http1]:
        if self._link is None or self._link.framing.spent:
            self._link = await self._wire.dial(self._framing(self, self.on_piece))
        return self._link

    def write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        link = self._link
        if link is None or link.framing.spent:
            self._dialing = self._wire.in_background(self._connect_and_write(parts, size, keep))
        else:
            link.framing.request(parts, size, keep)
            self._wire.unflushed.add(link)

    async def _connect_and_write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        try:
            link = await self.connect()
        except DialError as error:
            self.on_failure(error.failure, monotonic_ns())
        else:
            link.framing.request(parts, size, keep)
            self._wire.unflushed.add(link)
        self._wire.flush()

    def cancel(self) -> None:
        if self._dialing is not None:
            self._dialing.cancel()
        if self._link is not None:
            self._link.framing.abandon()
            self._link.close()

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        raise NotImplementedError

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        raise NotImplementedError


class Slot(Line):
    def __init__(self, sender: WiredSender, number: int) -> None:
        super().__init__(sender.wire)
        self._sender, self._number = sender, number

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._sender.sink.done(self._number, at_ns, failure)


class _Watched(Http1):
    heard_ns = 0

    def feed(self, data: memoryview, at_ns: int) -> None:
        self.heard_ns = at_ns
        super().feed(data, at_ns)


class ResendingSlot(Slot):
    """llama-server closes a connection after each stream, though it promised to keep it (RFC 9112, section 9.3.1).

    So a request goes once more, on a new connection, when a used one closes at once with no byte of a reply.
    """

    _framing = _Watched

    def write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        self._request, self._written_ns = (parts, size, keep), monotonic_ns()
        self._used = self._link is not None and not self._link.framing.spent
        super().write(parts, size, keep)

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        framing = self._link and self._link.framing
        unanswered = self._used and isinstance(framing, _Watched) and 0 < framing.heard_ns <= self._written_ns
        if failure.cause == CONNECTION and unanswered and at_ns - self._written_ns < _CROSSING_NS:
            self.write(*self._request)
        else:
            super().on_failure(failure, at_ns)


S = TypeVar("S", bound=Slot)


class SlottedSender(WiredSender, Generic[S]):
    def __init__(self, job: Job, path: str, make_slot: Callable[[int], S]) -> None:
        super().__init__(job)
        self.url = http_url(job.endpoint, path)
        self._make_slot = make_slot
        self._slots: list[S] = []

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self.sink = sink
        self._slots += map(self._make_slot, range(len(self._slots), slots))
        try:
            for first in range(0, busy, _DIALS_AT_ONCE):
                await asyncio.gather(
                    *(slot.connect() for slot in self._slots[first : min(busy, first + _DIALS_AT_ONCE)])
                )
        except DialError as error:
            return error.failure
        return None

    def cancel(self, slot: int) -> None:
        self._slots[slot].cancel()


class _KServeSlot(Slot):
    _sender: "HttpSender"

    def __init__(self, sender: "HttpSender", number: int) -> None:
        super().__init__(sender, number)
        self.outputs = sender.messages.outputs(number)
        self.request = -1  # The one whose frame can be sent again as it is.
        self.parts: Sequence[Buffer] = ()
        self.size = 0
        self.keep = False

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._wire.recv_ns += at_ns - first_ns
        if head.status != 200:
            words = refusal(head.status, body.decode(errors="replace"), self._sender.url)
            self.on_failure(Failure(f"http_{head.status}", words), at_ns)
        elif self.keep:
            reply = partial(decode, body, head.headers.get(b"inference-header-content-length"))
            self._sender.sink.done(self._number, at_ns, reply)
        else:
            self._sender.sink.done(self._number, at_ns, None)


class HttpSender(SlottedSender[_KServeSlot]):
    def __init__(self, job: Job) -> None:
        self.messages = Messages(job)
        super().__init__(job, self.messages.path, partial(_KServeSlot, self))

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        state = self._slots[slot]
        if state.request != request:
            state.parts, state.size = self.messages.frame(request, state.outputs, step)
            state.request = request if step is None and not self.messages.varies else -1
        state.keep = keep = self.reading
        state.write(state.parts, state.size, keep)
