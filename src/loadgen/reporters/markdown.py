"""A summary for a pull request (-o FILE.md), with the verdict first."""

import re
from collections.abc import Iterable, Iterator

from loadgen.reporters import grids, verdict, wording
from loadgen.reporters.grids import Grid
from loadgen.reporters.text import one_line
from loadgen.result import Run

_MOST_REASONS = 10
_SYNTAX = re.compile(r"[\\`*_\[\]<>&|~$#]|^[-+](?=[- ])")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")
# GitHub finds mentions, issue numbers and addresses after it has undone the backslashes.
_LINK = re.compile(r"@|#(?=\d)|:(?=//)|www(?=\.)")


def markdown(run: Run) -> str:
    blocks = [*_verdict(run), _escape(" · ".join(wording.setting(run))), *map(_escape, wording.answers(run))]
    if run.comparison:
        blocks += _grid(grids.changes(run.comparison))
    blocks += _list("Checks", (f"{c.outcome}: {c.threshold} at {c.level}: {c.message}" for c in run.checks))
    if run.levels:
        blocks += ["### Levels", *_grid(grids.levels(run))]
    blocks += _list("Findings", (finding.message for finding in run.findings))
    blocks += _list("Notes", (*grids.notes(run), *run.warnings))
    if details := [block for grid in grids.sections(run) for block in _grid(grid)]:
        blocks += ["<details><summary>Details</summary>", *details, "</details>"]
    return "\n\n".join(blocks) + "\n"


def _verdict(run: Run) -> Iterator[str]:
    cases = list(verdict.cases(run))
    failed, undecided = ([case for case in cases if case.outcome == kind] for kind in ("failed", "undecided"))
    gated = any(case.group in ("checks", "comparison") for case in cases)
    word = "Failed" if failed else "Undecided" if undecided else "Passed" if gated else "Measured"
    yield f"## {word}: {_escape(wording.model(run))}"
    reasons = [
        f"- **{case.outcome}** {_escape(case.message if case.group == 'run' else f'{case.name}: {case.message}')}"
        for case in failed + undecided
    ]
    if len(reasons) > _MOST_REASONS:
        reasons[_MOST_REASONS:] = [f"- and {len(reasons) - _MOST_REASONS} more"]
    if reasons:
        yield "\n".join(reasons)


def _grid(grid: Grid) -> Iterator[str]:
    if grid.title:
        yield f"### {_escape(grid.title)}"
    if grid.columns:
        rows = [
            [f"{column.name} ({column.unit})" if column.unit else column.name for column in grid.columns],
            [":--" if column.words else "--:" for column in grid.columns],
            *zip(*(map(_escape, column.cells) for column in grid.columns), strict=True),
        ]
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield from map(_escape, grid.footnotes)


def _list(title: str, items: Iterable[str]) -> list[str]:
    lines = "\n".join(f"- {_escape(item)}" for item in items)
    return [f"### {title}", lines] if lines else []


def _escape(text: str) -> str:
    escaped = _LIST_NUMBER.sub(r"\1\\\2", _SYNTAX.sub(r"\\\g<0>", one_line(text)))
    return _LINK.sub(r"\g<0>&#8203;", escaped)
