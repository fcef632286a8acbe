import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadgen.errors import CONNECTION, Failure
from loadgen.wire import http1
from loadgen.wire.framing import ProtocolError
from loadgen.wire.http1 import Http1
from tests.wire.frames import Listener

LOST = Failure(CONNECTION, "lost")
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"

VALID = {  # The reply, its status and body, and whether the connection ends with it.
    "length": (HELLO, 200, b"hello", False),
    "empty": (OK + b"content-length:0\r\n\r\n", 200, b"", False),
    "chunked": (
        CHUNKED + b"2;a=b\r\nhe\r\nA\r\n\r\n0\r\n\r\nllo\r\n0\r\nX: y\r\n\r\n",
        200,
        b"he\r\n0\r\n\r\nllo",
        False,
    ),
    "chunked last of two codings": (OK + b"Transfer-Encoding: a, Chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n", 200, b"x", False),
    "a coding that only ends like it": (OK + b"Transfer-Encoding: unchunked\r\n\r\nhello", 200, b"hello", True),
    "until close": (OK + b"\r\nhello", 200, b"hello", True),
    "interim": (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + HELLO, 200, b"hello", False),
    "close": (OK + b"Connection: Close\r\nContent-Length: 2\r\n\r\nhi", 200, b"hi", True),
    "1.0": (b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nhi", 200, b"hi", True),
    "1.0 kept alive": (b"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nhi", 200, b"hi", False),
    "no content": (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b"", False),
    "not modified": (b"HTTP/1.1 304 \r\nContent-Length: 9\r\n\r\n", 304, b"", False),
    "error": (b"HTTP/1.1 400 Bad Request\r\nContent-Length: 3\r\n\r\nwhy", 400, b"why", False),
}
FORBIDDEN = {
    "another protocol": b"\0\0\0\4\0\0\0\0\0",
    "a broken status": b"HTTP/1.1 2x0 OK\r\n\r\n",
    "a status below 100": b"HTTP/1.1 099 OK\r\n\r\n",
    "a switch of protocol": b"HTTP/1.1 101 Switching\r\n\r\n",
    "a negative length": OK + b"Content-Length: -1\r\n\r\n",
    "a length of 5,000 digits": OK + b"Content-Length: " + b"0" * 5000 + b"\r\n\r\n",
    "two lengths": OK + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\n",
    "a length and chunks": OK + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
    "too much body": HELLO + b"!",
    "a second reply": CHUNKED + b"0\r\n\r\n" + HELLO,
    "a broken chunk": CHUNKED + b"x\r\n",
    "an endless head": OK + b"A: b\r\n" * 20_000,
    "endless interim replies": b"HTTP/1.1 100 Continue\r\n\r\n" * 1000,
    "endless trailers": CHUNKED + b"0\r\n" + b"A: b\r\n" * 20_000,
    "an endless chunk size": CHUNKED + b"0" * 100_000,
}


def ask(connection=None, keep=True):
    if connection is None:
        listener = Listener()
        connection = Http1(listener)
        connection.listener, connection.heard = listener, listener.heard
    connection.request([b"head", memoryview(b"body")], 8, keep)
    assert connection.take(100) == ([b"headbody"], 1, 1, False)
    return connection


def feed(connection, data, cuts=()):
    for at_ns, (start, end) in enumerate(itertools.pairwise([0, *cuts, len(data)])):
        scratch = bytearray(data[start:end])
        connection.feed(memoryview(scratch), at_ns)
        scratch[:] = bytes(len(scratch))  # As the next read would.


@pytest.mark.parametrize("before", [None, "same", "other"])
@pytest.mark.parametrize("name", VALID)
def test_a_reply_is_the_same_cut_at_any_byte_and_after_any_other(name, before):
    data, status, body, closes = VALID[name]
    for cuts, keep in itertools.product([[], range(1, len(data)), *([at] for at in range(1, len(data)))], (0, 1)):
        connection = ask(keep=keep)
        if before:
            feed(connection, data if before == "same" and not closes else OK + b"Content-Length: 1\r\n\r\n!")
            ask(connection, keep).heard.clear()
        feed(connection, data, cuts)
        if closes:
            assert connection.spent == (b"Length" in data)
            connection.eof(0)
        assert connection.spent == closes
        connection.lost(LOST, 0)
        assert connection.heard == [(status, body if keep or status != 200 else b"")]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(st.binary(min_size=1, max_size=3)), st.booleans(), st.integers(1, 60)), min_size=1))
def test_replies_on_one_connection_each_give_their_own_body(replies):
    connection = None
    for chunks, chunked, size in replies:
        connection, body = ask(connection), b"".join(chunks)
        data = OK + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
        if chunked:
            data = CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
        feed(connection, data, range(size, len(data), size))
    assert connection.heard == [(200, b"".join(chunks)) for chunks, *_ in replies]


def test_a_repeated_head_is_not_parsed_again(monkeypatch):
    connection = ask()
    feed(connection, HELLO)
    monkeypatch.setattr(http1, "_parse_head", None)
    feed(ask(connection), HELLO[:-5] + b"again", [len(HELLO) - 2, len(HELLO) - 1])
    assert connection.heard == [(200, b"hello"), (200, b"again")]
    assert (connection.listener.head.headers, connection.listener.times) == ({b"content-length": b"5"}, (0, 2))


def test_a_large_request_is_handed_over_in_turns_and_counted_once():
    connection, body = Http1(Listener()), bytes(range(256)) * 100
    connection.request([b"head", b"", memoryview(body)], 4 + len(body), False)
    turns = [connection.take(10_000) for _ in range(4)]
    assert b"".join(part for turn in turns for part in turn[0]) == b"head" + body
    assert [turn[1:] for turn in turns] == [(1, 0, True), (0, 0, True), (0, 1, False), (0, 0, False)]


def test_a_refusal_before_the_request_is_all_written_ends_the_connection():
    listener = Listener()
    connection = Http1(listener)
    connection.request([bytes(100_000)], 100_000, False)
    connection.take(10_000)
    feed(connection, b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
    assert (listener.heard, connection.spent) == ([(413, b"no")], True)


@pytest.mark.parametrize("size", [0, 10, 100_000])
def test_a_reply_before_any_request_was_written_is_refused(size):
    connection = Http1(Listener())
    if size:
        connection.request([bytes(size)], size, False)
    with pytest.raises(ProtocolError):
        feed(connection, HELLO)


@pytest.mark.parametrize("name", ["length", "chunked", "interim"])
def test_a_reply_cut_short_at_any_byte_is_a_failure(name):
    data = VALID[name][0]
    for size in range(1, len(data)):
        connection = ask()
        feed(connection, data[:size])
        connection.eof(0), connection.lost(LOST, 0)
        assert connection.heard == [LOST]


@pytest.mark.parametrize(("status", "heard"), [(200, LOST), (413, (413, b"half"))])
def test_a_body_of_no_length_that_ends_in_a_reset_is_no_success(status, heard):
    connection = ask()
    feed(connection, b"HTTP/1.1 %d X\r\n\r\nhalf" % status)
    connection.lost(LOST, 0)
    assert connection.heard == [heard]


def test_an_abandoned_request_hears_nothing():
    connection = ask()
    feed(connection, OK + b"\r\nhalf")
    connection.abandon(), connection.eof(0), connection.lost(LOST, 0)
    assert (connection.heard, connection.spent) == ([], True)


@pytest.mark.parametrize("name", FORBIDDEN)
def test_forbidden_input_is_a_protocol_error(name):
    with pytest.raises(ProtocolError):
        feed(ask(), FORBIDDEN[name], range(4096, len(FORBIDDEN[name]), 4096))


def test_only_the_start_of_an_errors_body_is_kept():
    connection = ask()
    feed(connection, b"HTTP/1.1 500 X\r\nContent-Length: 200000\r\n\r\n" + bytes(200_000), [100, 100_000])
    assert connection.heard == [(500, bytes(65_536))]


def test_a_kept_body_has_a_limit_and_a_counted_one_has_none(monkeypatch):
    monkeypatch.setattr(http1, "MAX_KEPT_BYTES", 4)
    counted = ask(keep=False)
    feed(counted, HELLO)
    assert counted.heard == [(200, b"")]
    with pytest.raises(ProtocolError):
        feed(ask(), HELLO)
