"""Lets one worker take turns among several endpoints, for a load with fewer requests in flight than endpoints."""

from collections import Counter
from collections.abc import Sequence
from itertools import cycle

from loadgen.errors import Failure
from loadgen.targets.base import Sender, SequenceStep, Sink


class RoundRobinSender:
    """Each request goes to the next endpoint. A sequence stays on the endpoint where it started."""

    def __init__(self, senders: Sequence[Sender], first: int, slots: int) -> None:
        self.routes = [first] * slots  # The endpoint of each slot's latest request.
        self.reading = False
        self._senders = senders
        self._turns = cycle([(first + turn) % len(senders) for turn in range(len(senders))])

    async def open(self, slots: int, busy: int, sink: Sink) -> Failure | None:
        failures = [await sender.open(slots, busy, sink) for sender in self._senders]
        return next(filter(None, failures), None)

    def send(self, slot: int, request: int, step: SequenceStep | None) -> None:
        if step is None or step.start:
            self.routes[slot] = next(self._turns)
        sender = self._senders[self.routes[slot]]
        sender.reading = self.reading
        sender.send(slot, request, step)
        sender.flush()  # The reply that freed the slot came from another sender, which flushes only its own.

    def flush(self) -> None:
        for sender in self._senders:
            sender.flush()

    def cancel(self, slot: int) -> None:
        self._senders[self.routes[slot]].cancel(slot)

    def tallies(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for sender in self._senders:
            total.update(sender.tallies())
        return total

    async def close(self) -> None:
        """The worker closes the senders, which outlast a level."""
