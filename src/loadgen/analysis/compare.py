"""Compares two runs, or the two targets of one.

An interval within a run misses the noise between runs, so the unit is the repeat: each change has Student's interval
on the logarithms of the repeats' figures. The gate errs only in one direction, so a 5% risk of a false regression is
shared among the comparisons on one side (Bonferroni), and no interval is narrower than 95%.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, variance
from typing import Literal

from loadgen.analysis import figures
from loadgen.analysis.workloads import cautions, check_comparable, counterparts
from loadgen.result import Change, Comparison, Estimate, Level, Run
from loadgen.stats.intervals import RESOLUTION

_RISK = 0.05
_MOST_REPEATS = 200


def compare(base: Run, new: Run, tolerance: float, metrics: Sequence[str], names: tuple[str, str]) -> Comparison:
    check_comparable(base, new)
    renamed = counterparts(base, new)
    before = [replace(level, variant=renamed.get(level.variant, level.variant)) for level in base.levels]
    comparison = _compare(before, new.levels, tolerance, metrics, names, paired=False)
    return replace(comparison, notes=(*comparison.notes, *cautions(base, new)))


def compare_variants(run: Run) -> Comparison:
    """The first variant is the base. Repeats of one number ran side by side, so they are compared in pairs."""
    variants = list(dict.fromkeys(level.variant for level in run.levels))
    base, new = (
        [replace(level, variant=None) for level in run.levels if level.variant in variants[place : place + 1]]
        for place in (0, 1)
    )
    first, second, *_ = (*variants, None, None)
    names = (first or run.plan.model, second or "the other target")
    return _compare(base, new, run.plan.gates.tolerance, run.plan.gates.metrics, names, paired=True)


def _compare(
    base: Sequence[Level],
    new: Sequence[Level],
    tolerance: float,
    metrics: Sequence[str],
    names: tuple[str, str],
    paired: bool,
) -> Comparison:
    metrics = list(dict.fromkeys(metrics))
    before, after = ({group[0].label: group for group in figures.repeats_of(side)} for side in (base, new))
    labels = list(before | after) or ["no level"]
    count = len(labels) * len(metrics)
    rule = _Rule(tolerance, min(_RISK / 2, _RISK / max(count, 1)), paired)
    changes = tuple(
        _change(label, metric, before.get(label, []), after.get(label, []), names, rule)
        for label in labels
        for metric in metrics
    )
    notes = []
    if any(one.change and one.change.low is None for one in changes):
        notes.append(
            "With one run a side this is only a tolerance check: the noise between runs is not known. "
            "Use --repeat 4 for intervals."
        )
    if rule.tail < _RISK / 2 and any(one.change and one.change.low is not None for one in changes):
        notes.append(f"The intervals are at {100 * (1 - 2 * rule.tail):.4g}%, to allow for {count} comparisons.")
    for name, side in zip(names, (base, new), strict=True):
        if unstable := sum(level.status == "unstable" for level in side):
            notes.append(f"In {name}, {unstable} of {len(side)} levels were unstable.")
        if errors := sum(sum(level.errors.values()) for level in side):
            notes.append(f"In {name}, {errors:,} requests failed. The figures count only those that succeeded.")
    return Comparison(*names, tolerance, changes, tuple(notes))


@dataclass(frozen=True)
class _Rule:
    tolerance: float
    tail: float  # The chance that the truth lies past one given end of an interval.
    paired: bool

    def reach(self, spreads: Sequence[float | None], counts: Sequence[int]) -> float:
        """Half the interval, from the variance and count of each side, or of the pairs' differences."""
        known = [(spread, count) for spread, count in zip(spreads, counts, strict=True) if spread is not None]
        # A side with one run is taken to be as noisy as the other.
        parts = [(known[0][0] if one is None else one) / count for one, count in zip(spreads, counts, strict=True)]
        freedom: float = sum(count - 1 for count in counts)
        # Student's test bears unequal variances when the counts are equal. Otherwise it takes Welch's correction.
        if len({count for _, count in known}) > 1 and any(parts):
            freedom = sum(parts) ** 2 / sum(part**2 / (count - 1) for part, count in zip(parts, counts, strict=True))
        # Repeats that land in one bucket of the histogram do not agree any better than its resolution.
        return max(figures.t_quantile(freedom, self.tail) * math.sqrt(sum(parts)), RESOLUTION)


def _change(
    label: str, metric: str, base: list[Level], new: list[Level], names: tuple[str, str], rule: _Rule
) -> Change:
    if rule.paired and (both := {level.repeat for level in base} & {level.repeat for level in new}):
        base, new = ([{level.repeat: level for level in side}[one] for one in sorted(both)] for side in (base, new))
    logs = [[math.log(found.value) for found in _estimates(side, metric)] for side in (base, new)]
    before, after = (math.exp(fmean(side)) if side else None for side in logs)
    unknown = Change(label, metric, before, after, None, "inconclusive")
    if reason := _obstacle(metric, base, new, names):
        return replace(unknown, reason=reason)

    shift = fmean(logs[1]) - fmean(logs[0])
    worse = -1 if metric == "throughput" else 1
    if len(base) == len(new) == 1:
        change = Estimate(math.expm1(shift))
        verdict = _verdict(worse, rule.tolerance, change.value, change.value, change.value)
        return replace(unknown, change=change, verdict=verdict, reason="only a tolerance check")

    samples = [[late - early for early, late in zip(*logs, strict=True)]] if rule.paired and both else logs
    spreads, counts = [variance(side) if len(side) > 1 else None for side in samples], [len(side) for side in samples]
    reach = min(rule.reach(spreads, counts), 20)
    value, low, high = (math.expm1(shift + side * reach) for side in (0, -1, 1))
    judged = replace(
        unknown, change=Estimate(value, low, high), verdict=_verdict(worse, rule.tolerance, value, low, high)
    )
    if judged.verdict == "same" and min(worse * low, worse * high) < -rule.tolerance:
        return replace(judged, reason="no worse than the tolerance, and perhaps better")
    if judged.verdict != "inconclusive":
        return judged
    gap = abs(math.log1p(worse * rule.tolerance) - shift)
    for more in range(1, _MOST_REPEATS):
        if rule.reach(spreads, [count + more for count in counts]) < gap:
            return replace(judged, more_repeats=more, reason="the interval straddles the tolerance")
    return replace(judged, reason=f"too near the tolerance for even {_MOST_REPEATS} more repeats to decide")


def _verdict(
    worse: int, tolerance: float, value: float, low: float, high: float
) -> Literal["regressed", "improved", "same", "inconclusive"]:
    """Only doubt about a regression is inconclusive: doubt about the size of a gain must not block a merge."""
    least, most = sorted((round(worse * low, 12), round(worse * high, 12)))
    if least > tolerance:
        return "regressed"
    if most > tolerance:
        return "inconclusive"
    return "improved" if most < 0 and round(worse * value, 12) < -tolerance else "same"


def _estimates(levels: Sequence[Level], metric: str) -> list[Estimate]:
    found = (figures.estimate(level, "throughput" if metric == "throughput" else "latency", metric) for level in levels)
    return [one for one in found if one and one.value > 0]


def _obstacle(metric: str, base: list[Level], new: list[Level], names: tuple[str, str]) -> str | None:
    """Why these levels cannot be compared."""
    needed = figures.samples_for(metric)
    for name, side in zip(names, (base, new), strict=True):
        if not side:
            return f"{name} did not measure this level"
        for level in side:
            # Among repeats an unstable one only widens the interval. Alone, nothing shows how far off it is.
            if level.status in ("failed", "interrupted") or (level.status == "unstable" and len(side) == 1):
                return f"the level's status in {name} is {level.status}"
            if not level.requests:
                return f"no request succeeded in {name}"
            if not _estimates([level], metric):
                return f"{name} did not record {metric}: measure it again with --metric {metric}"
            if level.requests < needed:
                return f"{metric} needs {needed:,} samples, and {name} has {level.requests:,}"
    if metric != "throughput" and any(level.status == "overloaded" for level in base):
        return f"{names[0]} was overloaded, so its latency only shows how long the level ran"
    return None
