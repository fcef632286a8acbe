"""The knee of a sweep: the lowest load beyond which throughput stops growing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from loadgen.analysis.figures import is_search, repeats_of
from loadgen.result import Level, Run

_LEAST_LOADS = 3
_FLAT = 1.05  # Throughput that grows by less than this factor has stopped growing.
_FURTHER = 1.1  # A sweep must go on to this many times a load, to show that throughput is flat from there.
_MOST_MARGIN = 0.4  # The relative margins of throughput at the knee and at the last load, added up.


@dataclass(frozen=True)
class Point:
    """One load of a sweep, with its repeats."""

    repeats: Sequence[Level]

    @property
    def load(self) -> float:
        return self.repeats[0].load

    @property
    def throughput(self) -> float:
        return fmean(level.throughput.value for level in self.repeats)

    @property
    def margin(self) -> float:
        """Half the width of the throughput's interval, as a share of its value. 0 where there is no interval."""
        found = [level.throughput for level in self.repeats]
        return fmean((each.high - each.low) / 2 / each.value if each.high and each.low else 0 for each in found)


@dataclass(frozen=True)
class Knee:
    """`at` is an index into `sweep`, and its meaning follows the outcome:

    found:      throughput is flat from there
    too noisy:  it may be flat from there
    not passed: it still grew after that load, the last that could have been the knee
    too narrow: no load has enough of the sweep after it to tell, and `at` is 0
    """

    outcome: Literal["found", "too noisy", "not passed", "too narrow"]
    sweep: Sequence[Point]  # Ascending.
    at: int

    @property
    def load(self) -> float | None:
        return self.sweep[self.at].load if self.outcome == "found" else None


def knees(run: Run) -> dict[str | None, Knee]:
    """By variant, for each that has enough loads. A search has none."""
    measured = [level for level in run.levels if level.requests and level.status not in ("failed", "interrupted")]
    sweeps: dict[str | None, list[Point]] = {}
    for repeats in () if is_search(run) else repeats_of(measured):
        sweeps.setdefault(repeats[0].variant, []).append(Point(repeats))
    return {
        variant: _knee(sorted(sweep, key=lambda point: point.load))
        for variant, sweep in sweeps.items()
        if len(sweep) >= _LEAST_LOADS
    }


def _knee(sweep: list[Point]) -> Knee:
    last, throughputs = sweep[-1], [point.throughput for point in sweep]
    candidates = [at for at, point in enumerate(sweep) if point.load * _FURTHER <= last.load]
    for at in candidates:
        point = sweep[at]
        growth, added_load = last.throughput / point.throughput - 1, last.load / point.load - 1
        if max(throughputs[at:]) <= _FLAT * point.throughput and growth <= added_load / 4:
            return Knee("too noisy" if point.margin + last.margin > _MOST_MARGIN else "found", sweep, at)
    return Knee("not passed", sweep, candidates[-1]) if candidates else Knee("too narrow", sweep, 0)
