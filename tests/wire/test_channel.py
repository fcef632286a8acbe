import contextlib

import pytest

from loadgen.wire.channel import Call, Channel
from tests.wire import frames as f
from tests.wire.peer import GrpcPeer, echo, hold, on_uvloop, serving, until


class Owner(Call):
    def __init__(self, channel, body=b"request", end=True):
        super().__init__(channel)
        self.keep, self.messages, self.statuses, self.then = True, [], [], lambda: None
        self.go(body, end)

    def go(self, body=b"request", end=True):
        self.start([f.message(body)], 5 + len(body), end)
        self.wire.flush()

    def on_message(self, message, at_ns):
        self.messages.append(message)

    def on_status(self, failure, at_ns):
        self.link = None
        self.statuses.append(failure)
        self.then()


@contextlib.asynccontextmanager
async def channel_to(script, greeting=None, connections=1):
    peers = []
    async with serving(lambda: GrpcPeer(peers, script, greeting or f.settings())) as (wire, server):
        channel = Channel(wire, f.REQUEST, connections)
        channel.server = server
        yield channel, peers


async def ended(*calls):
    await until(lambda: all(call.statuses for call in calls))
    return [call.statuses for call in calls]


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
