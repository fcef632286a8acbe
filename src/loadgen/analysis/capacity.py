"""The answer of a capacity search, in words."""

from collections.abc import Sequence
from statistics import fmean

from loadgen.analysis import figures
from loadgen.analysis.figures import number, show
from loadgen.analysis.thresholds import passes, straddled
from loadgen.plan import Threshold
from loadgen.result import Level, Run


def capacity_sentence(run: Run) -> str:
    load, limits = run.plan.load, _limits(run)
    goal = " and ".join(limit.text for limit in limits)
    answer = figures.at_capacity(run)
    if not answer:
        if figures.cut_short(run):
            return f"The search for {goal} ended before it had an answer."
        lowest = figures.lowest(run)
        reasons = [*_margins(limits, [lowest]), lowest.reason, _shortage(limits, lowest)]
        tried = straddled(load.slo, lowest) or "; ".join(filter(None, reasons))
        none = f"No load was shown to meet {goal}. The lowest tried was {_load(lowest)}{tried and ': '}{tried}."
        unranged = load.mode == "rate" and load.end is None
        return none + (" To search lower rates, give --request-rate-range." if unranged else "")
    at = answer[0].load
    evidence = "; ".join(_margins(limits, answer))
    words = [f"Capacity is {_load(answer[0])} for {goal}{evidence and ': '}{evidence}."]
    if goodputs := [level.goodput for level in answer if level.goodput is not None]:
        words.append(f"Goodput is {show('throughput', fmean(goodputs))}.")
    if (runs := sum(map(passes, answer))) > 1:
        words.append(f"It passed in {runs} runs.")
    if above := [level for level in run.levels if level.load > at and not passes(level)]:
        words.append(f"The next load tried, {_load(min(above, key=lambda level: level.load))}, did not pass.")
    elif load.end is None or at >= load.end:
        words.append("That is the top of the range, so the real capacity may be higher: raise the range's end.")
    return " ".join(words)


def _limits(run: Run) -> Sequence[Threshold]:
    limit_ms, statistic = run.plan.load.latency_limit_ms, run.plan.statistic
    if run.plan.load.slo or limit_ms is None:
        return run.plan.load.slo
    return [Threshold("latency", statistic, "<", 1000 * limit_ms, f"{statistic}<{limit_ms:g}ms")]


def _margins(limits: Sequence[Threshold], levels: Sequence[Level]) -> list[str]:
    """For each limit, the figure of the run that did worst."""
    margins = []
    for limit in limits:
        if values := _values(levels, limit.figure, limit.statistic):
            worst = max(values) if limit.operator[0] == "<" else min(values)
            words = f"{figures.name(limit)} is {show(limit.figure, worst)}"
            if limit.limit:
                share = worst / limit.limit - 1
                words += f", {number(round(100 * abs(share), 1))}% {'over' if share > 0 else 'under'} the limit"
            margins.append(words)
    return margins


def _shortage(limits: Sequence[Threshold], level: Level) -> str | None:
    """Said only where the lack of samples is all that kept a percentile from passing."""
    for limit in limits:
        needed, values = figures.samples_for(limit.statistic), _values([level], limit.figure, limit.statistic)
        if level.requests < needed and values and values[0] < limit.limit:
            return f"{limit.statistic} needs {needed:,} samples and had {level.requests:,}, so raise --max-duration"
    return None


def _values(levels: Sequence[Level], figure: str, statistic: str | None) -> list[float]:
    if figure == "errors":
        return [level.error_rate for level in levels]
    return [found.value for level in levels if (found := figures.estimate(level, figure, statistic))]


def _load(level: Level) -> str:
    return f"concurrency {level.concurrency}" if level.concurrency is not None else f"{level.load:,.10g} requests/s"
