"""What the senders of every service build on: a pool of sockets, with HTTP/1.1 slots or gRPC calls on top."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Generic, TypeVar

from loadgen.errors import CONNECTION, Failure
from loadgen.secrecy import url_without_secrets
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
        self.pool = LinkPool(address(job.plan.connection, job.endpoint), job.plan.connection.timeout_s)

    def flush(self) -> None:
        self.pool.flush()

    def tallies(self) -> Counter[str]:
        pool = self.pool
        tallies = Counter(send_ns=pool.send_ns, recv_ns=pool.recv_ns)
        tallies.update(sent_bytes=pool.sent_bytes, received_bytes=pool.received_bytes)
        pool.send_ns = pool.recv_ns = pool.sent_bytes = pool.received_bytes = 0
        return tallies

    async def close(self) -> None:
        self.pool.close()


_DIALS_AT_ONCE = 64  # Far below any listen backlog.
_KEEP_ALIVE_TRIAL_S = 0.25


class HttpConnection:
    """A connection, dialed whenever it is needed. A subclass says what a reply means."""

    on_piece: Callable[[Buffer, int], None] | None = None

    def __init__(self, pool: LinkPool) -> None:
        self._pool = pool
        self._link: Link[Http1] | None = None
        self._dialing: asyncio.Task[None] | None = None

    async def connect(self) -> Link[Http1]:
        if self._link is None or self._link.framing.spent:
            self._link = await self._pool.dial(Http1(self, self.on_piece))
        return self._link

    def write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        link = self._link
        if link is None or link.framing.spent:
            self._dialing = self._pool.in_background(self._connect_and_write(parts, size, keep))
        else:
            link.framing.request(parts, size, keep)
            self._pool.unflushed.add(link)

    async def _connect_and_write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        try:
            link = await self.connect()
        except DialError as error:
            self.on_failure(error.failure, monotonic_ns())
        else:
            link.framing.request(parts, size, keep)
            self._pool.unflushed.add(link)
        self._pool.flush()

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
        super().__init__(sender.pool)
        self._sender, self._number = sender, number

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._sender.sink.done(self._number, at_ns, failure)


class KeepAliveTrial:
    """Finds out whether a server really keeps its connections, by leaving one idle for a moment after a success.

    llama-server closes a connection after each stream without saying so. A request written to it meanwhile is lost,
    and looks just like one that the server has read and dropped, which must count as a failure.
    """

    def __init__(self, pool: LinkPool) -> None:
        self.passed = False
        self._pool = pool
        self._running = False

    def retire(self, link: Link[Http1]) -> None:
        """Takes a used connection that cannot be trusted with another request yet."""
        if self._running or link.framing.status != 200:
            link.close()
        else:
            self._running = True
            self._pool.in_background(self._watch(link))

    async def _watch(self, link: Link[Http1]) -> None:
        await asyncio.sleep(_KEEP_ALIVE_TRIAL_S)
        self.passed, self._running = not link.framing.spent, False
        link.close()


class KeepAliveSlot(HttpSlot):
    """A slot that tells an idle connection's end from a dropped request.

    A request goes again only if the server had closed the idle connection before any of it arrived (RFC 9112, section
    9.3.1). Connections are reused only once the server has passed the trial.
    """

    def __init__(self, sender: SocketSender, number: int, trial: KeepAliveTrial) -> None:
        super().__init__(sender, number)
        self._trial = trial

    def write(self, parts: Sequence[Buffer], size: int, keep: bool) -> None:
        link = self._link if self._link and not self._link.framing.spent else None
        if link is not None and link.framing.status and not self._trial.passed:
            self._trial.retire(link)
            self._link = link = None
        self._request, self._idle_link = (parts, size, keep), link
        super().write(parts, size, keep)

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        link = self._idle_link
        if failure.cause == CONNECTION and link is not None:
            if link.undelivered_bytes >= self._request[1]:
                self.write(*self._request)
                return
            self._trial.passed = False  # A server that was slow to close may have passed by mistake.
        super().on_failure(failure, at_ns)


S = TypeVar("S", bound=HttpSlot)


class HttpSender(SocketSender, Generic[S]):
    def __init__(self, job: Job, path: str, make_slot: Callable[[int], S]) -> None:
        super().__init__(job)
        self.url = http_url(job.endpoint, url_without_secrets(path))  # For messages.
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
        self.channel = Channel(self.pool, headers, transport.connections)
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
