"""What a run asks of a level while it goes: whether it has been measured enough, and whether it met the limit."""

from collections.abc import Sequence

from loadgen.analysis.figures import samples_for
from loadgen.analysis.thresholds import check
from loadgen.plan import Gates, Plan, Threshold
from loadgen.result import Level


def decides(plan: Plan, level: Level) -> bool:
    """Whether the SLO, the requirements and a comparison could be decided, if every repeat were like this level."""
    gates, repeats = plan.gates, plan.load.repeats
    for thresholds in (plan.load.slo, gates.requirements):
        outcomes = _outcomes(thresholds, [level] * repeats)
        if outcomes - {"passed"}:
            return "failed" in outcomes
    compared = repeats > 1 or gates.metrics != Gates.metrics
    return not compared or level.requests >= max(map(samples_for, gates.metrics))


def within_limit(plan: Plan, level: Level) -> bool | None:
    """Of the SLO, or of the latency limit."""
    slo, limit_ms = plan.load.slo, plan.load.latency_limit_ms
    if level.status in ("failed", "interrupted"):
        return None
    if slo:
        sound = any(each.figure == "errors" for each in slo) or level.error_rate <= plan.gates.max_error_rate
        return sound and _outcomes(slo, [level]) == {"passed"}
    if limit_ms is None:
        return None
    latency = level.latency_us.get(plan.statistic)
    return level.status != "overloaded" and latency is not None and latency.value < limit_ms * 1e3


def _outcomes(thresholds: Sequence[Threshold], repeats: Sequence[Level]) -> set[str]:
    return {check(each, *repeats).outcome for each in thresholds}
