"""The page's charts, as SVG. matplotlib takes a second to load, so import this only to draw."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib as mpl
import numpy as np
from hdrh.histogram import HdrHistogram
from matplotlib import ticker
from matplotlib.figure import Figure

from loadgen.analysis.application import percent, shares
from loadgen.analysis.batching import batch_cost
from loadgen.analysis.capacity import limits_of
from loadgen.analysis.figures import is_search, split_us
from loadgen.analysis.knee import knees
from loadgen.analysis.tuning import mean_time_us
from loadgen.errors import LoadgenError
from loadgen.metrics import METRICS, Metric
from loadgen.reports import tables, tuning, wording
from loadgen.reports.escaping import one_line
from loadgen.reports.html.labels import Point, name_points, thin_ticks
from loadgen.result import Estimate, Level, Run
from loadgen.stats.histogram import Histogram
from loadgen.units import duration

_MOST_ROWS = 12
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#2563b0", "#e08a1e", "#2a9468", "#c8402f", "#8660b5", "#9aa3ad"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, "#4fb3c9", "#8c5a3c", "#d878b0", "#8f9a27", "#44505c")
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, and no glyph is embedded.
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"],
    "legend.frameon": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-9, 9),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceff2",
}
_PARTS = {
    "compute": BLUE,
    "outputs": SERIES[5],
    "queue": ORANGE,
    "transport": GREEN,
    "client copies": PURPLE,
    "send lag": RED,
}
# The unit that an axis shows for one of the metric table, and how many of the table's it holds.
_AXIS_UNITS = {"us": ("ms", 1e3), "share": ("%", 0.01), "infer/s": ("inferences a second", 1)}
_OUTCOMES = {"passed": (GREEN, "o"), "undecided": (ORANGE, "D"), "failed": (RED, "X")}
_INK = "#1c232b"
_LEGEND_CHARACTERS = 78  # That fit across a figure.
_VERDICTS = {"regressed": RED, "improved": GREEN, "same": BLUE, "inconclusive": ORANGE}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str  # matplotlib has escaped the text in it.


# Draws one chart of these levels on the figure and returns its caption, or returns None if it has nothing to show.
Drawing = Callable[[Any, Run, list[Level]], str | None]


def charts(run: Run, leading: Mapping[str, Drawing] | None = None) -> list[Chart]:
    """The charts that the run has figures for. The `leading` ones, by their titles, follow only those of a verdict."""
    levels = _charted(run)
    chosen: dict[str, Drawing] = {
        "Change against the baseline": _changes,
        "Each candidate": _candidates,
        "The application's time": _application,
        "Each request of a burst": _bursts,
        "Each load against the limit": _search,
        **(leading or {}),
        "Latency against throughput": _curve,
        "Where the time goes": _split,
        "Percentiles": _percentiles,
        "Batch sizes": _batches,
        "Over time": _windows,
        "GPUs": _gpus,
        **{metric.label.capitalize(): partial(_against_load, metric) for metric in wording.other_metrics()},
    }
    drawn = []
    for title, draw in chosen.items():
        with _canvas(title) as figure:
            if (caption := draw(figure, run, levels)) is not None:
                drawn.append(Chart(title, caption, _svg(figure)))
    return drawn


def overlaid(runs: Mapping[str, Run]) -> list[Chart]:
    """One chart with a curve for each run, and for each variant within it."""
    statistics = {run.plan.statistic for run in runs.values()}
    key, title = statistics.pop() if len(statistics) == 1 else "mean", "Latency against throughput"
    curves = [
        _Curve(f"{name} {variant or ''}".strip(), key, levels, _landmark(run, variant))
        for name, run in runs.items()
        for variant, levels in _by_variant(_charted(run)).items()
    ]
    with _canvas(title) as figure:
        caption = _draw_curves(figure, curves)
        return [] if caption is None else [Chart(title, caption, _svg(figure))]


def _charted(run: Run) -> list[Level]:
    """The levels that have figures. Of a search, one for each load."""
    levels = [trial.deciding for trial in tables.by_load(run)] if is_search(run) else tables.ordered(run)
    return [level for level in levels if level.requests and "mean" in level.latency_us]


def _by_variant(levels: list[Level]) -> dict[str | None, list[Level]]:
    return {one.variant: [level for level in levels if level.variant == one.variant] for one in levels}


def _search(figure: Any, run: Run, levels: list[Level]) -> str | None:
    limits = [limit for limit in limits_of(run) if any(tables.judged(limit, level) for level in levels)]
    if not is_search(run) or not limits:
        return None
    panels, tried, named = figure.subplots(len(limits), sharex=True, squeeze=False)[:, 0], tables.by_load(run), []
    figure.set_figheight(max(3.6, 1 + 2 * len(limits)))
    for axes, limit in zip(panels, limits, strict=True):
        unit = METRICS[limit.figure].unit
        scale = _AXIS_UNITS.get(unit, (unit, 1))[1]
        known = [(trial, found) for trial in tried if (found := tables.judged(limit, trial.deciding))]
        for trial, found in known:
            (colour, marker), bars = _OUTCOMES[trial.outcome], _error_bars([found], scale)
            place = trial.deciding.load, found.value / scale
            axes.errorbar(*place, bars, fmt=marker, color=colour, lw=1.2, label=trial.outcome)
        axes.axhline(limit.limit / scale, color=_INK, ls="--", lw=1, label="limit")
        axes.set_ylabel(f"{tables.limited_name(limit)}, {_AXIS_UNITS[unit][0] if scale != 1 else unit}")
        _fit_y(axes, [limit.limit / scale, *(found.value / scale for _, found in known)])
        named.append({trial.deciding.load: (trial.deciding.load, found.value / scale) for trial, found in known})
    closed = run.plan.load.mode == "concurrency"
    panels[-1].set_xlabel("concurrency" if closed else "requests a second")
    panels[-1].margins(x=0.14)
    panels[-1].xaxis.set_major_locator(ticker.MaxNLocator(7, steps=(1, 2, 5, 10), integer=closed, min_n_ticks=1))
    _legend(figure, panels[0])
    name_points(panels[0], _names(panels[0], named[0], _landmark(run, None), _INK), list(named[0].values()))
    return "Bars are 95% intervals, where the samples support one." + (
        " A load passes only when its whole interval meets the limit." * bool(run.plan.load.slo)
    )


@dataclass(frozen=True)
class _Curve:
    name: str
    key: str  # Of the latency.
    levels: list[Level]
    landmark: tuple[float, str] | None
    numbered: bool = True


def _curve(figure: Any, run: Run, levels: list[Level]) -> str | None:
    if run.routes or run.plan.load.burst or run.application or is_search(run):
        return None
    variants, chosen = _by_variant(levels), run.plan.statistic
    curves = [
        _Curve(tables.names(run).get(variant or "") or key, key, own, _landmark(run, variant), key == chosen)
        for variant, own in variants.items()
        for key in ((chosen,) if len(variants) > 1 else dict.fromkeys((chosen, "p99")))
    ]
    return _draw_curves(figure, curves)


def _draw_curves(figure: Any, curves: list[_Curve]) -> str | None:
    axes, points, names, shown = figure.subplots(), [], [], []
    for number, curve in enumerate(curves):
        if not (own := [level for level in curve.levels if curve.key in level.latency_us]):
            continue
        colour = SERIES[number % len(SERIES)]
        xs, ys = [level.throughput for level in own], [level.latency_us[curve.key] for level in own]
        places = [(x.value, y.value / 1e3) for x, y in zip(xs, ys, strict=True)]
        bars = {"xerr": _error_bars(xs, 1), "yerr": _error_bars(ys, 1e3)}
        axes.errorbar(*np.transpose(places), fmt="o", ms=4, lw=1, color=colour, alpha=0.55, **bars)
        centres = {
            load: tuple(
                np.mean([place for place, level in zip(places, own, strict=True) if level.load == load], axis=0)
            )
            for load in dict.fromkeys(level.load for level in own)
        }
        axes.plot(*np.transpose(list(centres.values())), color=colour, label=f" {one_line(curve.name, 40)}")
        names += _names(axes, centres, curve.landmark, colour) if curve.numbered else []
        points += places
        shown += [(level, y) for level, y in zip(own, ys, strict=True)]
    if not points:
        return None
    keys = {curve.key for curve in curves}
    statistic = f"{keys.pop()} " if len(keys) == 1 else ""
    axes.set(xlabel=_axis(METRICS["throughput"]), ylabel=statistic + _axis(METRICS["latency"]))
    low, high = axes.dataLim.intervalx
    room = max(0.1 * (high - low), 0.05 * high)  # So that a flat throughput's noise does not fill the width.
    axes.set_xlim(max(0, low - room), high + room)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=(1, 2, 5, 10)))
    _fit_y(axes, [y for _, y in points])
    _legend(figure, axes)
    name_points(axes, sorted(names, key=lambda name: "(" not in name[0]), points)
    load = "concurrency" if all(level.concurrency is not None for level, _ in shown) else "load"
    caption = f"Each point is a level, numbered by its {load}. Bars are 95% intervals, where the samples support one."
    if any(latency.at_least for _, latency in shown):
        caption += " Where requests were unanswered, the true latency is longer than the point shows."
    return caption


def _candidates(figure: Any, run: Run, levels: list[Level]) -> str | None:
    if run.tuning is None:
        return None
    (metric, statistic), axes, names = tuning.latency_key(run), figure.subplots(), []
    for place, each in enumerate(tuning.ranked(run.tuning), 1):
        if (time_us := mean_time_us(each.levels, metric, statistic)) is not None:
            role, point = tuning.role(run.tuning, each.settings), (each.throughput, time_us / 1e3)
            colour, marker = {"": (BLUE, "o"), "present": (ORANGE, "s")}.get(role, (GREEN, "D"))
            axes.plot(*point, marker, ms=7 if role else 5, color=colour, label=role or "others")
            names.append((str(place), point, colour))
    if not names:
        return None
    limits_ms = [limit.limit / 1e3 for limit in run.plan.load.slo if limit.caps_a_time][:1]
    for limit_ms in limits_ms:
        axes.axhline(limit_ms, color=_INK, ls="--", lw=1, label="limit")
    points = [point for _, point, _ in names]
    axes.set(xlabel=_axis(METRICS["throughput"]), ylabel=f"{statistic} {_axis(METRICS[metric])}")
    axes.set_xlim(0, 1.1 * max(x for x, _ in points))
    _fit_y(axes, [*limits_ms, *(y for _, y in points)])
    _legend(figure, axes)
    name_points(axes, names, points)
    return "Each point is a candidate, numbered as in the table. Further right serves more, and lower answers sooner."


def _fit_y(axes: Any, values: Sequence[float]) -> None:
    """An axis for the values. A wide interval may run off it, so that it does not flatten them all."""
    low, high = min(values), max(values)
    top = min(max(axes.dataLim.ymax, high), 1.6 * high)
    if high > 6 * low > 0:
        _log_y(axes, high / low)
        axes.set_ylim(low / 2, top * 1.4)
    else:
        axes.set_ylim(0, 1.15 * top or 1)


def _log_y(axes: Any, ratio: float) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if ratio < 100 else (1,)))
    axes.yaxis.set_major_formatter("{x:,.10g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())


def _against_load(metric: Metric, figure: Any, run: Run, levels: list[Level]) -> str | None:
    statistic = run.plan.statistic if metric.is_time else None
    rows = _sample([(level, found) for level in levels if (found := level.estimate(metric.name, statistic))])
    if not rows:
        return None
    axes, estimates, scale = figure.subplots(), [found for _, found in rows], _AXIS_UNITS.get(metric.unit, ("", 1))[1]
    axes.barh(
        range(len(rows)),
        [each.value / scale for each in estimates],
        0.66,
        xerr=_error_bars(estimates, scale),
        color=BLUE,
    )
    axes.set_xlabel(f"{statistic or ''} {_axis(metric)}".strip())
    _name_rows(axes, [_row_name(run, level) for level, _ in rows])
    return f"For each level: {metric.formula}."


def _names(
    axes: Any, places: Mapping[float, Point], landmark: tuple[float, str] | None, colour: str
) -> list[tuple[str, Point, str]]:
    """The name of each load's point. The landmark's comes first, and its point is ringed."""
    names: list[tuple[str, Point, str]] = []
    for load, place in places.items():
        if landmark and np.isclose(load, landmark[0]):
            axes.plot(*place, "o", ms=12, mfc="none", mec=colour, mew=1.2)
            names.insert(0, (f"{load:.6g} ({landmark[1]})", place, colour))
        else:
            names.append((f"{load:.6g}", place, colour))
    return names


def _landmark(run: Run, variant: str | None) -> tuple[float, str] | None:
    """The load to mark on a variant's curve, and its name."""
    for load in (run.capacity or {}).values():
        return load, "capacity"
    knee = knees(run).get(variant)
    return (knee.load, "knee") if knee and knee.load is not None else None


def _split(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = _sample(levels)
    splits = [_parts_us(level) for level in rows]
    if not rows or run.plan.load.burst or not (any(splits) or run.routes):
        return None
    axes, left = figure.subplots(), np.zeros(len(rows))
    means = np.array([level.latency_us["mean"].value for level in rows])
    parts = {name: np.array([each.get(name, 0) for each in splits]) for name in _PARTS}
    for name, us in (parts | {"not split": means * [not each for each in splits]}).items():
        if us.any():
            axes.barh(range(len(rows)), us / 1e3, 0.66, left, color=_PARTS.get(name, GREY), label=name)
            left = left + us / 1e3
    for row, us in enumerate(means):
        axes.annotate(duration(us), (us / 1e3, row), (4, 0), textcoords="offset points", va="center")
    axes.set(xlabel="mean latency, ms", xlim=(0, 1.2 * means.max() / 1e3))
    _name_rows(axes, [_row_name(run, level) for level in rows])
    _legend(figure, axes)
    return (
        "Compute, outputs and queue come from the server's counters, where outputs can include writing JSON. "
        "Client copies include any registering. Transport is the rest of the way there and back."
    )


def _application(figure: Any, run: Run, levels: list[Level]) -> str | None:
    if run.application is None or run.application.partial:
        return None
    axes, parts = figure.subplots(), shares(run.application)
    bars = axes.barh(range(len(parts)), [100 * share for share in parts.values()], 0.66, color=SERIES[:1] + SERIES[2:5])
    axes.bar_label(bars, [percent(share) for share in parts.values()], padding=4)
    axes.set(xlabel="% of the time", xlim=(0, 110), xticks=range(0, 101, 20))
    _name_rows(axes, list(parts))
    return "From the start of the first request to the end of the last."


def _parts_us(level: Level) -> dict[str, float]:
    if (parts := split_us(level)) and level.server:
        parts["outputs"] = min(parts["compute"], level.server.compute_output_us or 0)
        parts["compute"] -= parts["outputs"]
    return parts


def _percentiles(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = [level for level in _sample(levels, 10) if "latency" in level.histograms]
    if not rows or run.plan.load.burst:
        return None
    axes, ordered = figure.subplots(), len({level.variant for level in rows}) == 1
    histograms = list(map(_histogram, rows))
    for number, (level, histogram) in enumerate(zip(rows, histograms, strict=True)):
        nines = np.linspace(0, np.log10(2 * histogram.count), 80)  # Far enough for the last rank.
        values = [histogram.percentile(100 * (1 - 10**-each)) / 1e6 for each in nines]
        colour = mpl.colormaps["viridis"](0.88 * number / max(1, len(rows) - 1)) if ordered else SERIES[number]
        axes.plot(nines, values, color=colour, label=f" {_row_name(run, level)}")
    marks = {0: "min", np.log10(2): "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
    shown = [at for at in marks if at <= axes.get_xlim()[1]]
    axes.set_xticks(shown, [marks[at] for at in shown])
    # A single quick request must not stretch the axis.
    least = max(axes.dataLim.ymin, min(each.percentile(10) for each in histograms) / 1e6)
    if axes.dataLim.ymax > 20 * least > 0:
        _log_y(axes, axes.dataLim.ymax / least)
        axes.set_ylim(least / 1.2, 1.3 * axes.dataLim.ymax)
    else:
        axes.set_ylim(0, None)
    axes.set_ylabel(_axis(METRICS["latency"]))
    figure.legend(loc="outside right upper")
    thin_ticks(axes)
    return "A curve ends at its slowest request, so its last stretch rests on a few requests."


def _histogram(level: Level) -> Histogram:
    try:
        saved = HdrHistogram.decode(level.histograms["latency"])
        counts = np.ctypeslib.as_array(saved.counts).astype(np.int64)
        buckets = np.flatnonzero(counts)
        lowest, highest = (saved.get_value_from_index(int(buckets[end])) for end in (0, -1))
    except Exception:  # hdrh's own errors share no base, and it lets those of base64 and zlib through.
        raise LoadgenError(f"the histogram of {level.label} is damaged. Copy the result file again.") from None
    return Histogram(buckets, counts[buckets], int(counts.sum()), lowest=lowest, highest=highest)


def _windows(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = [level for level in _sample(levels if is_search(run) else run.levels) if level.windows]
    if all(len(level.windows) < 2 for level in rows):
        return None
    (top, bottom), key = figure.subplots(2, sharex=True), run.plan.statistic
    start_s, middles = 0.0, []
    for level in rows:
        edges = start_s + np.cumsum([0, *(window.duration_s for window in level.windows)])
        cut_s = sum(window.duration_s for window in level.windows if not window.pooled)
        latencies = [window.latency_us.get(key, np.nan) / 1e3 for window in level.windows]
        for axes, values, colour in ((top, [w.throughput for w in level.windows], BLUE), (bottom, latencies, ORANGE)):
            axes.stairs(values, edges, baseline=None, color=colour, lw=1.4)
            axes.axvline(edges[-1], color=GREY, lw=0.6)
            if cut_s:
                axes.axvspan(start_s, start_s + cut_s, color=GREY, alpha=0.3, lw=0)
        middles.append((start_s + edges[-1]) / 2)
        start_s = edges[-1]
    names = top.secondary_xaxis("top")
    names.set_xticks(middles, [_row_name(run, level).replace("conc. ", "") for level in rows])
    names.tick_params(length=0)
    for axes, label in ((top, "infer/s"), (bottom, f"{key}\nlatency, ms")):
        axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]), xlim=(0, start_s))
        axes.grid(False, axis="x")
    bottom.set_xlabel("seconds, with the levels laid end to end")
    figure.set_figheight(3.8)
    thin_ticks(names)
    return "Each step is a window. Those on grey were cut as warm-up, and are in no other figure."


def _batches(figure: Any, run: Run, levels: list[Level]) -> str | None:
    servers = [
        (_row_name(run, level) + ("" if server is level.server else f" {one_line(server.model, 16)}"), server)
        for level in levels
        for server in wording.servers(level)
        if server.batch_sizes and not server.steps and not server.doubt
    ]
    if run.plan.load.burst or not any(wording.batches_formed(server) for _, server in servers):
        return None
    sizes, compute = figure.subplots(1, 2, width_ratios=(3, 2))
    for row, (_, server) in enumerate(shown := _sample(servers)):
        shares = np.array(list(server.batch_sizes.values())) / max(1, sum(server.batch_sizes.values()))
        sizes.scatter(list(server.batch_sizes), [row] * len(shares), 330 * shares, BLUE, alpha=0.7, lw=0)
    _name_rows(sizes, [name for name, _ in shown])
    for number, (name, own) in enumerate((pooled := tables.batch_servers(run)).items()):
        points = [each for server in own for each in server.batch_compute_us.items()]
        colour, label = SERIES[number % len(SERIES)], f" {one_line(name, 20)}"
        compute.scatter([rows for rows, _ in points], [us / 1e3 for _, us in points], 12, colour, label=label)
        if cost := batch_cost(own):
            ends = cost.least_rows, cost.most_rows
            compute.plot(ends, [cost.time_us(rows) / 1e3 for rows in ends], color=colour, lw=1)
    if len(pooled) > 1:
        _legend(figure, compute)
    compute.set(ylabel="compute, ms", ylim=(0, 1.1 * compute.get_ylim()[1]))
    for axes in (sizes, compute):
        axes.set(xlabel="rows in a batch", xlim=(0, axes.get_xlim()[1] + 1))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, steps=(1, 2, 4, 5, 8, 10), integer=True))
    return "A circle's area is that size's share of the executions. Compute is for a whole batch, with its fitted line."


def _gpus(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = _sample([level for level in levels if level.gpus])
    if not rows:
        return None
    uuids = list(dict.fromkeys(uuid for level in rows for uuid in level.gpus))
    kinds = (
        ("utilization", 100, "busy, %"),
        ("power_watts", 1, "watts"),
        ("max_memory_bytes", 2**-30, "most GiB used"),
    )
    panels, height = figure.subplots(1, 3, sharey=True), 0.7 / len(uuids)
    for axes, (field, scale, label) in zip(panels, kinds, strict=True):
        for number, uuid in enumerate(uuids):
            values = np.array([getattr(level.gpus.get(uuid), field, None) for level in rows], float) * scale
            places, colour = np.arange(len(rows)) - 0.35 + number * height, SERIES[number % len(SERIES)]
            axes.barh(places, values, height, align="edge", color=colour, label=f" {one_line(uuid, 16)}")
        axes.set(xlabel=label, xlim=(0, 100 if field == "utilization" else None))
        _name_rows(axes, [_row_name(run, level) for level in rows])
    _legend(figure, panels[0])
    return "From the server's metrics, over each level."


def _changes(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = [(each, each.change) for each in run.comparison.changes if each.change] if run.comparison else []
    if not rows or run.comparison is None:
        return None
    axes, tolerance, rows = figure.subplots(), 100 * run.comparison.tolerance, _sample(rows, 40)
    axes.axvspan(-tolerance, tolerance, color=GREY, alpha=0.25, lw=0)
    axes.axvline(0, color=GREY, lw=0.8)
    for row, (each, change) in enumerate(rows):
        colour = _VERDICTS[each.verdict]
        axes.errorbar(
            100 * change.value, row, xerr=_error_bars([change], 0.01), fmt="o", color=colour, label=each.verdict
        )
    axes.use_sticky_edges = False
    axes.set_xlabel("change, % of the baseline")
    _name_rows(axes, [one_line(f"{each.metric}, {each.level}", 40) for each, _ in rows])
    _legend(figure, axes)
    return "Bars are intervals over the repeats, and the grey band is the tolerance."


def _bursts(figure: Any, run: Run, levels: list[Level]) -> str | None:
    rows = _sample([level for level in levels if level.each_latency_us])
    if not rows:
        return None
    axes = figure.subplots()
    for row, level in enumerate(rows):
        each = np.array(_sample(level.each_latency_us, 200)) / 1e3
        axes.plot(each, row + np.linspace(-0.3, 0.3, len(each)), "o", ms=4, color=BLUE)
    axes.set(xlabel=_axis(METRICS["latency"]), xlim=(0, None))
    _name_rows(axes, [f"burst {level.repeat + 1}" for level in rows])
    return "Each dot is a request. Those of one batch end together."


def _axis(metric: Metric) -> str:
    return f"{metric.label}, {_AXIS_UNITS.get(metric.unit, (metric.unit, 1))[0]}"


@contextmanager
def _canvas(title: str) -> Iterator[Figure]:
    with mpl.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        mpl.rcdefaults()  # The user's matplotlibrc must not change the report.
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": title})  # type: ignore[arg-type]
        yield Figure((6.4, 3.5), layout="constrained")


def _svg(figure: Figure) -> str:
    """The <svg> element without its XML prologue, to stand inside a page."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _sample(items: Sequence[Any], most: int = _MOST_ROWS) -> list[Any]:
    """At most that many of the items, evenly spread, with the first and the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _row_name(run: Run, level: Level) -> str:
    variant = one_line(tables.names(run).get(level.variant or "", ""), 20)
    repeat = "" if is_search(run) else tables.repeat_mark(run, level)
    return variant if run.routes else f"{variant} {tables.load(level)}{repeat}".strip()


def _error_bars(estimates: Sequence[Estimate], unit: float) -> Any:
    lengths = [(0, 0) if e.low is None or e.high is None else (e.value - e.low, e.high - e.value) for e in estimates]
    return np.maximum(0, np.transpose(lengths)) / unit


def _name_rows(axes: Any, names: list[str]) -> None:
    """A row for each name, from the top, in a figure as tall as they need."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.figure.set_figheight(max(2.2, 1.3 + 0.3 * len(names)))


def _legend(figure: Any, axes: Any) -> None:
    """A legend with each label once. A label that holds a user's text starts with a space,
    since matplotlib hides a label that starts with _."""
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    widths = [len(label) + 6 for label in handles]
    columns = len(widths) if sum(widths) <= _LEGEND_CHARACTERS else _LEGEND_CHARACTERS // max(widths)
    figure.legend(
        handles.values(), handles, loc="outside upper left", ncols=max(1, columns), handlelength=1.4, columnspacing=1.2
    )
