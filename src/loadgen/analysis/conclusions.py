"""The sentences of `Run.conclusions` for a sweep or a search."""

from statistics import fmean

from loadgen.analysis.capacity import capacity_sentence
from loadgen.analysis.figures import is_search, show
from loadgen.analysis.knee import Knee, Point, knees
from loadgen.result import Run


def conclusions(run: Run) -> tuple[str, ...]:
    """The answer of a search, or the knee of each variant's sweep."""
    if is_search(run):
        return (capacity_sentence(run),) if run.levels else ()
    return tuple(
        (f"{variant}: " if variant else "") + _knee_sentence(knee, run.plan.statistic)
        for variant, knee in knees(run).items()
    )


def _knee_sentence(knee: Knee, statistic: str) -> str:
    point, last = knee.sweep[knee.at], knee.sweep[-1]
    if knee.outcome == "too narrow":
        return f"The sweep is too narrow to show a knee: it covers only {_load(point)} to {_load(last)}."
    if knee.outcome == "too noisy":
        return f"The sweep is too noisy to show a knee: throughput may be flat from {_load(point)}. Measure for longer."
    if knee.outcome == "not passed":
        best = max(knee.sweep[knee.at :], key=lambda each: each.throughput)
        return (
            f"The sweep did not pass the knee: throughput still grew from {_throughput(point)} at {_load(point)} "
            f"to {_throughput(best)} at {_load(best)}. Extend the range to find it."
        )
    place = f"at {_load(point)}" if knee.at else f"at or below {_load(point)}"
    if knee.at and any(level.status == "overloaded" for level in point.repeats):
        place = f"between {_load(knee.sweep[knee.at - 1])} and {_load(point)}"
    words = f"From {_load(point)} to {_load(last)}, throughput goes from {_throughput(point)} to {_throughput(last)}"
    if (before := _latency(point, statistic)) and (after := _latency(last, statistic)):
        words += f" and {statistic} latency from {before} to {after}"
    return f"The knee is {place}: more load adds no throughput. {words}."


def _throughput(point: Point) -> str:
    return show("throughput", point.throughput)


def _latency(point: Point, statistic: str) -> str | None:
    found = [level.latency_us[statistic] for level in point.repeats if statistic in level.latency_us]
    bound = "over " if any(each.at_least for each in found) else ""
    return bound + show("latency", fmean(each.value for each in found)) if found else None


def _load(point: Point) -> str:
    level = point.repeats[0]
    return f"concurrency {level.concurrency}" if level.concurrency is not None else f"{level.load:,.10g} requests/s"
