"""Everything in a run that can pass or fail, for the reports that a build shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loadgen.analysis.gates import CHANGE_OUTCOMES, ExitCode, Outcome, exit_code, level_outcome
from loadgen.reports import wording
from loadgen.result import Run


@dataclass(frozen=True)
class Case:
    group: Literal["run", "levels", "checks", "comparison"]
    name: str
    outcome: Outcome
    message: str
    duration_s: float = 0.0


def cases(run: Run) -> Iterator[Case]:
    if run.error:
        yield Case("run", "completed", "failed", run.error)
    elif not run.levels and not (run.comparison and run.comparison.changes):
        yield Case("run", "completed", "failed", "nothing was measured")
    for level in run.levels:
        said = [wording.status(level)]
        said += [wording.error_total(level), *wording.errors(level)] if level.errors else []
        said += [f"did not meet {wording.limit(run)}"] if level.within_limit is False else []
        said += filter(None, [wording.unanswered(level)])
        yield Case("levels", wording.label(run, level), level_outcome(run, level), "; ".join(said), level.duration_s)
    for check in run.checks:
        yield Case("checks", f"{check.threshold} at {check.level}", check.outcome, check.message)
    if run.comparison and not run.comparison.changes:
        yield Case("comparison", "comparison", "undecided", " ".join(("nothing was compared.", *run.comparison.notes)))
    for change in run.comparison.changes if run.comparison else ():
        name, message = f"{change.metric} at {change.level}", f"{change.verdict}: {wording.change_figures(change)}"
        yield Case("comparison", name, CHANGE_OUTCOMES[change.verdict], message)


def overall(run: Run) -> tuple[str, list[Case]]:
    """One word, and the cases that keep it from being a pass."""
    every = list(cases(run))
    failed, undecided = ([case for case in every if case.outcome == kind] for kind in ("failed", "undecided"))
    gated = any(case.group in ("checks", "comparison") for case in every)
    return "Failed" if failed else "Undecided" if undecided else "Passed" if gated else "Measured", failed + undecided


def exit_message(run: Run) -> str | None:
    """The error to show with the run's exit code."""
    code = exit_code(run)
    if run.error or code not in (ExitCode.ERROR, ExitCode.UNSTABLE):
        return run.error
    if code == ExitCode.UNSTABLE:
        return f"Failed to obtain stable measurement: {run.levels[-1].reason}"
    faulty = next(case for case in cases(run) if case.group == "levels" and case.outcome == "failed")
    allowed = f"{run.plan.gates.max_error_rate * 100:g}%"
    return f"more requests failed than --max-error-rate allows ({allowed}).\n{faulty.name}: {faulty.message}"
