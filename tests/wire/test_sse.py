from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.wire.framing import ProtocolError
from loadgen.wire.sse import MAX_EVENT_BYTES, EventParser

LINES = st.text(st.sampled_from("a :é😀\u2028\x0b\x85\ufeff"), max_size=6).map(str.encode)
EVENTS = st.lists(st.tuples(st.sampled_from([b"", b"error"]), st.lists(LINES, min_size=1, max_size=3)), max_size=5)


def read(stream, cuts=()):
    events, ends = EventParser(), sorted([0, len(stream), *(cut % (len(stream) + 1) for cut in cuts)])
    return [event for start, end in pairwise(ends) for event in events.feed(memoryview(stream)[start:end])]


@given(EVENTS, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.booleans(), st.lists(st.integers(0, 999)))
def test_events_come_out_as_they_went_in_wherever_they_are_cut(events, end, marked, cuts):
    stream = b"\xef\xbb\xbf" * marked
    for name, lines in events:
        fields = [*(b"data: " + line for line in lines), b": a comment", b"id: 7", *[b"event: " + name] * bool(name)]
        stream += end.join([*fields, b"", b""])
    expected = [(name, b"\n".join(lines)) for name, lines in events]
    assert read(stream, cuts) == read(stream, range(len(stream))) == expected


@given(st.lists(st.sampled_from([b"data", b"event", b":", b" ", b"\r", b"\n", b"\xff", b"\xef\xbb\xbf"])).map(b"".join))
def test_any_bytes_read_the_same_one_at_a_time(stream):
    assert read(stream, range(len(stream))) == read(stream)


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data:a\n\ndata:  b\n\n", [(b"", b"a"), (b"", b" b")]),
        (b"data\n\ndata\ndata\n\n", [(b"", b""), (b"", b"\n")]),
        (b"event: lost\n\ndata: a\n\n", [(b"", b"a")]),
        (b"data: a\r\n\ndata: unfinished\n", [(b"", b"a")]),
        (b"error: full\n\n", [(b"error", b"full")]),
    ],
)
def test_fields_are_read_by_the_rules(stream, expected):
    assert read(stream) == expected


@pytest.mark.parametrize("piece", [b"x" * 2**20, b"data: " + b"x" * 2**20 + b"\n"], ids=["line", "event"])
def test_what_never_ends_is_refused(piece):
    events = EventParser()
    with pytest.raises(ProtocolError, match="an event of more than"):
        for _ in range(MAX_EVENT_BYTES // 2**20 + 1):
            events.feed(piece)


PARTS = [
    b"data: a\n\n",
    b"data: ",
    b"data: \n\n",
    b"data: a\rb\n\n",
    b"event: e\n",
    b"\n",
    b"\r",
    b"a",
    b"\xef\xbb\xbf",
]


@given(st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=2).map(b"".join), max_size=12))
def test_a_lone_event_is_what_the_whole_parser_would_give(pieces):
    parser, events = EventParser(), []
    for piece in pieces:
        data = parser.lone_data(piece)
        events += parser.feed(piece) if data is None else [(b"", data)]
    assert events == read(b"".join(pieces))


def test_every_token_after_the_first_is_a_lone_event():
    parser = EventParser()
    parser.feed(b"data: a\n\n")
    assert [parser.lone_data(memoryview(b"data: b\n\n")) for _ in range(2)] == [b"b", b"b"]
