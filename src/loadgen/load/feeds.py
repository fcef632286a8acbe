"""What a free slot sends next: the steps in turn, or the next step of its sequence."""

import os
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from typing import Protocol

from loadgen.plan import Sequences
from loadgen.targets.base import SequenceStep

_GENERATED_LENGTH = 20

Send = tuple[int, SequenceStep | None]


class Feed(Protocol):
    def next(self, slot: int) -> Send | None:
        """None when this slot has nothing more to send in this level."""

    def failed(self, slot: int) -> None: ...

    def stop(self) -> None:
        """From now on, gives only what must still be sent to leave the server clean."""


def numbers(worker: int, workers: int, own: int | None, shared: range = range(0), counter: int = -1) -> Iterator[int]:
    """The numbers of the requests that one worker sends: `own` of them, or no end, and then any left of `shared`.

    All workers draw from `shared` through the offset of one open file, `counter`, which the kernel moves atomically.
    So a quick worker sends more than a slow one, and every slot is busy until the count is reached.
    """
    yield from islice(count(worker, workers), own)
    while shared and (drawn := os.lseek(counter, 1, os.SEEK_CUR)) <= len(shared):
        yield shared[drawn - 1]


class Numbering:
    """One worker's way through numbered requests, or through their streams."""

    def __init__(self, first: int) -> None:
        self._first = first
        self.next_number = 0

    def _each(self, numbers: Iterator[int]) -> Iterator[int]:
        for number in numbers:
            self.next_number = self._first + number + 1
            yield self._first + number

    def steps(self, numbers: Iterator[int]) -> Feed:
        return StepFeed(sys.maxsize, 0, self._each(numbers))

    def streams(self, numbers: Iterator[int], streams: Sequence[range]) -> Iterator[range]:
        for number in self._each(numbers):
            lap, index = divmod(number, len(streams))
            passed = lap * streams[-1].stop
            yield range(passed + streams[index].start, passed + streams[index].stop)


class StepFeed:
    """The workload's requests in turn."""

    def __init__(self, requests: int, first: int, numbers: Iterator[int]) -> None:
        self._sends: Iterator[Send] = (((first + number) % requests, None) for number in numbers)

    def next(self, slot: int) -> Send | None:
        return next(self._sends, None)

    def failed(self, slot: int) -> None:
        """Steps do not depend on one another."""

    def stop(self) -> None:
        self._sends = iter(())


@dataclass
class _LiveSequence:
    id: int
    stream: range
    length: int
    sent: int = 0


class SequenceSource:
    """One worker's sequences: their ids, streams and lengths. It lasts for the run, so that levels share no ids."""

    def __init__(self, settings: Sequences, streams: Sequence[range], whole: bool, ids: range, seed: str) -> None:
        """With `whole`, a sequence is as long as its stream, unless a length is set."""
        self._settings, self._streams, self._whole = settings, streams, whole
        self._ids = chain.from_iterable(repeat(ids))
        self._random = random.Random(seed)
        self.in_turn: Iterator[range] | None = None  # The streams to take, in place of random ones.

    def begin(self, taken: set[int]) -> _LiveSequence:
        stream = next(self.in_turn) if self.in_turn else self._random.choice(self._streams)
        length = self._settings.length
        if length is None and self._whole:
            length = len(stream)
        else:
            spread = self._settings.variation_percent / 100
            length = max(1, round((length or _GENERATED_LENGTH) * (1 + self._random.uniform(-spread, spread))))
        return _LiveSequence(next(number for number in self._ids if number not in taken), stream, length)


class SequenceFeed:
    """A slot holds one sequence at a time. Each step, the closing one too, takes one of `numbers`, so where those run
    out the sequences are cut short to fit."""

    def __init__(self, source: SequenceSource, numbers: Iterator[int]) -> None:
        self._source = source
        self._numbers = numbers
        self._live: dict[int, _LiveSequence] = {}
        self._ids: dict[int, int] = {}  # By slot. An id stays taken while its last step is in flight.
        self._taken: set[int] = set()

    def next(self, slot: int) -> Send | None:
        live = self._live.get(slot)
        if live is None:
            if next(self._numbers, None) is None:  # This one is kept for the closing step.
                return None
            self._taken.discard(self._ids.get(slot, 0))
            live = self._live[slot] = self._source.begin(self._taken)
            self._ids[slot] = live.id
            self._taken.add(live.id)
        position = live.sent
        live.sent += 1
        end = live.sent >= live.length or next(self._numbers, None) is None
        if end:
            del self._live[slot]
        return live.stream[position % len(live.stream)], SequenceStep(live.id, position == 0, end)

    def failed(self, slot: int) -> None:
        """The server's state is now unknown, so the sequence ends with its next step."""
        if slot in self._live:
            self._live[slot].length = 0

    def stop(self) -> None:
        self._numbers = iter(())
