"""A level's figures: finding them, grouping them by repeat, and putting them in words."""

import math
from collections.abc import Iterable

from loadgen import units
from loadgen.metrics import METRICS
from loadgen.plan import Threshold
from loadgen.result import Estimate, Level, Run
from loadgen.stats.intervals import samples_needed

SETTLED = ("stable", "counted")


def estimate(level: Level, figure: str, statistic: str | None) -> Estimate | None:
    return level.estimate(figure, statistic)


def samples_for(statistic: str | None) -> int:
    """The fewest samples that support a percentile. Other figures have no fixed number, and get 0."""
    return samples_needed(float(statistic[1:])) if statistic and statistic.startswith("p") else 0


def repeats_of(levels: Iterable[Level]) -> list[list[Level]]:
    """The levels of each variant and load together, in the order first measured."""
    groups: dict[tuple[str | None, int | None, float | None], list[Level]] = {}
    for level in levels:
        groups.setdefault((level.variant, level.concurrency, level.rate), []).append(level)
    return list(groups.values())


def is_search(run: Run) -> bool:
    return bool(run.plan.load.slo) or run.plan.load.binary_search


def at_capacity(run: Run) -> list[Level]:
    """The levels measured at a search's answer."""
    answer = run.capacity or {}
    return [
        level
        for level in run.levels
        if any(
            load is not None and math.isclose(load, answer.get(kind, math.nan))
            for kind, load in (("concurrency", level.concurrency), ("rate", level.rate))
        )
    ]


def lowest(run: Run) -> Level:
    """The last level measured at the least load."""
    return min(reversed(run.levels), key=lambda level: level.load)


def cut_short(run: Run) -> bool:
    return run.error is not None or any(level.status in ("interrupted", "failed") for level in run.levels)


def t_quantile(freedom: float, tail: float) -> float:
    """The value that Student's t exceeds with probability `tail`."""
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, tail))


def name(threshold: Threshold) -> str:
    """The threshold's figure, as the subject of a sentence."""
    metric = METRICS[threshold.figure]
    if metric.is_time:
        return f"{threshold.statistic} {metric.label}"
    return metric.label if metric.name == "throughput" else f"the {metric.label}"


def show(metric: str, value: float) -> str:
    """A value of a metric with its unit, for a sentence."""
    return units.quantity(value, METRICS[metric].unit, prose=True)


def number(value: float) -> str:
    return units.number(value, prose=True)
