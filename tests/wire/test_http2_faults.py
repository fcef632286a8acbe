"""What a server must not send over HTTP/2 or gRPC."""

import gzip
import random

import pytest

from loadgen.wire import grpc
from loadgen.wire.framing import ProtocolError
from loadgen.wire.http2 import Http2
from tests.wire import frames as f
from tests.wire import fuzz

HEAD, TRAILERS = f.headers(1, f.HEAD), f.headers(1, f.OK, end=True)
MESSAGE = f.frame(f.DATA, 0, 1, f.message(b"reply"))
UNFINISHED = f.frame(f.HEADERS, 0, 1, b"\x88")


GZIP_HEAD = f.headers(1, [*f.HEAD, ("grpc-encoding", "gzip")])


def compressed(data, flag=1):
    return bytes([flag]) + len(data).to_bytes(4) + data


def hear(data, greeting=None, **settings):
    client, stream = Http2(f.REQUEST), f.Recorder()
    for name, value in settings.items():
        setattr(stream, name, value)
    client.open(stream)
    client.send(stream, [f.message(b"")], 5, True)
    client.feed(memoryview((f.settings() if greeting is None else greeting) + data), 0)
    return stream


FORBIDDEN = {
    "an oversized frame": b"\xff\xff\xff\0\0\0\0\0\1",
    "data on stream 0": f.frame(f.DATA, 0, 0),
    "headers on an unopened stream": f.headers(3, f.HEAD),
    "a reset of an unopened stream": f.reset(3, 0),
    "a reset of stream 0": f.reset(0, 0),
    "a window for an even stream": f.widen(2, 1),
    "a ping on a stream": f.frame(f.PING, 0, 1, bytes(8)),
    "settings on a stream": f.frame(f.SETTINGS, 0, 1),
    "a goaway on a stream": f.frame(f.GOAWAY, 0, 1, bytes(8)),
    "a short ping": f.frame(f.PING, 0, 0, bytes(7)),
    "a short goaway": f.frame(f.GOAWAY, 0, 0, bytes(7)),
    "a short window update": f.frame(f.WINDOW_UPDATE, 0, 0, b"\1"),
    "short settings": f.frame(f.SETTINGS, 0, 0, bytes(5)),
    "an acknowledgement with settings": f.frame(f.SETTINGS, f.ACK, 0, bytes(6)),
    "push turned on": f.settings({2: 1}),
    "a push": f.frame(f.PUSH_PROMISE, f.END_HEADERS, 1, bytes(4)),
    "a tiny frame size": f.settings({f.FRAME_SIZE: 1}),
    "a huge initial window": f.settings({f.WINDOW: 2**31}),
    "an empty window update": f.widen(0, 0),
    "a window overflowed by an update": f.widen(1, f.LARGEST),
    "a window overflowed by settings": f.widen(1, 100) + f.settings({f.WINDOW: f.LARGEST}),
    "more padding than frame": HEAD + f.frame(f.DATA, f.PADDED, 1, b"\2\0"),
    "a stray continuation": f.frame(f.CONTINUATION, f.END_HEADERS, 1),
    "an interrupted block": UNFINISHED + MESSAGE,
    "an index outside the table": f.frame(f.HEADERS, f.END_HEADERS, 1, b"\xff\x10"),
    "an endless integer": f.frame(f.HEADERS, f.END_HEADERS, 1, b"\xff" * 100_000 + b"\0"),
    "a block that expands": f.frame(f.HEADERS, f.END_HEADERS, 1, b"\x40\1a\x7e" + bytes(126) + b"\xbe" * 9000),
    "endless continuations": UNFINISHED + f.frame(f.CONTINUATION, 0, 1, bytes(1000)) * 100,
    "endless empty continuations": UNFINISHED + f.frame(f.CONTINUATION, 0, 1) * 2000,
    "endless pings": f.frame(f.PING, 0, 0, bytes(8)) * 11_000,
    "endless headers": HEAD * 3,
    "data before headers": MESSAGE,
    "data after trailers": HEAD + f.headers(1, f.OK) + MESSAGE,
    "a status before the data": f.headers(1, f.HEAD + f.OK) + MESSAGE,
    "a compressed message with no encoding": HEAD + f.frame(f.DATA, 0, 1, compressed(gzip.compress(b""))),
    "an unknown compression flag": GZIP_HEAD + f.frame(f.DATA, 0, 1, compressed(gzip.compress(b""), 2)),
    "broken gzip": GZIP_HEAD + f.frame(f.DATA, 0, 1, compressed(b"not gzip")),
    "gzip cut short": GZIP_HEAD + f.frame(f.DATA, 0, 1, compressed(gzip.compress(b"reply")[:-1])),
    "bytes after the gzip": GZIP_HEAD + f.frame(f.DATA, 0, 1, compressed(gzip.compress(b"reply") + b"!")),
    "a message too large to keep": HEAD + f.frame(f.DATA, 0, 1, b"\0\xff\xff\xff\xff"),
}
UNSUCCESSFUL = {
    "no trailers": (HEAD + f.frame(f.DATA, f.END_STREAM, 1, f.message(b"reply")), "bad_reply"),
    "no status": (HEAD + MESSAGE + f.headers(1, [("a", "b")], end=True), "bad_reply"),
    "half a message": (HEAD + f.frame(f.DATA, 0, 1, f.message(b"reply")[:-1]) + TRAILERS, "bad_reply"),
    "half a prefix": (HEAD + f.frame(f.DATA, 0, 1, b"\0\0") + TRAILERS, "bad_reply"),
    "a page": (f.headers(1, [(":status", "200"), ("content-type", "text/html")]) + MESSAGE + TRAILERS, "bad_reply"),
    "an error page": (f.headers(1, [(":status", "502")]) + f.frame(f.DATA, f.END_STREAM, 1, b"<html>"), "http_502"),
    "an error called OK": (f.headers(1, [*f.HEAD, (":status", "503")]) + MESSAGE + TRAILERS, "http_503"),
    "a status of no known kind": (HEAD + f.headers(1, [("grpc-status", "x")], end=True), "grpc_unknown"),
    "a proxy's status": (f.headers(1, [(":status", "204"), ("grpc-status", "14")], end=True), "grpc_unavailable"),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_forbidden_input_is_a_protocol_error(name):
    with pytest.raises(ProtocolError):
        hear(FORBIDDEN[name])


def test_an_http1_server_is_told_apart():
    with pytest.raises(ProtocolError, match="other than HTTP/2"):
        hear(b"HTTP/1.1 400 Bad Request\r\n\r\n", greeting=b"")


@pytest.mark.parametrize("name", UNSUCCESSFUL)
def test_a_call_without_a_whole_grpc_reply_fails(name):
    data, cause = UNSUCCESSFUL[name]
    assert [failure and failure.cause for failure in hear(data).statuses] == [cause]


def test_damaged_traffic_of_either_protocol_ends_each_request_once():
    for seed in range(1000):
        fuzz.run_case(seed)


def test_a_message_is_not_inflated_past_the_limit(monkeypatch):
    monkeypatch.setattr(grpc, "MAX_KEPT_BYTES", 10_000)
    fitting, larger = (f.frame(f.DATA, 0, 1, compressed(gzip.compress(bytes(size)))) for size in (10_000, 10_001))
    assert hear(GZIP_HEAD + fitting).messages == [bytes(10_000)]
    with pytest.raises(ProtocolError, match="inflates to more than 10000 bytes"):
        hear(GZIP_HEAD + larger)
    assert hear(GZIP_HEAD + larger, keep=False).messages == [b""]


def test_compressed_and_plain_messages_are_read_however_they_are_cut():
    for seed in range(100):
        draw = random.Random(seed)
        messages, keep_bytes = [draw.randbytes(draw.randrange(200)) for _ in range(4)], draw.choice([50, 1000])
        data = b"".join(draw.choice([f.message(each), compressed(gzip.compress(each))]) for each in messages)
        size = draw.randrange(1, 300)
        frames = b"".join(f.frame(f.DATA, 0, 1, data[start : start + size]) for start in range(0, len(data), size))
        stream = hear(GZIP_HEAD + frames + TRAILERS, keep_bytes=keep_bytes)
        assert (stream.messages, stream.statuses) == ([each[:keep_bytes] for each in messages], [None])
