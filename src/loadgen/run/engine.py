"""A language model server's figures for one level, from readings of its metrics page."""

from collections.abc import Sequence
from itertools import pairwise

from loadgen.result import EngineFigures, Estimate
from loadgen.stats import intervals
from loadgen.targets.engines import EngineReading


def summarize(
    name: str, readings: Sequence[tuple[float, EngineReading]], since_s: float, until_s: float
) -> EngineFigures:
    """Gauges come from the readings between the two times, and counters also from the nearest on either side."""
    first = sum(at_s < since_s for at_s, _ in readings)
    end = sum(at_s <= until_s for at_s, _ in readings)
    within = [reading for _, reading in readings[first:end]]
    around = [reading for _, reading in readings[max(0, first - 1) : end + 1]]
    running = [each.running for each in within if each.running is not None]
    waiting = [each.waiting for each in within if each.waiting is not None]
    kv_cache = [each.kv_cache for each in within if each.kv_cache is not None]
    queries, hits = _rises([each.prefix_queries for each in around]), _rises([each.prefix_hits for each in around])
    preemptions = _rises([each.preemptions for each in around])
    return EngineFigures(
        name=name,
        readings=len(within),
        running=intervals.ratio(running, [1] * len(running)),
        waiting=intervals.ratio(waiting, [1] * len(waiting)),
        kv_cache=intervals.ratio(kv_cache, [1] * len(kv_cache), most=1),
        most_running=max(running, default=None),
        most_kv_cache=max(kv_cache, default=None),
        prefix_hits=intervals.ratio(hits, queries, most=1) if hits and queries else None,
        preemptions=Estimate(total := sum(preemptions), total, total) if preemptions else None,
    )


def _rises(counts: Sequence[float | None]) -> list[float]:
    """How far a counter rose from each reading to the next. Empty if it is missing, or fell, as at a restart.

    A server may list a counter only once it has counted something.
    """
    rises = [(after or 0) - (before or 0) for before, after in pairwise(counts)]
    return rises if rises and counts[-1] is not None and min(rises) >= 0 else []
