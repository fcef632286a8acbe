"""The figures and sentences that several reports share. Each report makes them safe for its own medium."""

import math
from collections.abc import Iterator
from dataclasses import replace

from loadgen.analysis.figures import SETTLED
from loadgen.analysis.parts import named_targets, steps, target_of
from loadgen.plan import percentile_key
from loadgen.result import Change, Comparison, Estimate, Level, Model, Run, ServerFigures, Times
from loadgen.stats.intervals import samples_needed

UNKNOWN = "-"
CHUNKS = "The server counts no tokens, so each chunk stands for one."
_MEMORY_USE = {
    "reuse": "Shared memory is registered once, and an application's copies into it and out are not timed.",
    "copy": "Copying the inputs into shared memory and the outputs out is timed too.",
    "register": "Allocating, registering, filling, reading and freeing its shared memory is timed too.",
}


def decimals(value: float) -> int:
    """How many digits after the point give three significant ones."""
    return min(6, max(0, 2 - math.floor(math.log10(abs(float(f"{value:.3g}")))))) if value else 0


def number(value: float | None) -> str:
    return UNKNOWN if value is None or not math.isfinite(value) else f"{value:,.{decimals(value)}f}"


def duration(us: float | None) -> str:
    if us is None:
        return UNKNOWN
    unit, size = ("s", 1e6) if us >= 999_500 else ("ms", 1e3) if us >= 999.5 else ("us", 1)
    return f"{number(us / size)} {unit}"


def size(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    unit, scale = ("MB", 1e6) if amount >= 999_500 else ("kB", 1e3)
    return f"{number(amount / scale)} {unit}" if amount >= 999.5 else f"{amount:.0f} B"


def share(value: float) -> str:
    digits = number(value * 100)
    return f"{digits.rstrip('0').rstrip('.') if '.' in digits else digits}%"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def margin(estimate: Estimate) -> str:
    """The longer arm of the interval, as a share of the value."""
    if estimate.low is None or estimate.high is None or not estimate.value:
        return ""
    arm = max(estimate.value - estimate.low, estimate.high - estimate.value) / estimate.value
    return f"±{arm:.1%}" if arm < 0.0995 else f"±{arm:.0%}"


def value_of(times: Times | None, key: str) -> float | None:
    return times[key].value if times and key in times else None


def spread(times: Times | None) -> str:
    return ", ".join(f"{key} {duration(times[key].value)}" for key in ("mean", "p50", "p99") if times and key in times)


def label(run: Run, level: Level) -> str:
    return f"{level.label}, repeat {level.repeat + 1}" if repeated(run) else level.label


def repeated(run: Run) -> bool:
    return run.plan.load.repeats > 1 or any(level.repeat for level in run.levels)


def transport(run: Run) -> str:
    how, connection = run.plan.transport, run.plan.connection
    if run.plan.service.kind == "triton_c_api":
        return "the C API, in process"
    parts = ["HTTP" if connection.protocol == "http" else "gRPC streams" if how.streaming else "gRPC"]
    if any(endpoint.secure for endpoint in connection.endpoints):
        parts.append("TLS")
    if run.plan.service.kind == "openai":
        parts += [run.plan.service.path, *(["streamed"] if run.model.decoupled else [])]
    elif how.shared_memory != "none":
        use = "" if how.memory_use == "reuse" else f" ({how.memory_use})"
        parts.append(f"{'CUDA' if how.shared_memory == 'cuda' else 'system'} shared memory{use}")
    elif connection.protocol == "http":
        formats = {"inputs": how.input_format, "outputs": how.output_format}
        parts += [f"JSON {side}" for side, form in formats.items() if form == "json"]
    if how.compression != "none":
        parts.append(how.compression)
    if how.client != "loadgen":
        parts.append(f"through {how.client}")
    return ", ".join(parts)


def timer(run: Run) -> str:
    """What the plan's latency covers."""
    plan, how = run.plan, run.plan.transport
    if plan.service.kind == "triton_c_api":
        start, end, work = "the call into the server", "its last callback", "There is no network."
    elif how.client == "tritonclient":
        start, end = "before tritonclient builds a request", "when it has parsed the reply"
        work = "Each request is built anew from arrays."
    elif plan.service.kind == "openai":
        start, end, work = "a request's first byte", "its reply's last byte", "Making the prompt is not timed."
    else:
        start, end = "a request's first byte", "its reply's last byte"
        built = "Requests, JSON and all," if how.input_format == "json" and how.shared_memory == "none" else "Requests"
        work = f"{built} are built beforehand, and decoding replies is not timed."
    if run.model.decoupled:
        end = "its last chunk with content" if plan.service.kind == "openai" else "its last response"
    if plan.load.mode not in ("concurrency", "periodic"):
        start = "when a request is due, even if it is sent late,"
    memory = "" if how.shared_memory == "none" else f" {_MEMORY_USE[how.memory_use]}"
    if run.model.decoupled:  # Its regions are given back after its last response.
        memory = memory.replace(", reading and freeing", " and reading")
    return f"Latency runs from {start} to {end}. {work}{memory}"


def timer_of(run: Run, level: Level) -> str:
    routes = {route.name: route.timer for route in run.routes}
    return routes.get(level.variant or "") or timer(target_of(run, level.variant))


def model(run: Run) -> str:
    models = (run.model, *(other for _, other in run.others))
    return ", ".join(dict.fromkeys(f"{each.name} v{each.version}" if each.version else each.name for each in models))


def setting(run: Run) -> list[str]:
    """What every level shares. Each route has a transport of its own, and each of several models its own data."""
    kind = run.plan.service.kind
    server = f"{run.environment.server} {run.environment.server_version}".strip()
    server = server or ("OpenAI API" if kind == "openai" else "")
    targets = [replace(run, plan=plan, model=model) for plan, model in ((run.plan, run.model), *run.others)]
    endpoints = ", ".join(dict.fromkeys(str(end) for each in targets for end in each.plan.connection.endpoints))
    parts = [" at ".join(filter(None, (server, "" if kind == "triton_c_api" else endpoints)))]
    if len(set(map(transport, targets))) > 1 and (named := named_targets(run)):
        parts += [f"{name}: {transport(each)}" for name, each in named.items()]
    elif not run.routes:
        parts += dict.fromkeys(map(transport, targets))
    if kind != "openai" and all(each.model.inputs == run.model.inputs for each in targets):
        parts += [f"{name}={tensor}" for name, tensor in run.model.inputs.items()]
    if kind != "openai" and len({each.plan.data.batch_size for each in targets}) == 1:
        parts.append(f"batch {run.plan.data.batch_size}")
    return list(filter(None, parts))


def batcher(model: Model) -> str:
    """In the words of config.pbtxt."""
    if model.max_batch_size is None:
        return "The server does not say how it batches."
    parts = [f"max_batch_size {model.max_batch_size}"]
    if model.scheduler == "dynamic":
        sizes = ", ".join(map(str, model.preferred_batch_sizes))
        parts.append(f"max_queue_delay_microseconds {model.max_queue_delay_us or 0}")
        # Where the config has no preferred size, Triton reports max_batch_size as one.
        if model.preferred_batch_sizes != (model.max_batch_size,):
            parts.append(f"preferred_batch_size [{sizes}]" if sizes else "no preferred_batch_size")
    parts += [count(model.instances, "instance")] if model.instances else []
    kind = {"none": "No dynamic_batching", "ensemble": "An ensemble"}.get(model.scheduler)
    return f"{kind or f'{model.scheduler}_batching'}: {', '.join(parts)}."


def status(level: Level) -> str:
    return f"{level.status}: {level.reason}" if level.reason else level.status


def settled(level: Level) -> bool:
    return level.status in SETTLED


def limit(run: Run) -> str:
    """What `within_limit` was held against."""
    load = run.plan.load
    limits = [f"the limit of {load.latency_limit_ms:g} ms"] if load.latency_limit_ms else []
    return " and ".join(limits + [threshold.text for threshold in load.slo]) or "the limit"


def errors(level: Level) -> list[str]:
    return [
        f"{amount:,} x {cause}" + (f": {level.error_samples[cause]}" if cause in level.error_samples else "")
        for cause, amount in sorted(level.errors.items(), key=lambda item: -item[1])
    ]


def error_total(level: Level) -> str:
    return f"{count(sum(level.errors.values()), 'error')} ({share(level.error_rate)} of requests)"


def samples_lacking(run: Run, level: Level) -> dict[str, int]:
    """How many more requests each percentile without an interval needs."""
    lacking = {}
    for percent in run.plan.percentiles:
        key = percentile_key(percent)
        if percent < 100 and key in level.latency_us and level.latency_us[key].low is None:
            lacking[key] = samples_needed(percent) - level.requests
    return {key: more for key, more in lacking.items() if more > 0}


def servers(level: Level) -> list[ServerFigures]:
    """The model's own figures, then those of each step."""
    return [level.server, *steps(level.server)] if level.server else []


def batches_formed(server: ServerFigures) -> bool:
    return not server.steps and any(rows > 1 and times for rows, times in server.batch_sizes.items())


def batch_sizes(server: ServerFigures, most: int, timed: bool = True) -> str:
    """The commonest sizes, with their shares of the executions and, if `timed`, the compute time of one."""
    total = sum(server.batch_sizes.values())
    common = sorted(server.batch_sizes.items(), key=lambda item: -item[1])[:most]
    compute = {rows: f", {duration(us)}" for rows, us in server.batch_compute_us.items() if timed}
    parts = [f"{rows} ({share(times / total)}{compute.get(rows, '')})" for rows, times in sorted(common) if times]
    if others := total - sum(times for _, times in common):
        parts.append(f"others ({share(others / total)})")
    return ", ".join(parts)


def copies(level: Level) -> dict[str, str]:
    times = {"copy in": level.client.copy_in_us, "copy out": level.client.copy_out_us}
    return {name: duration(us) for name, us in (times | {"register": level.client.register_us}).items()}


def detail_lines(level: Level) -> Iterator[str]:
    """The client's copies, and the figures of streamed responses or of tokens."""
    if known := [f"{name} {time}" for name, time in copies(level).items() if time != UNKNOWN]:
        yield f"Shared memory, for each request: {', '.join(known)}"
    times = {"First response": level.first_response_us, "Gap between responses": level.response_gap_us}
    if tokens := level.tokens:
        counts = {"prompt": tokens.prompt, "output": tokens.output or None}
        parts = [f"{amount:,} {kind}" for kind, amount in counts.items() if amount is not None]
        parts += [f"{number(tokens.output_per_s.value)} a second in total"] if tokens.output else []
        parts += [f"{number(tokens.output_per_s_per_user)} for each user"] if tokens.output_per_s_per_user else []
        yield f"Tokens: {', '.join(parts)}" + (f". {CHUNKS}" if tokens.source == "chunks" else "")
        times = {
            "Time to first token": level.first_response_us,
            "Time per output token": tokens.time_per_token_us,
            "Gap between chunks": level.response_gap_us,
        }
    yield from (f"{name}: {spread(each)}" for name, each in times.items() if each)


def answers(run: Run) -> list[str]:
    """A search's answer, in a form that scripts can rely on, then the conclusions."""
    loads = [
        f"{load:.6g} requests a second" if kind == "rate" else f"concurrency {load:.0f}"
        for kind, load in (run.capacity or {}).items()
    ]
    return [*(f"Capacity: {load}, within {limit(run)}" for load in loads), *run.conclusions]


def comparison_title(comparison: Comparison) -> str:
    return f"{comparison.new} against {comparison.base}, tolerance {share(comparison.tolerance)}"


def compared(change: Change, value: float | None) -> str:
    return f"{number(value)}/s" if change.metric == "throughput" and value is not None else duration(value)


def percent_change(change: Change) -> str:
    return f"{change.change.value:+.1%}" if change.change else UNKNOWN


def change_interval(change: Change) -> str:
    low, high = (change.change.low, change.change.high) if change.change else (None, None)
    return "" if low is None or high is None else f"{low:+.1%} to {high:+.1%}"


def advice(change: Change) -> str:
    more = f"about {count(change.more_repeats, 'more repeat')} a side would decide" if change.more_repeats else ""
    return "; ".join(part for part in (change.reason, more) if part)


def change_figures(change: Change) -> str:
    parts = [f"{compared(change, change.base)} -> {compared(change, change.new)}"]
    if change.change:
        interval = change_interval(change)
        parts.append(percent_change(change) + (f" ({interval})" if interval else ""))
    return "; ".join(filter(None, [*parts, advice(change)]))
