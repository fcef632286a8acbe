import asyncio

from loadgen.errors import Failure
from loadgen.load.routing import RoundRobinSender
from loadgen.targets.base import SequenceStep
from tests.load.scripted import ScriptedSender


def requests(senders):
    return [[request for _, request in sender.sends] for sender in senders]


def test_requests_take_turns_from_the_workers_own_endpoint_and_each_leaves_at_once():
    senders = [ScriptedSender() for _ in range(3)]
    router = RoundRobinSender(senders, first=1, slots=1)
    router.reading = True
    for request in range(7):
        router.send(0, request, None)
    assert requests(senders) == [[2, 5], [0, 3, 6], [1, 4]]
    assert all(sender.reading and not sender.unflushed for sender in senders)
    assert router.tallies() == {"sent_bytes": 70}


def test_a_sequence_stays_where_it_started():
    senders = [ScriptedSender(), ScriptedSender()]
    router = RoundRobinSender(senders, first=0, slots=1)
    for request in range(9):
        router.send(0, request, SequenceStep(request // 3, request % 3 == 0, request % 3 == 2))
    assert requests(senders) == [[0, 1, 2, 6, 7, 8], [3, 4, 5]]


def test_a_request_is_cancelled_where_it_was_sent():
    senders = [ScriptedSender() for _ in range(3)]
    router = RoundRobinSender(senders, first=0, slots=2)
    for slot in (0, 1, 0):
        router.send(slot, 0, None)
    router.cancel(0)
    assert (router.routes, [sender.cancelled for sender in senders]) == ([2, 1], [[], [], [0]])


def test_one_endpoint_that_cannot_be_reached_fails_the_opening():
    failure = Failure("connection", "refused")
    router = RoundRobinSender([ScriptedSender(), ScriptedSender(failure)], first=0, slots=1)
    assert asyncio.run(router.open(1, 1, None)) is failure
