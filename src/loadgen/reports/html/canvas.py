"""What the charts share: their look, and the ways to label a row, an interval and a legend."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from loadgen.reports import tables, wording
from loadgen.reports.escaping import one_line
from loadgen.result import Estimate, Level, Run

_MOST_ROWS = 12
BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#2563b0", "#e08a1e", "#2a9468", "#c8402f", "#8660b5", "#9aa3ad"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, "#4fb3c9", "#8c5a3c", "#d878b0", "#8f9a27", "#44505c")
_STYLE = {
    "svg.fonttype": "none",  # Text stays text, and no glyph is embedded.
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 9,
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


@contextmanager
def canvas(title: str) -> Iterator[Figure]:
    with mpl.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws them, with its own fonts.
        mpl.rcdefaults()  # Not the user's own settings.
        mpl.rcParams.update(_STYLE | {"svg.hashsalt": title})  # type: ignore[arg-type]
        yield Figure((6.4, 3.3), layout="constrained")


def svg(figure: Figure) -> str:
    """The element alone, to stand inside a page."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def some(items: Sequence[Any], most: int = _MOST_ROWS) -> list[Any]:
    """Evenly spread, with the first and the last."""
    return [items[round(at)] for at in np.linspace(0, len(items) - 1, min(most, len(items)))]


def row_name(run: Run, level: Level) -> str:
    variant = one_line(tables.names(run).get(level.variant or "", ""), 20)
    repeat = f" #{level.repeat + 1}" if wording.repeated(run) else ""
    return variant if run.routes else f"{variant} {tables.load(level)}{repeat}".strip()


def arms(estimates: Sequence[Estimate], unit: float) -> Any:
    lengths = [(0, 0) if e.low is None or e.high is None else (e.value - e.low, e.high - e.value) for e in estimates]
    return np.maximum(0, np.transpose(lengths)) / unit


def name_rows(axes: Any, names: list[str]) -> None:
    """A row for each name, from the top, in a figure as tall as they need."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.figure.set_figheight(max(2.2, 1.3 + 0.3 * len(names)))


def legend(figure: Any, axes: Any) -> None:
    """Each label once. A user's words follow a space, since matplotlib hides a label that starts with _."""
    handles = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    figure.legend(handles.values(), handles, loc="outside upper left", ncols=6)
