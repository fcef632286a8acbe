"""Each loop by itself, under a virtual clock. Times are milliseconds from the load's zero."""

import asyncio
from functools import partial
from itertools import count

import numpy as np
import pytest

from loadgen.errors import Failure
from loadgen.load.clock import Clock
from loadgen.load.feeds import StepFeed, numbers
from loadgen.load.loops import ClosedLoop, LoopParts, OpenLoop, PausingLoop, PeriodicLoop
from loadgen.load.replies import ReplyChecker
from loadgen.load.samples import UNKNOWN
from loadgen.targets.base import TokenUsage
from tests.load.scripted import ScriptedSender
from tests.simulation.harness import START_NS, VirtualLoop, stopped

MS = 1_000_000
REFUSED = Failure("http_500", "planned failure")


class Rig:
    def __init__(self, events, make_loop, slots=1, requests=None, timeout_s=60, **options):
        self._events, self.sender = events, ScriptedSender()
        checker = ReplyChecker(self.sender, None, validates=False, checks_first=False, spool=None)
        feed, clock = StepFeed(100, 0, numbers(0, 1, requests)), Clock(lambda: events.now_ns)
        self.loop = make_loop(LoopParts(self.sender, feed, checker, clock, slots, timeout_s, **options))
        self.loop.start(START_NS)

    def until(self, at_ms):
        """Runs the timers up to that time, and returns it on the clock."""
        asyncio._set_running_loop(None)
        self._events.run_until_complete(asyncio.sleep((START_NS + at_ms * MS - self._events.now_ns) / 1e9))
        asyncio._set_running_loop(self._events)
        return self._events.now_ns

    def respond(self, slot, at_ms):
        self.loop.response(slot, self.until(at_ms), None)

    def end(self, slot, at_ms, failure=None):
        self.loop.done(slot, self.until(at_ms), failure)


@pytest.fixture
def rig():
    """The event loop counts as running while the test calls the load's loop, as a sender would."""
    events = VirtualLoop()
    asyncio._set_running_loop(events)
    yield partial(Rig, events)
    asyncio._set_running_loop(None)
    events.close()


def spans_ms(values_ns):
    return np.round(np.array(values_ns) / MS, 1).tolist()


def times_ms(values_ns):
    return spans_ms(np.array(values_ns) - START_NS)


def every(gap_ms, requests=1000):
    return partial(OpenLoop, times=iter(range(gap_ms * MS, (requests + 1) * gap_ms * MS, gap_ms * MS)), in_turn=False)


@pytest.mark.parametrize("plain", [False, True], ids=["general", "plain"])
def test_a_closed_loop_sends_again_as_each_request_ends_and_reports_each_once(rig, plain):
    load = rig(partial(ClosedLoop, plain_requests=count(2) if plain else None), slots=2)
    load.end(1, 10)
    load.end(0, 15)
    load.end(1, 30)
    first, second = load.loop.collect(), load.loop.collect()
    assert load.sender.sends == [(0, 0), (1, 1), (1, 2), (0, 3), (1, 4)]
    assert (times_ms(first.times), times_ms(second.times)) == ([0, 10, 0, 15, 10, 30], [])
    assert times_ms(first.pending_starts) == times_ms(second.pending_starts) == [15, 30]
    assert second.since_ns == first.until_ns and not second.finished


@pytest.mark.parametrize("plain", [False, True], ids=["general", "plain"])
def test_a_stopped_loop_finishes_when_its_last_request_ends(rig, plain):
    load = rig(partial(ClosedLoop, plain_requests=count(2) if plain else None), slots=2)
    load.loop.stop()
    load.end(0, 10)
    assert not load.loop.collect().finished
    load.end(1, 20)
    assert load.loop.collect().finished and len(load.sender.sends) == 2


def test_a_failure_is_no_success_and_its_slot_goes_on(rig):
    load = rig(ClosedLoop, requests=3)
    load.end(0, 10, REFUSED)
    load.end(0, 20, Failure("http_500", "other words"))
    load.end(0, 30)
    samples = load.loop.collect()
    assert (times_ms(samples.times), times_ms(samples.failed[::5]), samples.finished) == ([20, 30], [0, 10], True)
    assert (samples.errors, samples.messages) == ({"http_500": 2}, {"http_500": "planned failure"})


def test_only_a_request_past_the_timeout_is_cancelled(rig):
    load = rig(ClosedLoop, slots=2, timeout_s=0.95)
    load.end(1, 500)
    load.until(1200)
    samples = load.loop.collect()
    assert (load.sender.cancelled, samples.errors, times_ms(samples.timed_out[:2])) == ([0], {"timeout": 1}, [0, 1000])
    assert times_ms(samples.pending_starts) == [1000, 500] and not load.sender.unflushed


@pytest.mark.parametrize(
    ("responses", "message"),
    [(0, "no answer within 0.95 s"), (1, "the reply began, but did not end within 0.95 s (--timeout)")],
)
def test_a_timeout_says_whether_the_reply_had_begun(rig, responses, message):
    load = rig(ClosedLoop, timeout_s=0.95, streamed=True)
    for _ in range(responses):
        load.respond(0, 10)
    load.until(1200)
    assert load.loop.collect().messages == {"timeout": message}


def test_closing_abandons_what_is_in_flight(rig):
    load = rig(ClosedLoop, slots=3, requests=3, timeout_s=1)
    load.end(1, 10)
    load.loop.close()
    load.until(5000)
    assert load.sender.cancelled == [0, 2]


@pytest.mark.parametrize(("gather", "unflushed"), [(True, 1), (False, 0)])
def test_without_gathering_each_request_leaves_by_itself(rig, gather, unflushed):
    load = rig(ClosedLoop, gather=gather)
    load.end(0, 10)
    assert load.sender.unflushed == unflushed


def test_a_stream_ends_at_its_last_response_and_one_that_fails_leaves_no_gaps(rig):
    load = rig(ClosedLoop, streamed=True)
    load.respond(0, 1)
    load.respond(0, 2)
    load.end(0, 10, REFUSED)
    for at_ms in (30, 35, 42):
        load.respond(0, at_ms)
    load.end(0, 50)
    load.end(0, 60)
    samples = load.loop.collect()
    assert (times_ms(samples.times), spans_ms(samples.gaps)) == ([10, 42, 50, 60], [5, 7])
    assert (times_ms(samples.streams[:1]), list(samples.streams[1:])) == ([30], [3, 0, 0])


def test_a_reply_with_tokens_ends_at_its_finish_reason(rig):
    load = rig(partial(ClosedLoop, plain_requests=count(1)))
    load.loop.tokens(0, TokenUsage(None, 20, 32, 12 * MS, load.until(240)))
    load.end(0, 300)
    samples = load.loop.collect()
    assert (times_ms(samples.times), list(samples.usage)) == ([0, 240], [UNKNOWN, 20, 32, 12 * MS, UNKNOWN])
    assert spans_ms([samples.tallies["idle_ns"]]) == [60]


def test_a_pause_between_turns_is_idle_time_in_each_tick_that_it_covers(rig):
    load = rig(partial(PausingLoop, pauses_s=[0.1, 60]))
    load.end(0, 10)
    load.until(50)
    first = load.loop.collect()
    load.end(0, 130)
    second = load.loop.collect()
    assert spans_ms([first.tallies["idle_ns"], second.tallies["idle_ns"]]) == [40, 60]
    assert times_ms(second.times) == [110, 130] and not first.finished
    load.loop.stop()
    assert load.loop.collect().finished and len(load.sender.sends) == 2


def test_an_open_loop_sends_when_due_whatever_is_in_flight(rig):
    load = rig(every(10), slots=8)
    load.until(35)
    samples = load.loop.collect()
    assert times_ms(samples.pending_sent) == times_ms(samples.pending_starts) == [10, 20, 30]
    assert times_ms([samples.next_due_ns]) == [40] and not load.sender.unflushed


def test_with_no_slot_free_latency_runs_from_when_a_request_was_due(rig):
    load = rig(every(10, requests=3))
    for at_ms in (50, 55, 58):
        load.end(0, at_ms)
    samples = load.loop.collect()
    assert times_ms(samples.times) == [10, 50, 20, 55, 30, 58]
    assert spans_ms(samples.lags) == [0, 0, 30, 30, 25, 25]  # All of each lag was a wait for the slot.
    assert (samples.finished, samples.next_due_ns) == (True, None)


def test_a_pause_of_the_worker_is_its_own_lag_and_shows_in_its_timer(rig):
    rig.args[0]._delay = stopped(0.005, 0.5)
    load = rig(every(10, requests=1), slots=2)
    load.end(0, 600)
    samples = load.loop.collect()
    assert (spans_ms(samples.lags), max(spans_ms(samples.timer_lags))) == ([495, 0], 405)


@pytest.mark.parametrize(("in_turn", "slots"), [(False, [0, 0, 0, 0]), (True, [0, 1, 2, 0])])
def test_an_open_loop_reuses_a_warm_slot_unless_each_holds_a_sequence(rig, in_turn, slots):
    load = rig(partial(every(10), in_turn=in_turn), slots=3)
    for turn, slot in enumerate(slots):
        load.end(slot, 10 * turn + 15)
    assert [slot for slot, _ in load.sender.sends] == slots


def test_a_stopped_open_loop_drops_what_is_due_and_unsent(rig):
    load = rig(every(10))
    load.until(100)
    load.loop.stop()
    load.end(0, 110)
    assert load.loop.collect().finished and len(load.sender.sends) == 1


def test_a_periodic_loop_adds_requests_once_the_newest_have_had_their_responses_or_ended(rig):
    load = rig(partial(PeriodicLoop, start=2, step=2, period=2), slots=5, streamed=True)
    sent = []
    for at_ms, slot in enumerate((0, 0, 0, 1, 1, 2, 2), 1):
        load.respond(slot, at_ms)
        sent.append(len(load.sender.sends))
    load.end(3, 10, REFUSED)
    assert (sent, len(load.sender.sends)) == ([2, 2, 2, 2, 4, 4, 4], 5)
    for slot in (0, 1, 2, 4):
        load.end(slot, 20 + slot)
    assert load.loop.collect().finished and len(load.sender.sends) == 5
