"""Signs that a level should end whatever the stabilizer says: nothing succeeds, or the queue only grows."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import pairwise

from loadgen.errors import CONNECTION, TIMEOUT
from loadgen.stats.samples import Samples
from loadgen.stats.spans import Span, join

_REFUSED_S, _LEAST_REFUSALS = 2.0, 3
_LEAST_LATER_REFUSALS = 10  # After a success. At a low rate, a few in a row come by chance.
_BLOCKS, _BLOCK_S, _BLOCK_REQUESTS = 3, 1.0, 3
_DELIVERED = 0.98
_LOOKS = (3, 6, 12)  # In blocks.
_EVIDENCE, _EARLY_EVIDENCE = (150, 2.5), (1000, 5.0)  # So many requests, or a shortfall of so many standard deviations.


class FailureWatch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._streak = Samples()  # Since the last success.
        self._failing_s = 0.0  # Since the first failure in it.
        self._succeeded = False

    @property
    def failing(self) -> bool:
        return bool(self._streak.errors)

    def add(self, span: Span, oldest_s: float) -> str | None:
        """Why the level has failed, if it has. `oldest_s` is the age of the oldest request in flight."""
        if span.requests:
            self._streak, self._failing_s, self._succeeded = Samples(), 0.0, True
            return None
        self._streak += span.total
        self._failing_s += span.wall_s if self.failing else 0
        errors = self._streak.errors
        if errors[TIMEOUT] and self._streak.wall_ns / len(span.workers) / 1e9 + span.wall_s >= self._timeout_s:
            return f"no request succeeded for {self._timeout_s:g} s (--timeout)"
        lenient = self._succeeded and CONNECTION not in errors and self._failing_s < self._timeout_s
        least = _LEAST_LATER_REFUSALS if lenient else _LEAST_REFUSALS
        # A request older than the failures may still succeed: a slow model's full queue refuses at once.
        if self._failing_s >= _REFUSED_S and errors.total() >= least and oldest_s < self._failing_s:
            return failure_reason(dict(errors), self._streak.messages)
        return None


def failure_reason(errors: dict[str, int], messages: dict[str, str]) -> str:
    if CONNECTION in errors:
        message = messages[CONNECTION]
        return message if "was lost" in message else f"the connection was lost: {message}"
    return f"every request failed: {messages[max(errors, key=lambda cause: errors[cause])]}"


class OverloadWatch:
    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._blocks: deque[Span] = deque(maxlen=max(_LOOKS))
        self._open: Span | None = None

    def add(self, span: Span) -> tuple[Span, ...] | None:
        """The spans that show an overload, once there is one."""
        block = self._open = span if self._open is None else self._open + span
        if block.wall_s + span.wall_s / 2 < _BLOCK_S or block.requests < _BLOCK_REQUESTS:
            return None
        self._blocks.append(block)
        self._open = None
        if _ended_per_s(block) >= _DELIVERED * self._rate:
            return None
        looks = (tuple(self._blocks)[-length:] for length in _LOOKS if length <= len(self._blocks))
        return next((blocks for blocks in looks if overloaded(blocks, self._rate, early=True)), None)


def overloaded(spans: Sequence[Span], rate: float, early: bool = False) -> bool:
    """Fewer requests end than are due, and even the quickest wait longer and longer, so the queue never empties."""
    if len(spans) < _BLOCKS:
        return False
    edges = [len(spans) * part // _BLOCKS for part in range(_BLOCKS + 1)]
    blocks = [join(spans[start:end]) for start, end in pairwise(edges)]
    if not all(block.requests and 0 < _ended_per_s(block) < _DELIVERED * rate for block in blocks):
        return False
    # Among few requests, a run of slow ones looks the same. Early looks are many, so each asks for more.
    whole, (many, deviations) = join(blocks), _EARLY_EVIDENCE if early else _EVIDENCE
    ended = whole.total.completions
    if ended < many and rate / _ended_per_s(whole) < 1 + deviations / math.sqrt(ended):
        return False
    # Each worker has a queue of its own endpoint, and one that is falling behind is enough.
    return any(
        all(
            later.latency.lowest - earlier.latency.lowest > (1 - _DELIVERED) / 2 * earlier.wall_ns
            for earlier, later in pairwise(stretches)
        )
        for stretches in zip(*(block.workers for block in blocks), strict=True)
    )


def _ended_per_s(block: Span) -> float:
    return sum(worker.completions * 1e9 / worker.duration_ns for worker in block.workers if worker.duration_ns)
