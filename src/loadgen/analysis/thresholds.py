"""Holds thresholds against levels. The whole interval decides, and what is not known never passes."""

import math
import operator
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

from loadgen.analysis import figures
from loadgen.analysis.figures import SETTLED, name, show
from loadgen.plan import Load, Threshold
from loadgen.result import Check, Estimate, Level, Run

Judgement = tuple[Literal["passed", "failed", "undecided"], str]

# Two repeats would give an interval of 13 standard errors either way, which decides next to nothing.
_FEWEST_REPEATS = 3
_TAIL = 0.025
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def check_run(run: Run) -> tuple[Check, ...]:
    """One check for each requirement and load: every load of a sweep, or the answer of a search."""
    checks = []
    if figures.is_search(run):
        loads, absent = figures.repeats_of(figures.at_capacity(run)), "the search found no answer to judge"
    else:
        # A load is judged with all of its repeats, since leaving out the slow ones would flatter it.
        loads = [each for each in figures.repeats_of(run.levels) if any(one.within_limit is not False for one in each)]
        absent = "every level was over the latency limit" if run.levels else "no level was measured"
    variants = dict.fromkeys(level.variant for level in run.levels) or {None: None}
    unjudged = [variant for variant in variants if all(repeats[0].variant != variant for repeats in loads)]
    if run.plan.load.slo and not run.capacity:
        slo = " and ".join(threshold.text for threshold in run.plan.load.slo)
        if short := [level for level in run.levels if short_of_samples(run.plan.load, level)]:
            best = max(short, key=lambda level: level.load)
            message = f"{best.label} looks within it, but {best.requests:,} samples are too few: raise --max-duration"
            checks.append(Check(slo, "search", "undecided", message))
        elif run.levels and not figures.cut_short(run):
            lowest = figures.lowest(run)
            message = f"no load was shown to meet it, down to {lowest.label}"
            if doubt := straddled(run.plan.load.slo, lowest):
                checks.append(Check(slo, "search", "undecided", f"{message}, where {doubt}"))
            else:
                checks.append(Check(slo, "search", "failed", message))
        else:
            checks.append(Check(slo, "search", "undecided", "the search ended before it had an answer"))
    for threshold in run.plan.gates.requirements:
        checks += [check(threshold, *repeats) for repeats in loads]
        checks += [Check(threshold.text, variant or "no level", "undecided", absent) for variant in unjudged]
    return tuple(checks)


def check(threshold: Threshold, *repeats: Level) -> Check:
    """Against one level, or the repeats of one."""
    if threshold.figure == "errors":
        outcome, message = _errors(threshold, repeats)
    elif len(repeats) == 1:
        outcome, message = _alone(threshold, repeats[0])
    else:
        outcome, message = _repeated(threshold, repeats)
    if odd := next((level for level in repeats if level.status not in SETTLED), None):
        message += f"; the level's status is {odd.status}" + (f" ({odd.reason})" if odd.reason else "")
        if outcome == "passed":
            outcome, message = "undecided", message + ", so it cannot pass"
    return Check(threshold.text, repeats[0].label, outcome, message)


def passes(level: Level) -> bool:
    return bool(level.within_limit) and level.status in ("stable", "counted")


def short_of_samples(load: Load, level: Level) -> bool:
    """Whether the level is inside its limits but lacks the samples to show it, which less load would not cure."""
    found = [level.times(one.figure).get(one.statistic or "") for one in load.slo]
    lacking = any(one is not None and one.high is None for one in found)
    return lacking and level.status == "stable" and not level.errors and (room(load, level) or 0) > 1


def room(load: Load, level: Level) -> float | None:
    """The tightest limit on a time, as a multiple of what was measured."""
    ratios = []
    for threshold in load.slo:
        found = level.times(threshold.figure).get(threshold.statistic or "")
        if found and found.value and threshold.operator[0] == "<":
            ratios.append(threshold.limit / found.value)
    return min(ratios, default=None)


def straddled(thresholds: Sequence[Threshold], level: Level) -> str | None:
    """Says so where only an interval across its limit kept the level from passing."""
    found = [figures.estimate(level, each.figure, each.statistic) for each in thresholds if each.figure != "errors"]
    if any(each is None or each.high is None for each in found):
        return None
    checks = [check(each, level) for each in thresholds]
    if level.status not in SETTLED or any(each.outcome == "failed" for each in checks):
        return None
    return next((each.message for each in checks if each.outcome == "undecided"), None)


def _alone(threshold: Threshold, level: Level) -> Judgement:
    found = figures.estimate(level, threshold.figure, threshold.statistic)
    if found is None:
        if not level.requests:
            return "undecided", f"{name(threshold)} is not known: no request succeeded"
        only = (
            "" if threshold.figure in ("latency", "tokens") else ": only a decoupled model or a streamed reply has it"
        )
        return "undecided", f"{name(threshold)} was not measured{only}"
    # Under overload the queue only grows, so no number of samples would bring the figure back.
    if level.status == "overloaded" and not _meets(threshold, found.value):
        return "failed", f"{name(threshold)} is {show(threshold.figure, found.value)}, {_against(threshold, False)}"
    needed = figures.samples_for(threshold.statistic)
    if found.low is None or found.high is None:
        lack = f"it needs {needed:,}" if level.requests < needed else "measure for longer"
        value = show(threshold.figure, found.value)
        return "undecided", f"{name(threshold)} is {value}, with no interval from {level.requests:,} samples: {lack}"
    outcome, message = _judge(threshold, found, "95% interval")
    if outcome == "undecided":
        message += _advice(threshold, found, level.requests, "samples")
    return outcome, message


def _repeated(threshold: Threshold, repeats: Sequence[Level]) -> Judgement:
    count = len(repeats)
    found = [figures.estimate(level, threshold.figure, threshold.statistic) for level in repeats]
    known = [(one.value, one.high - one.low) for one in found if one and one.low is not None and one.high is not None]
    if count < _FEWEST_REPEATS or len(known) < count or any(level.status not in SETTLED for level in repeats):
        each = [_alone(threshold, level) for level in repeats]
        outcome, message = min(each, key=lambda one: ("failed", "undecided", "passed").index(one[0]))
        if outcome == "failed" and any(other == "passed" for other, _ in each):
            outcome, message = "undecided", message + ", but another run met it"
        why = f"an interval between runs needs {_FEWEST_REPEATS} that are stable and have one of their own"
        return outcome, f"{message} (the worst of {count} runs, each judged alone: {why})"
    values, widths = zip(*known, strict=True)
    # Runs that happen to agree cannot make the mean surer than their own samples do.
    spread = stdev(values)  # It is 0 in the middle of a level, where importing scipy would disturb the load.
    reach = max(spread and figures.t_quantile(count - 1, _TAIL) * spread, fmean(widths) / 2) / math.sqrt(count)
    mean = Estimate(fmean(values), max(0.0, fmean(values) - reach), fmean(values) + reach)
    outcome, message = _judge(threshold, mean, f"95% interval between {count} runs")
    if outcome == "undecided":
        message += _advice(threshold, mean, count, "repeats")
    return outcome, message


def _errors(threshold: Threshold, repeats: Sequence[Level]) -> Judgement:
    errors = sum(sum(level.errors.values()) for level in repeats)
    attempts = sum(max(level.attempts, level.requests + sum(level.errors.values())) for level in repeats)
    if not attempts:
        return "undecided", "the error rate is not known: no request ended"
    counted = f"{errors:,} of {attempts:,} requests failed"
    rate = errors / attempts
    if not threshold.limit and threshold.operator[0] == "<":
        # No sample proves a rate of zero, so this limit is on what happened.
        return "failed" if errors else "passed", f"{counted}, and none may"
    outcome, message = _judge(threshold, _binomial(rate, attempts), "95% interval")
    if outcome == "undecided":
        sizes = (math.ceil(attempts * 1.02**step) for step in range(1, 1000))
        size = next((size for size in sizes if _judge(threshold, _binomial(rate, size), "")[0] != outcome), None)
        message += f"; about {size:,} requests would decide" if size else "; it is too near the limit to decide"
    return outcome, f"{counted}: {message}"


def _binomial(rate: float, attempts: int) -> Estimate:
    """Clopper and Pearson's exact interval."""
    from scipy.special import betaincinv

    bad, good = rate * attempts, (1 - rate) * attempts
    low = float(betaincinv(bad, good + 1, _TAIL)) if bad else 0.0
    return Estimate(rate, low, float(betaincinv(bad + 1, good, 1 - _TAIL)) if good else 1.0)


def _judge(threshold: Threshold, found: Estimate, interval: str) -> Judgement:
    assert found.low is not None and found.high is not None
    value, low, high = (show(threshold.figure, one) for one in (found.value, found.low, found.high))
    words = f"{name(threshold)} is {value} ({interval}: {low} to {high})"
    met = {_meets(threshold, one) for one in (found.value, found.low, found.high)}
    if len(met) > 1:
        return "undecided", f"{words}, which straddles the limit of {show(threshold.figure, threshold.limit)}"
    return "passed" if True in met else "failed", f"{words}, {_against(threshold, True in met)}"


def _advice(threshold: Threshold, found: Estimate, count: int, things: str) -> str:
    """An interval narrows with the root of the count."""
    gap = threshold.limit - found.value
    reach = ((found.high if gap > 0 else found.low) or 0.0) - found.value
    if abs(reach) >= 30 * abs(gap):
        return "; it is too near the limit to decide"
    return f"; about {math.floor(count * (reach / gap) ** 2) + 1:,} {things} would decide, and there are {count:,}"


def _meets(threshold: Threshold, value: float) -> bool:
    return bool(_OPERATORS[threshold.operator](value, threshold.limit))


def _against(threshold: Threshold, met: bool) -> str:
    side = "under" if met == (threshold.operator[0] == "<") else "over"
    return f"{side} the limit of {show(threshold.figure, threshold.limit)}"
