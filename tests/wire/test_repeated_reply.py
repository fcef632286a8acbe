"""The one-step way through a repeated reply must tell every stream just what the frame-by-frame way would."""

from itertools import pairwise

import hpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.wire import http2
from loadgen.wire.frames import DATA, END_HEADERS, END_STREAM, HEADERS, SETTINGS, frame
from loadgen.wire.grpc import PREFIX, GrpcStream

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
