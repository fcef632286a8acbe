"""The loops that hold a load. They differ only in when a slot sends; timing and counting are the same for all."""

import asyncio
from array import array
from collections import Counter
from collections.abc import Iterator
from time import monotonic_ns, process_time_ns

from loadgen.errors import TIMEOUT, Failure
from loadgen.histogram import Histogram
from loadgen.load.alarm import make_alarm
from loadgen.load.feeds import Feed, Send
from loadgen.load.reader import Reader
from loadgen.load.samples import Samples
from loadgen.targets.sending import Reply, Sender

_SWEEP_S = 0.1
_NEVER = 2**62


class Loop:
    def __init__(self, sender: Sender, feed: Feed, reader: Reader, slots: int, timeout_s: float, gather: bool) -> None:
        self.idle = asyncio.Event()  # Nothing is in flight, and nothing more will be sent.
        self._sender, self._feed, self._reader = sender, feed, reader
        self._timeout_s, self._gather = timeout_s, gather
        self._sent = [0] * slots  # 0 while the slot is free.
        self._due = self._sent  # Where latency starts.
        self._sends: list[Send] = [(0, None)] * slots
        self._last_response = [0] * slots
        self._in_flight = 0
        self._sweeper: asyncio.TimerHandle | None = None
        self._clear(monotonic_ns())

    def _clear(self, now_ns: int) -> None:
        self._latency, self._first_response, self._gap, self._lag = (array("q") for _ in range(4))
        self._errors: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self._responses = self._sequences = 0
        self._collected_ns, self._cpu_ns = now_ns, process_time_ns()

    def start(self, at_ns: int) -> None:
        """`at_ns` is the schedule's zero, which all workers share."""
        self._sender.timers_ns()
        self._clear(monotonic_ns())
        self._cut_ns = self._last_ns = self._collected_ns
        self._begin(at_ns)
        self._sender.flush()
        self._sweep()

    def _begin(self, at_ns: int) -> None:
        raise NotImplementedError

    def _freed(self, slot: int) -> None:
        raise NotImplementedError

    def _launch(self, slot: int) -> bool:
        send = self._feed.next(slot)
        if send is None:
            return False
        self._sends[slot] = send
        self._in_flight += 1
        self._sent[slot] = monotonic_ns()
        self._sender.send(slot, *send)
        if not self._gather:
            self._sender.flush()
        return True

    def _settle(self) -> None:
        if not self._in_flight:
            self.idle.set()

    def response(self, slot: int, at_ns: int, reply: Reply | None) -> None:
        if last_ns := self._last_response[slot]:
            self._gap.append(at_ns - last_ns)
        else:
            self._first_response.append(at_ns - self._due[slot])
        self._last_response[slot] = at_ns
        self._responses += 1
        if reply is not None:
            self._reader.add(slot, at_ns, reply)

    def done(self, slot: int, at_ns: int, outcome: Reply | Failure | None) -> None:
        end_ns = at_ns
        if self._last_response[slot]:
            end_ns, self._last_response[slot] = self._last_response[slot], 0
        if outcome is not None or self._reader.pending:
            outcome = self._reader.finish(slot, self._sends[slot], self._sent[slot], at_ns, outcome)
        if outcome is None:
            self._latency.append(end_ns - self._due[slot])
            step = self._sends[slot][1]
            if step is not None:
                self._sequences += step.end
        else:
            self._errors[outcome.cause] += 1
            self._messages.setdefault(outcome.cause, outcome.message)
            self._feed.failed(slot)
        if at_ns > self._last_ns:
            self._last_ns = at_ns
        self._sent[slot] = 0
        self._in_flight -= 1
        self._freed(slot)

    def _sweep(self) -> None:
        now_ns = monotonic_ns()
        if self.oldest_ns(now_ns) > self._timeout_s * 1e9:
            for slot, sent_ns in enumerate(self._sent):
                if sent_ns and now_ns - sent_ns > self._timeout_s * 1e9:
                    self._sender.cancel(slot)
                    self.done(slot, now_ns, Failure(TIMEOUT, f"no answer within {self._timeout_s:g} s"))
            self._sender.flush()
        self._sweeper = asyncio.get_running_loop().call_later(min(_SWEEP_S, self._timeout_s / 2), self._sweep)

    @property
    def in_flight(self) -> int:
        return self._in_flight

    def oldest_ns(self, now_ns: int) -> int:
        """How long the oldest request in flight has waited."""
        return now_ns - min(filter(None, self._sent), default=now_ns)

    def collect(self) -> Samples:
        now_ns = monotonic_ns()
        send_ns, recv_ns = self._sender.timers_ns()
        taken = self._latency, self._first_response, self._gap, self._lag
        counts = self._responses, self._sequences, self._errors, self._messages
        duration_ns, wall_ns, cpu_ns = self._last_ns - self._cut_ns, now_ns - self._collected_ns, self._cpu_ns
        self._cut_ns = self._last_ns
        self._clear(now_ns)
        latency, first_response, gap, lag = map(Histogram.of, taken)
        return Samples(
            duration_ns, wall_ns, latency, first_response, gap, lag, *counts, send_ns, recv_ns, self._cpu_ns - cpu_ns
        )

    def stop(self) -> None:
        """Sends nothing more but the closing steps of sequences."""
        self._feed.stop()

    def close(self) -> None:
        """Abandons whatever is still in flight."""
        if self._sweeper is not None:
            self._sweeper.cancel()
        for slot, sent_ns in enumerate(self._sent):
            if sent_ns:
                self._sender.cancel(slot)
        self._sender.flush()


class ClosedLoop(Loop):
    """Each slot sends again as soon as it is answered."""

    def _begin(self, at_ns: int) -> None:
        for slot in range(len(self._sent)):
            self._launch(slot)
        self._settle()

    def _freed(self, slot: int) -> None:
        if not self._launch(slot):
            self._settle()


class OpenLoop(Loop):
    """Sends on a schedule. With no slot free, requests wait in the schedule, and their latency already runs."""

    def follow(self, times: Iterator[int]) -> "OpenLoop":
        self._times = times
        self._due = [0] * len(self._sent)
        self._free = list(reversed(range(len(self._sent))))  # A stack, so that few connections and slices are touched.
        self._alarm = make_alarm(self._ring)
        return self

    def _begin(self, at_ns: int) -> None:
        self._zero_ns = self._cut_ns = self._last_ns = at_ns
        self._advance()
        self._send_due()

    def _advance(self) -> None:
        offset_ns = next(self._times, None)
        self._next_ns = _NEVER if offset_ns is None else self._zero_ns + offset_ns

    def _ring(self) -> None:
        self._send_due()
        self._sender.flush()

    def _send_due(self) -> None:
        free = self._free
        while free and self._next_ns <= monotonic_ns():
            slot = free.pop()
            self._due[slot] = self._next_ns
            if self._launch(slot):
                self._lag.append(self._sent[slot] - self._next_ns)
                self._advance()
        self._alarm.set(self._next_ns if free else _NEVER)
        if self._next_ns == _NEVER or not free:
            self._settle()

    def _freed(self, slot: int) -> None:
        self._free.append(slot)
        if len(self._free) == 1 or self._next_ns == _NEVER:
            self._send_due()

    def stop(self) -> None:
        super().stop()
        self._times = iter(lambda: monotonic_ns() - self._zero_ns, None)  # Closing steps are due at once.
        self._advance()
        self._ring()

    def close(self) -> None:
        super().close()
        self._alarm.close()


class PeriodicLoop(Loop):
    """Adds `step` requests each time the newest have had `period` responses, or have ended. None is replaced."""

    def grow(self, start: int, step: int, period: int) -> "PeriodicLoop":
        self._start, self._step, self._period = start, step, period
        self._launched = 0
        self._awaited: dict[int, int] = {}  # By slot: the responses that it still lacks.
        return self

    def _begin(self, at_ns: int) -> None:
        self._add(self._start)

    def _add(self, count: int) -> None:
        slots = range(self._launched, min(self._launched + count, len(self._sent)))
        self._launched = slots.stop
        self._awaited = {slot: self._period for slot in slots if self._launch(slot)}

    def _reached(self, slot: int) -> None:
        if self._awaited.pop(slot, None) is not None and not self._awaited:
            self._add(self._step)

    def response(self, slot: int, at_ns: int, reply: Reply | None) -> None:
        super().response(slot, at_ns, reply)
        if slot in self._awaited:
            self._awaited[slot] -= 1
            if not self._awaited[slot]:
                self._reached(slot)

    def _freed(self, slot: int) -> None:
        self._reached(slot)
        self._settle()
