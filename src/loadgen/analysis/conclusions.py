"""What a run shows, in words."""

from collections.abc import Sequence
from statistics import fmean

from loadgen.analysis import figures
from loadgen.analysis.capacity import capacity_sentence
from loadgen.analysis.figures import show
from loadgen.result import Level, Run

_MOST_DOUBT = 0.4  # Of the two levels that a knee rests on, together.
_FLAT = 1.05  # Throughput that grows by less than this has stopped growing.
_FURTHER = 1.1  # It takes this much more load to tell.


def conclusions(run: Run) -> tuple[str, ...]:
    """The answer of a search, or the knee of each variant's sweep. These are statements, not faults."""
    if figures.is_search(run):
        return (capacity_sentence(run),) if run.levels else ()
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
        first, last = (_latencies(sweep[end], statistic) for end in (at, -1))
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


def _latencies(levels: Sequence[Level], statistic: str) -> list[float]:
    return [level.latency_us[statistic].value for level in levels if statistic in level.latency_us]


def _load(level: Level) -> str:
    return f"concurrency {level.concurrency}" if level.concurrency is not None else f"{level.load:,.10g} requests/s"
