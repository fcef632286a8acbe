"""gRPC calls to one address, over as many HTTP/2 connections as the peer's stream limit makes necessary."""

import asyncio
from collections.abc import Sequence
from time import monotonic_ns

from loadgen.errors import Failure
from loadgen.wire.framing import Buffer
from loadgen.wire.grpc import GrpcStream
from loadgen.wire.http2 import Http2
from loadgen.wire.link import REDIAL_PAUSE_S, DialError, Link, Wire

# Before each further try of a call that is refused. After the last, the refusal is its failure.
_RETRY_PAUSES_S = (0, 0.005, 0.02, 0.05, 0.1, 0.25, 0.5)


class Call(GrpcStream):
    """One call at a time, reusable. A call that the peer says it did not process starts again by itself."""

    __slots__ = ("_channel", "_parts", "_repeatable", "_retrying", "_size", "link", "one_message", "refusals", "wire")

    def __init__(self, channel: "Channel") -> None:
        super().__init__()
        self.wire = channel.wire
        self.peer = channel.wire.address.authority
        self.link: Link[Http2] | None = None  # Set while the call is open. A subclass clears it in on_status.
        self._channel = channel
        self._parts: Sequence[Buffer] = ()
        self._size = 0
        self.one_message = False  # The first message is also the last.
        self._repeatable = False
        self.refusals = 0
        self._retrying: asyncio.Task[None] | None = None

    def start(self, parts: Sequence[Buffer], size: int, end: bool) -> None:
        """Opens the call with its first message, prefix included."""
        self._parts, self._size, self.one_message = parts, size, end
        self.refusals = 0
        self._channel.place(self)

    def open_on(self, link: Link[Http2]) -> None:
        self.reset()
        self.link, self._repeatable = link, True
        link.framing.open(self)
        link.framing.send(self, self._parts, self._size, self.one_message)
        self.wire.unflushed.add(link)

    def send(self, link: Link[Http2], parts: Sequence[Buffer], size: int) -> None:
        """A further message on the open call."""
        self._repeatable = False
        link.framing.send(self, parts, size, False)
        self.wire.unflushed.add(link)

    def finish(self) -> None:
        """Says that no message follows. The call stays open, and must not start anew, until `on_status`."""
        self.one_message = True  # In case it is yet to open, or has to open again.
        if self.link is not None:
            self.link.framing.finish(self)
            self.wire.unflushed.add(self.link)

    def cancel(self) -> None:
        """No callback follows."""
        if self.link is None:
            self._channel.waiting.pop(self, None)
            if self._retrying is not None:
                self._retrying.cancel()
        else:
            self.link.framing.cancel(self)
            self.wire.unflushed.add(self.link)
            self.link = None
            self.reset()

    def on_abort(self, failure: Failure, unprocessed: bool, at_ns: int) -> None:
        link, self.link = self.link, None
        if not (link and unprocessed and self._repeatable and self._head is None):
            self.on_status(failure, at_ns)
        elif 0 < link.framing.last_processed < self.id:  # The peer took earlier calls, so this one's turn will come.
            self._channel.place(self)
        elif self.refusals < len(_RETRY_PAUSES_S):
            self._retrying = self.wire.in_background(self._retry())
        else:
            self.on_status(failure, at_ns)

    async def _retry(self) -> None:
        await asyncio.sleep(_RETRY_PAUSES_S[self.refusals])
        self.refusals += 1
        self._retrying = None
        self._channel.place(self)
        self.wire.flush()


class Channel:
    """Keeps at least `connections`. With several, each call goes to the one that has the fewest open."""

    def __init__(self, wire: Wire, headers: Sequence[tuple[bytes, bytes]], connections: int = 1) -> None:
        self.wire = wire
        self.waiting: dict[Call, None] = {}  # For a connection with room, oldest first.
        self.place = self._place_first if connections == 1 else self._place_evenly
        self._headers = headers
        self._connections = connections
        self._links: list[Link[Http2]] = []
        self._dialing: asyncio.Task[None] | None = None

    async def reserve(self, calls: int) -> None:
        """Dials every connection, and more until `calls` more can start at once. Raises DialError."""
        for _ in range(self._missing()):
            await self._dial()
        for _ in range(calls):  # Each has room for one at least, but the peer may close them as fast as they come.
            if sum(max(0, link.framing.room) for link in self._links) >= calls:
                return
            await self._dial()

    def _place_first(self, call: Call) -> None:
        for link in self._links:
            if link.framing.room > 0:
                call.open_on(link)
                return
        self.waiting[call] = None
        self._start_dialing()

    def _place_evenly(self, call: Call) -> None:
        missing = self._missing()
        # A long-lived call stays where it is put, so it waits for the replacement, which would otherwise stay idle.
        if (missing and not call.one_message) or not self._open_on_emptiest(call):
            self.waiting[call] = None
        if missing or self.waiting:
            self._start_dialing()

    def _open_on_emptiest(self, call: Call) -> bool:
        best = None
        for link in self._links:
            if link.framing.room > 0 and (best is None or len(link.framing.streams) < len(best.framing.streams)):
                best = link
        if best is None:
            return False
        self._links.remove(best)  # To the back, so that equals take turns.
        self._links.append(best)
        call.open_on(best)
        return True

    def _missing(self) -> int:
        return max(0, self._connections - len([link for link in self._links if not link.framing.draining]))

    def _start_dialing(self) -> None:
        if self._dialing is None:
            self._dialing = self.wire.in_background(self._serve_waiting())

    async def _dial(self) -> None:
        link = await self.wire.dial(Http2(self._headers))
        if link.framing.room <= 0:
            link.close()
            await asyncio.sleep(REDIAL_PAUSE_S)
            raise DialError(f"{self.wire.address.authority} accepts connections but no calls")
        self._links = [each for each in self._links if not each.framing.draining] + [link]

    async def _serve_waiting(self) -> None:
        try:
            while True:
                failure = None
                try:
                    for _ in range(self._missing() or bool(self.waiting)):
                        await self._dial()
                except DialError as error:
                    failure = error.failure
                self._release_waiting(failure)
                if not self.waiting:
                    return
        finally:
            self._dialing = None

    def _release_waiting(self, failure: Failure | None) -> None:
        for call in list(self.waiting):
            if call not in self.waiting:  # Cancelled from the callback of an earlier one.
                continue
            if self._open_on_emptiest(call):
                del self.waiting[call]
            elif failure is None:
                break
            else:
                del self.waiting[call]
                call.on_status(failure, monotonic_ns())
        self.wire.flush()
