"""A server's frames, written out by hand, and streams that note what they hear."""

import struct

import hpack

from loadgen.wire.grpc import GrpcStream, request_headers

DATA, HEADERS, PRIORITY, RST_STREAM, SETTINGS, PUSH_PROMISE, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS, PADDED = 1, 1, 4, 8
TABLE_SIZE, STREAM_LIMIT, WINDOW, FRAME_SIZE = 1, 3, 4, 5
LARGEST = 2**31 - 1

REQUEST = request_headers("localhost:1", "/a.B/C", False, [("x-key", "value")])
HEAD = [(":status", "200"), ("content-type", "application/grpc")]
OK = [("grpc-status", "0")]


def frame(kind, flags, stream_id, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload


def settings(values=None):
    return frame(SETTINGS, 0, 0, b"".join(struct.pack(">HI", *pair) for pair in (values or {}).items()))


def goaway(last, code=0, words=b""):
    return frame(GOAWAY, 0, 0, struct.pack(">II", last, code) + words)


def reset(stream_id, code):
    return frame(RST_STREAM, 0, stream_id, code.to_bytes(4))


def widen(stream_id, increment):
    return frame(WINDOW_UPDATE, 0, stream_id, increment.to_bytes(4))


def block(fields):
    """Leaves the dynamic table alone, so it may be sent at any point."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in dict(fields).items()])


def headers(stream_id, fields, end=False):
    return frame(HEADERS, END_HEADERS | end, stream_id, block(fields))


def message(body):
    return b"\0" + len(body).to_bytes(4) + body


def reply(stream_id, body=b"reply"):
    return headers(stream_id, HEAD) + frame(DATA, 0, stream_id, message(body)) + headers(stream_id, OK, end=True)


def split_frames(data):
    """The whole frames at the start of `data` as (kind, flags, stream id, payload), and the rest."""
    frames, at = [], 0
    while len(data) >= (end := at + 9 + int.from_bytes(data[at : at + 3])):
        frames.append((data[at + 3], data[at + 4], int.from_bytes(data[at + 5 : at + 9]), data[at + 9 : end]))
        at = end
    return frames, data[at:]


class Recorder(GrpcStream):
    def __init__(self, keep=True):
        super().__init__()
        self.keep, self.messages, self.statuses, self.unprocessed = keep, [], [], False

    def on_message(self, message, at_ns):
        assert not self.statuses
        self.messages.append(message)

    def on_status(self, failure, at_ns):
        self.statuses.append(failure)

    def on_abort(self, failure, unprocessed, at_ns):
        self.unprocessed = unprocessed
        self.statuses.append(failure)


class Listener:
    """Holds (status, body) for each reply, and the Failure for each failure."""

    def __init__(self):
        self.heard = []

    def on_reply(self, head, body, first_ns, at_ns):
        self.heard.append((head.status, body))
        self.head, self.times = head, (first_ns, at_ns)

    def on_failure(self, failure, at_ns):
        self.heard.append(failure)
