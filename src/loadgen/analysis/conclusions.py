"""What a run shows, in words."""

from collections.abc import Sequence
from statistics import fmean

from loadgen.analysis import figures
from loadgen.analysis.figures import number, show
from loadgen.analysis.thresholds import straddled
from loadgen.measure.search import passes
from loadgen.plan import Threshold
from loadgen.result import Level, Run

_MOST_DOUBT = 0.4  # Of the two levels that a knee rests on, together.
_FLAT = 1.05  # Throughput that grows by less than this has stopped growing.
_FURTHER = 1.1  # It takes this much more load to tell.


def conclusions(run: Run) -> tuple[str, ...]:
    """The answer of a search, or the knee of each variant's sweep. These are statements, not faults."""
    if figures.is_search(run):
        return (_capacity(run),) if run.levels else ()
    measured = [level for level in run.levels if level.requests and level.status not in ("failed", "interrupted")]
    loads = sorted(figures.repeats_of(measured), key=lambda repeats: repeats[0].load)
    variants = dict.fromkeys(level.variant for level in measured)
    sweeps = {variant: [repeats for repeats in loads if repeats[0].variant == variant] for variant in variants}
    return tuple(
        (f"{variant}: " if variant else "") + _knee(sweep, run.plan.statistic)
        for variant, sweep in sweeps.items()
        if len(sweep) >= 3
    )


def _knee(sweep: list[list[Level]], statistic: str) -> str:
    loads, names = [repeats[0].load for repeats in sweep], [_load(repeats[0]) for repeats in sweep]
    rates = [fmean(level.throughput.value for level in repeats) for repeats in sweep]
    shown = [show("throughput", rate) for rate in rates]
    candidates = [at for at, load in enumerate(loads) if load * _FURTHER <= loads[-1]]
    if not candidates:
        return f"The sweep is too narrow to show a knee: it covers only {names[0]} to {names[-1]}."
    for at in candidates:
        if max(rates[at:]) > _FLAT * rates[at] or rates[-1] / rates[at] - 1 > (loads[-1] / loads[at] - 1) / 4:
            continue
        if _doubt(sweep[at]) + _doubt(sweep[-1]) > _MOST_DOUBT:
            return (
                f"The sweep is too noisy to show a knee: throughput may be flat from {names[at]}. Measure for longer."
            )
        place = f"at {names[at]}" if at else f"at or below {names[0]}"
        if at and any(level.status == "overloaded" for level in sweep[at]):
            place = f"between {names[at - 1]} and {names[at]}"
        words = f"From {names[at]} to {names[-1]}, throughput goes from {shown[at]} to {shown[-1]}"
        first, last = (_values(sweep[end], "latency", statistic) for end in (at, -1))
        if first and last:
            words += f" and {statistic} latency from {show('latency', fmean(first))} to {show('latency', fmean(last))}"
        return f"The knee is {place}: more load adds no throughput. {words}."
    at = candidates[-1]
    best = rates.index(max(rates[at:]), at)
    return (
        f"The sweep did not pass the knee: throughput still grew from {shown[at]} at {names[at]} "
        f"to {shown[best]} at {names[best]}. Extend the range to find it."
    )


def _doubt(repeats: Sequence[Level]) -> float:
    """Half the width of the throughput's interval, as a share of it. 0 where there is none to go by."""
    found = [level.throughput for level in repeats]
    return fmean((each.high - each.low) / 2 / each.value if each.high and each.low else 0 for each in found)


def _capacity(run: Run) -> str:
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
