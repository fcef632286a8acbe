"""gRPC on an HTTP/2 stream: length-prefixed messages, then a status in the trailers."""

import struct
from collections.abc import Sequence
from urllib.parse import unquote

from loadgen.errors import BAD_REPLY, Failure
from loadgen.wire.framing import MAX_KEPT_BYTES, ProtocolError
from loadgen.wire.header_blocks import Headers
from loadgen.wire.http2 import Stream

PREFIX = struct.Struct(">BI")  # Whether the message is compressed, and its length.
_read_prefix, _PREFIX_BYTES = PREFIX.unpack_from, PREFIX.size

_STATUS_NAMES = (
    "ok cancelled unknown invalid_argument deadline_exceeded not_found already_exists permission_denied "
    "resource_exhausted failed_precondition aborted out_of_range unimplemented internal unavailable data_loss "
    "unauthenticated"
)
_CAUSES = {b"%d" % code: f"grpc_{name}" for code, name in enumerate(_STATUS_NAMES.split())}


def request_headers(
    authority: str, method: str, secure: bool, metadata: Sequence[tuple[str, str]]
) -> list[tuple[bytes, bytes]]:
    headers = [
        (":method", "POST"),
        (":scheme", "https" if secure else "http"),
        (":path", method),
        (":authority", authority),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        *((name.lower(), value) for name, value in metadata),
    ]
    return [(name.encode(), value.encode()) for name, value in headers]


def _is_grpc(head: Headers) -> bool:
    return head.get(b":status") == b"200" and head.get(b"content-type", b"").startswith(b"application/grpc")


class GrpcStream(Stream):
    """Turns a stream's frames into `on_message` for each message, then one `on_status`."""

    __slots__ = (
        "_head",
        "_is_grpc",
        "_message",
        "_missing",
        "_prefix",
        "_trailers",
        "_usual_head",
        "first_ns",
        "keep",
        "keep_bytes",
        "peer",
    )

    def __init__(self) -> None:
        super().__init__()
        self.peer = "the server"  # For messages.
        self.keep = False  # Whether messages are collected, or only counted.
        self.keep_bytes = MAX_KEPT_BYTES  # A longer one is cut to this.
        self.first_ns = 0  # When the first byte of the latest message was read.
        self._usual_head: Headers | None = None  # The decoder gives the same object for a repeated block.
        self.reset()

    def reset(self) -> None:
        """Readies the stream for another call. From inside `on_message`, it drops the messages that follow."""
        self._head: Headers | None = None
        self._trailers: Headers | None = None
        self._is_grpc = False
        self._prefix = b""
        self._missing = 0
        self._message: bytearray | None = None

    def on_message(self, message: bytes, at_ns: int) -> None:
        """`message` is empty unless `keep` is set."""
        raise NotImplementedError

    def on_status(self, failure: Failure | None, at_ns: int) -> None:
        raise NotImplementedError

    def is_good(self, head: Headers, data: bytes, trailers: Headers) -> bool:
        """One whole, uncompressed message, and success."""
        whole = data[:_PREFIX_BYTES] == PREFIX.pack(0, max(0, len(data) - _PREFIX_BYTES))
        return whole and _is_grpc(head) and b"grpc-status" not in head and trailers.get(b"grpc-status") == b"0"

    def on_headers(self, headers: Headers, at_ns: int) -> None:
        if self._head is not None:
            if self._trailers is not None:
                raise ProtocolError("headers after trailers")
            self._trailers = headers
        elif headers is self._usual_head:
            self._head, self._is_grpc = headers, True
        elif headers.get(b":status", b"")[:1] != b"1":  # Interim replies are skipped.
            self._head = headers
            self._is_grpc = _is_grpc(headers)
            if b"grpc-status" in headers:
                self._trailers = headers
            elif self._is_grpc:
                self._usual_head = headers

    def on_data(self, data: memoryview, at_ns: int) -> None:
        if not self._is_grpc:
            if self._head is None:
                raise ProtocolError("data before headers")
            return
        if self._trailers is not None and data:
            raise ProtocolError("data after trailers")
        position, size = 0, len(data)
        if (
            size >= _PREFIX_BYTES
            and not self._missing
            and not self._prefix
            and _read_prefix(data) == (0, size - _PREFIX_BYTES)
        ):
            self.first_ns = at_ns
            message = data[_PREFIX_BYTES : _PREFIX_BYTES + self.keep_bytes].tobytes() if self.keep else b""
            self.on_message(message, at_ns)
            return
        while position < size and self._is_grpc:
            if not self._missing:
                if self._prefix or size - position < _PREFIX_BYTES:
                    if not self._prefix:
                        self.first_ns = at_ns
                    wanted = _PREFIX_BYTES - len(self._prefix)
                    self._prefix += data[position : position + wanted]
                    position += wanted
                    if len(self._prefix) < _PREFIX_BYTES:
                        return
                    compressed, self._missing = PREFIX.unpack(self._prefix)
                    self._prefix = b""
                else:
                    self.first_ns = at_ns
                    compressed, self._missing = _read_prefix(data, position)
                    position += _PREFIX_BYTES
                if compressed:
                    raise ProtocolError("a compressed message, which was not asked for")
                if self.keep and self._missing > MAX_KEPT_BYTES:
                    raise ProtocolError(f"a message of {self._missing} bytes, more than {MAX_KEPT_BYTES}")
            end = position + self._missing
            if end > size:
                self._missing = end - size
                if self.keep:
                    self._message = self._message or bytearray()
                    self._message += data[position : position + self.keep_bytes - len(self._message)]
                return
            self._missing = 0
            message = b""
            if self._message:
                message, self._message = b"".join((self._message, data[position:end]))[: self.keep_bytes], None
            elif self.keep:
                message = bytes(data[position:end])[: self.keep_bytes]
            position = end
            self.on_message(message, at_ns)

    def on_end(self, at_ns: int) -> None:
        status = self._trailers.get(b"grpc-status") if self._trailers else None
        if status == b"0" and self._is_grpc and not self._missing and not self._prefix:
            self.on_status(None, at_ns)
        else:
            self.on_status(self._failure(self._head or {}, self._trailers or {}), at_ns)

    def _failure(self, head: Headers, trailers: Headers) -> Failure:
        status = trailers.get(b"grpc-status")
        if status not in (None, b"0"):
            cause = _CAUSES.get(trailers[b"grpc-status"], "grpc_unknown")
            return Failure(cause, unquote(trailers.get(b"grpc-message", b"")) or cause)
        code = head.get(b":status", b"")
        if code != b"200" and code.isdigit() and len(code) == 3:
            return Failure(f"http_{int(code)}", f"HTTP status {int(code)} in place of a gRPC reply from {self.peer}")
        if not self._is_grpc:
            return Failure(BAD_REPLY, "the server answered with something other than gRPC")
        if status is None:
            return Failure(BAD_REPLY, "the server ended the call with no gRPC status")
        return Failure(BAD_REPLY, "the server ended the call in the middle of a message")
