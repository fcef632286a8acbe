"""HPACK for a connection whose headers repeat.

Coding a block costs more than all the rest of a request. A block that leaves the dynamic table as it was means
the same until the table next changes, so it is coded once and remembered.
"""

from collections.abc import Mapping, Sequence

import hpack

from loadgen.wire.framing import MAX_HEAD_BYTES, ProtocolError

Headers = Mapping[bytes, bytes]

_DEFAULT_TABLE_BYTES = 4096
_MAX_REMEMBERED = 64


def _state(coder: hpack.Encoder | hpack.Decoder) -> object:
    table = coder.header_table
    return table.maxsize, tuple(table.dynamic_entries)


class BlockEncoder:
    """Encodes the same headers again and again. `steady` is the block, once it has stopped changing."""

    def __init__(self, headers: Sequence[tuple[bytes, bytes]]) -> None:
        self._headers = list(headers)
        self._encoder = hpack.Encoder()
        self._sizes: list[int] = []
        self.steady = b""

    def limit_table(self, size: int) -> None:
        self._sizes.append(min(size, _DEFAULT_TABLE_BYTES))
        self._sizes = [min(self._sizes), self._sizes[-1]]  # RFC 7541 section 4.2: the smallest, then the last.
        self.steady = b""

    def encode(self) -> bytes:
        before = _state(self._encoder)
        sizes, self._sizes = self._sizes, []
        for size in sizes:
            if size != self._encoder.header_table_size:
                self._encoder.header_table_size = size
        block = self._encoder.encode(self._headers)
        if not sizes and _state(self._encoder) == before:
            self.steady = block
        return block


class BlockDecoder:
    """Look a block up in `known` first, and call `decode` when it is not there."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(max_header_list_size=MAX_HEAD_BYTES)
        self.known: dict[bytes, Headers] = {}

    def decode(self, block: bytes) -> Headers:
        before = _state(self._decoder)
        try:
            fields = self._decoder.decode(block, raw=True)
        except hpack.HPACKError as error:
            raise ProtocolError(f"a header block that cannot be decoded ({error})") from None
        headers = {bytes(name): bytes(value) for name, value in fields}
        if _state(self._decoder) != before or len(self.known) >= _MAX_REMEMBERED:
            self.known.clear()
        else:
            self.known[block] = headers
        return headers
