"""What the workers are told for a level: its warm-up, if it has one, and the load that is measured."""

from dataclasses import replace

from loadgen.errors import LoadgenError
from loadgen.load.schedules import Constant, Fixed, Intervals, Poisson, Schedule
from loadgen.load.worker import Hold
from loadgen.plan import Plan
from loadgen.result import Level
from loadgen.run.prepare import PreparedModel


def own_rate(target: PreparedModel) -> float | None:
    """The mean rate of a load that comes from a file."""
    if target.gaps_ns:
        return 1e9 * len(target.gaps_ns) / sum(target.gaps_ns)
    if target.plan.load.mode == "schedule":
        times_ns = _scheduled_ns(target)[1]
        return 1e9 * len(times_ns) / times_ns[-1] if times_ns[-1] else float(len(times_ns))
    return None


def holds(target: PreparedModel, plan: Plan, level: Level) -> tuple[Hold | None, Hold]:
    load, warmups = plan.load, plan.measurement.warmup_requests
    hold = Hold(
        level.concurrency or target.most_slots,
        _schedule(target, plan, level),
        plan.measurement.request_count,
        checks_first=plan.data.check_reply and not target.checked,
    )
    warmup = replace(hold, count=warmups, exported=False)
    if load.mode == "periodic":
        hold = replace(hold, count=hold.slots, periodic=True)
    elif load.mode == "schedule":
        early_ns, times_ns = _scheduled_ns(target)
        warmup = replace(warmup, schedule=Fixed(early_ns))
        hold = replace(hold, schedule=Fixed(times_ns), count=len(times_ns), first_request=warmups)
    return warmup if warmups else None, hold


def _schedule(target: PreparedModel, plan: Plan, level: Level) -> Schedule | None:
    if level.rate is None:
        return None
    if target.gaps_ns:
        return Intervals(target.gaps_ns)
    if plan.load.distribution == "poisson":
        return Poisson(level.rate, f"{plan.seed} {level.repeat}")
    return Constant(level.rate)


def _scheduled_ns(target: PreparedModel) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The warm-up takes the first steps. The others keep their distance from the last of those."""
    times_ns = [round((request.at_ms or 0) * 1e6) for request in target.workload.requests]
    warmups = target.plan.measurement.warmup_requests
    if warmups >= len(times_ns):
        raise LoadgenError(f"--warmup-request-count {warmups} leaves none of the schedule's {len(times_ns)} steps.")
    zero_ns = times_ns[warmups - 1] if warmups else 0
    return tuple(times_ns[:warmups]), tuple(time_ns - zero_ns for time_ns in times_ns[warmups:])
