"""Everything in a run that can pass or fail, for the reports that a build shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from loadgen.analysis.gates import (
    CHANGE_OUTCOMES,
    ExitCode,
    Outcome,
    exit_code,
    level_outcome,
    short_of_samples,
    undecided_because,
)
from loadgen.reports import wording
from loadgen.result import Check, Level, Run
from loadgen.units import count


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
        said += [f"{_missed(run, level)} {wording.limit(run)}"] if level.within_limit is False else []
        said += filter(None, [wording.unanswered(level)])
        yield Case("levels", wording.label(run, level), level_outcome(run, level), "; ".join(said), level.duration_s)
    for check in run.checks:
        yield Case("checks", f"{check.threshold} at {check.level}", check.outcome, check.message)
    if run.comparison and not run.comparison.changes:
        yield Case("comparison", "comparison", "undecided", " ".join(("nothing was compared.", *run.comparison.notes)))
    for change in run.comparison.changes if run.comparison else ():
        name, message = f"{change.metric} at {change.level}", f"{change.verdict}: {wording.change_figures(change)}"
        yield Case("comparison", name, CHANGE_OUTCOMES[change.verdict], message)


def _missed(run: Run, level: Level) -> str:
    unsure = undecided_because(run.plan, level) or short_of_samples(run.plan.load, level)
    return "was not shown to meet" if run.plan.load.slo and unsure else "did not meet"


def overall(run: Run) -> tuple[str, list[Case]]:
    """One word, and the cases that keep it from being a pass."""
    every = list(cases(run))
    failed, undecided = ([case for case in every if case.outcome == kind] for kind in ("failed", "undecided"))
    gated = any(case.group in ("checks", "comparison") for case in every)
    return "Failed" if failed else "Undecided" if undecided else "Passed" if gated else "Measured", failed + undecided


def tallies(run: Run) -> Iterator[str]:
    """A sentence on how the checks ended, and one on the comparison."""
    kinds: dict[str, list[str]] = {
        "check": [check.outcome for check in run.checks if not restates_search(run, check)],
        "compared figure": [CHANGE_OUTCOMES[each.verdict] for each in run.comparison.changes] if run.comparison else [],
    }
    for noun, outcomes in kinds.items():
        good, bad = ("passed", "failed") if noun == "check" else ("did not regress", "regressed")
        words = {"failed": bad, "undecided": "could not be decided", "passed": good}
        if parts := [f"{amount:,} {said}" for outcome, said in words.items() if (amount := outcomes.count(outcome))]:
            yield f"Of {count(len(outcomes), noun)}, {', '.join(parts)}."


def restates_search(run: Run, check: Check) -> bool:
    """A search with no answer has a check for the exit code's sake, which says what its conclusion says."""
    return check.level == "search" and bool(run.conclusions)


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
