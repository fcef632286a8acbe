"""Who gets a slot and a slice, and what becomes of them after a timeout or an interrupt."""

import asyncio
import signal
import sys
import threading
from contextlib import ExitStack
from itertools import count

import pytest

from loadgen import Client, LoadgenError
from tests.client.helpers import (
    KINDS,
    MEMORIES,
    PROTOCOLS,
    WAYS,
    calling,
    connect,
    eventually,
    four,
    frozen,
    names,
)
from tests.proxy import http_proxy, page


@PROTOCOLS
@WAYS
def test_a_refusal_has_the_servers_words_and_costs_no_slice(triton, protocol, way):
    seen = []
    with calling(way) as infer, connect(triton, "refusing", protocol, shared_memory="system") as client:
        for _ in range(2):
            with pytest.raises(LoadgenError, match="planned refusal"):
                infer(client, four(1))
            seen.append(names(triton))
    assert seen[0] == seen[1]


def test_a_slice_whose_request_a_proxy_gave_up_is_never_used_again(triton):
    answers = [None, page(504, "Gateway Timeout"), None]

    def rule(request):
        return answers.pop(0) if request.path.endswith("/infer") else None

    with http_proxy(triton.http, rule) as address, Client("paced", url=address, shared_memory="system") as client:
        with client.borrow() as loan:
            loan.inputs["IN"][...] = 1
            old = loan.infer()["OUT"]
        with pytest.raises(LoadgenError, match="504"):
            client.infer(four(2))
        assert (client.infer(four(3))["OUT"].tolist(), old.tolist()) == ([3] * 4, [1] * 4)


def test_waiting_for_a_turn_counts_towards_the_timeout(triton):
    with connect(triton, "paced", shared_memory="system", max_in_flight=1) as client:
        with client.borrow(), pytest.raises(TimeoutError, match="max_in_flight"):
            client.infer(four(1), timeout=0.02)
        assert client.infer(four(2))["OUT"].tolist() == [2] * 4


def test_tasks_take_turns_at_the_slices(triton):
    async def one(client, number):
        async with client.borrow() as loan:
            loan.inputs["IN"][...] = number
            return (await loan.infer_async())["OUT"].tolist()

    async def main():
        async with connect(triton, "quick", shared_memory="system", max_in_flight=2) as client:
            return await asyncio.gather(*(one(client, number) for number in range(10)))

    assert asyncio.run(main()) == [[[number] * 4] for number in range(10)]


@pytest.mark.parametrize("ending", ["blocking timeout", "task timeout", "task cancelled"])
def test_an_abandoned_slice_is_lent_again_only_once_the_server_has_written_it(server, ending):
    async def in_a_task():
        await client.infer_async(four(0))
        with frozen(server), pytest.raises(TimeoutError):
            own, outer = (0.05, 60) if ending == "task timeout" else (60, 0.05)
            await asyncio.wait_for(client.infer_async(four(5), timeout=own), outer)
        async with client.borrow():
            return output.tolist(), names(server)

    def blocking():
        with frozen(server), pytest.raises(TimeoutError):
            client.infer(four(5), timeout=0.05)
        with client.borrow():
            return output.tolist(), names(server)

    with connect(server, "parallel", shared_memory="system", max_in_flight=1) as client:
        with client.borrow() as first:
            output = first.infer()["OUT"]  # Kept past its block, to watch the slice.
        registered = names(server)
        assert (blocking() if "blocking" in ending else asyncio.run(in_a_task())) == ([5] * 4, registered)


@KINDS
def test_an_interrupt_frees_the_slot_while_the_server_is_still_at_work(triton, kind):
    """The proxy holds the second request back until the third has been answered."""
    turns, caller, released = count(), threading.get_ident(), threading.Event()

    def hold(request):
        if request.path.endswith("/infer") and next(turns) == 1:
            signal.pthread_kill(caller, signal.SIGUSR1)
            assert released.wait(60)

    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
        address = stack.enter_context(http_proxy(triton.http, hold))
        client = stack.enter_context(Client("paced", url=address, shared_memory=kind, max_in_flight=1, timeout=20))
        with client.borrow() as loan:
            first_slice = loan.infer()["OUT"]  # Kept past its block, to watch the slice.
        with pytest.raises(KeyboardInterrupt):
            client.infer(four(2))
        with client.borrow() as loan:
            second_slice = loan.infer()["OUT"]
        assert client.infer(four(3))["OUT"].tolist() == [3] * 4
        released.set()
        eventually(lambda: first_slice.tolist() == [2] * 4)
        assert second_slice.tolist() == [3] * 4


def interrupted_at(point, call):
    """Raises KeyboardInterrupt at one of the points where Python handles a signal: as a function of loadgen's starts,
    or as a built-in returns to one. Says whether `call` had that many points."""
    points = count()

    def profile(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("loadgen.")
        generator = frame.f_code.co_name == "<genexpr>"  # An exception would be lost while one is finalized.
        if ours and not generator and event in ("call", "c_return") and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@PROTOCOLS
@pytest.mark.parametrize("lent", [False, True])
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::ResourceWarning")
def test_an_interrupt_at_any_point_leaves_the_next_request_its_slot_and_its_own_answer(triton, protocol, lent):
    def infer(value):
        if not lent:
            return client.infer({"IN": four(value)["IN"][None]})
        loan.inputs["IN"][...] = value
        return loan.infer()

    with ExitStack() as stack:
        client = stack.enter_context(
            connect(triton, "quick", protocol, shared_memory="system", max_in_flight=1, timeout=20)
        )
        loan = stack.enter_context(client.borrow()) if lent else None
        for point in count():
            assert infer(point)["OUT"].tolist() == [[point] * 4]
            if not interrupted_at(point, lambda: infer(-1)):
                break
    assert point > 40


@MEMORIES
@pytest.mark.parametrize("tasks", [2, 5], ids=["holding", "holding and waiting"])
def test_a_blocking_call_passes_the_tasks_that_it_holds_up(triton, memory, tasks):
    async def main():
        async with connect(triton, "paced", shared_memory=memory, max_in_flight=2, timeout=20) as client:
            others = [asyncio.create_task(client.infer_async(four(number))) for number in range(tasks)]
            await asyncio.sleep(0)
            blocking = client.infer(four(tasks))
            return [outputs["OUT"][0] for outputs in (*await asyncio.gather(*others), blocking)]

    assert asyncio.run(main()) == list(range(tasks + 1))


def test_the_limit_holds_again_after_a_blocking_call_has_passed_it(triton):
    async def main():
        async with connect(triton, "paced", shared_memory="system", max_in_flight=1) as client, client.borrow():
            assert client.infer(four(1))["OUT"].tolist() == [1] * 4
            with pytest.raises(TimeoutError, match="max_in_flight"):
                await client.infer_async(four(2), timeout=0.02)
            with pytest.raises(TimeoutError, match="max_in_flight"):
                await asyncio.to_thread(client.infer, four(3), timeout=0.02)

    asyncio.run(main())
