"""A worker holds its share of each level. Its methods are what a pool calls, wherever the worker runs."""

import asyncio
import gc
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from time import monotonic_ns

from loadgen.errors import Failure
from loadgen.inputs.signature import Signature
from loadgen.load.feeds import Feed, SequenceFeed, SequenceSource, Steps
from loadgen.load.inspector import Inspector
from loadgen.load.loops import ClosedLoop, Loop, OpenLoop, PausingLoop, PeriodicLoop
from loadgen.load.reader import Reader
from loadgen.load.schedules import Schedule
from loadgen.load.spool import write_row
from loadgen.stats.samples import Samples
from loadgen.targets import make_sender
from loadgen.targets.base import Job

_OPEN_LOOP_CONNECTIONS = 64  # Made before the clock starts. More follow if they are needed.


@dataclass(frozen=True)
class Brief:
    """What a worker is told once."""

    job: Job
    signature: Signature
    streams: tuple[range, ...]
    sequence_ids: range
    spool: Path | None = None


@dataclass(frozen=True)
class Hold:
    """One level's load, for all workers together."""

    slots: int
    schedule: Schedule | None = None
    count: int | None = None
    first_request: int = 0
    periodic: bool = False
    exported: bool = True
    checks_first: bool = False


@dataclass(frozen=True)
class Report:
    samples: Samples
    in_flight: int
    oldest_s: float  # How long the oldest request in flight has waited.
    finished: bool
    broken: Failure | None  # What was wrong with the first reply.


def share(total: int, worker: int, workers: int) -> int:
    """How many of a hold's slots or requests fall to one worker."""
    return len(range(worker, total, workers))


class Worker:
    _loop: Loop | None = None
    _opened = False

    async def open(self, brief: Brief) -> None:
        """Again whenever the number of workers changes."""
        await self.close()
        job = brief.job
        self._brief, self._sender = brief, make_sender(job)
        self._inspector = Inspector(job, brief.signature)
        self._spool = brief.spool.open("ab") if brief.spool else None
        ids, seed = brief.sequence_ids[job.worker :: job.workers], f"{job.plan.seed} {job.worker}"
        whole = bool(job.plan.data.files) or job.plan.service.sessions
        self._sequences = SequenceSource(job.plan.sequences, brief.streams, whole, ids, seed)
        self._opened = True
        self._validates = any(request.expected for request in job.requests)
        pausing = any(request.pause_ms for request in job.requests)
        self._pauses_s = [request.pause_ms / 1000 for request in job.requests if pausing]

    async def prepare(self, hold: Hold) -> Failure | None:
        """Builds the loop and connects, so that starting takes no time."""
        job = self._brief.job
        slots = share(hold.slots, job.worker, job.workers)
        plan, active = job.plan, min(job.workers, hold.slots)  # With fewer slots than workers, some sit out.
        count = None if hold.count is None else share(hold.count, job.worker, active)
        feed: Feed = Steps(len(job.requests), hold.first_request + job.worker, active, count)
        if self._brief.signature.sequences:
            feed = SequenceFeed(self._sequences, count)
        spool = self._spool if hold.exported else None
        self._reader = Reader(
            self._sender, self._inspector, validates=self._validates, checks_first=hold.checks_first, spool=spool
        )
        parts = self._sender, feed, self._reader, slots, plan.connection.timeout_s, plan.transport.gather
        loop: Loop
        if hold.schedule is not None and slots:
            times = islice(hold.schedule.times(job.worker, active), count)
            loop = OpenLoop(*parts).follow(times, in_turn=self._brief.signature.sequences)
        elif hold.periodic:
            loop = PeriodicLoop(*parts).grow(int(plan.load.start), int(plan.load.step), plan.load.request_period)
        elif self._pauses_s:
            loop = PausingLoop(*parts).pause(self._pauses_s)
        elif (
            isinstance(feed, Steps)
            and count is None
            and plan.transport.gather
            and not (job.decoupled or self._sender.reading)
        ):
            loop = ClosedLoop(*parts).hurry(feed.requests)
        else:
            loop = ClosedLoop(*parts)
        self._loop, self._started, self._exported = loop, False, spool is not None
        busy = min(slots, _OPEN_LOOP_CONNECTIONS) if hold.schedule else slots
        failure = await self._sender.open(slots, busy, loop)
        gc.collect()
        gc.freeze()  # A full collection would otherwise stop the clock's reader for tens of milliseconds.
        return failure

    async def start(self, at_ns: int) -> None:
        assert self._loop is not None
        self._started = True
        self._loop.start(at_ns)

    async def collect(self, wait_s: float) -> Report:
        """What happened since the last call, after `wait_s` or once the loop has finished."""
        loop = self._loop
        assert loop is not None
        with suppress(TimeoutError):
            await asyncio.wait_for(loop.idle.wait(), wait_s)
        oldest_s = loop.oldest_ns(monotonic_ns()) / 1e9
        return Report(loop.collect(), loop.in_flight, oldest_s, loop.idle.is_set(), self._reader.broken)

    async def stop(self) -> bool:
        """Lets the loop drain, and says whether there is one. `collect` tells when it has drained."""
        if self._loop is not None and self._started:
            self._loop.stop()
        return self._loop is not None and self._started

    async def end(self) -> None:
        if self._loop is not None:
            self._loop.close()
            self._loop = None
            if self._spool is not None and self._exported:
                write_row(self._spool, None)

    async def close(self) -> None:
        await self.end()
        if self._opened:
            self._opened = False
            await self._sender.close()
            if self._spool is not None:
                self._spool.close()
