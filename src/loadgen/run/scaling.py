"""When the workers, not the server, are what a level measures."""

from loadgen.stats.spans import Span

_FULL, _BUSY = 0.85, 0.5  # Shares of one core.
_LATE_NS = 5_000_000
_LEAST_NS = 10_000_000  # A worker with no share of the load reports at once, and is busy for that moment.


def saturated(span: Span) -> bool:
    """A worker uses nearly all of a core, or much of one while its timers, and so its timestamps, run late."""
    return any(
        worker.cpu_ns >= _FULL * worker.wall_ns
        or (
            worker.cpu_ns >= _BUSY * worker.wall_ns
            and worker.loop_lag.count
            and worker.loop_lag.percentile(50) > _LATE_NS
        )
        for worker in span.workers
        if worker.wall_ns >= _LEAST_NS
    )
