"""What the trials of `loadgen tune` show: each candidate's standing, the noise between runs, and the confirmed gain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, geometric_mean

from loadgen.analysis.compare import paired_change
from loadgen.analysis.doubts import doubts
from loadgen.plan import Plan
from loadgen.result import Change, Level, Settings, Trial

LATENCY_TOLERANCE = 0.1  # Latencies that are closer than this are equal.

_SIDES = ("the present config", "the finalist")
_UNKNOWN_NOISE, _LEAST_NOISE = 0.04, 0.005


@dataclass(frozen=True)
class Standing:
    """One candidate over all its trials in the search."""

    settings: Settings
    trials: Sequence[Trial]

    @property
    def error(self) -> str | None:
        return next((trial.error for trial in self.trials if trial.error), None)

    @property
    def levels(self) -> list[Level]:
        return [] if self.error else [trial.served for trial in self.trials if trial.served]

    @property
    def throughput(self) -> float:
        """The mean. A trial in which no load met the SLO counts as 0."""
        return sum(level.throughput.value for level in self.levels) / len(self.trials)

    def latency_us(self, statistic: str, rate: float | None) -> float | None:
        """Over the levels at that rate."""
        paced = [trial.paced for trial in self.trials if trial.paced and trial.paced.rate == rate]
        return mean_time_us(paced, "latency", statistic)


def mean_time_us(levels: Sequence[Level], figure: str, statistic: str | None) -> float | None:
    found = [each.value for level in levels if (each := level.estimate(figure, statistic)) and each.value > 0]
    return geometric_mean(found) if found else None


def standings(trials: Sequence[Trial]) -> list[Standing]:
    """In the order in which the candidates were first tried."""
    groups: dict[frozenset[object], list[Trial]] = {}
    for trial in trials:
        if trial.stage == "search":
            groups.setdefault(frozenset(trial.settings.items()), []).append(trial)
    return [Standing(group[0].settings, group) for group in groups.values()]


def noise(candidates: Sequence[Standing]) -> float:
    """The standard deviation of one candidate's throughput between trials, as a share, pooled over the candidates."""
    logs = [[math.log(level.throughput.value) for level in each.levels] for each in candidates if each.levels]
    freedom = sum(len(own) - 1 for own in logs)
    squares = sum((value - fmean(own)) ** 2 for own in logs for value in own)
    return max(math.sqrt(squares / freedom), _LEAST_NOISE) if freedom > 1 else _UNKNOWN_NOISE


def turns(trials: Sequence[Trial]) -> list[tuple[Trial, Trial]]:
    """The confirmation's whole pairs: the present config, then the finalist."""
    confirming = [trial for trial in trials if trial.stage == "confirmation"]
    return list(zip(confirming[::2], confirming[1::2], strict=False))


def gains(plan: Plan, trials: Sequence[Trial]) -> tuple[Change, ...]:
    """The change in throughput, and in latency where that was measured. Each needs two pairs of levels."""
    tolerances = {"throughput": plan.gates.tolerance, plan.statistic: LATENCY_TOLERANCE}
    levels = {
        "throughput": [(present.served, finalist.served) for present, finalist in turns(trials)],
        plan.statistic: [(present.paced, finalist.paced) for present, finalist in turns(trials)],
    }
    changes = []
    for metric, each in levels.items():
        if len(pairs := [(before, after) for before, after in each if before and after]) < 2:
            continue
        base, new = zip(*pairs, strict=True)
        change = paired_change(base, new, metric, tolerances[metric], _SIDES)
        # If loadgen held back the finalist, the gain is only larger. If it held back the other, there may be none.
        if doubt := next((doubt for level in base for doubt in doubts(plan, level)), None):
            change = replace(change, verdict="inconclusive", reason=f"with {_SIDES[0]}, {doubt.cause}")
        changes.append(change)
    return tuple(changes)


def is_better(changes: Sequence[Change]) -> bool:
    """More throughput, or else as much at a lower latency."""
    verdicts = [change.verdict for change in changes]
    return verdicts[:1] == ["improved"] or verdicts == ["same", "improved"]
