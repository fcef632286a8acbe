"""What HTTP/1.1 and HTTP/2 share: the interface that a connection drives, and a queue of unsent bytes."""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from loadgen.errors import Failure

Buffer = bytes | memoryview  # A view must be flat, and of single bytes.

MAX_HEAD_BYTES = 64 << 10
MAX_KEPT_BYTES = 1 << 30  # The limit on a reply that is read. One that is only counted has none.
SMALL_BYTES = 16 << 10  # Below this, copying into one buffer is cheaper than a vectored write.


class ProtocolError(Exception):
    """The peer sent something that the protocol forbids, or more than we are willing to hold."""


class Framing(Protocol):
    """One connection's protocol state. It touches no socket and reads no clock."""

    ready: bool  # Requests may start.
    spent: bool  # Nothing is open and nothing more may start, so the connection should close.
    answers: bool  # What is read can leave something to write, even if no request is made.

    def feed(self, data: memoryview, at_ns: int) -> None:
        """Consumes all of `data`, which is valid only during the call. Raises ProtocolError."""

    def take(self, limit: int) -> tuple[list[Buffer], int, int, bool]:
        """Hands over about `limit` bytes to write.

        Also returns how many requests begin in them, how many end in them, and whether more could go now.
        """

    def eof(self, at_ns: int) -> None:
        """The peer closed its side in good order. `lost` follows."""

    def lost(self, failure: Failure, at_ns: int) -> None:
        """Fails every open request. Called once, after all other calls."""


class SendQueue:
    """Bytes that wait to be written, cut to size without copying."""

    __slots__ = ("_parts", "size")

    def __init__(self) -> None:
        self._parts: deque[memoryview] = deque()
        self.size = 0

    def add(self, parts: Iterable[Buffer], size: int) -> None:
        self._parts.extend(memoryview(part) for part in parts if part)
        self.size += size

    def cut(self, count: int) -> list[Buffer]:
        self.size -= count
        pieces: list[Buffer] = []
        while count:
            part = self._parts.popleft()
            if len(part) > count:
                self._parts.appendleft(part[count:])
                part = part[:count]
            pieces.append(part)
            count -= len(part)
        return pieces

    def clear(self) -> None:
        self._parts.clear()
        self.size = 0
