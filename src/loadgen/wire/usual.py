"""The reply that a connection gives again and again, recognized in one step.

Reading a reply frame by frame costs more than all the rest of a request. Most are the same three frames, apart from
the stream's id and the data: headers, data of one length, and trailers.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loadgen.wire.frames import DATA, END_HEADERS, END_STREAM, HEADER, HEADERS
from loadgen.wire.header_blocks import Headers

START_BYTES = 5  # Of the data, which must be the same too. They are gRPC's prefix.

_FORM = ((HEADERS, END_HEADERS), (DATA, 0), (HEADERS, END_HEADERS | END_STREAM))


@dataclass(frozen=True, slots=True)
class Usual:
    match: Callable[[memoryview, int], "re.Match[bytes] | None"]  # Its one group is the stream's id.
    size: int
    data_size: int


def learn(
    data: memoryview, position: int, known: Mapping[bytes, Headers], is_good: Callable[[Headers, bytes, Headers], bool]
) -> Usual | None:
    """From the reply that starts here, if it has that form. It holds for as long as the `known` blocks do."""
    payloads, ids, start = [], set(), position
    for kind, flags in _FORM:
        if position + HEADER.size > len(data):
            return None
        word, found_flags, stream_id = HEADER.unpack_from(data, position)
        position += HEADER.size + (word >> 8)
        if (word & 0xFF, found_flags) != (kind, flags) or position > len(data):
            return None
        payloads.append(bytes(data[position - (word >> 8) : position]))
        ids.add(stream_id)
    head, body, trailers = payloads
    if len(ids) > 1 or head not in known or trailers not in known or not is_good(known[head], body, known[trailers]):
        return None
    first, second, third = (
        re.escape(HEADER.pack(len(payload) << 8 | kind, flags, 0)[:-4])
        for payload, (kind, flags) in zip(payloads, _FORM, strict=True)
    )
    rest = b"%b.{%d}" % (re.escape(body[:START_BYTES]), len(body[START_BYTES:]))
    pattern = rb"%b(....)%b%b(?:\1)%b%b(?:\1)%b" % (first, re.escape(head), second, rest, third, re.escape(trailers))
    return Usual(re.compile(pattern, re.DOTALL).match, position - start, len(body))
