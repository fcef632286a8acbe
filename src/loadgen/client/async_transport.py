"""Carries the requests of tasks. Each loop has its own connections: one gRPC channel, or HTTP's one for each slot."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from loadgen.client.settings import Settings
from loadgen.client.slots import CLOSED, GIVEN_UP, LATE_REPLY_S, Outcome, Slot, grpc_outcome, http_outcome, resume
from loadgen.errors import Failure
from loadgen.plan import Endpoint
from loadgen.targets.connection import grpc_head
from loadgen.targets.kserve.grpc import SERVICE
from loadgen.targets.senders import HttpConnection
from loadgen.wire.grpc import Call, Channel
from loadgen.wire.http1 import Head
from loadgen.wire.link import Address, LinkPool

_SLOW_TO_COPY_BYTES = 256 << 10  # A larger request leaves at once, so that the server works while the next is copied.


class GrpcCall(Call):
    """Unary calls, one at a time. `done` hears how each ended."""

    def __init__(self, channel: Channel, done: Callable[[Outcome], None]) -> None:
        super().__init__(channel)
        self.keep, self._done = True, done
        self._reply: bytes | None = None

    def request(self, parts: Sequence[bytes], size: int) -> None:
        self._reply = None
        self.start(parts, size, True)

    def on_message(self, message: bytes, at_ns: int) -> None:
        self._reply = message

    def on_status(self, failure: Failure | None, at_ns: int) -> None:
        reply, self._reply, self.link = self._reply, None, None
        self._done(grpc_outcome(failure, reply))


class _HttpCall(HttpConnection):
    def __init__(self, pool: LinkPool, endpoint: Endpoint, done: Callable[[Outcome], None]) -> None:
        super().__init__(pool)
        self._endpoint, self._done = endpoint, done

    def request(self, parts: Sequence[bytes], size: int) -> None:
        self.write(parts, size, True)
        self._pool.flush()

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._done(http_outcome(self._endpoint, head, body))

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._done(failure)


class _Exchange:
    """One slot's requests on one loop, one at a time."""

    def __init__(self, connections: "_LoopConnections", slot: Slot) -> None:
        self._connections, self._slot = connections, slot
        self._call: GrpcCall | _HttpCall
        if connections.settings.grpc:
            self._call = GrpcCall(connections.channel, self._done)
        else:
            self._call = _HttpCall(connections.pool, connections.settings.endpoint, self._done)
        self._outcome: Outcome | None = None
        self._deadline = 0.0
        self._woken: asyncio.Future[None] | None = None  # Set while a request is open.
        self._late: tuple[Future[None], asyncio.TimerHandle] | None = None

    async def run(self, parts: Sequence[bytes], deadline: float) -> Outcome:
        connections = self._connections
        self._outcome, self._deadline = None, deadline
        self._woken = woken = connections.loop.create_future()
        connections.in_flight += 1
        try:
            self._call.request(parts, sum(map(len, parts)))
            connections.flush(self._slot.slice is not None and self._slot.slice.size > _SLOW_TO_COPY_BYTES)
            if deadline < connections.alarm_at:
                connections.set_alarm(deadline)
            await woken
            outcome, self._outcome = self._outcome, None
            if outcome is None:
                raise TimeoutError
            return outcome
        finally:
            if self._woken is not None:
                self._abandon()

    def check_deadline(self, now: float) -> float:
        """Wakes the caller if its time is up. Returns the deadline that is still to come, if any."""
        if self._woken is not None and not self._woken.done():
            if self._deadline > now:
                return self._deadline
            resume(self._woken)
        return math.inf

    def _abandon(self) -> None:
        """Ends a request whose caller has left, or keeps it open while the server may write to its slice."""
        if self._slot.slice is None or self._connections.loop.is_closed():
            self.fail(GIVEN_UP)
        else:
            self._late = Future(), self._connections.loop.call_later(LATE_REPLY_S, self.fail, GIVEN_UP)
            self._slot.pending = self._late[0]

    def fail(self, failure: Failure) -> None:
        if self._woken is not None:
            with suppress(RuntimeError):  # The loop was closed with the request open.
                self._call.cancel()
                self._connections.pool.flush()
            self._done(failure)

    def _done(self, outcome: Outcome) -> None:
        woken, late, self._woken, self._late = self._woken, self._late, None, None
        self._connections.in_flight -= 1
        self._slot.end(outcome)
        if late is not None:
            late[1].cancel()
            late[0].set_result(None)
        elif woken is not None and not self._connections.loop.is_closed():
            self._outcome = outcome
            resume(woken)


class _LoopConnections:
    """The connections of one event loop, and the timer of its requests."""

    def __init__(self, settings: Settings, address: Address) -> None:
        self.settings, self.loop = settings, asyncio.get_running_loop()
        self.pool = LinkPool(address, settings.connection.timeout_s)
        self.channel = Channel(self.pool, grpc_head(settings.connection, settings.endpoint, f"{SERVICE}/ModelInfer"))
        self.exchanges: dict[Slot, _Exchange] = {}
        self.in_flight = 0
        self.closed = self._flushing = False
        self.alarm_at = math.inf  # One timer serves all requests, which is cheaper than one for each.
        self._alarm: asyncio.TimerHandle | None = None
        self.until_loop_ends = self._close_with_loop()

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """A loop that ends closes its open generators, which is the only notice that it gives."""
        try:
            yield
        finally:
            self.close()

    def set_alarm(self, at: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self.alarm_at = at
        self._alarm = self.loop.call_later(at - monotonic(), self._check_deadlines) if at < math.inf else None

    def _check_deadlines(self) -> None:
        now = monotonic()
        self.set_alarm(min((exchange.check_deadline(now) for exchange in self.exchanges.values()), default=math.inf))

    def flush(self, now: bool) -> None:
        """Among several requests, those that start in one turn of the loop are written together."""
        if now or self.in_flight == 1:
            self.pool.flush()
        elif self.pool.unflushed and not self._flushing:
            self._flushing = True
            self.loop.call_soon(self._flush_gathered)

    def _flush_gathered(self) -> None:
        self._flushing = False
        self.pool.flush()

    def close(self) -> None:
        self.closed = True
        self.set_alarm(math.inf)
        for exchange in self.exchanges.values():
            exchange.fail(CLOSED)
        self.exchanges.clear()
        with suppress(RuntimeError):
            self.pool.close()

    def close_from_any_thread(self) -> None:
        def close() -> None:
            with suppress(StopIteration, RuntimeError):
                self.until_loop_ends.aclose().send(None)

        try:
            self.loop.call_soon_threadsafe(close)
        except RuntimeError:
            close()


class AsyncTransport:
    def __init__(self, settings: Settings, address: Address) -> None:
        self._settings, self._address = settings, address
        self._by_loop: dict[asyncio.AbstractEventLoop, _LoopConnections] = {}

    async def exchange(self, slot: Slot, parts: Sequence[bytes], deadline: float) -> Outcome:
        """Sends a request on the running loop's connections. Raises TimeoutError."""
        connections = self._by_loop.get(asyncio.get_running_loop())
        if connections is None or connections.closed:
            self.close(only_ended=True)
            connections = self._by_loop[asyncio.get_running_loop()] = _LoopConnections(self._settings, self._address)
            await anext(connections.until_loop_ends)
        if (exchange := connections.exchanges.get(slot)) is None:
            exchange = connections.exchanges[slot] = _Exchange(connections, slot)
        return await exchange.run(parts, deadline)

    def close(self, only_ended: bool = False) -> None:
        """Closes the connections of every loop, or with `only_ended` of those loops that are closed."""
        for loop in list(self._by_loop):
            if (loop.is_closed() or not only_ended) and (connections := self._by_loop.pop(loop, None)):
                connections.close_from_any_thread()
