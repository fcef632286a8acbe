"""The smaller tables that follow the levels. Each has rows only for the levels that it applies to."""

from collections.abc import Iterator
from statistics import fmean

from loadgen.analysis.parts import compute_us, mean_batch, steps
from loadgen.reports import wording
from loadgen.reports.tables import Column, Grid, filled, keys, names, ordered
from loadgen.reports.wording import UNKNOWN, duration, number, share, value_of
from loadgen.result import Level, Run, ServerFigures

_SIZES = "sizes, by share of executions"
_WORDS = ("step", _SIZES, "time", "endpoint", "GPU", "cause", "sample")


def sections(run: Run) -> Iterator[Grid]:
    makers = {
        "Tokens": _tokens,
        "Token times": _token_times,
        "Batch sizes": _batches,
        "Steps": _steps,
        "Responses": _responses,
        "Response cache": _cache,
        "Shared memory, for each request": _copies,
        "Pacing": _pacing,
        "Endpoints": _endpoints,
        "GPUs": _gpus,
        "Errors": _errors,
    }
    wanted = (_copies, _errors) if run.routes or run.plan.load.burst else makers.values()
    chunks = any(level.tokens and level.tokens.source == "chunks" for level in run.levels)
    for title, make in makers.items():
        if make in wanted and (rows := [(level, cells) for level in ordered(run) for cells in make(level)]):
            columns = [Column(name, [cells[name] for _, cells in rows], words=name in _WORDS) for name in rows[0][1]]
            footnotes = [wording.CHUNKS] if chunks and make is _tokens else []
            yield Grid(title, [*keys(run, [level for level, _ in rows]), *filter(filled, columns)], footnotes)
            if make is _batches:
                yield from _batch_compute(run)


def _batch_compute(run: Run) -> Iterator[Grid]:
    """Pooled over the levels, since each sees only some of the sizes."""
    pooled: dict[str, dict[int, list[tuple[float, int]]]] = {}
    for level in ordered(run):
        for step, server in _servers(level) if level.server and not level.server.doubt else ():
            name = f"{names(run).get(level.variant or '', '')} {step}".strip()
            for rows, us in server.batch_compute_us.items() if not server.steps else ():
                if executions := server.batch_sizes.get(rows):
                    pooled.setdefault(name, {}).setdefault(rows, []).append((us, executions))
    cells = [
        ", ".join(f"{rows}={number(fmean(*zip(*sizes[rows], strict=True)) / 1e3)}" for rows in sorted(sizes))
        for sizes in pooled.values()
    ]
    columns = [Column("model", list(pooled), words=True), Column("rows=ms for one batch", cells, words=True)]
    if pooled:
        yield Grid("Compute time by batch size", list(filter(filled, columns)))


def _servers(level: Level) -> Iterator[tuple[str, ServerFigures]]:
    """Each with its name, where the level has several to tell apart."""
    for server in wording.servers(level):
        yield server.model if steps(level.server) else "", server


def _batches(level: Level) -> Iterator[dict[str, str]]:
    for name, server in _servers(level):
        if wording.batches_formed(server):
            yield {"step": name, _SIZES: wording.batch_sizes(server, 4, timed=False)}


def _steps(level: Level) -> Iterator[dict[str, str]]:
    for step in steps(level.server):
        yield {
            "step": f"{step.model} v{step.version}",
            "requests": f"{step.requests:,}",
            "total": duration(step.request_us),
            "queue": duration(step.queue_us),
            "compute": duration(compute_us(step)),
            "batch": number(mean_batch(step)),
        }


def _responses(level: Level) -> Iterator[dict[str, str]]:
    if level.first_response_us and not level.tokens:
        kinds = {"first": level.first_response_us, "gap": level.response_gap_us}
        times = {f"{kind} {key}": duration(value_of(kinds[kind], key)) for kind in kinds for key in ("p50", "p99")}
        yield {"responses/s": number(level.responses_per_s), **times}


def _tokens(level: Level) -> Iterator[dict[str, str]]:
    if tokens := level.tokens:
        amounts = {"prompt": tokens.prompt, "output": tokens.output or None}
        yield {
            "tokens/s": number(tokens.output_per_s.value or None),
            "for each user": number(tokens.output_per_s_per_user),
            **{f"mean {kind}": number(n and n / max(1, level.requests)) for kind, n in amounts.items()},
        }


def _token_times(level: Level) -> Iterator[dict[str, str]]:
    if level.tokens:
        for name, times in (
            ("to first token", level.first_response_us),
            ("per output token", level.tokens.time_per_token_us),
            ("between chunks", level.response_gap_us),
        ):
            if times:
                yield {"time": name, **{key: duration(value_of(times, key)) for key in ("mean", "p50", "p90", "p99")}}


def _copies(level: Level) -> Iterator[dict[str, str]]:
    if set((times := wording.copies(level)).values()) != {UNKNOWN}:
        yield times


def _cache(level: Level) -> Iterator[dict[str, str]]:
    for name, server in _servers(level):
        if (cache := server.cache) and cache.hits + cache.misses:
            yield {
                "step": name,
                "hits": f"{cache.hits:,}",
                "misses": f"{cache.misses:,}",
                "hit rate": f"{cache.hits / (cache.hits + cache.misses):.2%}",
                "hit lookup": duration(cache.hit_us),
                "miss lookup": duration(cache.miss_us),
            }


def _pacing(level: Level) -> Iterator[dict[str, str]]:
    if pacing := level.pacing:
        lags = {f"lag {key}": duration(value_of(pacing.lag_us, key)) for key in ("p50", "p99", "max")}
        yield {"sent/s": number(pacing.sent_per_s), "late": share(pacing.late_share), **lags}


def _endpoints(level: Level) -> Iterator[dict[str, str]]:
    for each in level.endpoints:
        times = {key: duration(value_of(each.latency_us, key)) for key in ("mean", "p99")}
        yield {"endpoint": each.endpoint, "infer/s": number(each.throughput), **times, "errors": f"{each.errors:,}"}


def _gpus(level: Level) -> Iterator[dict[str, str]]:
    for uuid, gpu in level.gpus.items():
        used, total = (
            None if size is None else size / 2**30 for size in (gpu.max_memory_bytes, gpu.total_memory_bytes)
        )
        yield {
            "GPU": uuid,
            "busy": UNKNOWN if gpu.utilization is None else share(gpu.utilization),
            "watts": number(gpu.power_watts),
            "GiB used": f"{number(used)} of {number(total)}" if used is not None and total else number(used),
        }


def _errors(level: Level) -> Iterator[dict[str, str]]:
    for cause, amount in sorted(level.errors.items(), key=lambda item: -item[1]):
        yield {"count": f"{amount:,}", "cause": cause, "sample": level.error_samples.get(cause, "")}
