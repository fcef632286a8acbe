"""What the senders of every service build on: a pool of sockets, with HTTP/1.1 slots or gRPC calls on top."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Generic, TypeVar

from loadgen.errors import CONNECTION, Failure
from loadgen.targets.base import Job, Sink
from loadgen.targets.connection import address, grpc_head, http_url
from loadgen.wire.framing import Buffer
from loadgen.wire.grpc import Call, Channel
from loadgen.wire.http1 import Head, Http1
from loadgen.wire.link import DialError, Link, LinkPool


class SocketSender:
    sink: Sink

    def __init__(self, job: Job) -> None:
        self.job = job
        self.reading = False
        self.wire = LinkPool(address(job.plan.connection, job.endpoint), job.plan.connection.timeout_s)

    def flush(self) -> None:
        self.wire.flush()

    def tallies(self) -> Counter[str]:
        wire = self.wire
        tallies = Counter(send_ns=wire.send_ns, recv_ns=wire.recv_ns)
        tallies.update(sent_bytes=wire.sent_bytes, received_bytes=wire.received_bytes)
        wire.send_ns = wire.recv_ns = wire.sent_bytes = wire.received_bytes = 0
        return tallies

    async def close(self) -> None:
        self.wire.close()


_DIALS_AT_ONCE = 64  # Far below any listen backlog.
_CROSSING_NS = 1_000_000_000  # A close that comes later than this did not cross the request on the way.


class HttpConnection:
    """A connection, dialed whenever it is needed. A subclass says what a reply means."""

    on_piece: Callable[[Buffer, int], None] | None = None
    _framing = Http1

    def __init__(self, wire: LinkPool) -> None:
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


class HttpSlot(HttpConnection):
    def __init__(self, sender: SocketSender, number: int) -> None:
        super().__init__(sender.wire)
        self._sender, self._number = sender, number

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._sender.sink.done(self._number, at_ns, failure)


class _Watched(Http1):
    heard_ns = 0

    def feed(self, data: memoryview, at_ns: int) -> None:
        self.heard_ns = at_ns
        super().feed(data, at_ns)


class ResendingSlot(HttpSlot):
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


S = TypeVar("S", bound=HttpSlot)


class HttpSender(SocketSender, Generic[S]):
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


C = TypeVar("C", bound=Call)


class GrpcSender(SocketSender, Generic[C]):
    """One reusable call for each slot. A subclass gives `new_call` and `send`."""

    def __init__(self, job: Job, path: str) -> None:
        super().__init__(job)
        transport = job.plan.transport
        headers = grpc_head(job.plan.connection, job.endpoint, path, transport.compression)
        self.channel = Channel(self.wire, headers, transport.connections)
        self.calls: list[C] = []

    def new_call(self, slot: int) -> C:
        raise NotImplementedError

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        self.sink = sink
        self.calls += [self.new_call(slot) for slot in range(len(self.calls), slots)]
        try:
            await self.channel.reserve(sum(call.link is None for call in self.calls[:busy]))
        except DialError as error:
            return error.failure
        return None

    def cancel(self, slot: int) -> None:
        self.calls[slot].cancel()
