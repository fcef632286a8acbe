import asyncio
import contextlib
import time

import pytest

from loadgen.wire.grpc import Channel
from loadgen.wire.link import DialError
from tests.wire import frames as f
from tests.wire.peer import GrpcPeer, Owner, echo, ended, hold, on_uvloop, serving, until


@contextlib.asynccontextmanager
async def channel_to(script, greeting=None, connections=1):
    peers = []
    async with serving(lambda: GrpcPeer(peers, script, greeting or f.settings())) as (pool, server):
        channel = Channel(pool, f.REQUEST, connections)
        channel.server = server
        yield channel, peers


async def received(peers, count):
    await until(lambda: sum(len(peer.requests) for peer in peers) == count)
    return [len(peer.requests) for peer in peers]


@pytest.mark.parametrize("reserved", [True, False])
@on_uvloop
async def test_calls_in_flight_are_spread_evenly(reserved):
    async with channel_to(hold, connections=4) as (channel, peers):
        if reserved:
            await channel.reserve(1)
            assert len(peers) == 4
        for _ in range(12):
            Owner(channel)
        assert await received(peers, 12) == [3, 3, 3, 3]


@on_uvloop
async def test_calls_made_one_at_a_time_take_turns_on_the_connections():
    async with channel_to(echo, connections=3) as (channel, peers):
        await channel.reserve(1)
        for _ in range(9):
            assert await ended(Owner(channel)) == [[None]]
        assert await received(peers, 9) == [3, 3, 3]


@on_uvloop
async def test_a_recycled_connection_is_replaced_while_the_others_carry_on():
    async with channel_to(echo, connections=2) as (channel, peers):
        await channel.reserve(1)
        peers[0].write(f.goaway(0))
        await until(lambda: peers[0].closed)
        assert Owner(channel).link is not None
        while len(peers) < 3 or not peers[2].requests:
            assert await ended(Owner(channel)) == [[None]]
        assert len(peers) == 3


@on_uvloop
async def test_long_lived_calls_move_to_the_replacement_of_their_connection():
    async with channel_to(hold, connections=2) as (channel, peers):
        await channel.reserve(6)
        calls = [Owner(channel, end=False) for _ in range(6)]
        await received(peers, 6)
        for call in calls:
            call.then = lambda call=call: len(call.statuses) == 1 and len(peers) == 2 and call.go(end=False)
        peers[0].write(f.goaway(5) + f.reply(1) + f.reply(3) + f.reply(5))
        assert await received(peers, 9) == [3, 3, 3]


@on_uvloop
async def test_calls_use_the_connections_that_are_left_when_a_replacement_cannot_be_dialled():
    async with channel_to(echo, connections=2) as (channel, peers):
        await channel.reserve(1)
        channel.server.close()
        peers[0].write(f.goaway(0))
        await until(lambda: peers[0].closed)
        assert await ended(Owner(channel), Owner(channel, end=False)) == [[None], [None]]


@pytest.mark.parametrize("reserved", [True, False])
@on_uvloop
async def test_another_connection_opens_at_the_peers_stream_limit(reserved):
    async with channel_to(hold, f.settings({f.STREAM_LIMIT: 2})) as (channel, peers):
        if reserved:
            await channel.reserve(5)
            assert len(peers) == 3
        for _ in range(5):
            Owner(channel)
        assert await received(peers, 5) == [2, 2, 1]


@on_uvloop
async def test_after_goaway_only_unprocessed_calls_are_sent_again():
    async with channel_to(hold) as (channel, peers):
        calls = [Owner(channel, body) for body in (b"answered", b"dropped", b"unprocessed")]
        await received(peers, 3)
        peers[0].write(f.goaway(f.LARGEST) + f.goaway(3) + f.reply(1))
        peers[0].transport.close()
        await received(peers, 4)
        peers[1].write(f.reply(1))
        assert [[status and status.cause for status in each] for each in await ended(*calls)] == [
            [None],
            ["connection"],
            [None],
        ]
        assert peers[1].requests == [b"unprocessed"]


@on_uvloop
async def test_every_call_gets_its_turn_with_a_peer_that_takes_one_for_each_connection():
    def take_one(peer, stream_id, body):
        if stream_id == 1:
            peer.write(f.goaway(1) + f.reply(1, body))

    async with channel_to(take_one) as (channel, peers):
        calls = [Owner(channel, b"%d" % number) for number in range(20)]
        assert await ended(*calls) == [[None]] * 20
        assert [call.messages for call in calls] == [[b"%d" % number] for number in range(20)]
        assert len(peers) == 20


@pytest.mark.parametrize("code", [7, 2], ids=["REFUSED_STREAM", "INTERNAL_ERROR"])
@on_uvloop
async def test_a_reset_call_fails_and_is_not_sent_again(code):
    async with channel_to(lambda peer, stream_id, _: peer.write(f.reset(stream_id, code))) as (channel, peers):
        [[status]] = await ended(Owner(channel))
        assert (status.cause, len(peers[0].requests)) == ("connection", 1)


@on_uvloop
async def test_an_unprocessed_call_that_has_sent_a_second_message_is_not_sent_again():
    async with channel_to(hold) as (channel, peers):
        await channel.reserve(1)
        call = Owner(channel, end=False)
        call.send([f.message(b"")], 5)
        peers[0].write(f.goaway(0))
        [[status]] = await ended(call)
        assert (status.message, len(peers)) == ("the server is closing the connection", 1)


@on_uvloop
async def test_a_peer_that_always_goes_away_gets_a_few_tries_with_pauses(monkeypatch):
    monkeypatch.setattr("loadgen.wire.grpc._RETRY_PAUSES_S", (0, 0.01, 0.03))
    async with channel_to(lambda peer, *_: peer.write(f.goaway(0))) as (channel, peers):
        started, call = time.monotonic(), Owner(channel)
        [[status]] = await ended(call)
        assert (status.cause, sum(len(peer.requests) for peer in peers)) == ("connection", 4)
        assert time.monotonic() - started > 0.035
        call.statuses.clear(), call.go()
        await ended(call)
        assert sum(len(peer.requests) for peer in peers) == 8


@on_uvloop
async def test_a_call_cancelled_between_tries_is_not_sent_again(monkeypatch):
    monkeypatch.setattr("loadgen.wire.grpc._RETRY_PAUSES_S", (0.02,))
    async with channel_to(hold) as (channel, peers):
        call = Owner(channel)
        await received(peers, 1)
        abort = call.on_abort
        call.on_abort = lambda *args: (abort(*args), call.cancel())
        peers[0].write(f.goaway(0))
        await until(lambda: peers[0].closed)
        await asyncio.sleep(0.05)
        assert (call.statuses, len(peers)) == ([], 1)


@pytest.mark.parametrize("greeting", [f.settings({f.STREAM_LIMIT: 0}), f.settings() + f.goaway(0), b"HTTP/1.1 400 "])
@on_uvloop
async def test_a_closed_loop_does_not_spin_on_a_peer_that_takes_no_calls(greeting):
    async with channel_to(hold, greeting) as (channel, peers):
        with pytest.raises(DialError):
            await channel.reserve(1)
        started, call = time.monotonic(), Owner(channel)
        call.then = call.go
        await until(lambda: len(call.statuses) >= 2)
        call.cancel()
        assert time.monotonic() - started > 0.09
        assert len(peers) <= 4


@pytest.mark.parametrize(("how", "cause"), [("close", "connection"), ("abort", "connection"), ("junk", "bad_reply")])
@on_uvloop
async def test_a_lost_connection_fails_each_open_call_once(how, cause):
    async with channel_to(hold) as (channel, peers):
        calls = [Owner(channel), Owner(channel, end=False), Owner(channel, bytes(200_000))]
        await received(peers, 2)
        peers[0].write(b"\xff" * 9) if how == "junk" else getattr(peers[0].transport, how)()
        await ended(*calls)
        await until(lambda: peers[0].closed)
        await asyncio.sleep(0.005)
        assert [[status.cause for status in call.statuses] for call in calls] == [[cause]] * 3
        assert (len(peers), channel.pool.links) == (1, set())


@on_uvloop
async def test_a_call_cancelled_while_it_waits_for_a_connection_is_never_sent():
    async with channel_to(echo) as (channel, peers):
        cancelled, other = Owner(channel, b"cancelled"), Owner(channel, b"other")
        cancelled.cancel()
        await ended(other)
        assert (cancelled.statuses, peers[0].requests) == ([], [b"other"])


@on_uvloop
async def test_a_waiting_call_cancelled_from_the_failure_of_another_hears_nothing():
    async with channel_to(echo) as (channel, _):
        channel.server.close()
        first, cancelled, last = Owner(channel), Owner(channel), Owner(channel)
        first.then = cancelled.cancel
        await ended(first, last)
        assert cancelled.statuses == []
        assert last.statuses[0].message.endswith("connection refused")


@on_uvloop
async def test_a_call_cancelled_from_its_own_message_hears_no_more():
    async with channel_to(hold) as (channel, peers):
        call = Owner(channel)
        call.on_message = lambda message, _: (call.messages.append(message), call.cancel())
        await received(peers, 1)
        peers[0].write(f.headers(1, f.HEAD) + f.frame(f.DATA, f.END_STREAM, 1, f.message(b"a") + f.message(b"b")))
        await until(lambda: peers[0].cancelled)
        assert (call.messages, call.statuses) == ([b"a"], [])


@on_uvloop
async def test_a_call_finished_while_it_waits_for_a_connection_is_sent_finished():
    async with channel_to(hold) as (channel, peers):
        Owner(channel, end=False).finish()
        await received(peers, 1)
        assert peers[0].finished == [1]


@on_uvloop
async def test_a_long_lived_call_sees_its_connection_drain_and_starts_anew():
    def answer(peer, stream_id, body):
        head = f.headers(stream_id, f.HEAD) if len(peer.requests) == 1 else b""
        farewell = f.goaway(stream_id) if body == b"second" else b""
        peer.write(head + farewell + f.frame(f.DATA, 0, stream_id, f.message(body)))

    async with channel_to(answer) as (channel, peers):
        call = Owner(channel, b"first", end=False)
        await until(lambda: call.messages)
        assert not call.link.framing.draining
        call.send([f.message(b"second")], 11), channel.pool.flush()
        await until(lambda: len(call.messages) == 2)
        assert call.link.framing.draining
        call.then = lambda: len(peers) == 1 and call.go(b"third", end=False)
        call.finish(), channel.pool.flush()
        await until(lambda: peers[0].finished)
        peers[0].write(f.headers(1, f.OK, end=True))
        await until(lambda: len(call.messages) == 3 and peers[0].closed)
        assert (call.messages, call.statuses) == ([b"first", b"second", b"third"], [None])
        assert (peers[1].requests, peers[1].finished) == ([b"third"], [])


@on_uvloop
async def test_waiting_for_the_peers_window_is_send_time_and_idling_is_not():
    async with channel_to(hold, f.settings({f.WINDOW: 10})) as (channel, peers):
        call, pool = Owner(channel, b"fills", end=False), channel.pool
        await received(peers, 1)
        await asyncio.sleep(0.1)
        started_ns, pool.send_ns = time.monotonic_ns(), 0
        call.send([f.message(b"")], 5), pool.flush()
        await asyncio.sleep(0.03)
        peers[0].write(f.widen(1, 5))
        await received(peers, 2)
        assert 25e6 < pool.send_ns < time.monotonic_ns() - started_ns
