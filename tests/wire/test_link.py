import asyncio
import os
import random
import socket
import ssl
import struct
import subprocess
import time
from time import monotonic_ns

import pytest

from loadgen.wire.http1 import Http1
from loadgen.wire.http2 import Http2
from loadgen.wire.link import Address, DialError, LinkPool
from tests.wire import frames as f
from tests.wire.peer import on_uvloop, serving, until

LARGE = random.Random(0).randbytes(1 << 20) * 16  # More than the kernel's buffers hold.


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "cert", folder / "key")
    return server, ssl.create_default_context(cafile=folder / "cert")


@pytest.fixture(params=["plain", "tls"])
def tls(request, contexts):
    return contexts if request.param == "tls" else (None, None)


class Peer(asyncio.Protocol):
    def __init__(self):
        self.transport, self.received = None, bytearray()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data


async def connect(pool, peer, by_arrival=False):
    listener = f.Listener()
    link = await pool.dial(Http1(listener), by_arrival)
    await until(lambda: peer.transport)
    return link, listener.heard


def ask(link, data):
    link.framing.request([data], len(data), True)
    link.flush()


@on_uvloop
async def test_large_bodies_arrive_whole_and_the_loop_turns_meanwhile(tls):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer)
        ask(link, LARGE)
        assert link.framing._unsent.size >= len(LARGE) - (128 << 10 if tls[0] else 2 << 20)
        await until(lambda: len(peer.received) == len(LARGE))
        peer.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(LARGE), peer.received))
        await until(lambda: heard)
        assert heard == [(200, LARGE)]


@on_uvloop
async def test_send_time_runs_while_the_peer_does_not_read_and_stops_at_the_last_byte(tls):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer)
        peer.transport.pause_reading()
        started_ns = monotonic_ns()
        ask(link, LARGE)
        asked_ns = monotonic_ns()
        await asyncio.sleep(0.15)
        assert link.framing._unsent.size > len(LARGE) // 4  # It was not all copied into the transport.
        stalled_ns = monotonic_ns() - asked_ns
        peer.transport.resume_reading()
        await until(lambda: len(peer.received) == len(LARGE))
        assert stalled_ns * 0.8 < pool.send_ns < monotonic_ns() - started_ns

        peer.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        await until(lambda: heard)
        started_ns, pool.send_ns = monotonic_ns(), 0
        ask(link, b"small")
        assert 0 < pool.send_ns < monotonic_ns() - started_ns


@on_uvloop
async def test_a_request_that_is_written_at_once_is_counted_and_answered(tls):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer)
        started_ns = monotonic_ns()
        assert link.write_request(b"small")
        link.framing.await_reply()
        assert 0 < pool.send_ns < monotonic_ns() - started_ns
        await until(lambda: peer.received)
        peer.transport.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok")
        await until(lambda: heard)
        assert (peer.received, pool.sent_bytes, heard) == (b"small", 5, [(200, b"")])
        assert not link.write_request(b"late")


@on_uvloop
async def test_a_refusal_is_heard_while_the_request_is_stuck(tls):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer)
        peer.transport.pause_reading()
        ask(link, LARGE)
        peer.transport.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 2\r\n\r\nno")
        await until(lambda: not pool.links)
        await asyncio.sleep(0.005)
        assert heard == [(413, b"no")]


@on_uvloop
async def test_a_peer_that_closes_its_side_and_reads_no_more_fails_the_request():
    peer = Peer()
    async with serving(lambda: peer) as (pool, _):
        link, heard = await connect(pool, peer)
        peer.transport.pause_reading()
        ask(link, LARGE)
        await asyncio.sleep(0.02)
        peer.transport.write_eof()
        await until(lambda: heard)
        assert [failure.cause for failure in heard] == ["connection"]


@pytest.mark.parametrize("read_first", [True, False])
@on_uvloop
async def test_a_link_knows_whether_the_peer_closed_before_the_request_reached_it(tls, read_first):
    peer, request = Peer(), bytes(200)
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer)
        if read_first:
            ask(link, request)
            await until(lambda: peer.received)
        with socket.fromfd(peer.transport.get_extra_info("socket").fileno(), socket.AF_INET, socket.SOCK_STREAM) as raw:
            peer.transport.close()  # Under TLS this writes close_notify, without which a close is a loss.
            raw.shutdown(socket.SHUT_RDWR)
        if not read_first:
            ask(link, request)
        await until(lambda: heard)
        assert (link.peer_closed, link.undelivered) == (True, not read_first)


@pytest.mark.parametrize("clock_step_s", [0, 3600, -3600])
@on_uvloop
async def test_a_piece_that_waits_to_be_read_is_timed_by_its_arrival(clock_step_s, monkeypatch):
    """If the wall clock was set meanwhile, it has the time of its read."""
    monkeypatch.setattr("loadgen.wire.link.time_ns", lambda: time.time_ns() + clock_step_s * 10**9)
    peer, times = Peer(), []
    async with serving(lambda: peer) as (pool, _):
        link = await pool.dial(Http1(f.Listener(), lambda _, at_ns: times.append(at_ns)), by_arrival=True)
        ask(link, b"request")
        await until(lambda: peer.received)
        await asyncio.sleep(0.1)  # The kernel turns its stamps on in the background.
        written_ns = monotonic_ns()
        os.write(peer.transport.get_extra_info("socket").fileno(), b"HTTP/1.1 200 OK\r\n\r\ntoken")
        time.sleep(0.05)
        woken_ns = monotonic_ns()
        await until(lambda: times)
    assert woken_ns < times[0] < monotonic_ns() if clock_step_s else written_ns < times[0] < woken_ns


@pytest.mark.parametrize("by_arrival", [False, True])
@pytest.mark.parametrize("orderly", [True, False])
@on_uvloop
async def test_a_body_of_no_length_is_whole_only_after_an_orderly_close(tls, orderly, by_arrival):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        link, heard = await connect(pool, peer, by_arrival)
        ask(link, b"request")
        await until(lambda: peer.received)
        peer.transport.write(b"HTTP/1.1 200 OK\r\n\r\nbody")
        await until(lambda: link.framing._head)
        if orderly:
            peer.transport.close()
        else:
            linger = struct.pack("ii", 1, 0)
            peer.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            peer.transport.abort()
        await until(lambda: link.failure)
        assert heard == [(200, b"body") if orderly else link.failure]


@on_uvloop
async def test_pings_from_a_peer_that_reads_no_answers_end_the_connection(tls):
    peer = Peer()
    async with serving(lambda: peer, tls) as (pool, _):
        dialing = asyncio.create_task(pool.dial(Http2(f.REQUEST)))
        await until(lambda: peer.transport)
        peer.transport.write(f.settings())
        link = await dialing
        link._transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        peer.transport.pause_reading()
        for _ in range(200):
            if link.failure is None:
                peer.transport.write(f.frame(f.PING, 0, 0, bytes(8)) * 1000)
                await asyncio.sleep(0.001)
        assert link.failure.message == "the server sent a flood of pings or settings"


@on_uvloop
async def test_a_silent_server_times_the_dial_out():
    async with serving(Peer, timeout_s=0.05) as (pool, _):
        with pytest.raises(DialError, match="timed out"):
            await pool.dial(Http2(f.REQUEST))
        assert not pool.links


@on_uvloop
async def test_an_untrusted_certificate_is_refused(contexts):
    async with serving(Peer, (contexts[0], ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))) as (pool, _):
        with pytest.raises(DialError, match="certificate was refused"):
            await pool.dial(Http1(f.Listener()))


@on_uvloop
async def test_a_server_name_that_no_host_could_have_is_a_dial_error(contexts):
    async with serving(Peer, contexts) as (pool, _):
        misnamed = LinkPool(Address("127.0.0.1", pool.address.port, contexts[1], "a..b"), 1)
        with pytest.raises(DialError):
            await misnamed.dial(Http1(f.Listener()))
