"""A pool of scripted workers, under a virtual clock."""

import asyncio
from array import array
from contextlib import closing

import pytest

from loadgen.errors import LoadgenError
from loadgen.inputs.signature import Signature
from loadgen.load.clock import Clock
from loadgen.load.pool import WorkerLostError, WorkerPool
from loadgen.load.samples import Samples
from loadgen.load.worker import Answer, LoadSpec, WorkerConfig
from loadgen.plan import Connection, Endpoint, Load, Plan
from loadgen.targets.base import Job
from tests.simulation.harness import START_NS, VirtualLoop, stopped


class Handle:
    """Each of its samples has one success and one request in flight."""

    def __init__(self, number):
        self.name, self.state, self.calls, self.ends = f"worker {number}", "well", {}, []

    async def call(self, call):
        name = getattr(call, "func", call).__name__
        self.calls[name] = getattr(call, "keywords", {})
        await asyncio.sleep(10**4 if self.state == "stopped" else self.calls[name].get("wait_s", 0))
        if self.state == "dead":
            raise WorkerLostError(f"{self.name} died")
        samples = Samples(times=array("q", [1, 2]), pending_starts=array("q", [2]))
        return Answer(samples if name in ("collect", "end") else None, "a fault" if self.state == "faulty" else None)

    async def end(self, closed):
        self.ends.append(closed)


class Rig:
    """A launcher, and the pool that it serves."""

    def __init__(self, events, workers=None, endpoints=1, cores=8, same_machine=True):
        connection = Connection(endpoints=tuple(Endpoint("127.0.0.1", port) for port in range(endpoints)), timeout_s=20)
        plan = Plan("m", connection=connection, load=Load(workers=workers))
        self.same_machine, self._cores, self.handles, self.run = same_machine, cores, [], events.run_until_complete
        self.config = WorkerConfig(Job(plan, Endpoint(), (), ()), Signature("m", (), (), None), (), range(0))
        self.pool = WorkerPool(plan, self, Clock(lambda: events.now_ns))
        self.run(self.pool.launch())
        self.run(self.pool.open(self.config, None))
        self.run(self.pool.prepare(LoadSpec(8)))

    async def room(self):
        return range(1, self._cores + 1)

    async def launch(self, count, counter):
        self.handles += [Handle(len(self.handles) + number) for number in range(count)]
        return self.handles[-count:]

    async def close(self):
        pass

    @property
    def now_s(self):
        return (self.pool.clock.now_ns() - START_NS) / 1e9


@pytest.fixture
def rig():
    made = []

    def make(delay=None, **options):
        events = VirtualLoop(delay)
        made.append((events, Rig(events, **options)))
        return made[-1][1]

    yield make
    for events, each in made:
        with closing(events):
            each.run(each.pool.close())


@pytest.mark.parametrize(("workers", "endpoints", "size"), [(None, 1, 1), (None, 3, 3), (3, 2, 4), (12, 1, 12)])
def test_every_endpoint_has_as_many_workers_as_every_other(rig, workers, endpoints, size):
    jobs = [handle.calls["open"]["config"].job for handle in rig(workers=workers, endpoints=endpoints).handles]
    expected = [(number, size, number % endpoints) for number in range(size)]
    assert [(job.worker, job.workers, job.endpoint.port) for job in jobs] == expected


@pytest.mark.parametrize(
    ("options", "slots", "sizes"),
    [
        ({"cores": 6}, 99, [1, 2, 4, 6]),
        ({"cores": 7, "endpoints": 2}, 99, [2, 4, 6]),
        ({}, 2, [1, 2]),
        ({"workers": 2}, 99, [2]),
    ],
)
def test_a_pool_doubles_up_to_the_cores_or_the_slots_unless_its_size_was_set(rig, options, slots, sizes):
    team = rig(**options)
    seen = [team.pool.size]
    while team.pool.can_grow(slots):
        team.run(team.pool.grow())
        seen.append(team.pool.size)
    assert seen == sizes and {handle.calls["open"]["config"].job.workers for handle in team.handles} == {sizes[-1]}


@pytest.mark.parametrize("same_machine", [True, False])
def test_only_workers_on_this_machine_share_its_clock_and_a_counter(rig, same_machine):
    team = rig(workers=2, same_machine=same_machine)
    zero_ns = team.run(team.pool.start())
    for handle in team.handles:
        assert handle.calls["start"] == {"zero_ns": zero_ns if same_machine else None}
        assert (handle.calls["open"]["config"].counter is not None) == same_machine


@pytest.mark.parametrize(
    ("state", "fault", "after_s"),
    [("dead", "worker 1 died", 1), ("stopped", "worker 1 was lost: it has not answered for 21 s", 21)],
)
def test_a_lost_worker_is_ended_and_its_requests_stay_in_flight_while_the_others_go_on(rig, state, fault, after_s):
    team = rig(workers=2)
    team.run(team.pool.collect(0))
    team.handles[1].state = state
    sound, lost = team.run(team.pool.collect(1))
    assert (team.pool.fault, team.handles[1].ends) == (fault, [False])
    assert (len(sound.times), len(lost.times), len(lost.pending_starts), lost.finished) == (2, 0, 1, True)
    team.run(team.pool.end())
    team.run(team.pool.close())
    assert team.now_s == pytest.approx(after_s, abs=0.01) and "end" not in team.handles[1].calls
    assert team.handles[0].ends == [True] and not any(team.handles[1].ends)


def test_a_worker_with_a_fault_keeps_its_samples_and_cannot_be_opened(rig):
    team = rig()
    team.handles[0].state = "faulty"
    (samples,) = team.run(team.pool.collect(0))
    assert (team.pool.fault, len(samples.times), team.handles[0].ends) == ("a fault", 2, [])
    with pytest.raises(LoadgenError, match="a fault"):
        team.run(team.pool.open(team.config, None))


def test_an_interruption_shortens_the_deadline_of_a_call_under_way(rig):
    team = rig()
    team.handles[0].state = "stopped"

    async def interrupted():
        asyncio.get_running_loop().call_later(2, team.pool.hurry)
        await team.pool.collect(0)

    team.run(interrupted())
    assert team.now_s == pytest.approx(5, abs=0.01) and "was lost" in team.pool.fault


def test_time_in_which_the_parent_was_stopped_too_does_not_count_against_a_worker(rig):
    team = rig(stopped(0.1, 100))

    async def resumed_later(call):
        await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        return Answer(None, None)

    team.handles[0].call = resumed_later
    team.run(team.pool.stop())
    assert team.now_s > 100 and team.pool.fault is None


def test_closing_kills_only_the_worker_that_does_not_answer(rig):
    team = rig(workers=2)
    team.handles[0].state = "stopped"
    team.run(team.pool.close())
    assert team.now_s == pytest.approx(5, abs=0.01)
    assert not any(team.handles[0].ends) and team.handles[1].ends == [True]
