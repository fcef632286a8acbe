"""The concurrency manager: holds one load on a target until a rule, a fault or a signal ends the level."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from loadgen.errors import LoadgenError
from loadgen.load.pool import WorkerLostError
from loadgen.load.worker import Hold
from loadgen.measure.gpus import GpuMeter
from loadgen.measure.holds import holds
from loadgen.measure.marks import Marks
from loadgen.measure.precision import DurationStabilizer, PrecisionStabilizer
from loadgen.measure.probe import broken_reply
from loadgen.measure.scaling import saturated
from loadgen.measure.span import Span, join
from loadgen.measure.summary import window_of, with_details, with_figures, with_server
from loadgen.measure.target import Target
from loadgen.measure.ticker import Ticker
from loadgen.measure.watch import FailureWatch, OverloadWatch, failure_reason, overloaded
from loadgen.measure.windows import WindowStabilizer
from loadgen.plan import Plan
from loadgen.result import Level, Status, Window

_TICK_S, _LEAD_IN_TICK_S = 0.25, 0.05
_INTERRUPTED_DRAIN_S, _FAILED_DRAIN_S, _OVERLOADED_DRAIN_S = 5.0, 1.0, 15.0
_COUNTERS_LAG_S = 0.05  # Triton counts batches, and an ensemble's steps, a moment after it has answered.
_MOST_SPANS = 128
_SATURATED_TICKS = 4  # After these, a level that will be measured again with more workers is cut short.

Judge = Callable[[Level], bool]  # Whether the figures so far decide the thresholds, one way or the other.


class Progress(Protocol):
    def tick(self, level: Level, latest: Window, errors: int, state: str) -> None: ...

    def window(self, number: int, window: Window) -> None: ...

    def warn(self, topic: str, message: str) -> None: ...


@dataclass(frozen=True)
class _Ending:
    status: Status
    pooled: Sequence[Span]
    cut: Sequence[Span] = ()
    reason: str | None = None


class ConcurrencyManager:
    """For one level. `level` says which: its load, variant and repeat."""

    def __init__(
        self, target: Target, plan: Plan, level: Level, progress: Progress, judge: Judge | None, company: set[object]
    ) -> None:
        """`company` holds the managers that run at once and lack a verdict. All keep their load until it is empty."""
        self._company = company
        company.add(self)
        self._target, self._plan, self._level, self._progress, self._judge = target, plan, level, progress, judge
        self._marks = Marks(target.counters, progress.warn)
        self._ticker = Ticker(target.crew.pool, self._marks)
        self._spans: list[Span] = []  # All of the present hold, merged as they grow.

    async def measure(self) -> Level:
        """A cancellation gives an interrupted level."""
        warmup, hold = holds(self._target, self._plan, self._level)
        gpus, timeout_s = GpuMeter(self._plan, self._progress.warn), self._plan.connection.timeout_s
        ending = None
        try:
            await self._target.outwait_backlog()
            if warmup is not None:
                ending = await self._hold(warmup)
                if ending.status != "failed":
                    ending = None
                    await self._ticker.drain(timeout_s)
            ending = ending or await self._hold(hold)
            self._company.discard(self)
            await gpus.close()
            await self._drain(ending)
            return await self._summarize(ending, gpus)
        except asyncio.CancelledError:
            with suppress(LoadgenError):
                await self._ticker.drain(_INTERRUPTED_DRAIN_S)
            if ending is None:
                ending = _Ending("interrupted", self._spans)
            return await self._summarize(ending, gpus, patient=False)
        except WorkerLostError as error:
            with suppress(LoadgenError):
                await self._ticker.drain(_FAILED_DRAIN_S)  # It tells the others to stop, but cannot wait for them.
            await asyncio.sleep(_FAILED_DRAIN_S)
            return await self._summarize(_Ending("failed", self._spans, reason=str(error)), gpus)
        finally:
            self._company.discard(self)
            await gpus.close()
            self._marks.close()

    async def _drain(self, ending: _Ending) -> None:
        ticker, timeout_s = self._ticker, self._plan.connection.timeout_s
        if ending.status != "overloaded":
            await ticker.drain(_FAILED_DRAIN_S if ending.status == "failed" else 2 * timeout_s + 1)
            return
        # Leaving requests behind can crash Triton, and delays the next level. But a deep queue would take minutes.
        rate = join(tuple(ending.pooled)).rate
        bearable = ticker.in_flight / rate <= min(_OVERLOADED_DRAIN_S, 0.8 * timeout_s)
        await ticker.drain(2 * _OVERLOADED_DRAIN_S if bearable else _FAILED_DRAIN_S)
        if ticker.in_flight:
            self._target.backlog_s = ticker.in_flight / rate
            self._progress.warn(
                "abandoned",
                f"{ticker.in_flight:,} requests were abandoned in the server's queue, about "
                f"{self._target.backlog_s:.0f} s of work. A lower --max-in-flight leaves fewer.",
            )

    async def _hold(self, hold: Hold) -> _Ending:
        self._spans, self._failures = [], FailureWatch(self._plan.connection.timeout_s)
        if failure := await self._ticker.start(hold):
            return _Ending("failed", (), reason=failure_reason({failure.cause: 1}, self._ticker.messages))
        try:
            return await (self._until_stable(hold) if hold.count is None else self._until_counted(hold.count))
        except _FailedError as error:
            return _Ending("failed", self._spans, reason=str(error))

    async def _tick(self, wait_s: float, state: str, marked: bool = True) -> Span:
        span = await self._ticker.tick(wait_s, marked)
        self._spans.append(span)
        if len(self._spans) == _MOST_SPANS:
            self._spans = [first + second for first, second in zip(self._spans[::2], self._spans[1::2], strict=True)]
        self._progress.tick(self._level, window_of(self._plan, span, False), self._ticker.errors.total(), state)
        for report in self._ticker.reports:
            if report.broken is not None:
                await self._ticker.drain(_FAILED_DRAIN_S)
                raise broken_reply(self._plan.model, report.broken)
        if reason := self._failures.add(span, self._ticker.oldest_s):
            raise _FailedError(reason)
        return span

    async def _until_counted(self, count: int) -> _Ending:
        first, done = self._ticker.attempts, 0
        while not self._ticker.finished:
            await self._tick(_TICK_S, f"{done:,} of {count:,} requests", marked=False)
            done = self._ticker.attempts - first
        whole = join(self._spans)
        if not whole.requests:
            raise _FailedError(failure_reason(dict(whole.total.errors), whole.total.messages))
        self._target.checked = True
        await asyncio.sleep(_COUNTERS_LAG_S)
        after = await self._marks.at_rest(whole.before, whole.requests)
        return _Ending("counted", [*self._spans[:-1], replace(self._spans[-1], after=after)])

    async def _until_stable(self, hold: Hold) -> _Ending:
        rule, rate = self._plan.measurement, self._level.rate
        # Requests that start together wait for one another, so the first round says nothing of the steady state.
        least = hold.slots if rate is None else 1
        first = self._ticker.attempts
        while self._ticker.attempts - first < least:
            await self._tick(_LEAD_IN_TICK_S, "waiting for the first replies")
        stabilizer, overload = self._stabilizer(least), OverloadWatch(rate or 0)
        tick_s = min(_TICK_S, rule.window_ms * 1.2 / 4000) if rule.rule == "time_windows" else _TICK_S
        ending, shown = None, 0
        recent: deque[Span] = deque(maxlen=_SATURATED_TICKS)
        while ending is None or self._failures.failing or self._company:  # A dead server is not merely unstable.
            span = await self._tick(tick_s, stabilizer.progress)
            if ending is not None:
                continue
            recent.append(span)
            if verdict := stabilizer.add(span):
                ending = _Ending(verdict.status, verdict.pooled, verdict.cut, verdict.reason)
                if rate is not None and overloaded(verdict.pooled, rate):
                    ending = self._overloaded(verdict.pooled, verdict.cut)
            elif self._target.can_grow(hold.slots) and len(recent) == recent.maxlen and _all_saturated(recent):
                return _Ending("unstable", tuple(recent), reason="a worker was at its limit")
            elif rate is not None and rule.rule != "duration" and (blocks := overload.add(span)):
                ending = self._overloaded(blocks, ())
            if ending is not None:
                self._company.discard(self)
            if isinstance(stabilizer, WindowStabilizer) and len(stabilizer.windows) > shown:
                shown += 1
                self._progress.window(shown, window_of(self._plan, stabilizer.windows[-1], False))
        return ending

    def _overloaded(self, pooled: Sequence[Span], cut: Sequence[Span]) -> _Ending:
        achieved = join(tuple(pooled)).rate
        reason = f"{self._level.rate:.6g} requests a second were asked for, and {achieved:.4g} were answered"
        return _Ending("overloaded", pooled, cut, reason)

    def _stabilizer(self, least: int) -> WindowStabilizer | DurationStabilizer | PrecisionStabilizer:
        plan = self._plan
        rule = plan.measurement, plan.statistic, least
        if plan.measurement.rule in ("time_windows", "count_windows"):
            return WindowStabilizer(*rule)
        steady = self._level.rate is None  # An open loop's throughput is its schedule's, unless it is overloaded.
        if plan.measurement.rule == "duration":
            return DurationStabilizer(*rule, judge_throughput=steady)
        enough = self._enough if self._judge else None
        return PrecisionStabilizer(*rule, enough, judge_throughput=steady, also_precise=not plan.load.slo)

    def _enough(self, pooled: Sequence[Span]) -> bool:
        assert self._judge is not None
        return self._judge(self._figures(_Ending("stable", pooled)))

    def _figures(self, ending: _Ending) -> Level:
        ticker, hide = self._ticker, self._plan.connection.hide
        level = replace(
            self._level,
            status=ending.status,
            reason=ending.reason and hide(ending.reason),
            errors=dict(ticker.errors),
            error_samples={cause: hide(message) for cause, message in ticker.messages.items()},
            attempts=ticker.attempts,
        )
        if not ending.pooled:
            return level
        whole, duration_s = join(tuple(ending.pooled)), None
        if ending.status == "counted":
            duration_s = max(worker.duration_ns for worker in whole.workers) / 1e9
        elif ending.status in ("failed", "interrupted"):
            duration_s = whole.wall_s
        return with_figures(level, self._plan, self._target.model, ending.pooled, duration_s)

    async def _summarize(self, ending: _Ending, gpus: GpuMeter, patient: bool = True) -> Level:
        level = self._figures(ending)
        if not ending.pooled:
            return level
        whole = join(tuple(ending.pooled))
        if level.status == "counted" and level.rate and overloaded(ending.pooled, level.rate):
            level = replace(level, status="overloaded", reason=self._overloaded(ending.pooled, ()).reason)
        level = with_details(level, self._plan, ending.cut, [whole] if ending.status == "counted" else ending.pooled)
        if patient and ending.status != "failed":  # Otherwise the server may never answer.
            ended = range(whole.requests, whole.total.completions)
            server = await self._marks.figures(whole.before, whole.after, ended, whole.rate)
            level = with_server(level, self._target.model, server)
        return replace(level, gpus=gpus.figures(self._ticker.started_s + whole.start_s))

    @property
    def started_s(self) -> float:
        """On the monotonic clock, where the windows' times start."""
        return self._ticker.started_s


def _all_saturated(spans: Sequence[Span]) -> bool:
    return all(map(saturated, [*spans, join(tuple(spans))]))


class _FailedError(Exception):
    pass
