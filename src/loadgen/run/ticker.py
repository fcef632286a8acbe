"""One hold of a load, seen from the parent: starts the workers, gathers a span at each tick, and drains."""

import asyncio
import time
from collections import Counter

from loadgen.errors import Failure
from loadgen.load.pool import Pool, call_all
from loadgen.load.worker import Hold, Report
from loadgen.run.snapshots import Mark, Marks
from loadgen.stats.spans import Span

_START_DELAY_NS = 2_000_000  # Time for every worker to hear of a schedule's zero before it comes.
_STALL_S = 0.5


class Ticker:
    def __init__(self, pool: Pool, marks: Marks) -> None:
        self._pool, self._marks = pool, marks
        self.reports: list[Report] = []
        self._collecting: asyncio.Task[list[Report]] | None = None
        self.mark: Mark | None = None  # At the end of the latest span.
        self.started_s = time.monotonic()
        self._longest_s = 0.0  # That a worker has waited before a completion.
        # Over every hold, lead-in and drain included.
        self.attempts = 0
        self.errors: Counter[str] = Counter()
        self.messages: dict[str, str] = {}

    async def start(self, hold: Hold) -> Failure | None:
        """Says why it cannot connect, if so."""
        failures: list[Failure | None] = await call_all(self._pool, "prepare", hold)
        if failure := next(filter(None, failures), None):
            self._count(1, Counter([failure.cause]), {failure.cause: failure.message})
            return failure
        self.mark = await self._marks.at_rest()
        self.started_s = self._ticked_s = time.monotonic()
        self._cpu_ns = time.process_time_ns()
        self.reports = []
        await call_all(self._pool, "start", time.monotonic_ns() + _START_DELAY_NS)
        return None

    async def tick(self, wait_s: float, marked: bool = True) -> Span:
        # A signal must not lose what the workers are about to hand over, so the drain's first tick takes it.
        due_s = self._ticked_s + wait_s
        left_s = max(0.0, due_s - time.monotonic())
        self._collecting = self._collecting or asyncio.create_task(call_all(self._pool, "collect", left_s))
        earlier = self.reports
        self.reports, self._collecting = await asyncio.shield(self._collecting), None
        before, start_s, cpu_ns = self.mark, self._ticked_s - self.started_s, self._cpu_ns
        self._ticked_s, self._cpu_ns = time.monotonic(), time.process_time_ns()
        if marked:
            self.mark = self._marks.mark(min(due_s, self._ticked_s), self.in_flight)
        samples = tuple(each.samples for each in self.reports)
        span = Span(start_s, samples, self._cpu_ns - cpu_ns, before, self.mark, self._stalled(earlier))
        self._count(span.total.completions, span.total.errors, span.total.messages)
        return span

    def _stalled(self, earlier: list[Report]) -> bool:
        """Whether a worker has waited far longer than any did before. So stalls that recur hold no level open."""
        waits_s = [was.oldest_s for was, now in zip(earlier, self.reports, strict=False) if now.samples.completions]
        self._longest_s = max([self._longest_s, *waits_s])
        limit_s = _STALL_S + 2 * self._longest_s
        return any(not report.samples.completions and report.oldest_s > limit_s for report in self.reports)

    def _count(self, attempts: int, errors: Counter[str], messages: dict[str, str]) -> None:
        self.attempts += attempts
        self.errors += errors
        self.messages = messages | self.messages

    @property
    def finished(self) -> bool:
        return bool(self.reports) and all(report.finished for report in self.reports)

    @property
    def in_flight(self) -> int:
        return sum(report.in_flight for report in self.reports)

    @property
    def oldest_s(self) -> float:
        return max(report.oldest_s for report in self.reports)

    async def drain(self, limit_s: float) -> None:
        """Waits for what is in flight, and for the closing steps of sequences. Then abandons the rest."""
        if all(await call_all(self._pool, "stop")):
            self._ticked_s = time.monotonic()
            deadline_s = self._ticked_s + limit_s
            while not self.finished and (left_s := deadline_s - time.monotonic()) > 0:
                await self.tick(min(left_s, 0.25), marked=False)
        await call_all(self._pool, "end")
