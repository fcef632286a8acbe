"""The concurrency manager: holds one load on a target until a rule, a fault or a signal ends the level."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from loadgen.errors import LoadgenError
from loadgen.load.pool import WorkerLostError
from loadgen.load.worker import Hold, share
from loadgen.plan import Plan
from loadgen.result import Level, Window
from loadgen.run.company import Company
from loadgen.run.ending import Ending, Summarizer, overload
from loadgen.run.gpus import GpuMeter
from loadgen.run.holds import holds
from loadgen.run.prepare import PreparedModel
from loadgen.run.probe import broken_reply
from loadgen.run.scaling import saturated
from loadgen.run.snapshots import Marks
from loadgen.run.summary import window_of
from loadgen.run.ticker import Ticker
from loadgen.run.watch import FailureWatch, OverloadWatch, failure_reason, overloaded
from loadgen.stats.spans import History, Span, Stabilizer, join
from loadgen.stats.stabilizers import DurationStabilizer, PrecisionStabilizer
from loadgen.stats.windows import WindowStabilizer

_TICK_S, _LEAD_IN_TICK_S = 0.25, 0.05
_INTERRUPTED_DRAIN_S, _FAILED_DRAIN_S, _OVERLOADED_DRAIN_S = 5.0, 1.0, 15.0
_SPARE_DRAIN_S = 5.0
_COUNTERS_LAG_S = 0.05  # Triton counts batches, and an ensemble's steps, a moment after it has answered.
_SATURATED_TICKS = 4  # After these, a level that will be measured again with more workers is cut short.

Judge = Callable[[Level], bool]  # Whether the figures so far decide the gates, one way or the other.


class Progress(Protocol):
    def tick(self, level: Level, latest: Window, errors: int, state: str) -> None: ...

    def window(self, number: int, window: Window) -> None: ...

    def warn(self, topic: str, message: str) -> None: ...


class _CutShortError(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


class ConcurrencyManager:
    """For one level. `level` says which: its load, variant and repeat."""

    def __init__(
        self, target: PreparedModel, plan: Plan, level: Level, progress: Progress, judge: Judge, company: Company
    ) -> None:
        self._target, self._plan, self._level = target, plan, level
        self._progress, self._judge, self._company = progress, judge, company
        self._marks = Marks(target.counters, progress.warn)
        self._ticker = Ticker(target.crew.pool, self._marks)
        self._summarizer = Summarizer(level, plan, target.model, self._ticker, self._marks)
        self._history = History()  # Of the present hold.

    @property
    def started_s(self) -> float:
        """On the monotonic clock, where the windows' times start."""
        return self._ticker.started_s

    async def measure(self) -> Level:
        """A cancellation gives an interrupted level."""
        gpus, ending = GpuMeter(self._plan, self._progress.warn), None
        try:
            ending = await self._warm_up_and_hold()
            await gpus.close()
            await self._drain(ending)
            level = await self._summarizer.level(ending)
        except asyncio.CancelledError:
            with suppress(LoadgenError):
                await self._ticker.drain(_INTERRUPTED_DRAIN_S)
            ending = ending or Ending("interrupted", self._history.spans)
            level = await self._summarizer.level(ending, patient=False)
        except WorkerLostError as error:
            with suppress(LoadgenError):
                await self._ticker.drain(_FAILED_DRAIN_S)  # It tells the others to stop, but cannot wait for them.
            await asyncio.sleep(_FAILED_DRAIN_S)
            ending = Ending("failed", self._history.spans, reason=str(error))
            level = await self._summarizer.level(ending)
        finally:
            await gpus.close()
            self._marks.close()
        return replace(level, gpus=gpus.figures(self.started_s + ending.pooled[0].start_s)) if ending.pooled else level

    async def _warm_up_and_hold(self) -> Ending:
        try:
            warmup, hold = holds(self._target, self._plan, self._level)
            if warmup is not None:
                await self._start(warmup)
                await self._until_finished(warmup)
                await self._ticker.drain(self._plan.connection.timeout_s)
                hold = replace(hold, checks_first=hold.checks_first and not self._target.checked)
            await self._start(hold)
            return await (self._until_stable(hold) if hold.count is None else self._until_counted(hold))
        except _CutShortError as error:
            return error.ending
        finally:
            self._company.left.append(self._level.variant)

    async def _drain(self, ending: Ending) -> None:
        ticker, timeout_s = self._ticker, self._plan.connection.timeout_s
        if ending.status != "overloaded":
            await ticker.drain(_FAILED_DRAIN_S if ending.status == "failed" else 2 * timeout_s + 1)
            return
        # Leaving requests behind can crash Triton, and delays the next level. But a deep queue would take minutes.
        rate = join(ending.pooled).rate
        work_s = ticker.in_flight / rate
        bearable = work_s <= min(_OVERLOADED_DRAIN_S, 0.8 * timeout_s)
        await ticker.drain(limit_s := 2 * work_s + _SPARE_DRAIN_S if bearable else _FAILED_DRAIN_S)
        if not ticker.in_flight:
            return
        self._target.backlog_s = ticker.in_flight / rate
        if bearable:
            cause = "The server has slowed down, or lost them"
            if self._plan.connection.protocol == "http" and self._plan.service.kind == "triton":
                cause = "Triton can drop HTTP replies when hundreds are ready at once"
            self._progress.warn(
                "unanswered",
                f"{ticker.in_flight:,} requests were still unanswered {limit_s:.0f} s after the level, and were given "
                f"up before --timeout, so they do not count as errors. {cause}: lower --max-in-flight.",
            )
        else:
            self._progress.warn(
                "abandoned",
                f"{ticker.in_flight:,} requests were abandoned in the server's queue, about "
                f"{self._target.backlog_s:.0f} s of work. A lower --max-in-flight leaves fewer.",
            )

    async def _start(self, hold: Hold) -> None:
        self._history, self._failures = History(), FailureWatch(self._plan.connection.timeout_s)
        if failure := await self._ticker.start(hold):
            raise self._failed(failure_reason({failure.cause: 1}, self._ticker.messages))

    def _failed(self, reason: str) -> _CutShortError:
        return _CutShortError(Ending("failed", self._history.spans, reason=reason))

    async def _tick(self, wait_s: float, state: str, marked: bool = True) -> Span:
        span = await self._ticker.tick(wait_s, marked)
        self._history.add(span)
        self._progress.tick(self._level, window_of(self._plan, span, False), self._ticker.errors.total(), state)
        for report in self._ticker.reports:
            if report.broken is not None:
                await self._ticker.drain(_FAILED_DRAIN_S)
                raise broken_reply(self._plan.model, report.broken)
        if reason := self._failures.add(span, self._ticker.oldest_s):
            raise self._failed(reason)
        if self._company.left and self._level.variant in self._company.measuring:
            reason = f"the load on {self._company.left[0]} ended first"
            raise _CutShortError(Ending("interrupted", self._history.spans, reason=reason))
        return span

    async def _until_finished(self, hold: Hold) -> Span:
        first = self._ticker.attempts
        while not self._ticker.finished:
            await self._tick(_TICK_S, f"{self._ticker.attempts - first:,} of {hold.count:,} requests", marked=False)
        whole = join(self._history.spans)
        self._target.checked |= bool(whole.requests)
        return whole

    async def _until_counted(self, hold: Hold) -> Ending:
        whole = await self._until_finished(hold)
        if not whole.requests:
            raise self._failed(failure_reason(dict(whole.total.errors), whole.total.messages))
        await asyncio.sleep(_COUNTERS_LAG_S)
        after = await self._marks.at_rest(whole.before, whole.requests)
        *earlier, last = self._history.spans
        return Ending("counted", [*earlier, replace(last, after=after)])

    async def _lead_in(self, hold: Hold) -> None:
        """Until each worker has had its first round. That says nothing of the steady state: requests that start
        together wait for one another, and an open loop completes nothing for as long as one takes."""
        workers = self._target.crew.pool.size
        owed = [share(hold.slots, worker, workers) for worker in range(workers)]
        if hold.schedule is not None:
            owed = [min(1, slots) for slots in owed]
        while self._company.starting:
            span = await self._tick(_LEAD_IN_TICK_S, "waiting for the first replies")
            owed = [count - samples.completions for count, samples in zip(owed, span.workers, strict=True)]
            if max(owed) <= 0:
                self._company.starting.discard(self._level.variant)

    async def _until_stable(self, hold: Hold) -> Ending:
        rule, rate = self._plan.measurement, self._level.rate
        least = hold.slots if rate is None else 1
        await self._lead_in(hold)
        stabilizer, watch = self._stabilizer(least), OverloadWatch(rate or 0)
        tick_s = min(_TICK_S, rule.window_ms * 1.2 / 4000) if rule.rule == "time_windows" else _TICK_S
        ending, shown = None, 0
        recent: deque[Span] = deque(maxlen=_SATURATED_TICKS)
        while ending is None:
            recent.append(span := await self._tick(tick_s, stabilizer.progress))
            if verdict := stabilizer.add(span):
                ending = Ending(verdict.status, verdict.pooled, verdict.cut, verdict.reason)
                if rate is not None and overloaded(verdict.pooled, rate):
                    ending = overload(rate, verdict.pooled, verdict.cut)
            elif self._target.can_grow(hold.slots) and len(recent) == recent.maxlen and _all_saturated(recent):
                return Ending("unstable", tuple(recent), reason="a worker was at its limit")
            elif rate is not None and rule.rule != "duration" and (blocks := watch.add(span)):
                ending = overload(rate, blocks)
            if isinstance(stabilizer, WindowStabilizer) and len(stabilizer.windows) > shown:
                shown += 1
                self._progress.window(shown, window_of(self._plan, stabilizer.windows[-1], False))
        self._company.measuring.discard(self._level.variant)
        while self._failures.failing or self._company.waiting:  # A dead server is not merely unstable.
            await self._tick(tick_s, stabilizer.progress)
        return ending

    def _stabilizer(self, least: int) -> Stabilizer:
        plan = self._plan
        rule = plan.measurement, plan.statistic, least
        if plan.measurement.rule in ("time_windows", "count_windows"):
            return WindowStabilizer(*rule)
        steady = self._level.rate is None  # An open loop's throughput is its schedule's, unless it is overloaded.
        if plan.measurement.rule == "duration":
            return DurationStabilizer(*rule, judge_throughput=steady)
        return PrecisionStabilizer(*rule, self._enough, judge_throughput=steady, also_precise=not plan.load.slo)

    def _enough(self, pooled: Sequence[Span]) -> bool:
        return self._judge(self._summarizer.figures(Ending("stable", pooled)))


def _all_saturated(spans: Sequence[Span]) -> bool:
    return all(map(saturated, [*spans, join(spans)]))
