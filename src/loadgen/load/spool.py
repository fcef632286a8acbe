"""Raw rows on disk, for an export. Replies are decoded when the rows are read, so that the load does not pay for it."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from loadgen.errors import LoadgenError
from loadgen.inputs.workload import Request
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
