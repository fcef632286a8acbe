"""How a hold ended, and the Level that this makes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadgen.plan import Plan
from loadgen.result import Level, Model, Status
from loadgen.run.snapshots import Marks
from loadgen.run.summary import with_details, with_figures, with_server
from loadgen.run.ticker import Ticker
from loadgen.run.watch import overloaded
from loadgen.stats.spans import Span, join

_CUT_SHORT = ("failed", "interrupted")


@dataclass(frozen=True)
class Ending:
    status: Status
    pooled: Sequence[Span]
    cut: Sequence[Span] = ()
    reason: str | None = None


def overload(rate: float, pooled: Sequence[Span], cut: Sequence[Span] = ()) -> Ending:
    reason = f"{rate:.6g} requests a second were asked for, and {join(pooled).rate:.4g} were answered"
    return Ending("overloaded", pooled, cut, reason)


@dataclass(frozen=True)
class Summarizer:
    blank: Level
    plan: Plan
    model: Model
    ticker: Ticker
    marks: Marks

    def figures(self, ending: Ending) -> Level:
        """Enough to hold thresholds against."""
        ticker, hide = self.ticker, self.plan.hide
        level = replace(
            self.blank,
            status=ending.status,
            reason=ending.reason and hide(ending.reason),
            errors=dict(ticker.errors),
            error_samples={cause: hide(message) for cause, message in ticker.messages.items()},
            attempts=ticker.attempts,
        )
        if not ending.pooled:
            return level
        duration_s = None
        if ending.status == "counted":
            duration_s = max(worker.duration_ns for worker in join(ending.pooled).workers) / 1e9
        elif ending.status in _CUT_SHORT:
            duration_s = join(ending.pooled).wall_s
        return with_figures(level, self.plan, self.model, ending.pooled, duration_s)

    async def level(self, ending: Ending, patient: bool = True) -> Level:
        """Unless it is `patient`, it does not wait for the server's counters."""
        level = self.figures(ending)
        if not ending.pooled:
            return level
        whole, counted = join(ending.pooled), ending.status == "counted"
        level = with_details(level, self.plan, ending.cut, [whole] if counted else ending.pooled)
        if counted and level.rate and overloaded(ending.pooled, level.rate):
            level = replace(level, status="overloaded", reason=overload(level.rate, ending.pooled).reason)
        if patient and ending.status not in _CUT_SHORT:  # Otherwise the server may never answer.
            ended = range(whole.requests, whole.total.completions)
            server = await self.marks.figures(whole.before, whole.after, ended, whole.rate)
            level = with_server(level, self.model, server)
        return level
