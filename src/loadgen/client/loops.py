"""Carries the requests of tasks. Each loop has its own connections: one gRPC channel, or HTTP's one for each slot."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from loadgen.client.settings import Settings
from loadgen.client.slots import CLOSED, GIVEN_UP, LATE_S, Outcome, Slot, grpc_outcome, http_outcome
from loadgen.client.waiting import resume
from loadgen.errors import Failure
from loadgen.plan import Endpoint
from loadgen.targets.connection import grpc_head
from loadgen.targets.senders import HttpConnection
from loadgen.wire.grpc import Call, Channel
from loadgen.wire.http1 import Head
from loadgen.wire.link import Address, LinkPool

_SLOW_TO_COPY_BYTES = 256 << 10  # Such a request leaves at once, so that the server works while the next is copied.


class _GrpcLine(Call):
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


class _HttpLine(HttpConnection):
    def __init__(self, wire: LinkPool, endpoint: Endpoint, done: Callable[[Outcome], None]) -> None:
        super().__init__(wire)
        self._endpoint, self._done = endpoint, done

    def request(self, parts: Sequence[bytes], size: int) -> None:
        self.write(parts, size, True)
        self._wire.flush()

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._done(http_outcome(self._endpoint, head, body))

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._done(failure)


class _Exchange:
    """One slot's requests on one loop, one at a time."""

    def __init__(self, home: "_Home", slot: Slot) -> None:
        self._home, self._slot = home, slot
        self._line: _GrpcLine | _HttpLine
        if home.settings.grpc:
            self._line = _GrpcLine(home.channel, self._done)
        else:
            self._line = _HttpLine(home.wire, home.settings.endpoint, self._done)
        self._outcome: Outcome | None = None
        self._deadline = 0.0
        self._woken: asyncio.Future[None] | None = None  # Set while a request is open.
        self._late: tuple[Future[None], asyncio.TimerHandle] | None = None

    async def run(self, parts: Sequence[bytes], deadline: float) -> Outcome:
        home = self._home
        self._outcome, self._deadline = None, deadline
        self._woken = woken = home.loop.create_future()
        home.in_flight += 1
        try:
            self._line.request(parts, sum(map(len, parts)))
            home.flush(self._slot.slice is not None and self._slot.slice.size > _SLOW_TO_COPY_BYTES)
            if deadline < home.alarm_at:
                home.set_alarm(deadline)
            await woken
            outcome, self._outcome = self._outcome, None
            if outcome is None:
                raise TimeoutError
            return outcome
        finally:
            if self._woken is not None:
                self._abandon()

    def check_time(self, now: float) -> float:
        """Wakes a caller whose time is up. Returns when to look again."""
        if self._woken is not None and not self._woken.done():
            if self._deadline > now:
                return self._deadline
            resume(self._woken)
        return math.inf

    def _abandon(self) -> None:
        if self._slot.slice is None or self._home.loop.is_closed():
            self.cut(GIVEN_UP)
        else:
            self._late = Future(), self._home.loop.call_later(LATE_S, self.cut, GIVEN_UP)
            self._slot.pending = self._late[0]

    def cut(self, failure: Failure) -> None:
        if self._woken is not None:
            with suppress(RuntimeError):  # The loop was closed with the request open.
                self._line.cancel()
                self._home.wire.flush()
            self._done(failure)

    def _done(self, outcome: Outcome) -> None:
        woken, late, self._woken, self._late = self._woken, self._late, None, None
        self._home.in_flight -= 1
        self._slot.end(outcome)
        if late is not None:
            late[1].cancel()
            late[0].set_result(None)
        elif woken is not None and not self._home.loop.is_closed():
            self._outcome = outcome
            resume(woken)


class _Home:
    def __init__(self, settings: Settings, address: Address) -> None:
        self.settings, self.loop = settings, asyncio.get_running_loop()
        self.wire = LinkPool(address, settings.connection.timeout_s)
        self.channel = Channel(self.wire, grpc_head(settings.connection, settings.endpoint))
        self.exchanges: dict[Slot, _Exchange] = {}
        self.in_flight = 0
        self.closed = self._flushing = False
        self.alarm_at = math.inf  # One timer serves all requests, which is cheaper than one for each.
        self._alarm: asyncio.TimerHandle | None = None
        self.watch = self._watch()

    async def _watch(self) -> AsyncGenerator[None, None]:
        """A loop that ends closes its open generators, which is the only notice that it gives."""
        try:
            yield
        finally:
            self.close()

    def set_alarm(self, at: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self.alarm_at = at
        self._alarm = self.loop.call_later(at - monotonic(), self._ring) if at < math.inf else None

    def _ring(self) -> None:
        now = monotonic()
        self.set_alarm(min((exchange.check_time(now) for exchange in self.exchanges.values()), default=math.inf))

    def flush(self, now: bool) -> None:
        """Among several requests, those that start in one turn of the loop are written together."""
        if now or self.in_flight == 1:
            self.wire.flush()
        elif self.wire.unflushed and not self._flushing:
            self._flushing = True
            self.loop.call_soon(self._flush_gathered)

    def _flush_gathered(self) -> None:
        self._flushing = False
        self.wire.flush()

    def close(self) -> None:
        self.closed = True
        self.set_alarm(math.inf)
        for exchange in self.exchanges.values():
            exchange.cut(CLOSED)
        self.exchanges.clear()
        with suppress(RuntimeError):
            self.wire.close()

    def leave(self) -> None:
        """Closes from any thread."""

        def close() -> None:
            with suppress(StopIteration, RuntimeError):
                self.watch.aclose().send(None)

        try:
            self.loop.call_soon_threadsafe(close)
        except RuntimeError:
            close()


class Loops:
    def __init__(self, settings: Settings, address: Address) -> None:
        self._settings, self._address = settings, address
        self._homes: dict[asyncio.AbstractEventLoop, _Home] = {}

    async def exchange(self, slot: Slot, parts: Sequence[bytes], deadline: float) -> Outcome:
        """Raises TimeoutError."""
        home = self._homes.get(asyncio.get_running_loop())
        if home is None or home.closed:
            self.close(only_ended=True)
            home = self._homes[asyncio.get_running_loop()] = _Home(self._settings, self._address)
            await anext(home.watch)
        exchange = home.exchanges.get(slot) or home.exchanges.setdefault(slot, _Exchange(home, slot))
        return await exchange.run(parts, deadline)

    def close(self, only_ended: bool = False) -> None:
        for loop in list(self._homes):
            if (loop.is_closed() or not only_ended) and (home := self._homes.pop(loop, None)):
                home.leave()
