"""Everything in a run that can pass or fail, for the reports that a build shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loadgen.reports import wording
from loadgen.result import Level, Run

# "noted" is no pass, and does not hold a build back: one unstable level of a sweep, or a search's step too far.
Outcome = Literal["passed", "failed", "undecided", "noted"]

_OF_CHANGE: dict[str, Outcome] = {"regressed": "failed", "inconclusive": "undecided"}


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
        yield Case("levels", wording.label(run, level), _outcome(run, level), "; ".join(said), level.duration_s)
    for check in run.checks:
        yield Case("checks", f"{check.threshold} at {check.level}", check.outcome, check.message)
    if run.comparison and not run.comparison.changes:
        yield Case("comparison", "comparison", "undecided", " ".join(("nothing was compared.", *run.comparison.notes)))
    for change in run.comparison.changes if run.comparison else ():
        name, message = f"{change.metric} at {change.level}", f"{change.verdict}: {wording.change_figures(change)}"
        yield Case("comparison", name, _OF_CHANGE.get(change.verdict, "passed"), message)


def overall(run: Run) -> tuple[str, list[Case]]:
    """One word, and the cases that keep it from being a pass."""
    every = list(cases(run))
    failed, undecided = ([case for case in every if case.outcome == kind] for kind in ("failed", "undecided"))
    gated = any(case.group in ("checks", "comparison") for case in every)
    return "Failed" if failed else "Undecided" if undecided else "Passed" if gated else "Measured", failed + undecided


def _outcome(run: Run, level: Level) -> Outcome:
    if level.status == "failed":
        return "failed"
    if run.plan.load.slo and level.within_limit is False and level.status != "interrupted":
        return "noted"
    if level.error_rate > run.plan.gates.max_error_rate:
        return "failed"
    if level.status == "interrupted" or not level.requests or all(each.status == "unstable" for each in run.levels):
        return "undecided"
    return "passed" if wording.settled(level) and level.within_limit is not False else "noted"
