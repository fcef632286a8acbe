"""What a worker saw over a stretch of time, in a form that adds up."""

from collections import Counter
from dataclasses import dataclass, field, fields

from loadgen.stats.histogram import EMPTY, Histogram


@dataclass(frozen=True)
class Samples:
    duration_ns: int = 0  # From the last completion before the stretch to the last in it, so no request is cut.
    wall_ns: int = 0
    latency: Histogram = EMPTY  # Of successes.
    first_response: Histogram = EMPTY
    response_gap: Histogram = EMPTY
    lag: Histogram = EMPTY  # From due to sent, of every request that an open loop sent.
    responses: int = 0
    sequences: int = 0  # Those that ended.
    errors: Counter[str] = field(default_factory=Counter)
    messages: dict[str, str] = field(default_factory=dict)  # The first for each cause.
    tallies: Counter[str] = field(default_factory=Counter)  # The sender's sums, and the loop's counts of tokens.
    cpu_ns: int = 0
    per_token: Histogram = EMPTY  # From a request's first token to its last, for each token after the first.
    loop_lag: Histogram = EMPTY  # How late a periodic timer ran: what a timestamp may have to wait.

    def __add__(self, later: "Samples") -> "Samples":
        sums = {name: getattr(self, name) + getattr(later, name) for name in _ADDED}
        return Samples(**sums, messages=later.messages | self.messages)

    @property
    def completions(self) -> int:
        return self.latency.count + self.errors.total()


_ADDED = [each.name for each in fields(Samples) if each.name != "messages"]
