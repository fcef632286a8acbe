"""A run as tables of short strings, which the terminal, Markdown and the page each draw in their own way."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from loadgen.analysis.ladder import listed
from loadgen.analysis.parts import compute_us, mean_batch, named_targets, target_of, wire_bytes
from loadgen.plan import percentile_key
from loadgen.reports import wording
from loadgen.reports.wording import UNKNOWN, decimals, duration, number, share, value_of
from loadgen.result import Comparison, Level, Run

_MOST_LATENCIES = 64  # Of a burst, to list one by one.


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
    rows = ordered(run) if latest is None else list(run.levels[-latest:])
    unit, size = _time_unit(run)
    chosen = run.plan.statistic
    named = {chosen, *(each.statistic for each in (*run.plan.load.slo, *run.plan.gates.requirements))}
    lacking = [wording.samples_lacking(run, level) for level in rows]

    def times(name: str, values: Sequence[float | None], spare: int) -> Column:
        scaled = [None if value is None else value / size for value in values]
        return Column(name, _aligned(scaled, 0 if unit == "us" else 2), unit, spare=spare)

    sizes = [str(target_of(run, level.variant).plan.data.batch_size) for level in rows]
    columns = [
        Column("-b", sizes if len(set(sizes)) > 1 else []),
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
        times("compute", [compute_us(level.server) for level in rows], 3),
        times("network", [level.client.network_us for level in rows], 9),
        Column("batch", _aligned([mean_batch(level.server) for level in rows], 1), "mean", spare=4),
        Column("client CPU", _aligned([level.client.cpu_us_per_request for level in rows], 1), "us/req", spare=10),
        Column("errors", [share(level.error_rate) if level.errors else "" for level in rows], spare=1),
    ]
    status = Column("status", [_status(level) for level in rows], words=True)
    footnotes = [f"{letter} is {variant}" for variant, letter in names(run).items() if letter != variant]
    if worst := max(((more, key) for few in lacking for key, more in few.items()), default=None):
        footnotes.append(f"~ has too few samples for an interval: {worst[1]} needs up to {worst[0]:,} more")
    return Grid("", [*keys(run, rows), *filter(filled, columns), status], footnotes)


def routes(run: Run) -> Grid:
    """Those that were measured."""
    measured = {level.variant: level for level in run.levels}
    ran = [route for route in run.routes if route.name in measured]
    rows = [measured[route.name] for route in ran]
    costs = ["" if (us := route.step_us) is None else f"{'-' if us < 0 else '+'}{duration(abs(us))}" for route in ran]
    key = run.plan.statistic
    columns = [
        Column("infer/s", [number(level.throughput.value if level.requests else None) for level in rows]),
        Column("latency", [duration(value_of(level.latency_us, key)) for level in rows], key),
        Column("client CPU", [duration(level.client.cpu_us_per_request) for level in rows], "a request", spare=1),
        Column("wire", [wording.size(wire_bytes(level)) for level in rows], "in + out", spare=2),
        Column("step", costs, "adds"),
        Column("against", [(cost and route.against) or "" for route, cost in zip(ran, costs, strict=True)], words=True),
    ]
    footnotes = [f"{route.name}: {route.step}" for route in ran if route.step and route.step_us is not None]
    return Grid("", [*keys(run, rows), *filter(filled, columns)], footnotes)


def bursts(run: Run) -> Grid:
    unit, size = _time_unit(run)

    def latencies(level: Level) -> str:
        each = [number(us / size) for us in level.each_latency_us]
        return " ".join(each) if len(each) <= _MOST_LATENCIES else f"{each[0]} to {each[-1]}"

    columns = [
        Column("burst", [str(level.repeat + 1) for level in run.levels]),
        Column("batches", [_batches_formed(level) for level in run.levels], "rows", words=True),
        Column("each request's latency", [latencies(level) for level in run.levels], unit, words=True),
        Column("errors", [f"{sum(level.errors.values()):,}" if level.errors else "" for level in run.levels]),
    ]
    footnotes = [f"Each burst releases {wording.count(int(run.plan.load.start), 'request')} at once."]
    return Grid("", list(filter(filled, columns)), footnotes)


def _batches_formed(level: Level) -> str:
    """Ascending, since the counters do not keep their order."""
    formed = [
        ("" if server is level.server else f"{server.model}: ") + listed(Counter(server.batch_sizes).elements())
        for server in wording.servers(level)
        if any(server.batch_sizes.values()) and not server.steps
    ]
    return "; ".join(formed) or UNKNOWN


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
    return Grid(title, list(filter(filled, columns)), [*advice, *comparison.notes])


def ordered(run: Run) -> list[Level]:
    """By load, unless each variant has a load of its own."""
    place = {variant: index for index, variant in enumerate(names(run))}
    alike = len({(level.concurrency, level.rate) for level in run.levels}) * max(1, len(place)) <= len(run.levels)
    return sorted(run.levels, key=lambda level: (alike * level.load, place.get(level.variant or "", 0), level.load))


def names(run: Run) -> dict[str, str]:
    """For each variant. A model or a route goes by its name, but an address is too long for a column."""
    if named := [route.name for route in run.routes] or list(named_targets(run)):
        return dict(zip(named, named, strict=True))
    variants = dict.fromkeys(level.variant for level in run.levels if level.variant)
    return {variant: chr(ord("A") + index) for index, variant in enumerate(variants)}


def keys(run: Run, rows: list[Level]) -> list[Column]:
    """The columns that say which level a row is."""
    short, closed = names(run), {level.concurrency is not None for level in rows}
    variants = [short.get(level.variant or "", "") for level in rows]
    if run.routes:
        return [Column("route", variants, words=True)]
    loads = [
        (f"{level.load:.6g}" if len(closed) == 1 else load(level))
        + (f" #{level.repeat + 1}" if wording.repeated(run) else "")
        for level in rows
    ]
    heading = "load" if len(closed) > 1 else "conc." if True in closed else "rate/s"
    target = Column("model" if named_targets(run) else "target", variants, words=True)
    return [*filter(filled, [target]), Column(heading, loads)]


def load(level: Level) -> str:
    return f"conc. {level.concurrency}" if level.concurrency is not None else f"{level.load:.6g}/s"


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


def filled(column: Column) -> bool:
    return any(cell not in ("", UNKNOWN) for cell in column.cells)
