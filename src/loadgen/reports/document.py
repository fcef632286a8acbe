"""What a report for people says, and in which order. The terminal, Markdown and the page each draw it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from loadgen.analysis.parts import target_of
from loadgen.reports import tables, wording
from loadgen.reports.sections import sections
from loadgen.reports.tables import Grid
from loadgen.result import Run


@dataclass(frozen=True)
class Listing:
    title: str  # The run's answers have none.
    items: list[tuple[str, str]]  # A short label or "", and its words.


Block = Grid | Listing


def figures(run: Run) -> list[Block]:
    """The main table, and what must be read with it."""
    blocks: list[Block] = []
    if run.levels:
        blocks.append((tables.routes if run.routes else tables.bursts if run.plan.load.burst else tables.levels)(run))
    blocks.append(Listing("Skipped", [(route.name, route.skipped) for route in run.routes if route.skipped]))
    if run.plan.load.burst:
        blocks.append(Listing("Batcher", [("", wording.batcher(run.model))]))
    return _said([*blocks, Listing("Notes", [("", note) for note in _notes(run)])])


def verdicts(run: Run) -> list[Block]:
    return _said(
        [
            Listing("", [("", answer) for answer in wording.answers(run)]),
            Listing("Findings", [("", finding.message) for finding in run.findings]),
            Listing("Checks", [(c.outcome, f"{c.threshold} at {c.level}: {c.message}") for c in run.checks]),
            *([tables.changes(run.comparison)] if run.comparison else []),
        ]
    )


def details(run: Run) -> list[Block]:
    return list(sections(run))


def timers(run: Run) -> list[Block]:
    if run.routes:
        return _said([Listing("Timers", list(_route_timers(run)))])
    each = {name: wording.timer(target_of(run, variant)) for variant, name in tables.names(run).items()}
    return [Listing("Timer", list(each.items()) if len(set(each.values())) > 1 else [("", wording.timer(run))])]


def problems(run: Run) -> list[Block]:
    said = [("warning", warning) for warning in run.warnings] + ([("error", run.error)] if run.error else [])
    return _said([Listing("Problems", said)])


def _said(blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if isinstance(block, Grid) or block.items]


def _route_timers(run: Run) -> Iterator[tuple[str, str]]:
    """The commonest in full, then only how each other route differs from it."""
    timers = {route.name: route.timer for route in run.routes if not route.skipped}
    for usual, _ in Counter(timers.values()).most_common(1):
        yield "most routes", usual
        for name, timer in sorted(timers.items(), key=lambda item: not item[1].startswith(usual)):
            if timer != usual:
                yield name, f"The same.{timer.removeprefix(usual)}" if timer.startswith(usual) else timer


def _notes(run: Run) -> Iterator[str]:
    for level in tables.ordered(run):
        unshown = (run.routes or run.plan.load.burst) and not wording.settled(level)  # Their tables have no status.
        said = [wording.status(level)] if level.reason or unshown else []
        if level.within_limit is False and not run.plan.load.slo:
            said.append(f"did not meet {wording.limit(run)}, so -f leaves it out")
        if level.server and level.server.doubt:
            said.append(f"the server's figures are in doubt: {level.server.doubt}")
        if said:
            yield f"{wording.label(run, level)}: {'; '.join(said)}"
