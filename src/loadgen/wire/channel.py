"""gRPC calls to one address, over as many HTTP/2 connections as the peer's stream limit makes necessary."""

import asyncio
from collections.abc import Sequence
from time import monotonic_ns

from loadgen.errors import Failure
from loadgen.wire.framing import Buffer
from loadgen.wire.grpc import GrpcStream
from loadgen.wire.http2 import Http2
from loadgen.wire.link import DialError, Link, Wire


class Call(GrpcStream):
    """One call at a time, reusable. A call that the peer says it did not process starts again by itself."""

    def __init__(self, channel: "Channel") -> None:
        super().__init__()
        self.wire = channel.wire
        self.link: Link[Http2] | None = None  # Set while the call is open. A subclass clears it in on_status.
        self._channel = channel
        self._parts: Sequence[Buffer] = ()
        self._size = 0
        self._end = False
        self._repeatable = False

    def start(self, parts: Sequence[Buffer], size: int, end: bool) -> None:
        """Opens the call with its first message, prefix included."""
        self._parts, self._size, self._end = parts, size, end
        self._channel.place(self)

    def open_on(self, link: Link[Http2]) -> None:
        self.reset()
        self.link, self._repeatable = link, True
        link.framing.open(self)
        link.framing.send(self, self._parts, self._size, self._end)
        self.wire.unflushed.add(link)

    def send(self, link: Link[Http2], parts: Sequence[Buffer], size: int) -> None:
        """A further message on the open call."""
        self._repeatable = False
        link.framing.send(self, parts, size, False)
        self.wire.unflushed.add(link)

    def finish(self) -> None:
        if self.link is not None:
            self.link.framing.finish(self)
            self.wire.unflushed.add(self.link)

    def cancel(self) -> None:
        """No callback follows."""
        if self.link is None:
            self._channel.waiting.pop(self, None)
        else:
            self.link.framing.cancel(self)
            self.wire.unflushed.add(self.link)
            self.link = None

    def on_abort(self, failure: Failure, unprocessed: bool, at_ns: int) -> None:
        self.link = None
        if unprocessed and self._repeatable and self._head is None:
            self._channel.place(self)
        else:
            self.on_status(failure, at_ns)


class Channel:
    def __init__(self, wire: Wire, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self.wire = wire
        self.waiting: dict[Call, None] = {}  # For a connection with room, oldest first.
        self._headers = headers
        self._links: list[Link[Http2]] = []
        self._dialing: asyncio.Task[None] | None = None

    async def reserve(self, calls: int) -> None:
        """Connects until `calls` more can start at once. Raises DialError."""
        while sum(link.framing.room for link in self._links) < calls:
            await self._dial()

    def place(self, call: Call) -> None:
        for link in self._links:
            if link.framing.room > 0:
                call.open_on(link)
                return
        self.waiting[call] = None
        if self._dialing is None:
            self._dialing = self.wire.in_background(self._serve_waiting())

    async def _dial(self) -> Link[Http2]:
        link = await self.wire.dial(Http2(self._headers))
        if link.framing.room <= 0:
            link.close()
            raise DialError(f"{self.wire.address.authority} accepts connections but no calls")
        self._links = [each for each in self._links if not each.framing.draining] + [link]
        return link

    async def _serve_waiting(self) -> None:
        while self.waiting:
            try:
                link = await self._dial()
            except DialError as error:
                failed, self.waiting = self.waiting, {}
                for call in failed:
                    call.on_status(error.failure, monotonic_ns())
            else:
                for call in list(self.waiting)[: link.framing.room]:
                    del self.waiting[call]
                    call.open_on(link)
            self.wire.flush()
        self._dialing = None
