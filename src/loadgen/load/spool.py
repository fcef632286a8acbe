"""Raw rows on disk, for an export. Replies are decoded when the rows are read, so that the load does not pay for it."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

from loadgen.errors import LoadgenError
from loadgen.inputs.tensors import map_strings
from loadgen.inputs.workload import Request, Tensor
from loadgen.targets.base import Reply


@dataclass(frozen=True)
class Row:
    """One successful request. Times are monotonic."""

    request: int
    sequence_id: int | None
    sent_ns: int
    responses: list[tuple[int, Reply]]


@dataclass(frozen=True)
class Rows:
    """A level's raw rows, which can be read once."""

    rows: Iterator[Row]
    requests: Sequence[Request]
    started_ns: int  # On the monotonic clock, where the windows' times start.

    def hiding(self, hide: Callable[[str], str]) -> "Rows":
        """These rows with `hide` applied to the text in their replies, where a server may have echoed a secret."""

        def hidden(reply: Reply) -> list[Tensor]:
            return [map_strings(tensor, hide) for tensor in reply()]

        rows = (
            replace(row, responses=[(at_ns, partial(hidden, reply)) for at_ns, reply in row.responses])
            for row in self.rows
        )
        return replace(self, rows=rows)


def write_row(file: BinaryIO, row: Row | None) -> None:
    """None ends a level's rows."""
    try:
        pickle.dump(row, file)
        if row is None:
            file.flush()
    except OSError as error:
        raise LoadgenError(f"cannot keep the rows of the profile export: {error.strerror}") from None


def read_rows(file: BinaryIO) -> Iterator[Row]:
    """One level's rows, which are then removed. The worker appends, so it goes on from the start."""
    file.seek(0)
    try:
        while (row := pickle.load(file)) is not None:
            yield row
    except (EOFError, pickle.UnpicklingError):
        return  # The worker was stopped before it ended the level.
    finally:
        file.truncate(0)
