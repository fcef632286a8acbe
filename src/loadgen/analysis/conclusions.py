"""The sentences of `Run.conclusions`: for a sweep, a search, `loadgen explain` and `loadgen burst`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

from loadgen.analysis.batching import SHAPE_LEVERS, mixed_shapes
from loadgen.analysis.capacity import capacity_sentence
from loadgen.analysis.figures import is_search, show, token_noun
from loadgen.analysis.findings import brief
from loadgen.analysis.knee import Knee, Point, knees
from loadgen.result import Estimate, Level, Route, Run, ServerFigures
from loadgen.units import quantity

_LEAST_DIFFERENCE = 0.05  # Between two routes. Less may be noise between levels, which no interval covers.
_WIDE = 0.2  # The width of a mean's interval, as a share of the mean, that is too wide to compare routes.
_WIRE = ("http-binary", "grpc", "grpc-stream")
_PRACTICAL = (*_WIRE, "shm-copy")  # The routes that send fresh data, as an application must.
# A route, those that an application can take in its place, what it pays for, and what to do.
_REMEDIES = (
    *((name, ("http-binary",), "JSON", "Send binary tensors") for name in ("python-json", "http-json")),
    ("shm-register", ("shm-copy",), "registering regions for each request", "Register them once, and reuse them"),
    ("tritonclient", _WIRE[:2], "tritonclient's work on each request", "Build requests once, or use loadgen.Client"),
    *((name, ("shm-copy",), "carrying tensors over the wire", "Use shared memory") for name in _WIRE[:2]),
    ("grpc", ("http-binary",), "gRPC", "Send binary tensors over HTTP"),
    ("http-binary", ("grpc",), "HTTP", "Use gRPC"),
)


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
        return f"The sweep is too narrow to show a knee: it covers only {point.label} to {last.label}."
    if knee.outcome == "own limit":
        return f"The server's knee is not known: throughput levels off from {point.label}, but loadgen was the limit."
    if knee.outcome == "too noisy":
        return f"The sweep is too noisy to show a knee: throughput may be flat from {point.label}. Measure for longer."
    if knee.outcome == "not passed":
        best = max(knee.sweep[knee.at :], key=lambda each: each.throughput)
        return (
            f"The sweep did not pass the knee: throughput still grew from {_throughput(point)} at {point.label} "
            f"to {_throughput(best)} at {best.label}. Extend the range to find it."
        )
    place = f"at {point.label}" if knee.at else f"at or below {point.label}"
    if knee.at and any(level.status == "overloaded" for level in point.repeats):
        place = f"between {knee.sweep[knee.at - 1].label} and {point.label}"
    words = f"From {point.label} to {last.label}, throughput goes from {_throughput(point)} to {_throughput(last)}"
    metric, name = "latency", "latency"
    if (noun := token_noun(last.repeats)) and last.repeats[0].first_response_us:
        metric, name = "first_response", f"time to the first {noun}"
    if (before := _time(point, metric, statistic)) and (after := _time(last, metric, statistic)):
        words += f" and {statistic} {name} from {before} to {after}"
    return f"The knee is {place}: more load adds no throughput. {words}."


def _throughput(point: Point) -> str:
    rates = [found.value for level in point.repeats if (found := level.estimate("tokens"))]
    if noun := token_noun(point.repeats):
        return quantity(fmean(rates), f"{noun}s/s", prose=True)
    return show("throughput", point.throughput)


def _time(point: Point, metric: str, statistic: str) -> str | None:
    found = [each for level in point.repeats if (each := level.estimate(metric, statistic))]
    bound = "over " if any(each.at_least for each in found) else ""
    return bound + show(metric, fmean(each.value for each in found)) if found else None


def _means(run: Run) -> dict[str, Estimate]:
    whole = [level for level in run.levels if level.status not in ("failed", "interrupted") and level.latency_us]
    return {str(level.variant): level.latency_us["mean"] for level in whole}


def _slower(one: Estimate, other: Estimate) -> bool:
    apart = one.low is not None and other.high is not None and one.low > other.high
    return apart and one.value > (1 + _LEAST_DIFFERENCE) * other.value


def with_steps(run: Run) -> Run:
    """Gives each route what its step adds, and the run its conclusions."""
    means = _means(run)

    def with_cost(route: Route) -> Route:
        if route.name not in means or route.against not in means:
            return route
        own, other = means[route.name], means[route.against]
        doubt = "" if _slower(own, other) or _slower(other, own) else " (no clear difference)"
        return replace(route, step=f"{route.step}{doubt}", step_us=own.value - other.value)

    run = replace(run, routes=tuple(map(with_cost, run.routes)))
    said = [_costliest(run, means), _fastest(run, means)]
    if "http-json" in means and run.plan.data.generated == "zero" and not run.plan.data.files:
        said.append("Zeros are short as text, so they understate JSON's cost. Measure with random or real data.")
    return replace(run, conclusions=tuple(filter(None, said)))


def _costliest(run: Run, means: dict[str, Estimate]) -> str | None:
    against = {route.name: route.against for route in run.routes}
    pairs = [
        (name, other, cause, advice)
        for name, others, cause, advice in _REMEDIES
        for other in others
        if name in means and other in means and (len(others) == 1 or other == against.get(name))
    ]
    if "grpc" in means:  # Shared memory then goes over gRPC, so against HTTP it would get gRPC's gain too.
        pairs = [pair for pair in pairs if pair[:2] != ("http-binary", "shm-copy")]
    if not pairs:
        return None
    if costly := [pair for pair in pairs if _slower(means[pair[0]], means[pair[1]])]:
        name, other, cause, advice = max(costly, key=lambda pair: means[pair[0]].value - means[pair[1]].value)
        slow, quick = means[name].value, means[other].value
        return (
            f"The largest cost that a client can avoid is {cause}: {name} takes {brief(slow)} "
            f"where {other} takes {brief(quick)}. {advice}."
        )
    compared = [means[name] for pair in pairs for name in pair[:2]]
    if any(each.low is None or each.high is None or each.high - each.low > _WIDE * each.value for each in compared):
        return "The intervals are too wide to tell the routes apart. Measure for longer, with --duration."
    return "No way of sending was shown to be slower than another by more than 5%."


def _fastest(run: Run, means: dict[str, Estimate]) -> str | None:
    names = sorted((name for name in _PRACTICAL if name in means), key=lambda name: means[name].value)
    if not names:
        return None
    best, mean_us = names[0], means[names[0]].value
    ties = [name for name in names[1:] if not _slower(means[name], means[best])]
    words = f"An application can reach {brief(mean_us)} by {best}"
    words += f" ({', '.join(ties)}: not clearly slower)" if ties else ""
    server = next(level.server for level in run.levels if level.variant == best)
    # A decoupled model's counters cover only part of a request.
    if server is None or server.request_us is None or server.doubt or run.model.decoupled:
        return f"{words}."
    share = min(1.0, min(server.busy_us, server.request_us) / mean_us)
    advice = ", so send larger batches" if (run.model.max_batch_size or 0) > run.plan.data.inferences else ""
    limit = "the model is the limit" if share >= 0.75 else f"the rest is the way there and back{advice}"
    return f"{words}. The server's queue and compute are {share:.0%} of that: {limit}."


def burst_conclusions(run: Run) -> tuple[str, ...]:
    levels = [level for level in run.levels if level.status == "counted"]
    servers = [level.server for level in levels if level.server and not level.server.doubt and not level.errors]
    if not levels:
        return ()
    if not run.model.statistics:
        return ("This server keeps no statistics, so its batches are unknown. Like latencies suggest one batch.",)
    if not servers:
        return (
            "The batches are unknown: in each burst a request failed, or the server's counters were not ours alone.",
        )
    if servers[0].steps:
        names = ", ".join(step.model for step in servers[0].steps)
        return (f"The batches form in the models that it calls. Run loadgen burst on each for its settings: {names}.",)
    if any(server.cache and server.cache.hits for server in servers):
        return ("The response cache answered requests, and those join no batch. Add --vary-inputs.",)
    patterns = Counter(map(_batches, servers)).most_common()
    usual, times = patterns[0]
    formed = (
        f"{_requests(levels[0])} ran as {'a batch' if len(usual) == 1 else 'batches'} of {listed(usual)} "
        f"in {times} of {len(servers)} burst{'s' * (len(servers) > 1)}."
    )
    queue_us = min(server.queue_us or 0 for server in servers if _batches(server) == usual)
    return formed, _why(run, usual, queue_us)


def _requests(level: Level) -> str:
    return f"{level.concurrency} requests released at once" if level.load > 1 else "1 request"


def _batches(server: ServerFigures) -> tuple[int, ...]:
    return tuple(sorted(Counter(server.batch_sizes).elements()))


def listed(batches: Iterable[int]) -> str:
    counts = sorted(Counter(batches).items())
    return ", ".join(
        ", ".join([str(rows)] * times) if times <= 5 else f"{rows} ({times} times)" for rows, times in counts
    )


def _why(run: Run, batches: tuple[int, ...], queue_us: float) -> str:
    model, rows, requests = run.model, run.plan.data.batch_size, int(run.plan.load.start)
    most, delay_us = model.max_batch_size or 0, model.max_queue_delay_us or 0
    if not most:
        return "max_batch_size is 0, so each request runs alone. Raise it and add dynamic_batching in config.pbtxt."
    if model.scheduler == "sequence":
        return "The sequence batcher joins only requests of different sequences, by its sequence_batching settings."
    if model.scheduler != "dynamic":
        return "There is no dynamic_batching in config.pbtxt, so each request runs alone. Add it."
    if len(batches) > 1 and (shapes := mixed_shapes(model, min(requests, most // rows))):
        return f"Only requests of one shape share a batch, and {shapes}. {SHAPE_LEVERS}"
    delay = f"max_queue_delay_microseconds is {delay_us}"
    if len(batches) == 1:
        if 0 < delay_us < 2 * queue_us and batches[0] + rows <= most and batches[0] not in model.preferred_batch_sizes:
            return f"{delay}, so the batcher gathered them all, then waited out the {brief(delay_us)} for more."
        return f"They all arrived before the batch left, and max_batch_size is {most}, so none was left behind."
    if len(batches) <= -(-requests // (most // rows)) and max(batches, default=0) + rows > most:
        return f"max_batch_size is {most}, so {requests * rows} rows need {len(batches)} batches. Raise it for fewer."
    # Where the config has no preferred size, Triton reports max_batch_size as one.
    if delay_us and (preferred := set(batches) & set(model.preferred_batch_sizes) - {most}):
        return (
            f"preferred_batch_size has {listed(preferred)}, and a batch of such a size leaves at once. "
            f"The rest wait for more, and {delay}. Remove the preferred sizes for larger batches."
        )
    takers = f"each of the {model.instances} idle instances" if (model.instances or 1) > 1 else "an idle instance"
    if not delay_us:
        return (
            f"{delay}, so {takers} takes what has arrived at once, and only those that wait meanwhile are batched. "
            "Set it to a little more than a burst takes to arrive."
        )
    if model.shape_mix and model.shape_mix.must_match:
        return (
            f"{delay}, and yet they were split: they took longer than that to arrive, or their shapes differ. "
            "Raise it, or send inputs of one shape."
        )
    return f"{delay}, and yet they were split: they took longer than that to arrive. Raise it."
