"""A level is a row of spans. Each span has two views, which differ in the requests that they cover.

Its cohort is the requests that started in it, each followed to its end. Every figure of a request comes from there.
Its activity is what happened during it, to whichever requests: completions, CPU, and the server's counters.

Times are nanoseconds from the start of the level's load.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadgen.stats.histogram import EMPTY, Histogram

NEVER = 2**62


@dataclass
class Cohort:
    """The requests that started in one span. load/ledger.py names the keys."""

    times: dict[Hashable, Histogram] = field(default_factory=dict)
    counts: Counter[Hashable] = field(default_factory=Counter)
    last_end_ns: int = 0

    def time(self, key: Hashable) -> Histogram:
        return self.times.get(key, EMPTY)

    @property
    def size(self) -> int:
        return self.counts["succeeded"] + self.counts["failed"] + self.counts["unanswered"]

    @classmethod
    def merged(cls, cohorts: Sequence["Cohort"]) -> "Cohort":
        times: defaultdict[Hashable, list[Histogram]] = defaultdict(list)
        for cohort in cohorts:
            for key, histogram in cohort.times.items():
                times[key].append(histogram)
        return cls(
            {key: Histogram.merged(parts) for key, parts in times.items()},
            _sum(cohort.counts for cohort in cohorts),
            max((cohort.last_end_ns for cohort in cohorts), default=0),
        )


@dataclass(frozen=True)
class WorkerActivity:
    wall_ns: int = 0
    cpu_ns: int = 0
    latency: Histogram = EMPTY  # Of the requests that succeeded during the stretch.
    ended: int = 0
    duration_ns: int = 0  # From the last completion before the stretch to the last in it, so that no request is cut.
    timer_lag: Histogram = EMPTY  # How late a periodic timer ran, which is how late a timestamp may be.
    paused_ns: int = 0  # The sum of the lags that are long enough to be pauses.

    @classmethod
    def merged(cls, parts: Sequence["WorkerActivity"]) -> "WorkerActivity":
        summed = ("wall_ns", "cpu_ns", "ended", "duration_ns", "paused_ns")
        return cls(
            **{name: sum(getattr(part, name) for part in parts) for name in summed},
            latency=Histogram.merged(part.latency for part in parts),
            timer_lag=Histogram.merged(part.timer_lag for part in parts),
        )


@dataclass(frozen=True)
class Activity:
    """What happened during a stretch of time."""

    workers: tuple[WorkerActivity, ...] = ()
    counts: Counter[str] = field(default_factory=Counter)  # The senders' tallies, and those that the ledger adds.
    errors: Counter[str] = field(default_factory=Counter)  # By cause.
    before: Any = field(default=None, repr=False)  # The server's counters at either end, where it has them.
    after: Any = field(default=None, repr=False)

    @classmethod
    def merged(cls, stretches: Iterable["Activity"]) -> "Activity":
        """Of consecutive stretches."""
        parts = [part for part in stretches if part.workers]
        if len(parts) < 2:
            return parts[0] if parts else cls()
        return cls(
            tuple(WorkerActivity.merged(each) for each in zip(*(part.workers for part in parts), strict=True)),
            _sum(part.counts for part in parts),
            _sum(part.errors for part in parts),
            parts[0].before,
            parts[-1].after,
        )

    def __add__(self, later: "Activity") -> "Activity":
        return Activity.merged((self, later))

    @property
    def wall_s(self) -> float:
        return max((worker.wall_ns for worker in self.workers), default=0) / 1e9

    @property
    def succeeded(self) -> int:
        return sum(worker.latency.count for worker in self.workers)

    @property
    def latency(self) -> Histogram:
        return Histogram.merged(worker.latency for worker in self.workers)

    @property
    def ended(self) -> int:
        return sum(worker.ended for worker in self.workers)

    @property
    def rate(self) -> float:
        """Successes a second: the sum of the workers' rates, each over its own time."""
        return sum(worker.latency.count * 1e9 / worker.duration_ns for worker in self.workers if worker.duration_ns)

    @property
    def duration_s(self) -> float:
        """The one time that, with the successes, gives `rate`."""
        rate = self.rate
        return self.succeeded / rate if rate else max((each.duration_ns for each in self.workers), default=0) / 1e9


@dataclass
class Span:
    start_ns: int
    end_ns: int = NEVER
    cohort: Cohort = field(default_factory=Cohort)
    activity: Activity = field(default_factory=Activity)
    first_start_ns: int = NEVER  # Of the first request that started at `start_ns` or later.
    next_start_ns: int = NEVER  # The same for `end_ns`.

    @property
    def length_s(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def duration_s(self) -> float:
        """The time that the cohort stands for. From start to start, it cuts no request and hides no stall."""
        return (self.next_start_ns - self.first_start_ns) / 1e9

    @property
    def latency(self) -> Histogram:
        return self.cohort.time("latency")

    @property
    def rate(self) -> float:
        """The cohort's successes a second."""
        return self.cohort.counts["succeeded"] / self.duration_s if self.duration_s else 0.0


def join(spans: Sequence[Span]) -> Span:
    """Consecutive spans as one."""
    if len(spans) == 1:
        return spans[0]
    return Span(
        spans[0].start_ns,
        spans[-1].end_ns,
        Cohort.merged([span.cohort for span in spans]),
        Activity.merged(span.activity for span in spans),
        min(span.first_start_ns for span in spans),
        spans[-1].next_start_ns,
    )


def backlog_growth_s(spans: Sequence[Span]) -> float:
    """How much longer even the quickest requests wait at the end of these spans than at their start, if steadily so."""
    thirds = [spans[len(spans) * part // 3 : len(spans) * (part + 1) // 3] for part in range(3)]
    first, middle, last = (
        min((span.latency.lowest for span in third if span.latency.count), default=0) for third in thirds
    )
    return 1.5 * (last - first) / 1e9 if 0 < first < middle < last else 0.0


def regroup(spans: Sequence[Span], most: int) -> list[Span]:
    """Joins neighbours into about `most` spans of like length, if there are more."""
    if len(spans) <= most:
        return list(spans)
    length_ns, groups = (spans[-1].end_ns - spans[0].start_ns) / most, [[spans[0]]]
    for span in spans[1:]:
        if span.start_ns - groups[-1][0].start_ns < length_ns:
            groups[-1].append(span)
        else:
            groups.append([span])
    return [join(group) for group in groups]


def _sum(counters: Iterable[Counter[Any]]) -> Counter[Any]:
    """Unlike `+`, it keeps the keys whose count is 0."""
    total: Counter[Any] = Counter()
    for counter in counters:
        total.update(counter)
    return total
