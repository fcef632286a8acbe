"""Scripted servers on loopback, for faults that a real server cannot be made to show."""

import asyncio
import contextlib
import functools
import socket

import uvloop

from loadgen.wire.grpc import Call
from loadgen.wire.link import Address, LinkPool
from tests.wire import frames as f


def on_uvloop(test):
    """Runs an async test, and fails it for any exception that the loop would only log."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        errors = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            async with asyncio.timeout(20):
                await test(*args, **kwargs)

        uvloop.run(main())
        assert not errors, errors

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@contextlib.asynccontextmanager
async def serving(protocol, tls=(None, None), timeout_s=10):
    """Yields a wire to a new server, and the server. `tls` holds the server's context, then the client's."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)  # So that a slow reader soon holds us up.
    listener.bind(("127.0.0.1", 0))
    pool = LinkPool(Address(*listener.getsockname(), tls[1], "localhost"), timeout_s)
    server = await asyncio.get_running_loop().create_server(protocol, sock=listener, ssl=tls[0])
    try:
        yield pool, server
    finally:
        pool.close()
        server.close()
        await asyncio.sleep(0.002)


class GrpcPeer(asyncio.Protocol):
    """Joins `peers`, greets, and calls `script(peer, stream id, message)` for each message."""

    def __init__(self, peers, script, greeting):
        self.peers, self.script, self.greeting = peers, script, greeting
        self.requests, self.finished, self.cancelled, self.closed = [], [], [], False
        self._unread, self._preface, self._bodies = b"", 24, {}

    def connection_made(self, transport):
        self.transport, self.write = transport, transport.write
        self.peers.append(self)
        self.write(self.greeting)

    def connection_lost(self, exc):
        self.closed = True

    def data_received(self, data):
        data, self._preface = data[self._preface :], max(0, self._preface - len(data))
        frames, self._unread = f.split_frames(self._unread + data)
        for kind, flags, stream_id, payload in frames:
            if kind == f.RST_STREAM:
                self.cancelled.append(stream_id)
            elif kind == f.DATA:
                body = self._bodies.setdefault(stream_id, bytearray())
                body += payload
                if flags & f.END_STREAM:
                    self.finished.append(stream_id)
                while len(body) >= (end := 5 + int.from_bytes(body[1:5])):
                    self.requests.append(bytes(body[5:end]))
                    del body[:end]
                    self.script(self, stream_id, self.requests[-1])


def echo(peer, stream_id, body):
    peer.write(f.reply(stream_id, body))


def hold(peer, stream_id, body):
    """Leaves the answer to the test."""


class Owner(Call):
    def __init__(self, channel, body=b"request", end=True):
        super().__init__(channel)
        self.keep, self.messages, self.statuses, self.then = True, [], [], lambda: None
        self.go(body, end)

    def go(self, body=b"request", end=True):
        self.start([f.message(body)], 5 + len(body), end)
        self.pool.flush()

    def on_message(self, message, at_ns):
        self.messages.append(message)

    def on_status(self, failure, at_ns):
        self.link = None
        self.statuses.append(failure)
        self.then()


async def ended(*calls):
    await until(lambda: all(call.statuses for call in calls))
    return [call.statuses for call in calls]
