"""Carries the requests of blocking callers. Each slot has a connection, which its caller's own thread drives."""

import select
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic

from loadgen.client.settings import Settings
from loadgen.client.slots import CLOSED, GIVEN_UP, LATE_REPLY_S, Outcome, Slot, grpc_outcome, http_outcome
from loadgen.errors import BAD_REPLY, CONNECTION, Failure
from loadgen.targets.connection import grpc_head
from loadgen.targets.kserve.grpc import SERVICE
from loadgen.wire.framing import ProtocolError
from loadgen.wire.grpc import GrpcStream
from loadgen.wire.http1 import Head, Http1
from loadgen.wire.http2 import Http2
from loadgen.wire.link import Address, DialError, describe

_BUFFER_BYTES = 256 << 10
_TRIES = 3  # Of a call that the peer says it did not process.
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Connection(GrpcStream):
    """A socket that carries one request at a time. It takes the callbacks of both gRPC's and HTTP's framing."""

    def __init__(self, settings: Settings, address: Address, deadline: float) -> None:
        """Raises DialError and TimeoutError."""
        super().__init__()
        self.keep, self._endpoint = True, settings.endpoint
        self._framing = (
            Http2(grpc_head(settings.connection, settings.endpoint, f"{SERVICE}/ModelInfer"))
            if settings.grpc
            else Http1(self)
        )
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._unsent = memoryview(b"")
        self._reply: bytes | None = None
        self._outcome: Outcome | None = None
        self._lost: Failure | None = None
        self.unprocessed = False  # The peer said that it did not process the last request.
        self.read_only = False
        self._poll = select.poll()
        self.socket = _connect(address, deadline)
        self._poll.register(self.socket, select.POLLIN)
        try:
            while not self._framing.ready and self._lost is None:
                self._write_and_read(deadline)
            if not self.usable():
                reason = self._lost.message if self._lost else "it takes no calls"
                raise DialError(f"cannot connect to {address.authority}: {reason}")
        except BaseException:
            self.socket.close()
            raise

    def usable(self) -> bool:
        """Whether a request may start. Nothing reads an idle connection, so this is where its end is noticed."""
        while not self._framing.spent and self._poll.poll(0):
            self._read()
        return not self._framing.spent and (not isinstance(self._framing, Http2) or self._framing.room > 0)

    def request(self, parts: Sequence[bytes]) -> None:
        self._reply, self.unprocessed = None, False
        if isinstance(self._framing, Http2):
            self.reset()
            self._framing.open(self)
            self._framing.send(self, parts, sum(map(len, parts)), True)
        else:
            self._framing.request(parts, sum(map(len, parts)), True)

    def wait(self, deadline: float) -> Outcome:
        """The request's outcome. Raises TimeoutError, after which it may be called again."""
        while self._outcome is None and self._lost is None:
            self._write_and_read(deadline)
        outcome, self._outcome = self._outcome or self._lost, None
        assert outcome is not None
        if self._unsent and isinstance(self._framing, Http1):  # A refusal came before all was written.
            self._framing.abandon()
        return outcome

    def _write_and_read(self, deadline: float) -> None:
        if full := not self.read_only and self._write():
            self._poll.modify(self.socket, select.POLLIN | select.POLLOUT)
        try:
            ready = self._poll.poll(max(0, deadline - monotonic()) * 1000)
        finally:
            if full:
                self._poll.modify(self.socket, select.POLLIN)
        if not ready:
            raise TimeoutError
        self._read()
        if self._outcome is None and monotonic() > deadline:  # The peer talks, but does not answer.
            raise TimeoutError

    def _write(self) -> bool:
        """Writes what is queued, and says whether the socket was too full to take it all."""
        more = True
        while self._unsent or more:
            if not self._unsent:
                buffers, _, _, more = self._framing.take(_BUFFER_BYTES)
                self._unsent = memoryview(b"".join(buffers))
                continue
            try:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]
            except _WOULD_BLOCK:
                return True
            except OSError:  # Reading finds the loss too, and first any refusal that came before it.
                break
        return False

    def _read(self) -> None:
        try:
            if count := self.socket.recv_into(self._buffer):
                self._framing.feed(self._buffer[:count], 0)
                return
            self._framing.eof(0)
            reason = "closed by the server"
        except _WOULD_BLOCK:
            return
        except OSError as error:
            reason = describe(error)
        except ProtocolError as error:
            self._lost, reason = Failure(BAD_REPLY, f"the server sent {error}"), ""
        where = self._endpoint.authority
        self._lost = self._lost or Failure(CONNECTION, f"the connection to {where} was lost ({reason})")
        self._framing.lost(self._lost, 0)

    def on_message(self, message: bytes, at_ns: int) -> None:
        self._reply = message

    def on_status(self, failure: Failure | None, at_ns: int) -> None:
        self._outcome, self._reply = grpc_outcome(failure, self._reply), None

    def on_abort(self, failure: Failure, unprocessed: bool, at_ns: int) -> None:
        self._outcome, self.unprocessed = failure, unprocessed and self._head is None

    def on_reply(self, head: Head, body: bytes, first_ns: int, at_ns: int) -> None:
        self._outcome = http_outcome(self._endpoint, head, body)

    def on_failure(self, failure: Failure, at_ns: int) -> None:
        self._outcome = failure


def _connect(address: Address, deadline: float) -> socket.socket:
    try:
        connected = socket.create_connection((address.host, address.port), max(1e-3, deadline - monotonic()))
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if address.tls is not None:
            connected = address.tls.wrap_socket(connected, server_hostname=address.server_name or address.host)
    except TimeoutError:
        raise
    except (OSError, ValueError) as error:
        raise DialError(f"cannot connect to {address.authority}: {describe(error)}") from None
    connected.setblocking(False)
    return connected


class BlockingTransport:
    def __init__(self, settings: Settings, address: Address) -> None:
        self._settings, self._address = settings, address
        self._idle: dict[Slot, _Connection] = {}
        self._in_use: set[_Connection] = set()
        self._draining: set[_Connection] = set()  # Of interrupted requests.
        self._closed = False

    def exchange(self, slot: Slot, parts: Sequence[bytes], deadline: float) -> Outcome:
        """Sends a request on the slot's connection, and waits for its reply. Raises TimeoutError."""
        for _ in range(_TRIES):
            try:
                connection = self._connection(slot, deadline)
            except BaseException as error:
                slot.busy = False  # Nothing was sent.
                if isinstance(error, DialError):
                    return error.failure
                raise
            try:
                self._in_use.add(connection)
                connection.request(parts)
                outcome = connection.wait(deadline)
            except TimeoutError:
                self._time_out(slot, connection)
                raise
            except BaseException:
                self._interrupt(slot, connection)
                raise
            self._in_use.discard(connection)
            self._idle[slot] = connection
            if not connection.unprocessed:
                break
        if self._closed:
            self.close()
            outcome = CLOSED if isinstance(outcome, Failure) else outcome
        slot.end(outcome)
        return outcome

    def _connection(self, slot: Slot, deadline: float) -> _Connection:
        if (connection := self._idle.pop(slot, None)) is not None:
            if connection.usable():
                return connection
            connection.socket.close()
        return _Connection(self._settings, self._address, deadline)

    def _time_out(self, slot: Slot, connection: _Connection) -> None:
        """A slot with a slice stays taken until the late reply comes."""
        late: Future[None] = Future()

        def finish(outcome: Outcome) -> None:
            slot.end(outcome)
            late.set_result(None)

        self._give_up(slot, connection, finish)
        slot.pending = late

    def _interrupt(self, slot: Slot, connection: _Connection) -> None:
        """The interrupt may have come in the middle of a frame, so nothing more is written, and no reply is sure."""
        connection.read_only = True
        self._draining.add(connection)
        self._in_use.discard(connection)
        slot.end(GIVEN_UP)
        self._give_up(slot, connection, lambda _: None)

    def _give_up(self, slot: Slot, connection: _Connection, finish: Callable[[Outcome], None]) -> None:
        """Closes the connection: at once, or after the late reply if the server is writing to a slice."""

        def drain(wait: bool) -> None:
            outcome: Outcome = GIVEN_UP
            if wait:
                with suppress(Exception):
                    outcome = connection.wait(monotonic() + LATE_REPLY_S)
            self._in_use.discard(connection)
            self._draining.discard(connection)
            connection.socket.close()
            finish(outcome)

        if slot.slice is None:
            drain(False)
        else:
            threading.Thread(target=drain, args=(True,), name="loadgen.Client late reply", daemon=True).start()

    def close(self) -> None:
        """Closes all but the connections of interrupted requests. Any thread may call it."""
        self._closed = True
        with suppress(KeyError):
            while True:
                self._idle.popitem()[1].socket.close()
        _shut_down(self._in_use)

    def stop_draining(self) -> None:
        _shut_down(self._draining)


def _shut_down(connections: set[_Connection]) -> None:
    """Wakes the thread that uses each connection, which then closes it."""
    for connection in list(connections):
        with suppress(OSError):
            socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)  # Beneath TLS, which is not thread-safe.
