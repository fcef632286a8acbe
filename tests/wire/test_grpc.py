"""Against grpcio's server, which has the same core as Triton's."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from loadgen.errors import Failure
from loadgen.wire.grpc import Channel
from loadgen.wire.link import Address, LinkPool
from tests.wire import frames as f
from tests.wire.peer import Owner, ended, on_uvloop, until


def echo(requests, context):
    for request in requests:
        if request == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, "no 100% café\nhere")
        yield request


@contextlib.contextmanager
def channel_to_grpcio(compression=None, **options):
    handlers = grpc.method_handlers_generic_handler("a.B", {"C": grpc.stream_stream_rpc_method_handler(echo)})
    options = [(f"grpc.{name}", value) for name, value in options.items()]
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [handlers], options=options, compression=compression)
        pool = LinkPool(Address("127.0.0.1", server.add_insecure_port("127.0.0.1:0")), 10)
        server.start()
        try:
            yield Channel(pool, f.REQUEST)
        finally:
            pool.close()
            server.stop(0).wait()


@on_uvloop
async def test_messages_of_every_size_come_back_past_the_stream_limit():
    bodies = [random.Random(size).randbytes(size) for size in (0, 1, 16_379, 16_380, 70_000, 3_000_000) * 3]
    with channel_to_grpcio(max_concurrent_streams=4) as channel:
        calls = [Owner(channel, body) for body in bodies]
        assert await ended(*calls) == [[None]] * len(bodies)
        assert [call.messages for call in calls] == [[body] for body in bodies]


@on_uvloop
async def test_an_error_gives_the_servers_words():
    with channel_to_grpcio() as channel:
        assert await ended(Owner(channel, b"fail")) == [[Failure("grpc_not_found", "no 100% café\nhere")]]


@on_uvloop
async def test_a_closed_loop_loses_nothing_while_connections_are_recycled():
    with channel_to_grpcio(max_connection_age_ms=30) as channel:
        calls, links = [Owner(channel) for _ in range(4)], set()
        for call in calls:
            call.then = lambda call=call: (links.update(channel.pool.links), len(links) < 5 and call.go())
        await until(lambda: len(links) >= 5 and not channel.waiting and not any(call.link for call in calls))
        for call in calls:
            assert set(call.statuses) == {None}
            assert call.messages == [b"request"] * len(call.statuses)


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
@on_uvloop
async def test_compressed_replies_are_inflated(compression):
    bodies = [random.Random(size).randbytes(size).hex().encode() for size in (0, 500, 40_000, 1_000_000)]
    with channel_to_grpcio(compression) as channel:
        calls = [Owner(channel, body) for body in bodies]
        assert await ended(*calls) == [[None]] * len(bodies)
        assert [call.messages for call in calls] == [[body] for body in bodies]
        assert channel.pool.received_bytes < 0.7 * sum(map(len, bodies))
