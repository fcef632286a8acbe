"""A whole run: readies the targets, chooses the levels to hold, judges each, and concludes."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from loadgen.analysis.compare import check_comparable, compare, compare_variants
from loadgen.analysis.conclusions import conclusions
from loadgen.analysis.findings import findings
from loadgen.analysis.thresholds import check, check_run
from loadgen.errors import CONNECTION, LoadgenError
from loadgen.inputs.workload import Request
from loadgen.load.pool import all_answers
from loadgen.load.spool import Row, read_rows
from loadgen.measure.capacity import find_capacity
from loadgen.measure.environment import environment
from loadgen.measure.holds import own_rate
from loadgen.measure.manager import ConcurrencyManager
from loadgen.measure.probe import RefusedError
from loadgen.measure.search import bisect, sweep
from loadgen.measure.target import Target
from loadgen.measure.watch import failure_reason
from loadgen.plan import Measurement, Plan
from loadgen.result import Estimate, Level, Run, Window
from loadgen.targets.shared_memory import too_small

_GLANCE = Measurement("time_windows", window_ms=250, max_windows=3)  # For a search's first guess.


@dataclass(frozen=True)
class Rows:
    """A level's raw rows, which can be read once."""

    rows: Iterator[Row]
    requests: Sequence[Request]
    started_ns: int  # On the monotonic clock, where the windows' times start.


class Observer:
    """Hears of a run as it goes. This one does nothing about it."""

    def began(self, run: Run) -> None: ...

    def level_began(self, run: Run, level: Level, reported: bool) -> None: ...

    def ticked(self, latest: Window, errors: int, state: str) -> None: ...

    def window_ended(self, run: Run, number: int, window: Window) -> None: ...

    def level_ended(self, run: Run, rows: Rows) -> None:
        """The level is the run's last."""

    def warned(self, message: str) -> None: ...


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
        self._together, self._command = together, tuple(command)
        self._plans, self._observer, self._baseline, self._spool_folder = plans, observer, baseline, spool_folder
        self._plan = next(iter(plans.values()))
        self._warnings: dict[str, str] = {}
        self._targets: dict[str | None, Target] = {}
        self._run: Run | None = None

    @property
    def run(self) -> Run | None:
        return self._run and replace(self._run, warnings=tuple(self._warnings.values()))

    def _hide(self, text: str) -> str:
        for plan in self._plans.values():
            text = plan.connection.hide(text)
        return text

    def _update(self, **changes: object) -> Run:
        assert self.run is not None
        self._run = replace(self.run, **changes)  # type: ignore[arg-type]
        return self._run

    async def measure(self) -> None:
        """Cancelling it ends the present level as interrupted. Raises LoadgenError."""
        try:
            async with AsyncExitStack() as stack:
                with suppress(_EndedError):
                    await self._prepare(stack)
                    await self._choose_levels()
        except LoadgenError as error:
            message = self._hide(str(error))
            if self._run is not None:
                self._update(error=message)
            raise LoadgenError(message) from None
        finally:
            if self._run is not None:
                self._conclude()

    async def _prepare(self, stack: AsyncExitStack) -> None:
        for variant, plan in self._plans.items():
            target = self._targets[variant] = Target(plan, stack, lambda message: self.warn(message, message))
            await target.describe()
        first, *others = (self._describe(target) for target in self._targets.values())
        self._run = first
        for other in (*(() if self._together else others), *(self._baseline[1:] if self._baseline else ())):
            check_comparable(other, first)
        refusal = None
        for variant, target in self._targets.items():
            try:
                await target.start(self._spool_folder)
            except RefusedError as error:
                if error.last.cause == CONNECTION and target.plan.service.kind == "openai":  # Its first contact.
                    raise LoadgenError(
                        f"{error.last.message}.\nStart the server, or give its address with -u."
                    ) from None
                refusal = variant, error
                break
        (plan, model), *more = ((target.plan.without_secrets(), target.model) for target in self._targets.values())
        self._observer.began(self._update(plan=plan, model=model, others=tuple(more)))
        if refusal is not None:
            self._record_refusal(*refusal)

    def _describe(self, target: Target) -> Run:
        plan, place = target.plan.without_secrets(), environment(target.server)
        return Run(plan=plan, command=self._command, environment=place, model=target.model)

    def _record_refusal(self, variant: str | None, error: RefusedError) -> None:
        messages = {cause: self._hide(message) for cause, message in error.messages.items()}
        level = self._blank(variant, 0, own_rate(self._targets[variant]) or self._plans[variant].load.start)
        self._observer.level_began(self._update(), level, True)
        reason, attempts = failure_reason(error.counts, messages), sum(error.counts.values())
        level = replace(level, reason=reason, errors=error.counts, error_samples=messages, attempts=attempts)
        self._record(level, Rows(iter(()), (), 0))

    async def _choose_levels(self) -> None:
        load, target = self._plan.load, next(iter(self._targets.values()))
        if load.slo or load.binary_search:
            hold = partial(self._hold_each, 0)
            answer = await (find_capacity(load, hold, self._glance) if load.slo else bisect(load, hold))
            self._update(capacity=None if answer is None else {load.mode: answer})
            return
        if load.mode == "concurrency" and load.end is None:
            load = replace(load, end=target.most_slots)
        for repeat in range(load.repeats):
            if self._together:
                await self._hold_together(repeat)
            elif load.mode in ("concurrency", "rate"):
                await sweep(load, partial(self._hold_each, repeat))
            else:
                await self._hold_each(repeat, own_rate(target) or target.most_slots)

    async def _hold_each(self, repeat: int, load: float) -> Level:
        """The order swaps with each repeat, so that a slow drift of the machine favours neither target."""
        variants = list(self._targets)[:: -1 if repeat % 2 else 1]
        levels = [await self._hold(self._blank(variant, repeat, load)) for variant in variants]
        return min(levels, key=lambda level: level.within_limit is not False)

    async def _hold_together(self, repeat: int) -> None:
        company: set[object] = set()
        levels = [
            self._blank(name, repeat, own_rate(each) or each.plan.load.start) for name, each in self._targets.items()
        ]
        await all_answers(self._hold(level, company=company) for level in levels)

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

    async def _glance(self, concurrency: int) -> Level:
        (variant, target), *_ = self._targets.items()
        return await self._hold(self._blank(variant, 0, min(concurrency, target.most_slots), closed=True), _GLANCE)

    async def _hold(self, blank: Level, glance: Measurement | None = None, company: set[object] | None = None) -> Level:
        target = self._targets[blank.variant]
        plan = replace(target.plan, measurement=glance or target.plan.measurement)
        self._streamed = glance is None and company is None  # Whether its text may be shown as it goes.
        self._latest = blank
        self._observer.level_began(self._update(), blank, self._streamed)
        judged = plan.load.slo or (plan.gates.requirements and plan.load.repeats == 1)
        while True:
            judge = self._decided if judged else None
            manager = ConcurrencyManager(target, plan, blank, self, judge, set() if company is None else company)
            level = await manager.measure()
            ended = level.status == "failed" or _cancelled()
            again = not ended and level.client.bound and target.can_grow(level.concurrency or target.most_slots)
            spooled = chain.from_iterable(map(read_rows, target.crew.spools))
            if ended or (glance is None and not again):
                if not self._streamed:
                    self._observer.level_began(self._update(), blank, True)
                level = replace(level, within_limit=self._within_limit(level))
                self._record(level, Rows(spooled, target.workload.requests, round(manager.started_s * 1e9)))
            deque(spooled, maxlen=0)  # The next level's rows must not follow these.
            if ended:
                raise _EndedError
            if not again:
                return level
            await target.crew.grow()

    def _record(self, level: Level, rows: Rows) -> None:
        assert self._run is not None
        if not level.requests and (mistake := too_small(level.error_samples.values())):
            raise LoadgenError(mistake)
        self._observer.level_ended(self._update(levels=(*self._run.levels, level)), rows)
        if level.status == "failed":
            self._update(error=f"{level.label} failed: {level.reason}")
            raise _EndedError

    def _decided(self, level: Level) -> bool:
        outcomes = {check(each, level).outcome for each in self._plan.load.slo or self._plan.gates.requirements}
        return "failed" in outcomes or "undecided" not in outcomes

    def _within_limit(self, level: Level) -> bool | None:
        plan = self._plan
        if level.status in ("failed", "interrupted"):
            return None
        if plan.load.slo:
            named = any(each.figure == "errors" for each in plan.load.slo)
            sound = named or level.error_rate <= plan.gates.max_error_rate
            return sound and all(check(each, level).outcome == "passed" for each in plan.load.slo)
        if plan.load.latency_limit_ms is None:
            return None
        latency = level.latency_us.get(plan.statistic)
        return level.status != "overloaded" and latency is not None and latency.value < plan.load.latency_limit_ms * 1e3

    def _conclude(self) -> None:
        run, gates = self._update(), self._plan.gates
        if not run.levels:
            return
        comparison = compare_variants(run) if len(self._targets) > 1 and not self._together else None
        if self._baseline is not None:
            name, base = self._baseline
            comparison = compare(base, run, gates.tolerance, gates.metrics, (name, "this run"))
        self._update(conclusions=conclusions(run), findings=findings(run), checks=check_run(run), comparison=comparison)

    # What the manager tells of its progress.

    def tick(self, level: Level, latest: Window, errors: int, state: str) -> None:
        if level is self._latest:  # Of several at once, the one that the observer heard of last.
            self._observer.ticked(latest, errors, state)

    def window(self, number: int, window: Window) -> None:
        if self._streamed:
            self._observer.window_ended(self._update(), number, window)

    def warn(self, topic: str, message: str) -> None:
        """Once for each topic."""
        if topic not in self._warnings:
            self._warnings[topic] = self._hide(message)
            self._observer.warned(self._warnings[topic])
