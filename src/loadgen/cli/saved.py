"""`loadgen report` and `loadgen compare`: both work from result files alone."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from loadgen.reports.files import Outputs

_FILE = click.Path(path_type=Path)
_output = click.option("-o", "--output", "paths", type=_FILE, multiple=True, metavar="FILE", help="By extension.")
_format = click.option(
    "--format",
    "form",
    type=click.Choice(["table", "plain"], case_sensitive=False),
    help="Default: table on a terminal.",
)


def _outputs(csv: Path | None, verbose_csv: bool, paths: tuple[Path, ...], sources: tuple[Path, ...]) -> "Outputs":
    from loadgen.reports.files import Outputs

    outputs = Outputs(csv, verbose_csv, paths)
    outputs.check(keep=sources)
    return outputs


@click.command()
@click.argument("path", metavar="RUN.json", type=_FILE)
@_output
@click.option("-f", "--csv", type=_FILE, metavar="FILE", help="perf_analyzer's CSV.")
@click.option("--verbose-csv", is_flag=True, help="With its further columns.")
@_format
def report(path: Path, paths: tuple[Path, ...], csv: Path | None, verbose_csv: bool, form: str | None) -> int:
    """Make any report again from a saved run."""
    from loadgen.cli import screen
    from loadgen.reports import terminal
    from loadgen.reports.perf_analyzer import text as perf_text
    from loadgen.reports.result_file import load_run

    run = load_run(path)
    _outputs(csv, verbose_csv, paths, (path,)).write(run, final=True)
    screen.draw(terminal.render(run)) if screen.wants_table(form) else screen.show(perf_text.report(run))
    return 0


@click.command()
@click.argument("base_path", metavar="BASE.json", type=_FILE)
@click.argument("new_path", metavar="NEW.json", type=_FILE)
@click.option("--tolerance", default="5%", metavar="SHARE", help="The change that passes. Default: 5%.")
@click.option("--metric", multiple=True, help="throughput, mean, p99... Repeatable. Default: throughput and p50.")
@_output
@_format
def compare(
    base_path: Path, new_path: Path, tolerance: str, metric: tuple[str, ...], paths: tuple[Path, ...], form: str | None
) -> int:
    """Say whether a run is slower than its baseline.

    Exits 1 for a regression, and 4 when the runs cannot decide. Measure both with --repeat 4 or more.
    """
    from loadgen.analysis import compare as comparing
    from loadgen.analysis.parsing import parse_metric, parse_share
    from loadgen.cli import exits, screen
    from loadgen.plan import Gates
    from loadgen.reports import terminal
    from loadgen.reports.perf_analyzer import text as perf_text
    from loadgen.reports.result_file import load_run

    share, metrics = parse_share(tolerance), tuple(map(parse_metric, metric)) or Gates.metrics
    base, new = load_run(base_path), load_run(new_path)
    outputs = _outputs(None, False, paths, (base_path, new_path))
    comparison = comparing.compare(base, new, share, metrics, (str(base_path), str(new_path)))
    run = replace(new, checks=(), comparison=comparison)
    outputs.write(run, final=True)
    screen.draw(terminal.comparison(run)) if screen.wants_table(form) else screen.show(perf_text.comparison(run))
    return exits.gate_code(run)
