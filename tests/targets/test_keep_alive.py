"""When an HTTP request is sent again. A scripted server closes each connection at the moment that the test chooses."""

import asyncio
import queue
import socket
import struct
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvloop

from loadgen.inputs.workload import Request
from loadgen.plan import Endpoint
from loadgen.targets import make_sender
from tests.targets.driving import Waiter, job_for, sample

SIZES = pytest.mark.parametrize("size", [16, 200_000, 8_000_000])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.server.accepted.put(self.connection)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.server.received += 1
        if self.server.abort == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
        self.close_connection = self.server.abort is not None
        if self.server.abort is None:
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.accepted, server.received, server.abort = queue.SimpleQueue(), 0, None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def second_request(server, size, between):
    """The outcome of a request that follows a success on its connection, and how many the sender sent again."""
    job = job_for(None, "binary-binary", "loadgen", [Request((sample("UINT8", size),))], [])

    async def run():
        sender = make_sender(replace(job, endpoint=Endpoint("127.0.0.1", server.server_port)))
        for prepare in (lambda: None, between):
            waiter = Waiter(1)
            assert await sender.open(1, 1, waiter) is None
            prepare()  # It blocks the loop, so the sender has seen nothing of it when it writes.
            sender.send(0, 0, None)
            sender.flush()
            outcome = await asyncio.wait_for(waiter.outcomes[0], 60)
        await sender.close()
        return outcome, sender.tallies()["resent"]

    return uvloop.run(run())


@SIZES
def test_a_request_goes_again_and_is_counted_when_the_idle_connection_had_been_closed(server, size):
    assert second_request(server, size, lambda: server.accepted.get().shutdown(socket.SHUT_RDWR)) == (None, 1)
    assert server.received == 2


@SIZES
@pytest.mark.parametrize("abort", ["close", "reset"])
def test_a_request_that_the_server_has_read_and_dropped_is_a_failure(server, size, abort):
    failure, resent = second_request(server, size, lambda: setattr(server, "abort", abort))
    assert (failure.cause, resent, server.received) == ("connection", 0, 2)
