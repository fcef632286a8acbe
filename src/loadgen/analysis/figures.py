"""A level's figures: finding them, grouping them by repeat, and putting them in words."""

import math
from collections.abc import Iterable
from decimal import Decimal

from loadgen.plan import Threshold
from loadgen.result import Estimate, Level, Run
from loadgen.stats.intervals import samples_needed

SETTLED = ("stable", "counted")


def estimate(level: Level, figure: str, statistic: str | None) -> Estimate | None:
    if figure == "throughput":
        return level.throughput
    if figure == "tokens":
        return level.tokens.output_per_s if level.tokens else None
    return level.times(figure).get(statistic or "")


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
    return {
        "latency": f"{threshold.statistic} latency",
        "first_response": f"{threshold.statistic} time to the first response",
        "response_gap": f"{threshold.statistic} gap between responses",
        "time_per_token": f"{threshold.statistic} time per output token",
        "throughput": "throughput",
        "tokens": "the token throughput",
        "errors": "the error rate",
    }[threshold.figure]


def show(figure: str, value: float) -> str:
    """A value in a threshold's units, in those that people read."""
    if figure == "errors":
        return f"{number(100 * value)}%"
    if figure in ("throughput", "tokens"):
        return f"{number(value)} {'tokens' if figure == 'tokens' else 'infer'}/s"
    unit, scale = ("s", 1e6) if value >= 1e6 else ("ms", 1e3) if value >= 1e3 else ("us", 1)
    return f"{number(value / scale)} {unit}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{Decimal(f'{value:.4g}'):f}"
