"""Exit codes, and the words on standard error that go with them."""

from loadgen.errors import MISMATCH
from loadgen.reports.verdict import cases
from loadgen.result import Run

OK, GATE_FAILED, UNSTABLE, NOTHING_COMPLETED, UNDECIDED, ERROR = 0, 1, 2, 3, 4, 99


def judge(run: Run) -> tuple[int, str | None]:
    """The code for a run that no signal ended, and the error to show with it."""
    # A reply with wrong values has completed. A broken reply has not.
    answered = any(level.attempts > sum(level.errors.values()) or level.requests for level in run.levels)
    if run.levels and not answered and not any(MISMATCH in level.errors for level in run.levels):
        return NOTHING_COMPLETED, run.error
    if run.error:
        return ERROR, run.error
    all_cases = list(cases(run))
    if faulty := next((case for case in all_cases if case.group == "levels" and case.outcome == "failed"), None):
        allowed = f"{run.plan.gates.max_error_rate * 100:g}%"
        return ERROR, f"more requests failed than --max-error-rate allows ({allowed}).\n{faulty.name}: {faulty.message}"
    if code := gate_code(run):
        return code, None
    if run.levels and all(level.status == "unstable" for level in run.levels):
        return UNSTABLE, f"Failed to obtain stable measurement: {run.levels[-1].reason}"
    return OK, None


def gate_code(run: Run) -> int:
    outcomes = {case.outcome for case in cases(run) if case.group in ("checks", "comparison")}
    return GATE_FAILED if "failed" in outcomes else UNDECIDED if "undecided" in outcomes else OK
