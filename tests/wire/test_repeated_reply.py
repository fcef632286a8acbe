"""Each short cut through HTTP/2 must do just what the frame-by-frame way would."""

from itertools import pairwise

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.wire import http2
from loadgen.wire.frames import (
    DATA,
    END_HEADERS,
    END_STREAM,
    HEADER_TABLE_SIZE,
    HEADERS,
    INITIAL_WINDOW_SIZE,
    SETTING,
    SETTINGS,
    frame,
)
from loadgen.wire.grpc import PREFIX, GrpcStream, framed

HEAD = [(":status", "200"), ("content-type", "application/grpc")]
# Each is the size of the message, the size that its prefix claims, and the status.
GOOD, REPLIES = (8, 8, "0"), [(8, 8, "0"), (9, 9, "0"), (8, 8, "13"), (8, 8, "14"), (8, 9, "0"), (0, 0, "0")]


class Counted(GrpcStream):
    def __init__(self, outcomes):
        super().__init__()
        self.outcomes, self.accepts_repeated = outcomes, True

    def on_repeated_reply(self, at_ns):
        self.outcomes.append((self.id, "pattern"))

    def on_message(self, message, at_ns):
        pass

    def on_status(self, failure, at_ns):
        self.outcomes.append((self.id, failure and failure.cause))


def play(replies, cuts=()):
    connection, encoder, outcomes, traffic = http2.Http2([(b":path", b"/")]), hpack.Encoder(), [], b""
    connection.feed(memoryview(frame(SETTINGS, 0, 0)), 0)
    for size, claimed, status in replies:
        stream = Counted(outcomes)
        if not connection.request(stream, b"hello"):
            connection.open(stream)
            connection.send(stream, [b"hello"], 5, True)
        traffic += frame(HEADERS, END_HEADERS, stream.id, encoder.encode(HEAD))
        traffic += frame(DATA, 0, stream.id, PREFIX.pack(0, claimed) + bytes([stream.id % 256]) * size)
        traffic += frame(HEADERS, END_HEADERS | END_STREAM, stream.id, encoder.encode([("grpc-status", status)]))
    edges = [0, *sorted(cut % len(traffic) for cut in cuts), len(traffic)]
    for start, end in pairwise(edges):
        connection.feed(memoryview(traffic[start:end]), 0)
    assert not connection.streams
    return outcomes


@pytest.fixture(autouse=True, scope="module")
def learn_at_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(http2, "_LEARN_EVERY", 1)
        yield


def test_a_repeated_reply_is_soon_the_usual_one():
    assert [outcome for _, outcome in play([GOOD] * 10)][3:] == ["pattern"] * 7


@given(st.lists(st.sampled_from([GOOD] * 6 + REPLIES), min_size=1, max_size=60), st.lists(st.integers(0), max_size=6))
def test_only_a_success_is_ever_taken_for_it(replies, cuts):
    causes = {"13": "grpc_internal", "14": "grpc_unavailable"}
    expected = [causes.get(status) or (None if size == claimed else "bad_reply") for size, claimed, status in replies]
    outcomes = play(replies, cuts)
    assert [stream_id for stream_id, _ in outcomes] == list(range(1, 2 * len(replies), 2))
    assert [None if outcome == "pattern" else outcome for _, outcome in outcomes] == expected


SIZES = st.sampled_from([1, 1, 1, 50, 9000])
CHANGES = st.tuples(st.sampled_from([HEADER_TABLE_SIZE, INITIAL_WINDOW_SIZE]), st.sampled_from([0, 20, 4096, 70_000]))


@given(st.lists(st.one_of(SIZES, SIZES, CHANGES), max_size=30))
def test_a_request_in_one_step_writes_what_two_steps_would(steps):
    def written(in_one_step):
        connection, taken = http2.Http2([(b":path", b"/a")]), []
        connection.feed(memoryview(frame(SETTINGS, 0, 0)), 0)
        for step in steps:
            if isinstance(step, tuple):
                connection.feed(memoryview(frame(SETTINGS, 0, 0, SETTING.pack(*step))), 0)
            elif not (in_one_step and connection.request(Counted([]), bytes(step))):
                connection.open(stream := Counted([]))
                connection.send(stream, [bytes(step)], step, True)
            buffers, *counts = connection.take(1 << 20)
            taken.append((b"".join(buffers), counts))
        return taken

    assert written(True) == written(False)


@given(st.lists(st.tuples(st.integers(0, 1), st.binary(max_size=9)), max_size=12), st.lists(st.integers(0), max_size=6))
def test_messages_on_streams_are_the_same_wherever_their_frames_are_cut(messages, cuts):
    connection, heard = http2.Http2([(b":path", b"/")]), []
    traffic = frame(SETTINGS, 0, 0)
    for stream in (streams := [Counted([]), Counted([])]):
        stream.keep, stream.on_message = (
            True,
            lambda message, _, own=stream: heard.append((streams.index(own), message)),
        )
        connection.open(stream)
        traffic += frame(HEADERS, END_HEADERS, stream.id, hpack.Encoder().encode(HEAD))
    traffic += b"".join(frame(DATA, 0, streams[index].id, b"".join(framed([body]))) for index, body in messages)
    for start, end in pairwise([0, *sorted(cut % len(traffic) for cut in cuts), len(traffic)]):
        connection.feed(memoryview(traffic[start:end]), 0)
    assert heard == messages
