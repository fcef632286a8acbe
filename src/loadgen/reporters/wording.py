"""The figures and sentences that several reports share. Each report makes them safe for its own medium."""

import math

from loadgen.plan import percentile_key
from loadgen.result import Change, Comparison, Estimate, Level, Run, ServerFigures, Times

UNKNOWN = "-"
SAMPLES_BEYOND = 10  # What a percentile needs for an interval.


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
    parts = ["HTTP" if connection.protocol == "http" else "gRPC streams" if how.streaming else "gRPC"]
    if any(endpoint.secure for endpoint in connection.endpoints):
        parts.append("TLS")
    if how.shared_memory != "none":
        parts.append(f"{'CUDA' if how.shared_memory == 'cuda' else 'system'} shared memory")
    elif connection.protocol == "http":
        formats = {"inputs": how.input_format, "outputs": how.output_format}
        parts += [f"JSON {side}" for side, form in formats.items() if form == "json"]
    if how.compression != "none":
        parts.append(how.compression)
    if how.client != "loadgen":
        parts.append(f"through {how.client}")
    return ", ".join(parts)


def model(run: Run) -> str:
    return f"{run.model.name} v{run.model.version}" if run.model.version else run.model.name


def setting(run: Run) -> list[str]:
    server = f"{run.environment.server} {run.environment.server_version}".strip()
    endpoints = ", ".join(map(str, run.plan.connection.endpoints))
    return [
        f"{server} at {endpoints}" if server else endpoints,
        transport(run),
        *(f"{name}={tensor}" for name, tensor in run.model.inputs.items()),
        f"batch {run.plan.data.batch_size}",
    ]


def status(level: Level) -> str:
    return f"{level.status}: {level.reason}" if level.reason else level.status


def settled(level: Level) -> bool:
    return level.status in ("stable", "counted")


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
            lacking[key] = math.ceil(round(SAMPLES_BEYOND * 100 / (100 - percent), 3)) - level.requests
    return {key: more for key, more in lacking.items() if more > 0}


def compute_us(server: ServerFigures | None) -> float | None:
    if server is None:
        return None
    parts = (server.compute_input_us, server.compute_infer_us, server.compute_output_us)
    known = [part for part in parts if part is not None]
    return sum(known) if known else None


def mean_batch(server: ServerFigures | None) -> float | None:
    if server is None or server.steps:  # An ensemble runs each request alone; its steps form the batches.
        return None
    if executions := sum(server.batch_sizes.values()):
        return sum(rows * times for rows, times in server.batch_sizes.items()) / executions
    return server.inferences / server.executions if server.executions else None


def batches_formed(server: ServerFigures) -> bool:
    return not server.steps and any(rows > 1 and times for rows, times in server.batch_sizes.items())


def batch_sizes(server: ServerFigures, most: int) -> str:
    """The commonest sizes, with their shares of the executions."""
    total = sum(server.batch_sizes.values())
    common = sorted(server.batch_sizes.items(), key=lambda item: -item[1])[:most]
    parts = [f"{rows} ({share(times / total)})" for rows, times in sorted(common) if times]
    if others := total - sum(times for _, times in common):
        parts.append(f"others ({share(others / total)})")
    return ", ".join(parts)


def steps(server: ServerFigures | None) -> list[ServerFigures]:
    """Nested ones too, each once."""
    found = [each for step in (server.steps if server else ()) for each in (step, *steps(step))]
    return list({(step.model, step.version): step for step in found}.values())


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
