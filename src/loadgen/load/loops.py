"""The loops that hold a load. They differ only in when a slot sends; timing and counting are the same for all."""

import asyncio
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from time import monotonic_ns, process_time_ns

from loadgen.errors import TIMEOUT, Failure
from loadgen.load.alarm import make_alarm
from loadgen.load.feeds import Feed, Send
from loadgen.load.reader import Reader
from loadgen.stats.histogram import Histogram
from loadgen.stats.samples import Samples
from loadgen.targets.base import Reply, Sender, TokenUsage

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
        self._clear(monotonic_ns(), process_time_ns())

    def _clear(self, now_ns: int, cpu_ns: int) -> None:
        self._latency, self._first_response, self._gap = array("q"), array("q"), array("q")
        self._lag, self._per_token, self._loop_lag = array("q"), array("q"), array("q")
        self._tokens: Counter[str] = Counter()
        self._errors: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self._responses = self._sequences = 0
        self._collected_ns, self._cpu_ns = now_ns, cpu_ns

    def start(self, at_ns: int) -> None:
        """`at_ns` is the schedule's zero, which all workers share."""
        self._sender.tallies()
        self._clear(monotonic_ns(), process_time_ns())
        self._cut_ns = self._last_ns = self._collected_ns
        self._begin(at_ns)
        self._sender.flush()
        self._sweep(monotonic_ns())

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

    def tokens(self, slot: int, usage: TokenUsage) -> None:
        self._tokens.update(output_tokens=usage.output, prompt_tokens=usage.prompt or 0, uncounted=usage.prompt is None)
        if usage.per_token_ns is not None:
            self._per_token.append(usage.per_token_ns)
        self._last_response[slot] = usage.finished_ns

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

    def _sweep(self, due_ns: int) -> None:
        now_ns = monotonic_ns()
        self._loop_lag.append(now_ns - due_ns)
        if self.oldest_ns(now_ns) > self._timeout_s * 1e9:
            for slot, sent_ns in enumerate(self._sent):
                if sent_ns and now_ns - sent_ns > self._timeout_s * 1e9:
                    self._sender.cancel(slot)
                    self.done(slot, now_ns, Failure(TIMEOUT, f"no answer within {self._timeout_s:g} s"))
            self._sender.flush()
        pause_s = min(_SWEEP_S, self._timeout_s / 2)
        self._sweeper = asyncio.get_running_loop().call_later(pause_s, self._sweep, monotonic_ns() + int(pause_s * 1e9))

    @property
    def in_flight(self) -> int:
        return self._in_flight

    def oldest_ns(self, now_ns: int) -> int:
        """How long the oldest request in flight has waited."""
        return now_ns - min(filter(None, self._sent), default=now_ns)

    def collect(self) -> Samples:
        now_ns = monotonic_ns()
        cpu_ns = process_time_ns()
        samples = Samples(
            duration_ns=self._last_ns - self._cut_ns,
            wall_ns=now_ns - self._collected_ns,
            latency=Histogram.of(self._latency),
            first_response=Histogram.of(self._first_response),
            response_gap=Histogram.of(self._gap),
            lag=Histogram.of(self._lag),
            responses=self._responses,
            sequences=self._sequences,
            errors=self._errors,
            messages=self._messages,
            tallies=self._sender.tallies() + self._tokens,
            cpu_ns=cpu_ns - self._cpu_ns,
            per_token=Histogram.of(self._per_token),
            loop_lag=Histogram.of(self._loop_lag),
        )
        self._cut_ns = self._last_ns
        self._clear(now_ns, cpu_ns)
        return samples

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

    _requests: Iterator[int] | None = None

    def hurry(self, requests: Iterator[int]) -> "ClosedLoop":
        """The feed's own endless requests, for a load in which a success needs nothing but its time."""
        self._requests = requests
        return self

    def _begin(self, at_ns: int) -> None:
        for slot in range(len(self._sent)):
            self._launch(slot)
        self._settle()

    def done(self, slot: int, at_ns: int, outcome: Reply | Failure | None) -> None:
        if outcome is not None or self._requests is None:
            super().done(slot, at_ns, outcome)
            return
        sent = self._sent
        self._latency.append(at_ns - sent[slot])
        self._last_ns = at_ns
        sent[slot] = monotonic_ns()
        self._sender.send(slot, next(self._requests), None)

    def stop(self) -> None:
        self._requests = None
        super().stop()

    def _freed(self, slot: int) -> None:
        if not self._launch(slot):
            self._settle()


class PausingLoop(ClosedLoop):
    """A slot rests after some requests, as a person does between the turns of a chat."""

    def pause(self, pauses_s: Sequence[float]) -> "PausingLoop":
        """By request."""
        self._pauses_s = pauses_s
        self._resting: dict[int, asyncio.TimerHandle] = {}
        return self

    def _freed(self, slot: int) -> None:
        if self._pauses_s and (pause_s := self._pauses_s[self._sends[slot][0]]):
            self._resting[slot] = asyncio.get_running_loop().call_later(pause_s, self._wake, slot)
        else:
            super()._freed(slot)

    def _wake(self, slot: int) -> None:
        self._resting.pop(slot).cancel()
        super()._freed(slot)
        self._sender.flush()

    def _settle(self) -> None:
        if not self._resting:
            super()._settle()

    def stop(self) -> None:
        super().stop()
        self._pauses_s = ()
        for slot in list(self._resting):
            self._wake(slot)


class OpenLoop(Loop):
    """Sends on a schedule. With no slot free, requests wait in the schedule, and their latency already runs."""

    def follow(self, times: Iterator[int], in_turn: bool) -> "OpenLoop":
        """Slots go `in_turn` when each holds a sequence. Otherwise few are used, which keeps them warm."""
        self._times = times
        self._due = [0] * len(self._sent)
        self._free = deque(range(len(self._sent)))
        self._release = self._free.append if in_turn else self._free.appendleft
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
            slot = free.popleft()
            self._due[slot] = self._next_ns
            if self._launch(slot):
                self._lag.append(self._sent[slot] - self._next_ns)
                self._advance()
        self._alarm.set(self._next_ns if free else _NEVER)
        if self._next_ns == _NEVER or not free:
            self._settle()

    def _freed(self, slot: int) -> None:
        self._release(slot)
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
