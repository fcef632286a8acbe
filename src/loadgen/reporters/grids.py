"""A run as tables of short strings, which the terminal and Markdown each draw in their own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from loadgen.plan import percentile_key
from loadgen.reporters import wording
from loadgen.reporters.wording import UNKNOWN, decimals, duration, number, share, value_of
from loadgen.result import Comparison, Level, Run, ServerFigures


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    unit: str = ""
    words: bool = False  # Set to the left, and may wrap.
    spare: int = 0  # Where room is short, the highest goes first. 0 always stays.


@dataclass(frozen=True)
class Grid:
    title: str
    columns: list[Column]
    footnotes: list[str] = field(default_factory=list)


def levels(run: Run, latest: int | None = None) -> Grid:
    """All of them by load, or the latest few in the order of measuring."""
    rows = _ordered(run) if latest is None else list(run.levels[-latest:])
    unit, size = _time_unit(run)
    chosen = run.plan.statistic
    named = {chosen, *(each.statistic for each in (*run.plan.load.slo, *run.plan.gates.requirements))}
    lacking = [wording.samples_lacking(run, level) for level in rows]

    def times(name: str, values: Sequence[float | None], spare: int) -> Column:
        scaled = [None if value is None else value / size for value in values]
        return Column(name, _aligned(scaled, 0 if unit == "us" else 2), unit, spare=spare)

    columns = [
        Column(
            "throughput", _aligned([level.throughput.value if level.requests else None for level in rows]), "infer/s"
        ),
        Column("", [wording.margin(level.throughput) for level in rows], spare=1),
        Column("goodput", _aligned([level.goodput for level in rows]), "infer/s", spare=6),
    ]
    for key in ("mean", *map(percentile_key, run.plan.percentiles)):
        spare = 0 if key in named else {"p99": 2, "p50": 4, "mean": 5}.get(key, 8)
        column = times(key, [value_of(level.latency_us, key) for level in rows], spare)
        column.cells[:] = [f"~{cell}" if key in few else cell for cell, few in zip(column.cells, lacking, strict=True)]
        columns.append(column)
        if key == chosen:
            margins = [wording.margin(level.latency_us[key]) if key in level.latency_us else "" for level in rows]
            columns.append(Column("", margins, spare=7))
    columns += [
        times("queue", [level.server.queue_us if level.server else None for level in rows], 3),
        times("compute", [wording.compute_us(level.server) for level in rows], 3),
        times("network", [level.client.network_us for level in rows], 9),
        Column("batch", _aligned([wording.mean_batch(level.server) for level in rows], 1), "mean", spare=4),
        Column("client CPU", _aligned([level.client.cpu_us_per_request for level in rows], 1), "us/req", spare=10),
        Column("errors", [share(level.error_rate) if level.errors else "" for level in rows], spare=1),
    ]
    status = Column("status", [_status(level) for level in rows], words=True)
    footnotes = [f"{letter} is {variant}" for variant, letter in _letters(run).items()]
    if worst := max(((more, key) for few in lacking for key, more in few.items()), default=None):
        footnotes.append(f"~ has too few samples for an interval: {worst[1]} needs up to {worst[0]:,} more")
    return Grid("", [*_keys(run, rows), *filter(_filled, columns), status], footnotes)


def sections(run: Run) -> Iterator[Grid]:
    """Those that apply."""
    for title, make, words in (
        ("Batch sizes", _batches, ("model", "sizes, by share of executions")),
        ("Steps", _steps, ("model",)),
        ("Responses", _responses, ()),
        ("Response cache", _cache, ("model",)),
        ("Pacing", _pacing, ()),
        ("Endpoints", _endpoints, ("endpoint",)),
        ("GPUs", _gpus, ("GPU",)),
        ("Errors", _errors, ("cause", "sample")),
    ):
        if rows := [(level, cells) for level in _ordered(run) for cells in make(level)]:
            columns = [Column(name, [cells[name] for _, cells in rows], words=name in words) for name in rows[0][1]]
            yield Grid(title, [*_keys(run, [level for level, _ in rows]), *filter(_filled, columns)])


def notes(run: Run) -> Iterator[str]:
    for level in _ordered(run):
        said = [wording.status(level)] if level.reason else []
        if level.within_limit is False and not run.plan.load.slo:
            said.append(f"did not meet {wording.limit(run)}, so -f leaves it out")
        if level.server and level.server.doubt:
            said.append(f"the server's figures are in doubt: {level.server.doubt}")
        if said:
            yield f"{wording.label(run, level)}: {'; '.join(said)}"


def changes(comparison: Comparison) -> Grid:
    rows = comparison.changes
    columns = [
        Column("level", [change.level.replace("concurrency ", "conc. ") for change in rows], words=True),
        Column("metric", [change.metric for change in rows], words=True),
        Column("base", [wording.compared(change, change.base) for change in rows], spare=2),
        Column("new", [wording.compared(change, change.new) for change in rows], spare=1),
        Column("change", [wording.percent_change(change) for change in rows]),
        Column("interval", [wording.change_interval(change) for change in rows]),
        Column("verdict", [change.verdict for change in rows], words=True),
    ]
    advice = [f"{change.metric} at {change.level}: {words}" for change in rows if (words := wording.advice(change))]
    title = f"Comparison of {wording.comparison_title(comparison)}"
    return Grid(title, list(filter(_filled, columns)), [*advice, *comparison.notes])


def _ordered(run: Run) -> list[Level]:
    letters = _letters(run)
    return sorted(run.levels, key=lambda level: (level.load, letters.get(level.variant or "", ""), level.repeat))


def _letters(run: Run) -> dict[str, str]:
    """A target's name can be a whole URL, too long for a column."""
    variants = dict.fromkeys(level.variant for level in run.levels if level.variant)
    return {variant: chr(ord("A") + index) for index, variant in enumerate(variants)}


def _keys(run: Run, rows: list[Level]) -> list[Column]:
    letters = _letters(run)
    cells = [
        f"{level.load:.6g}"
        + (f" {letters[level.variant]}" if level.variant else "")
        + (f" #{level.repeat + 1}" if wording.repeated(run) else "")
        for level in rows
    ]
    closed = all(level.concurrency is not None for level in rows)
    return [Column("conc.", cells) if closed else Column("rate/s", cells)]


def _status(level: Level) -> str:
    return "over limit" if level.within_limit is False and wording.settled(level) else level.status


def _time_unit(run: Run) -> tuple[str, float]:
    means = [mean for level in run.levels if (mean := value_of(level.latency_us, "mean"))] or [1e3]
    return ("us", 1) if min(means) < 1e3 and max(means) < 1e4 else ("s", 1e6) if min(means) >= 1e6 else ("ms", 1e3)


def _aligned(values: Sequence[float | None], most_decimals: int = 2) -> list[str]:
    """The points line up, and the column's smallest value sets how many digits follow them."""
    known = [value for value in values if value] or [100]
    places = min(decimals(min(known)), max(most_decimals, decimals(max(known)) - 2))
    return [UNKNOWN if value is None else f"{value:,.{places}f}" for value in values]


def _filled(column: Column) -> bool:
    return any(cell not in ("", UNKNOWN) for cell in column.cells)


def _servers(level: Level) -> Iterator[tuple[str, ServerFigures]]:
    """Each with its name, where the level has several to tell apart."""
    if level.server:
        for server in (level.server, *wording.steps(level.server)):
            yield server.model if level.server.steps else "", server


def _batches(level: Level) -> Iterator[dict[str, str]]:
    for name, server in _servers(level):
        if wording.batches_formed(server):
            yield {"model": name, "sizes, by share of executions": wording.batch_sizes(server, 5)}


def _steps(level: Level) -> Iterator[dict[str, str]]:
    for step in wording.steps(level.server):
        yield {
            "model": f"{step.model} v{step.version}",
            "requests": f"{step.requests:,}",
            "total": duration(step.request_us),
            "queue": duration(step.queue_us),
            "compute": duration(wording.compute_us(step)),
            "batch": number(wording.mean_batch(step)),
        }


def _responses(level: Level) -> Iterator[dict[str, str]]:
    if level.first_response_us:
        kinds = {"first": level.first_response_us, "gap": level.response_gap_us}
        times = {f"{kind} {key}": duration(value_of(kinds[kind], key)) for kind in kinds for key in ("p50", "p99")}
        yield {"responses/s": number(level.responses_per_s), **times}


def _cache(level: Level) -> Iterator[dict[str, str]]:
    for name, server in _servers(level):
        if (cache := server.cache) and cache.hits + cache.misses:
            yield {
                "model": name,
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
