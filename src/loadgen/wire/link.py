"""Sockets. A link carries one framing over one connection; a pool is what all of a sender's links share."""

import asyncio
import fcntl
import os
import socket
import ssl
import struct
import sys
import termios
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic_ns, time_ns
from typing import Any, Generic, TypeVar, cast

from loadgen.errors import BAD_REPLY, CONNECTION, Failure
from loadgen.wire.framing import Framing, ProtocolError

F = TypeVar("F", bound=Framing)

_READ_BYTES = 1 << 20
# What one turn of the loop may write. Encrypting is slow, and no reply is timed while it goes on.
_TURN_BYTES, _TLS_TURN_BYTES = 2 << 20, 128 << 10
REDIAL_PAUSE_S = 0.05
_SO_TIMESTAMPNS = 35  # Linux's, from socket(7). Python has no name for it.
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_PEEK_FLAGS = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)


class DialError(Exception):
    @property
    def failure(self) -> Failure:
        return Failure(CONNECTION, str(self))


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: ssl.SSLContext | None = None
    server_name: str | None = None

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def describe(error: BaseException) -> str:
    """A network error in a few words, without the decoration that each library adds."""
    if isinstance(error, ssl.SSLCertVerificationError):
        original = getattr(error, "certificate_error", error)  # aiohttp's subclass only wraps it.
        return f"its certificate was refused: {original.verify_message}"
    if isinstance(error, TimeoutError):
        return "timed out"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno).lower()
    return str(error) or "closed by the server"


class LinkPool:
    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address = address
        self.buffer = memoryview(bytearray(_READ_BYTES))  # One serves all links, since each read is consumed whole.
        self.unflushed: set[Link[Any]] = set()
        self.links: set[Link[Any]] = set()
        # Summed over requests: from the first byte written to the last, and from the first byte read to the last.
        self.send_ns = 0
        self.recv_ns = 0
        self.sent_bytes = self.received_bytes = 0  # Before any encryption.
        self.resent = 0  # Requests that went again, because the peer had closed their connection without taking them.
        self._timeout_s = timeout_s
        self._tasks: set[asyncio.Task[None]] = set()

    def flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()

    async def dial(self, framing: F, by_arrival: bool = False) -> "Link[F]":
        """A link on which requests may start. Raises DialError.

        With `by_arrival`, reads are timed by the kernel where it can do that: on Linux, without TLS.
        """
        address = self.address
        link = (_ArrivalLink if by_arrival and not address.tls and sys.platform == "linux" else Link)(self, framing)
        try:
            if address.tls and address.server_name:
                address.server_name.encode("idna")  # uvloop would print a traceback for it.
            async with asyncio.timeout(self._timeout_s):
                await asyncio.get_running_loop().create_connection(
                    lambda: link,
                    address.host,
                    address.port,
                    ssl=address.tls,
                    server_hostname=address.server_name if address.tls else None,
                )
                await link.settled.wait()
        except (OSError, ValueError) as error:  # A ValueError is for a name that no host could have.
            link.close()
            reason = describe(error)
        else:
            if link.failure is None:
                return link
            reason = link.failure.message
        await asyncio.sleep(REDIAL_PAUSE_S)  # A closed loop would otherwise spin on a dead server.
        raise DialError(f"cannot connect to {address.authority}: {reason}")

    def in_background(self, work: Coroutine[None, None, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.flush()
        for link in list(self.links):
            link.close()


class Link(asyncio.BufferedProtocol, Generic[F]):
    def __init__(self, pool: LinkPool, framing: F) -> None:
        self.framing = framing
        self.settled = asyncio.Event()  # The framing is ready, or never will be.
        self.failure: Failure | None = None
        self.peer_closed = False  # In an orderly way, and not by a reset.
        self.undelivered = False  # When it did, bytes that had been written had not reached it.
        self._pool = pool
        self._transport: asyncio.Transport | None = None
        self._turn_bytes = _TLS_TURN_BYTES if pool.address.tls else _TURN_BYTES
        self._handshaking = True
        self._paused = False
        self._scheduled = False
        self._writing = 0  # Requests that are partly written.
        self._buffered = 0  # Partly written requests whose last bytes are with the transport.
        self._charged_ns = 0  # Up to when partly written requests have been added to the pool's send time.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # Pause whenever the kernel did not take everything, so that resuming marks the last byte written.
        if not self._pool.address.tls:
            self._transport.set_write_buffer_limits(0)
        self._pool.links.add(self)
        self.flush()
        self._note_handshake()

    def _note_handshake(self) -> None:
        if self.framing.ready:
            self._handshaking = False
            self.settled.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._pool.buffer

    def buffer_updated(self, nbytes: int, arrived_ns: int = 0) -> None:
        at_ns = arrived_ns or monotonic_ns()
        pool = self._pool
        pool.received_bytes += nbytes
        framing = self.framing
        try:
            framing.feed(pool.buffer[:nbytes], at_ns)
        except ProtocolError as error:
            self._fail(Failure(BAD_REPLY, f"the server sent {error}"))
            return
        if framing.answers or framing.spent:
            pool.unflushed.discard(self)
            self.flush()
        if pool.unflushed:
            pool.flush()
        if self._handshaking:
            self._note_handshake()

    def flush(self) -> None:
        transport = self._transport
        if transport is None or transport.is_closing():
            return
        if self.framing.spent:
            self.close()
            return
        if self._paused:
            return
        buffers, begun, ended, more = self.framing.take(self._turn_bytes)
        if not buffers:
            if begun != ended:  # A request waits for the peer's window, or was cancelled while it did.
                self._charge()
                self._writing += begun - ended
            return
        before_ns = monotonic_ns()
        transport.writelines(buffers)
        after_ns = monotonic_ns()
        pool = self._pool
        pool.sent_bytes += len(buffers[0]) if len(buffers) == 1 else sum(map(len, buffers))
        pool.send_ns += begun * (after_ns - before_ns)
        if not self._writing and begun == ended and not self._paused and not more:  # Each request went whole.
            return
        pool.send_ns += self._writing * (after_ns - self._charged_ns)
        self._charged_ns = after_ns
        if self._paused:
            self._writing += begun
            self._buffered = ended
            return
        self._writing += begun - ended
        if more and not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._next_turn)

    def write_request(self, request: bytes) -> bool:
        """Writes one small request at once, past the framing's queue. False, with nothing done, if it must wait."""
        transport = self._transport
        if transport is None or self._paused or self._writing or transport.is_closing():
            return False
        before_ns = monotonic_ns()
        transport.write(request)
        after_ns = monotonic_ns()
        pool = self._pool
        pool.sent_bytes += len(request)
        pool.send_ns += after_ns - before_ns
        if self._paused:
            self._writing, self._buffered, self._charged_ns = 1, 1, after_ns
        return True

    def _next_turn(self) -> None:
        self._scheduled = False
        self.flush()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._charge()
        self._writing -= self._buffered
        self._paused, self._buffered = False, 0
        self.flush()

    def _charge(self) -> None:
        now_ns = monotonic_ns()
        self._pool.send_ns += self._writing * (now_ns - self._charged_ns)
        self._charged_ns = now_ns

    def eof_received(self) -> None:
        if self._transport is not None:
            # The peer's FIN acknowledges all that had reached it. Only Linux tells how much that leaves (tcp(7)).
            with suppress(OSError, ValueError):
                queued = fcntl.ioctl(self._transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
                self.undelivered = any(queued)
            self.peer_closed = True
            self.undelivered |= self._paused
        # The transport would first wait for its unsent bytes to go, which they may never do.
        self.framing.eof(monotonic_ns())
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, BrokenPipeError):  # A write after the peer's FIN. A reset alone is ConnectionResetError.
            self.peer_closed = self.undelivered = True
        reason = describe(exc) if exc else "closed by the server"
        self._fail(Failure(CONNECTION, f"the connection to {self._pool.address.authority} was lost ({reason})"))

    def close(self) -> None:
        """Open requests fail later, in a callback from the event loop."""
        self._pool.links.discard(self)
        if self._transport is not None:
            self._transport.abort()
            self._transport = None

    def _fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            self.close()
            self.settled.set()
            self.framing.lost(failure, monotonic_ns())
            self._pool.flush()


class _ArrivalLink(Link[F]):
    """Times each read by when its last byte reached this machine, at the cost of one more system call.

    Among thousands of streams, a token can wait milliseconds for its turn to be read, which would distort the gaps.
    """

    _socket: socket.socket | None = None
    _error: OSError | None = None  # A peek takes a reset off the socket, and the transport then sees an orderly end.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # The transport's own socket object cannot receive. This one shares its descriptor, and never closes it.
        self._socket = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        self._buffers = [self._pool.buffer]
        self._peeked = self._arrived_ns = self._earliest_ns = 0
        super().connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        """Called just before each read, which would discard the kernel's stamp."""
        self._peeked = 0
        if self._socket is not None:
            try:
                size, stamps, _, _ = self._socket.recvmsg_into(self._buffers, _STAMP_BYTES, _PEEK_FLAGS)
            except BlockingIOError:
                pass
            except OSError as error:
                self._error = error
            else:
                if stamps:
                    seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
                    self._peeked, self._arrived_ns = size, seconds * 10**9 + nanoseconds - time_ns() + monotonic_ns()
        return self._pool.buffer

    def buffer_updated(self, nbytes: int, arrived_ns: int = 0) -> None:
        # More may have come since the peek. And the stamp is on the wall clock, which may have been set meanwhile.
        at_ns = monotonic_ns()
        if nbytes == self._peeked and self._earliest_ns <= self._arrived_ns <= at_ns:
            at_ns = self._arrived_ns
        self._earliest_ns = at_ns
        Link.buffer_updated(self, nbytes, at_ns)

    def flush(self) -> None:
        """A reply cannot arrive before its request is written."""
        self._earliest_ns = monotonic_ns()
        super().flush()

    def eof_received(self) -> None:
        if self._error is None:
            super().eof_received()
        else:
            self.connection_lost(self._error)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.detach()
            self._socket = None
        super().close()
