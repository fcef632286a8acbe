"""Readies the targets, chooses the levels, and has each held until it counts."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from loadgen.analysis.limits import decides, within_limit
from loadgen.analysis.workloads import check_comparable
from loadgen.errors import CONNECTION, LoadgenError
from loadgen.load.pool import all_answers
from loadgen.load.spool import Row, Rows, read_rows
from loadgen.plan import Measurement, Plan
from loadgen.result import Estimate, Level, Run
from loadgen.run.capacity import find_capacity
from loadgen.run.company import Company
from loadgen.run.environment import environment
from loadgen.run.holds import own_rate
from loadgen.run.manager import ConcurrencyManager
from loadgen.run.prepare import PreparedModel
from loadgen.run.record import Observer, Record
from loadgen.run.search import bisect, sweep
from loadgen.run.watch import failure_reason
from loadgen.targets.base import RefusedError
from loadgen.targets.kserve.shared_memory import too_small

_GLANCE = Measurement("time_windows", window_ms=250, max_windows=3)  # For a search's first guess.

_Measured = list[tuple[Level, Rows]]


class _EndedError(Exception):
    """A level failed or was interrupted, so no other follows."""


def _cancelled() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


class Runner:
    """`run` always holds what has been measured so far, whatever ends `measure`."""

    def __init__(
        self,
        plans: dict[str | None, Plan],
        observer: Observer,
        baseline: tuple[str, Run] | None = None,
        spool_folder: Path | None = None,
        together: bool = False,
        command: Sequence[str] = (),
    ) -> None:
        """`plans` are by variant. They take turns at each level to be compared, or hold their loads `together`."""
        self._plans, self._baseline, self._spool_folder = plans, baseline, spool_folder
        self._together, self._versus, self._command = together, len(plans) > 1 and not together, tuple(command)
        self._record = Record(plans.values(), observer)
        self._targets: dict[str | None, PreparedModel] = {}
        self.warn = self._record.warn

    @property
    def run(self) -> Run | None:
        return self._record.run

    async def measure(self) -> None:
        """Cancelling it ends the present level as interrupted. Raises LoadgenError."""
        try:
            async with AsyncExitStack() as stack:
                try:
                    with suppress(_EndedError):
                        await self._prepare(stack)
                        await self._choose_levels()
                finally:
                    self._note_interruption()
        except LoadgenError as error:
            message = self._record.hide(str(error))
            if self.run is not None:
                self._record.update(error=message)
            error.args = (message,)  # Its type decides the exit code.
            raise error from None
        finally:
            self._record.conclude(self._baseline, self._versus)

    def _note_interruption(self) -> None:
        """A signal between levels marks none of them, and the gates would take those so far for the whole run."""
        run = self.run
        if _cancelled() and run and not run.error and all(level.status != "interrupted" for level in run.levels):
            self._record.update(error="the run was interrupted between levels")

    async def _prepare(self, stack: AsyncExitStack) -> None:
        for variant, plan in self._plans.items():
            target = self._targets[variant] = PreparedModel(plan, stack, lambda message: self.warn(message, message))
            await target.describe()
        self._describe()  # To refuse a comparison before any request is sent.
        for variant, target in self._targets.items():
            try:
                await target.start(self._spool_folder)
            except RefusedError as error:
                if error.last.cause == CONNECTION and target.plan.service.kind == "openai":  # Its first contact.
                    raise LoadgenError(
                        f"{error.last.message}.\nStart the server, or give its address with -u."
                    ) from None
                self._record.begin(self._describe())
                self._keep_refusal(variant, error)
        self._record.begin(self._describe())

    def _describe(self) -> Run:
        """The run with no levels, as far as it is known. Raises LoadgenError for a comparison that cannot be made."""
        first, *others = (
            Run(plan=target.plan.without_secrets(), environment=environment(target.server), model=target.model)
            for target in self._targets.values()
        )
        for other in others if self._versus else ():
            check_comparable(first, other)
        run = replace(first, command=self._command, others=tuple((other.plan, other.model) for other in others))
        if self._baseline is not None:
            check_comparable(self._baseline[1], run)
        return run

    def _keep_refusal(self, variant: str | None, error: RefusedError) -> None:
        messages = {cause: self._record.hide(message) for cause, message in error.messages.items()}
        level = self._blank(variant, 0, self._first_load(variant))
        self._record.announce(level, streamed=True)
        reason, attempts = failure_reason(error.counts, messages), sum(error.counts.values())
        level = replace(level, reason=reason, errors=error.counts, error_samples=messages, attempts=attempts)
        self._keep([(level, Rows(iter(()), (), 0))])

    async def _choose_levels(self) -> None:
        target = next(iter(self._targets.values()))
        load = target.plan.load
        if load.slo or load.binary_search:
            hold = partial(self._hold_each, 0)
            answer = await (find_capacity(load, hold, self._glance) if load.slo else bisect(load, hold))
            self._record.update(capacity=None if answer is None else {load.mode: answer})
            return
        if load.mode == "concurrency" and load.end is None:
            load = replace(load, end=target.most_slots)
        for repeat in range(load.repeats):
            if self._together:
                await self._hold([self._blank(name, repeat, self._first_load(name)) for name in self._targets])
            elif load.mode in ("concurrency", "rate"):
                await sweep(load, partial(self._hold_each, repeat))
            else:
                await self._hold_each(repeat, own_rate(target) or target.most_slots)

    async def _hold_each(self, repeat: int, load: float) -> Level:
        """The order swaps with each repeat, so that a slow drift of the machine favours neither target."""
        variants = list(self._targets)[:: -1 if repeat % 2 else 1]
        levels = [await self._hold([self._blank(variant, repeat, load)]) for variant in variants]
        return min(levels, key=lambda level: level.within_limit is not False)

    async def _glance(self, concurrency: int) -> Level:
        (variant, target), *_ = self._targets.items()
        return await self._hold([self._blank(variant, 0, min(concurrency, target.most_slots), closed=True)], _GLANCE)

    def _first_load(self, variant: str | None) -> float:
        return own_rate(self._targets[variant]) or self._plans[variant].load.start

    def _blank(self, variant: str | None, repeat: int, load: float, closed: bool = False) -> Level:
        closed = closed or self._plans[variant].load.mode in ("concurrency", "periodic")
        return Level(
            concurrency=int(load) if closed else None,
            rate=None if closed else float(load),
            variant=variant,
            repeat=repeat,
            status="failed",
            duration_s=0.0,
            requests=0,
            throughput=Estimate(0.0),
            latency_us={},
        )

    async def _hold(self, blanks: Sequence[Level], glance: Measurement | None = None) -> Level:
        """Holds these at once, and all again whenever one needs more workers. Returns the first."""
        for blank in blanks:
            self._record.announce(blank, streamed=glance is None and not self._together)
        while True:
            measured = await self._measure(blanks, glance)
            levels = [level for level, _ in measured]
            ended = _cancelled() or any(level.status == "failed" for level in levels)
            short = [self._targets[level.variant] for level in levels if self._lacks_workers(level)]
            if ended or not (short or glance):
                self._keep(measured)
            for _, rows in measured:
                deque(rows.rows, maxlen=0)  # The next level's rows must not follow these.
            if not short:
                return levels[0]
            for target in short:
                await target.crew.grow()

    async def _measure(self, blanks: Sequence[Level], glance: Measurement | None) -> _Measured:
        for target in self._targets.values():  # They may share a server.
            await target.outwait_backlog()
        company, found = Company(blank.variant for blank in blanks), {}

        async def measure(place: int, blank: Level) -> None:
            target = self._targets[blank.variant]
            # With one seed, Poisson loads would send at the very same moments.
            plan = replace(target.plan, measurement=glance or target.plan.measurement, seed=target.plan.seed + place)
            manager = ConcurrencyManager(target, plan, blank, self._record, partial(decides, plan), company)
            level = await manager.measure()
            spooled: Iterator[Row] = chain.from_iterable(map(read_rows, target.crew.spools))
            rows = Rows(spooled, target.workload.requests, round(manager.started_s * 1e9))
            found[place] = replace(level, within_limit=within_limit(plan, level)), rows

        with suppress(asyncio.CancelledError):  # The managers have ended their levels, and the task remembers it.
            await all_answers(measure(*each) for each in enumerate(blanks))
        return [found[place] for place in sorted(found)]

    def _lacks_workers(self, level: Level) -> bool:
        target = self._targets[level.variant]
        return level.client.bound and target.can_grow(level.concurrency or target.most_slots)

    def _keep(self, measured: _Measured) -> None:
        """Raises _EndedError if no level may follow these."""
        for level, rows in measured:
            if not level.requests and (mistake := too_small(level.error_samples.values())):
                raise LoadgenError(mistake)
            self._record.add(level, rows)
        if failed := next((level for level, _ in measured if level.status == "failed"), None):
            self._record.update(error=f"{failed.label} failed: {failed.reason}")
        if failed or _cancelled():
            raise _EndedError
