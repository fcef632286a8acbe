"""The layout of HTTP/2's frames (RFC 9113, sections 4 and 6)."""

import struct

from loadgen.wire.framing import ProtocolError

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED, HAS_PRIORITY = 0x1, 0x1, 0x4, 0x8, 0x20
HEADER_TABLE_SIZE, ENABLE_PUSH, MAX_CONCURRENT_STREAMS, INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = range(1, 6)
REFUSED_STREAM, CANCEL = 7, 8

MAX_31_BITS = 2**31 - 1
DEFAULT_WINDOW = 65_535
DEFAULT_FRAME_BYTES = 16_384

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HEADER = struct.Struct(">IBI")  # Length and type in one word, flags, stream id.
SETTING = struct.Struct(">HI")

_FIXED_LENGTHS = {PRIORITY: 5, RST_STREAM: 4, PING: 8, WINDOW_UPDATE: 4}
_NAMES_A_STREAM = {PRIORITY: True, RST_STREAM: True, SETTINGS: False, PING: False, GOAWAY: False}
_SETTING_RANGES = {
    ENABLE_PUSH: range(1),
    INITIAL_WINDOW_SIZE: range(MAX_31_BITS + 1),
    MAX_FRAME_SIZE: range(DEFAULT_FRAME_BYTES, 1 << 24),
}
_ERROR_NAMES = (
    "NO_ERROR PROTOCOL_ERROR INTERNAL_ERROR FLOW_CONTROL_ERROR SETTINGS_TIMEOUT STREAM_CLOSED FRAME_SIZE_ERROR "
    "REFUSED_STREAM CANCEL COMPRESSION_ERROR CONNECT_ERROR ENHANCE_YOUR_CALM INADEQUATE_SECURITY HTTP_1_1_REQUIRED"
)
_ERRORS = dict(enumerate(_ERROR_NAMES.split()))


def frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload) << 8 | kind, flags, stream_id) + payload


def error_name(code: int) -> str:
    return _ERRORS.get(code, f"HTTP/2 error {code}")


def check_control(kind: int, flags: int, stream_id: int, length: int) -> None:
    """Refuses a frame whose size or stream does not suit its type."""
    if (
        length != _FIXED_LENGTHS.get(kind, length)
        or (kind == SETTINGS and (length if flags & ACK else length % SETTING.size))
        or (kind == GOAWAY and length < 8)
    ):
        raise ProtocolError(f"a frame of type {kind} with {length} bytes")
    if kind in _NAMES_A_STREAM and _NAMES_A_STREAM[kind] != bool(stream_id):
        raise ProtocolError(f"a frame of type {kind} on stream {stream_id}")


def check_setting(name: int, value: int) -> None:
    if name in _SETTING_RANGES and value not in _SETTING_RANGES[name]:
        raise ProtocolError(f"a value of {value} for setting {name}, which is out of range")


def strip(payload: memoryview, flags: int) -> memoryview:
    """A frame's payload without its padding and priority."""
    start = (1 if flags & PADDED else 0) + (5 if flags & HAS_PRIORITY else 0)
    end = len(payload) - (payload[0] if flags & PADDED and payload else 0)
    if end < start:
        raise ProtocolError("a frame shorter than its padding")
    return payload[start:end]
