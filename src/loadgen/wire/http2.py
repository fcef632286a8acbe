"""The client's side of HTTP/2 (RFC 9113), for a connection on which every request has the same headers.

Rules:
- A stream gets headers and data, then exactly one `on_end` or `on_abort`, unless we cancel it first.
- It is forgotten before that last call, so the same object may be opened again from inside it.
- Frames for a forgotten stream are dropped, after they have counted for flow control and HPACK.
- Our windows are as large as they can be: a load generator must never be what slows the replies.
"""

import struct
from collections.abc import Sequence

from loadgen.errors import CONNECTION, Failure
from loadgen.wire.framing import MAX_HEAD_BYTES, SMALL_BYTES, Backlog, Buffer, ProtocolError
from loadgen.wire.header_blocks import BlockDecoder, BlockEncoder, Headers

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = range(1, 6)
REFUSED_STREAM, CANCEL = 7, 8

MAX_31_BITS = 2**31 - 1
_DEFAULT_WINDOW = 65_535
_DEFAULT_FRAME_BYTES = 16_384
_OUR_FRAME_BYTES = 128 << 10
_REFILL_BYTES = 1 << 30
_MAX_QUEUED_REPLIES = 10_000  # To pings and settings, from a peer that does not read them.
_FIXED_LENGTHS = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = struct.Struct(">IBI")  # Length and type in one word, flags, stream id.
_SETTING = struct.Struct(">HI")
_pack, _unpack = _FRAME.pack, _FRAME.unpack_from


def _frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return _pack(len(payload) << 8 | kind, flags, stream_id) + payload


class Stream:
    """Subclass it to hear what arrives. The attributes belong to the connection."""

    def __init__(self) -> None:
        self.id = 0
        self.window = 0
        self.unacknowledged = 0
        self.backlog = Backlog()
        self.ending = False  # No more will be sent after the backlog.

    def on_headers(self, headers: Headers, at_ns: int) -> None:
        raise NotImplementedError

    def on_data(self, data: memoryview, at_ns: int) -> None:
        raise NotImplementedError

    def on_end(self, at_ns: int) -> None:
        raise NotImplementedError

    def on_abort(self, failure: Failure, unprocessed: bool, at_ns: int) -> None:
        """`unprocessed` is the peer's promise that it did nothing with the stream."""
        raise NotImplementedError


class Http2:
    def __init__(self, headers: Sequence[tuple[bytes, bytes]], last_stream_id: int = MAX_31_BITS) -> None:
        self.ready = False
        self.spent = False
        self.draining = False  # Open streams may finish, but no new one may start.
        self.room = 0  # How many more streams may open now.
        self.streams: dict[int, Stream] = {}
        self._next_id, self._last_id = 1, last_stream_id
        self._encoder, self._decoder = BlockEncoder(headers), BlockDecoder()

        self._stream_limit = MAX_31_BITS
        self._frame_bytes = _DEFAULT_FRAME_BYTES
        self._initial_window = self._window = _DEFAULT_WINDOW
        self._unacknowledged = 0

        self._partial = bytearray()  # The start of a frame whose end has not arrived.
        self._block: tuple[int, int, bytes] | None = None  # Headers that await CONTINUATION: stream, flags, bytes.
        self._waiting: dict[int, Stream] = {}  # Those with a backlog, oldest first.
        self._begun = self._ended = self._queued_replies = 0
        ours = {ENABLE_PUSH: 0, INITIAL_WINDOW_SIZE: MAX_31_BITS, MAX_FRAME_SIZE: _OUR_FRAME_BYTES}
        self._out: list[Buffer] = [
            _PREFACE,
            _frame(SETTINGS, 0, 0, b"".join(_SETTING.pack(*setting) for setting in ours.items())),
            _frame(WINDOW_UPDATE, 0, 0, (MAX_31_BITS - _DEFAULT_WINDOW).to_bytes(4)),
        ]

    # Sending

    def open(self, stream: Stream) -> None:
        """Only while there is `room`."""
        stream.id = stream_id = self._next_id
        stream.window = self._initial_window
        stream.unacknowledged = 0
        self.streams[stream_id] = stream
        self._next_id += 2
        self.room -= 1
        if self._next_id > self._last_id:
            self.draining, self.room = True, 0
        block = self._encoder.steady or self._encoder.encode()
        if len(block) <= _DEFAULT_FRAME_BYTES:
            self._out += (_pack(len(block) << 8 | HEADERS, END_HEADERS, stream_id), block)
            return
        for start in range(0, len(block), _DEFAULT_FRAME_BYTES):
            end = start + _DEFAULT_FRAME_BYTES
            flags = END_HEADERS if end >= len(block) else 0
            self._out.append(_frame(CONTINUATION if start else HEADERS, flags, stream_id, block[start:end]))

    def send(self, stream: Stream, parts: Sequence[Buffer], size: int, end: bool) -> None:
        """Queues one request of `size` bytes, more than 0. The parts must not change afterwards."""
        stream.ending = end
        if size <= SMALL_BYTES and size <= stream.window and size <= self._window and not self._waiting:
            stream.window -= size
            self._window -= size
            self._out.append(_pack(size << 8, end, stream.id))
            self._out += parts
            self._begun += 1
            self._ended += 1
        else:
            self._begun += stream.id not in self._waiting
            stream.backlog.add(parts, size)
            self._waiting[stream.id] = stream

    def finish(self, stream: Stream) -> None:
        """Says that nothing more will be sent on the stream."""
        stream.ending = True
        if not stream.backlog.size:
            self._out.append(_frame(DATA, END_STREAM, stream.id))

    def cancel(self, stream: Stream) -> None:
        self._out.append(_frame(RST_STREAM, 0, stream.id, CANCEL.to_bytes(4)))
        self._forget(stream)

    def take(self, limit: int) -> tuple[list[Buffer], int, int, bool]:
        buffers: list[Buffer] = []
        if self._out:
            buffers.append(b"".join(self._out))
            self._out.clear()
            self._queued_replies = 0
        more = bool(self._waiting) and self._take_backlogs(buffers, limit)
        begun, ended = self._begun, self._ended
        self._begun = self._ended = 0
        return buffers, begun, ended, more

    def _take_backlogs(self, buffers: list[Buffer], limit: int) -> bool:
        for stream in list(self._waiting.values()):
            backlog = stream.backlog
            while (size := min(backlog.size, stream.window, self._window, self._frame_bytes, limit)) > 0:
                stream.window -= size
                self._window -= size
                limit -= size
                buffers.append(_pack(size << 8, stream.ending and size == backlog.size, stream.id))
                buffers += backlog.cut(size)
            if not backlog.size:
                del self._waiting[stream.id]
                self._ended += 1
            if not limit or not self._window:
                break
        return not limit and bool(self._waiting)

    # Receiving

    def feed(self, data: memoryview, at_ns: int) -> None:
        partial = self._partial
        while partial and data:
            wanted = 9 - len(partial) + (int.from_bytes(partial[:3]) if len(partial) >= 9 else 0)
            partial += data[:wanted]
            data = data[wanted:]
            whole = len(partial) == 9 or len(partial) == 9 + int.from_bytes(partial[:3])
            if whole and self._read_frames(memoryview(bytes(partial)), at_ns):
                partial.clear()
        used = self._read_frames(data, at_ns)
        if used < len(data):
            partial += data[used:]

    def _read_frames(self, data: memoryview, at_ns: int) -> int:
        """Handles every whole frame, and returns how many bytes they took."""
        position, size, streams = 0, len(data), self.streams
        while position + 9 <= size:
            word, flags, stream_id = _unpack(data, position)
            length, kind = word >> 8, word & 0xFF
            if not self.ready and (kind != SETTINGS or flags & ACK):
                raise ProtocolError("something other than HTTP/2")
            if length > _OUR_FRAME_BYTES:
                raise ProtocolError(f"a frame of {length} bytes, more than the {_OUR_FRAME_BYTES} agreed")
            end = position + 9 + length
            if end > size:
                break
            payload = data[position + 9 : end]
            position = end
            stream_id &= MAX_31_BITS

            if kind > HEADERS or self._block is not None:
                self._read_control(kind, flags, stream_id, payload, at_ns)
                continue
            if flags & (PADDED | HAS_PRIORITY):
                payload = _strip(payload, flags if kind == HEADERS else flags & PADDED)
            stream = streams.get(stream_id)
            if stream is None and (stream_id >= self._next_id or not stream_id & 1):
                raise ProtocolError(f"a frame for stream {stream_id}, which was never opened")
            if kind == HEADERS:
                if flags & END_HEADERS:
                    self._read_headers(stream, flags, bytes(payload), at_ns)
                else:
                    self._block = stream_id, flags, bytes(payload)
                continue
            self._unacknowledged += length
            if self._unacknowledged >= _REFILL_BYTES:
                self._refill()
            if stream is not None:
                stream.unacknowledged += length
                stream.on_data(payload, at_ns)
                if flags & END_STREAM and stream_id in streams:
                    self._end(stream, at_ns)
        return position

    def _read_headers(self, stream: Stream | None, flags: int, block: bytes, at_ns: int) -> None:
        headers = self._decoder.known.get(block)
        if headers is None:
            headers = self._decoder.decode(block)
        if stream is not None:
            stream.on_headers(headers, at_ns)
            if flags & END_STREAM:
                self._end(stream, at_ns)

    def _refill(self) -> None:
        # No stream has used more of its window than the connection has, so all can be refilled together.
        self._out.append(_frame(WINDOW_UPDATE, 0, 0, self._unacknowledged.to_bytes(4)))
        self._unacknowledged = 0
        for stream in self.streams.values():
            if stream.unacknowledged:
                self._out.append(_frame(WINDOW_UPDATE, 0, stream.id, stream.unacknowledged.to_bytes(4)))
                stream.unacknowledged = 0

    def _read_control(self, kind: int, flags: int, stream_id: int, payload: memoryview, at_ns: int) -> None:
        if kind == CONTINUATION or self._block is not None:
            self._continue_headers(kind, flags, stream_id, payload, at_ns)
        elif len(payload) != _FIXED_LENGTHS.get(kind, len(payload)):
            raise ProtocolError(f"a frame of type {kind} with {len(payload)} bytes")
        elif kind == WINDOW_UPDATE:
            self._widen(stream_id, int.from_bytes(payload) & MAX_31_BITS)
        elif kind == RST_STREAM and stream_id in self.streams:
            code = int.from_bytes(payload)
            failure = Failure(CONNECTION, f"the server reset the stream (HTTP/2 error {code})")
            self._abort(self.streams[stream_id], failure, code == REFUSED_STREAM, at_ns)
        elif kind == PING and not flags & ACK:
            self._reply(_frame(PING, ACK, 0, bytes(payload)))
        elif kind == SETTINGS and not flags & ACK:
            self._apply_settings(payload)
        elif kind == GOAWAY:
            self._go_away(payload, at_ns)
        elif kind == PUSH_PROMISE:
            raise ProtocolError("a pushed stream, though push is off")

    def _continue_headers(self, kind: int, flags: int, stream_id: int, payload: memoryview, at_ns: int) -> None:
        if kind != CONTINUATION or self._block is None or self._block[0] != stream_id:
            raise ProtocolError("a header block whose frames are out of order")
        _, first_flags, block = self._block
        block += payload
        if len(block) > MAX_HEAD_BYTES:
            raise ProtocolError(f"more than {MAX_HEAD_BYTES} bytes of headers")
        self._block = None if flags & END_HEADERS else (stream_id, first_flags, block)
        if flags & END_HEADERS:
            self._read_headers(self.streams.get(stream_id), first_flags, block, at_ns)

    def _widen(self, stream_id: int, increment: int) -> None:
        window = 0
        if stream_id == 0:
            self._window = window = self._window + increment
        elif stream := self.streams.get(stream_id):
            stream.window = window = stream.window + increment
        if not increment or window > MAX_31_BITS:
            raise ProtocolError(f"a window update of {increment}, which is out of range")

    def _apply_settings(self, payload: memoryview) -> None:
        if len(payload) % _SETTING.size:
            raise ProtocolError(f"settings of {len(payload)} bytes")
        for name, value in _SETTING.iter_unpack(payload):
            if name == HEADER_TABLE_SIZE:
                self._encoder.limit_table(value)
            elif name == MAX_CONCURRENT_STREAMS:
                self._stream_limit = value
            elif name == INITIAL_WINDOW_SIZE:
                if value > MAX_31_BITS:
                    raise ProtocolError(f"an initial window of {value}, which is out of range")
                for stream in self.streams.values():
                    stream.window += value - self._initial_window
                self._initial_window = value
            elif name == MAX_FRAME_SIZE:
                if not _DEFAULT_FRAME_BYTES <= value < 1 << 24:
                    raise ProtocolError(f"a frame size of {value}, which is out of range")
                self._frame_bytes = value
        self._reply(_frame(SETTINGS, ACK, 0))
        self.ready = True
        self.room = 0 if self.draining else self._stream_limit - len(self.streams)

    def _reply(self, frame: bytes) -> None:
        self._queued_replies += 1
        if self._queued_replies > _MAX_QUEUED_REPLIES:
            raise ProtocolError("a flood of pings or settings")
        self._out.append(frame)

    def _go_away(self, payload: memoryview, at_ns: int) -> None:
        if len(payload) < 8:
            raise ProtocolError(f"a GOAWAY of {len(payload)} bytes")
        last_processed = int.from_bytes(payload[:4]) & MAX_31_BITS
        self.draining, self.room, self.spent = True, 0, not self.streams
        failure = Failure(CONNECTION, "the server is closing the connection")
        for stream in [stream for stream in self.streams.values() if stream.id > last_processed]:
            self._abort(stream, failure, True, at_ns)

    # Closing

    def lost(self, failure: Failure, at_ns: int) -> None:
        self.draining, self.room, self.spent = True, 0, True
        for stream in list(self.streams.values()):
            self._abort(stream, failure, False, at_ns)

    def _end(self, stream: Stream, at_ns: int) -> None:
        if stream.ending and not stream.backlog.size:
            self._forget(stream)
        else:
            self.cancel(stream)  # Otherwise our half would stay open, and count against the peer's limit.
        stream.on_end(at_ns)

    def _abort(self, stream: Stream, failure: Failure, unprocessed: bool, at_ns: int) -> None:
        self._forget(stream)
        stream.on_abort(failure, unprocessed, at_ns)

    def _forget(self, stream: Stream) -> None:
        del self.streams[stream.id]
        if self._waiting.pop(stream.id, None) is not None:
            stream.backlog.clear()
            self._ended += 1
        if self.draining:
            self.spent = not self.streams
        else:
            self.room += 1


def _strip(payload: memoryview, flags: int) -> memoryview:
    """A frame's payload without its padding and priority."""
    start = (1 if flags & PADDED else 0) + (5 if flags & HAS_PRIORITY else 0)
    end = len(payload) - (payload[0] if flags & PADDED and payload else 0)
    if end < start:
        raise ProtocolError("a frame shorter than its padding")
    return payload[start:end]
