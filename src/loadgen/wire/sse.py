"""Server-sent events (the HTML standard, section 9.2): bytes in, whole events out.

Rules:
- The stream may be cut anywhere. Data stays bytes, so a cut inside a character does no harm.
- An event that lacks its blank line is not given. Comments, `id` and `retry` are skipped.
- Beyond the standard, `error: TEXT` is an event named "error", as older releases of llama.cpp send it.
"""

import re
from codecs import BOM_UTF8
from typing import NamedTuple

from loadgen.wire.framing import Buffer, ProtocolError

MAX_EVENT_BYTES = 16 << 20
_RETURN = ord("\r")
_match_one_line = re.compile(rb"data: (.*)\n\n").fullmatch


class Event(NamedTuple):
    name: bytes  # Empty unless the server gave one.
    data: bytes


class EventParser:
    def __init__(self) -> None:
        self._line = bytearray()  # The start of a line whose end has not arrived.
        self._first_line = True
        self._after_return = False  # A line feed that comes next belongs to the line before.
        self._name = b""
        self._data = bytearray()
        self._between_events = False  # A line has ended, and nothing of the next event has come.

    def lone_data(self, piece: Buffer) -> bytes | None:
        """The event's data, if the piece is just one event of one data line, as a token nearly always is.

        Then the piece has been consumed. Otherwise it has not, and must go to `feed`.
        """
        if self._between_events and len(piece) <= MAX_EVENT_BYTES and (found := _match_one_line(piece)):
            data = found[1]
            return None if _RETURN in data else data
        return None

    def feed(self, piece: Buffer) -> list[Event]:
        """Raises ProtocolError."""
        if not piece:
            return []
        text = bytes(piece[1:] if self._after_return and piece[:1] == b"\n" else piece)
        self._after_return = text.endswith(b"\r")
        lines = text.splitlines()
        rest = lines.pop() if lines and text[-1] not in b"\r\n" else b""
        if lines and self._line:
            lines[0], self._line = bytes(self._line) + lines[0], bytearray()
        if lines and self._first_line:
            lines[0], self._first_line = lines[0].removeprefix(BOM_UTF8), False
        self._line += rest
        events = []
        for line in lines:
            field, _, value = line.partition(b":")
            if not line:
                if self._data:
                    events.append(Event(self._name, bytes(self._data[:-1])))
                self._name, self._data = b"", bytearray()
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif field in (b"data", b"error"):
                self._data += value.removeprefix(b" ") + b"\n"
                if field == b"error":
                    self._name = field
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise ProtocolError(f"an event of more than {MAX_EVENT_BYTES} bytes")
        self._between_events = not (self._first_line or self._after_return or self._line or self._name or self._data)
        return events
