"""A worker's share of a load, with senders that the test answers."""

import asyncio
import re
from functools import partial
from types import SimpleNamespace

import pytest

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature
from loadgen.inputs.workload import Request
from loadgen.load import worker
from loadgen.load.worker import LoadSpec, Worker, WorkerConfig, WorkerHost
from loadgen.plan import Connection, Endpoint, Plan
from loadgen.targets.base import Job
from tests.load.scripted import ScriptedSender


@pytest.fixture
def senders(monkeypatch):
    """Those that the workers have made, in order."""
    made = []

    def make_sender(job):
        made.append(ScriptedSender())
        made[-1].port = job.endpoint.port
        return made[-1]

    monkeypatch.setattr(worker, "make_sender", make_sender)
    monkeypatch.setattr(worker, "gc", SimpleNamespace(collect=int, freeze=int))
    return made


def config(number=0, workers=1, endpoints=1):
    plan = Plan("m", connection=Connection(endpoints=tuple(Endpoint("127.0.0.1", port) for port in range(endpoints))))
    job = Job(plan, plan.connection.endpoints[0], (Request(()),) * 1000, (), worker=number, workers=workers)
    return WorkerConfig(job, Signature("m", (), (), None), (range(1000),), range(1, 100))


def hold(senders, spec, workers, rounds, endpoints=1):
    """Answers whatever is in flight, so many times over. Returns each worker's last samples."""

    async def run():
        team, answered = [Worker() for _ in range(workers)], {}
        for number, each in enumerate(team):
            await each.open(config(number, workers, endpoints))
            await each.prepare(spec)
            await each.start(None)
        for _ in range(rounds):
            for sender, sends in [(each, each.sends[answered.get(each, 0) :]) for each in senders]:
                answered[sender] = answered.get(sender, 0) + len(sends)
                for slot, _ in sends:
                    sender.sink.done(slot, 1, None)
        last = [await each.end() for each in team]
        for each in team:
            await each.close()
        return last

    return asyncio.run(run())


def sent(senders):
    return sorted(request for sender in senders for _, request in sender.sends)


@pytest.mark.parametrize(("slots", "workers"), [(1, 1), (6, 3), (2, 3)])
def test_the_workers_hold_the_concurrency_between_them_and_send_each_step_in_turn(senders, slots, workers):
    last = hold(senders, LoadSpec(slots, first_request=5), workers, rounds=3)
    assert sum(len(samples.pending_starts) for samples in last) == slots
    assert sent(senders) == list(range(5, 5 + 4 * slots))


@pytest.mark.parametrize(("slots", "workers", "count"), [(7, 3, 500), (7, 3, 4), (2, 3, 9), (4, 1, 10)])
def test_with_no_shared_counter_a_count_is_still_exact_and_every_slot_ends_in_the_same_round(
    senders, slots, workers, count
):
    last = hold(senders, LoadSpec(slots, count=count), workers, rounds=-(-count // slots))
    assert sent(senders) == list(range(count)) and all(samples.finished for samples in last)


@pytest.mark.parametrize(("slots", "requests"), [(2, [(0, 6), (1, 6)]), (1, [(0, 3), (1, 0), (1, 3)])])
def test_a_worker_keeps_to_its_endpoint_unless_one_would_go_unused(senders, slots, requests):
    hold(senders, LoadSpec(slots), workers=2, rounds=5, endpoints=2)
    assert sorted((sender.port, len(sender.sends)) for sender in senders) == requests
    assert all(sender.closed for sender in senders)


def test_a_level_that_never_started_sends_nothing_and_has_no_samples(senders):
    async def run():
        each = Worker()
        await each.open(config())
        await each.prepare(LoadSpec(4))
        await each.stop()
        return await each.end(), await each.end()

    assert (asyncio.run(run()), sent(senders)) == ((None, None), [])


async def answer(each, value=None, error=None):
    if error:
        raise error
    return value


@pytest.mark.parametrize(
    ("error", "words"),
    [(LoadgenError("the disk is full"), "^the disk is full$"), (KeyError(7), r"KeyError\(7\) in answer")],
)
def test_an_exception_in_a_call_comes_back_as_a_fault_and_the_next_call_works(error, words):
    async def run():
        host = WorkerHost()
        return await host.call(partial(answer, error=error)), await host.call(partial(answer, value=1))

    first, second = asyncio.run(run())
    assert re.search(words, first.fault) and (second.value, second.fault) == (1, None)


def test_an_exception_in_a_callback_comes_back_with_the_next_answer():
    async def run():
        host = WorkerHost()
        asyncio.get_running_loop().call_soon(divmod, 1, 0)
        await asyncio.sleep(0)
        return await host.call(partial(answer, value=1))

    found = asyncio.run(run())
    assert found.value == 1 and "ZeroDivisionError" in found.fault
