"""Feeds damaged server traffic to the framings: `python -m tests.wire.fuzz SECONDS [FIRST_SEED]`.

A case is a function of its seed alone. It must end in ProtocolError or nothing, soon, with each request ended once.
"""

import collections
import contextlib
import itertools
import random
import re
import sys
import time
import traceback

import hpack

from loadgen.errors import BAD_REPLY, Failure
from loadgen.wire.framing import ProtocolError
from loadgen.wire.http1 import Http1
from loadgen.wire.http2 import Http2
from tests.wire import frames as f

LOST = Failure(BAD_REPLY, "lost")
SLOW_S = 0.5
TOKENS = [
    *(b"\0", b"\xff", b"\x7f", b"\x80", b"\x3f", b"\x20", b"\x7f\xff\xff\xff", b"\0\0\0\0", b"\r\n", b"\r\n\r\n"),
    *(b"\n", b" ", b"\t", b",", b";", b"-", b"+", b"0", b"9", b"f", b"%", b"%ff", b"chunked", b"101", b"HTTP/1.0"),
    *(b"Content-Length: 3\r\n", b"Content-Length:\r\n", b"Transfer-Encoding: chunked\r\n", b"Transfer-Encoding:\r\n"),
    *(b"Connection: upgrade\r\nUpgrade: h2c\r\n", b"Connection: close\r\n"),
]
FIELDS = [(":status", b"200"), ("content-type", b"application/grpc"), ("grpc-status", b"3"), ("grpc-message", b"a%20b")]
HTTP1 = [
    b"HTTP/1.1 200 OK\r\nContent-Type: a/b\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3;a=b\r\nabc\r\n2\r\nde\r\n0\r\nX: y\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 400 Bad\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}",
    b"HTTP/1.0 200 OK\r\n\r\nuntil it closes",
    b"HTTP/1.1 204 No Content\r\nContent-Length: 10\r\n\r\n",
]


def http2_frames():
    encode = hpack.Encoder().encode
    head, error = encode(f.HEAD), [*f.HEAD, ("grpc-status", "13"), ("grpc-message", "a%20b")]
    return [
        (f.SETTINGS, 0, 0, f.settings({f.TABLE_SIZE: 100, f.STREAM_LIMIT: 9, f.WINDOW: 9, f.FRAME_SIZE: 20000})[9:]),
        (f.SETTINGS, f.ACK, 0, b""),
        (f.HEADERS, 0, 1, head[:3]),
        (f.CONTINUATION, f.END_HEADERS, 1, head[3:]),
        (f.WINDOW_UPDATE, 0, 0, b"\0\1\0\0"),
        (f.DATA, f.PADDED, 1, b"\2" + f.message(b"abc") + b"\0\0"),
        (f.HEADERS, f.END_HEADERS | 0x20, 3, bytes(5) + encode(f.HEAD)),
        (f.DATA, 0, 3, (f.message(b"one") + f.message(b"two"))[:10]),
        (f.PING, 0, 0, bytes(8)),
        (f.DATA, 0, 3, f.message(b"two")[2:]),
        (f.HEADERS, f.END_HEADERS | f.END_STREAM, 1, encode(f.OK)),
        (f.WINDOW_UPDATE, 0, 3, b"\0\1\0\0"),
        (f.HEADERS, f.END_HEADERS | f.END_STREAM, 5, encode(error)),
        (f.RST_STREAM, 0, 7, b"\0\0\0\7"),
        (f.GOAWAY, 0, 0, f.goaway(3, 11, b"too many")[9:]),
        (f.HEADERS, f.END_HEADERS | f.END_STREAM, 3, encode(f.OK)),
    ]


HTTP2 = http2_frames()


def damage(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        values = [match.end() for match in re.finditer(rb": |\n", data[:200])]
        start = rng.choice(values) if values and rng.random() < 0.4 else rng.randint(0, len(data))
        end = start + rng.choice((0, 1, 1, 4, 20))
        token = rng.choice((rng.choice(TOKENS), rng.randbytes(1), data[start:end][:4], b""))
        data[start:end] = token * rng.choice((1, 1, 1, 1, 2, 30, 5000))
    return bytes(data)


def pieces(rng, data):
    cuts = sorted(rng.randint(0, len(data)) for _ in range(rng.choice((0, 1, 6))))
    return [memoryview(data)[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)]) if start < end]


def http2_case(rng):
    frames = [list(frame) for frame in HTTP2]
    for _ in range(rng.randint(1, 3)):
        frame, choice = rng.choice(frames), rng.randrange(9)
        if choice < 3:
            frame[choice] = rng.choice((rng.randrange(12), rng.randrange(256)))
        elif choice < 6:
            frame[3] = damage(rng, frame[3])
        elif choice == 6:
            frames.insert(rng.randrange(len(frames)), frame)
        elif choice == 7:  # Damage to a coded block seldom gets past HPACK.
            fields = [(name, damage(rng, value) if rng.random() < 0.4 else value) for name, value in FIELDS]
            frame[0], frame[1] = f.HEADERS, f.END_HEADERS | rng.randrange(2)
            frame[3] = hpack.Encoder().encode([(name, value[:5000], True) for name, value in fields], huffman=False)
        else:
            frames.remove(frame)
    data = b"".join(f.frame(*frame) for frame in frames)
    connection, streams = Http2(f.REQUEST[:2]), [f.Recorder(keep=rng.random() < 0.5) for _ in range(5)]
    for stream in streams:
        size = rng.choice((10, 70_000))
        connection.open(stream)
        connection.send(stream, [bytes(size)], size, rng.random() < 0.7)
    with contextlib.suppress(ProtocolError):
        for piece in pieces(rng, damage(rng, data) if rng.random() < 0.2 else data):
            connection.take(1 << 16)
            connection.feed(piece, 0)
    connection.lost(LOST, 0)
    assert all(len(stream.statuses) == 1 for stream in streams)


def http1_case(rng):
    listener, reply = f.Listener(), rng.choice(HTTP1)
    connection, asked = Http1(listener), 0
    with contextlib.suppress(ProtocolError):
        for data in (rng.choice((reply, HTTP1[0])), damage(rng, reply)):
            if not connection.spent and len(listener.heard) == asked:
                asked += 1
                connection.request([b"request"], 7, rng.random() < 0.5)
                connection.take(1 << 16)
            for piece in pieces(rng, data):
                connection.feed(piece, 0)
        connection.eof(0)
    connection.lost(LOST, 0)
    assert len(listener.heard) == asked


def run_case(seed):
    (http1_case if seed % 2 else http2_case)(random.Random(seed))


def main(seconds, first_seed=0):
    findings, deadline = collections.defaultdict(list), time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        started = time.process_time()
        try:
            run_case(seed)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            findings[f"{type(error).__name__} at {place.filename}:{place.lineno}"].append(seed)
        if time.process_time() - started > SLOW_S:
            findings["slow"].append(seed)
        if time.monotonic() > deadline:
            break
    lines = [f"{name}: {len(seeds)} times, first with seed {seeds[0]}" for name, seeds in findings.items()]
    sys.stdout.write("\n".join([f"{seed - first_seed + 1} cases", *lines, ""]))
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
