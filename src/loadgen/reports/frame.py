"""The full table (-o FILE.csv): a row for each level and repeat, in the order of measuring."""

from typing import TYPE_CHECKING

from loadgen.analysis.parts import mean_batch, target_of
from loadgen.plan import percentile_key
from loadgen.reports import wording
from loadgen.reports.escaping import cell
from loadgen.result import Estimate, Level, Run

if TYPE_CHECKING:
    import pandas

_SERVER_TIMES = ("request", "overhead", "queue", "compute_input", "compute_infer", "compute_output")
_CLIENT = ("send_us", "recv_us", "copy_in_us", "copy_out_us", "register_us", "sent_bytes", "received_bytes")
_TOKENS = ("prompt_tokens", "output_tokens")
_WHOLE = ("repeat", "concurrency", "batch_size", "requests", "errors", "sequences", "cache_hits", "cache_misses")
_WORDS = ("model", "version", "variant", "status", "reason", "error_causes", "server_doubt", "token_source", "timer")


def to_frame(run: Run) -> "pandas.DataFrame":
    """The columns depend on the plan alone, so that the tables of like runs stack. What is unknown is missing."""
    import pandas

    columns = _row(run, Level(status="failed", duration_s=0, requests=0, throughput=Estimate(0), latency_us={}))
    types = {
        name: "Int64" if name in _WHOLE + _TOKENS else "string" if name in _WORDS else "float64" for name in columns
    }
    rows = [_row(run, level) for level in run.levels]
    return pandas.DataFrame(rows, columns=list(columns)).astype(types | {"within_limit": "boolean"})


def frame_csv(run: Run) -> str:
    return str(to_frame(run).to_csv(index=False, lineterminator="\n", float_format=_plain))


def _plain(value: float) -> str:
    return f"{value:.9f}".rstrip("0").rstrip(".") if abs(value) < 1 else f"{value:.12g}"


def _row(run: Run, level: Level) -> dict[str, object]:
    server, client, pacing = level.server, level.client, level.pacing
    cache = server.cache if server else None
    keys = ("mean", *map(percentile_key, run.plan.percentiles))
    target = target_of(run, level.variant)
    row: dict[str, object] = {
        "model": target.model.name,
        "version": target.model.version,
        "variant": level.variant,
        "repeat": level.repeat,
        "concurrency": level.concurrency,
        "rate_per_s": level.rate,
        "batch_size": target.plan.data.batch_size,
        "status": level.status,
        "within_limit": level.within_limit,
        "duration_s": level.duration_s,
        "requests": level.requests,
        "errors": sum(level.errors.values()),
        "error_share": level.error_rate,
        **_bounded("throughput", "per_s", level.throughput),
        "goodput_per_s": level.goodput,
    }
    for key in keys:
        row |= _bounded(f"latency_{key}", "us", level.latency_us.get(key))
    row |= {f"latency_{key}_us": wording.value_of(level.latency_us, key) for key in ("std", "min", "max")}
    row |= {f"server_{name}_us": getattr(server, f"{name}_us", None) for name in _SERVER_TIMES}
    row |= {
        "server_mean_batch": mean_batch(server),
        "cache_hits": cache and cache.hits,
        "cache_misses": cache and cache.misses,
        **{f"client_{name}": getattr(client, name) for name in _CLIENT},
        "network_us": client.network_us,
        "client_cpu_per_request_us": client.cpu_us_per_request,
        "sent_per_s": pacing and pacing.sent_per_s,
        "late_share": pacing and pacing.late_share,
        "send_lag_p99_us": pacing and wording.value_of(pacing.lag_us, "p99"),
        "sequences": level.sequences,
        "responses_per_s": level.responses_per_s,
    }
    for name, times in (("first_response", level.first_response_us), ("response_gap", level.response_gap_us)):
        row |= {f"{name}_{key}_us": wording.value_of(times, key) for key in keys}
    if run.plan.service.kind == "openai":
        tokens = level.tokens
        row |= {
            "token_source": tokens and tokens.source,
            "prompt_tokens": tokens and tokens.prompt,
            "output_tokens": tokens and tokens.output,
            "output_tokens_per_s": tokens and tokens.output_per_s.value,
            "user_output_tokens_per_s": tokens and tokens.output_per_s_per_user,
            **{f"time_per_token_{key}_us": tokens and wording.value_of(tokens.time_per_token_us, key) for key in keys},
        }
    row |= {
        "reason": level.reason,
        "error_causes": "; ".join(f"{cause}: {amount}" for cause, amount in level.errors.items()),
        "server_doubt": server and server.doubt,
        "timer": wording.timer_of(run, level),
    }
    return {name: cell(value) or None if isinstance(value, str) else value for name, value in row.items()}


def _bounded(name: str, unit: str, estimate: Estimate | None) -> dict[str, float | None]:
    parts = {"": "value", "_low": "low", "_high": "high"}
    return {f"{name}{suffix}_{unit}": getattr(estimate, part, None) for suffix, part in parts.items()}
