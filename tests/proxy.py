"""What stands between a client and a real Triton in the tests of faults and networks, and how those tests wait."""

import http.client
import json
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle
from socketserver import BaseRequestHandler, ThreadingTCPServer

import grpc

from tests.load.running import run_here
from tests.support import Outcome

TRANSPORTS = {"http": ("http",), "unary": ("grpc",), "stream": ("grpc", "--streaming")}
SDK_TRANSPORTS = {f"sdk-{name}": (*flags, "--client", "tritonclient") for name, flags in TRANSPORTS.items()}


def over(transport, triton):
    """The flags that reach a server, or an address, by one of the transports above."""
    protocol, *rest = (TRANSPORTS | SDK_TRANSPORTS)[transport]
    return ["-u", triton if isinstance(triton, str) else triton.url(protocol), "-i", protocol, *rest]


def until(condition, running=None):
    """`running` is a process that must not end meanwhile."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert running is None or running.poll() is None, finish(running)
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def finish(process, limit_s=90):
    out, err = process.communicate(timeout=limit_s)
    assert "Traceback" not in (err or ""), err
    return Outcome(process.returncode, out, err)


def together(loadgen, runs):
    """Runs each name's flags at once, saving to NAME.json. Gives each name's outcome."""
    processes = {name: loadgen.start(*flags, "-o", f"{name}.json") for name, flags in runs.items()}
    return {name: finish(process) for name, process in processes.items()}


def in_turn(loadgen, runs):
    """Like `together`, but one after another in this process, which spares each run its imports."""
    return {name: run_here(loadgen.folder, *map(str, flags), "-o", f"{name}.json") for name, flags in runs.items()}


def saved(loadgen, name="run"):
    """A result file as it stands, with no levels while there is none."""
    path = loadgen.folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {"levels": []}


def first_levels(loadgen, process, name="run"):
    return until(lambda: saved(loadgen, name)["levels"], process)


def complaints(outcome):
    """The lines of standard error, less the warning that runs on one model at one time get of each other."""
    return [line for line in outcome.err.splitlines() if "perhaps another client" not in line]


def answered(triton, model):
    return int(triton.stats(model)["inference_stats"]["success"]["count"])


@dataclass
class Request:
    path: str
    headers: dict  # Names are in lower case.
    forward: object  # Asks Triton, and gives its reply.
    refuse: object = None  # Over gRPC: takes a status and a message.
    body: bytes = b""  # Over HTTP.


@dataclass
class Reply:
    status: int
    body: bytes
    headers: dict = field(default_factory=dict)


def page(status, title):
    html = f"<html><head><title>{title}</title></head><body><h1>{title}</h1></body></html>"
    return Reply(status, html.encode(), {"content-type": "text/html"})


def refusal(status, words):
    return Reply(status, json.dumps({"error": words}).encode(), {"content-type": "application/json"})


@contextmanager
def _serving(server):
    server.daemon_threads = True
    server.handle_error = lambda *_: None  # Clients leave rudely here.
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            host, port = server.server_address[:2]
            yield f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        finally:
            server.shutdown()


@contextmanager
def http_proxy(upstream, rule=lambda request: None, *, prefix="", tls=None):
    """Yields its address. `rule` sees each Request, and gives a Reply, or None to let it through."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            headers = {name.lower(): value for name, value in self.headers.items()}
            body = self.rfile.read(int(headers.get("content-length", 0)))

            def forward():
                if not self.path.startswith(f"{prefix}/"):
                    return page(404, "404 Not Found")
                with closing(http.client.HTTPConnection(upstream, timeout=60)) as connection:
                    connection.request(self.command, self.path.removeprefix(prefix), body, headers)
                    answer = connection.getresponse()
                    return Reply(answer.status, answer.read(), {k.lower(): v for k, v in answer.getheaders()})

            reply = rule(Request(self.path, headers, forward, body=body)) or forward()
            self.send_response(reply.status)
            for name, value in (reply.headers | {"content-length": len(reply.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    server = Server(("127.0.0.1", 0), Handler)
    if tls is not None:
        server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    with _serving(server) as address:
        yield address


@contextmanager
def grpc_proxy(upstream, rule):
    """Yields its address. `rule` sees each message as a Request, and gives the reply's bytes, or None."""

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            def answer(messages, context):
                for message in messages:

                    def forward(message=message):
                        (reply,) = channel.stream_stream(details.method)(iter([message]), timeout=60)
                        return reply

                    request = Request(details.method, dict(details.invocation_metadata), forward, context.abort)
                    yield rule(request) or forward()

            return grpc.stream_stream_rpc_method_handler(answer)

    with grpc.insecure_channel(upstream, [("grpc.enable_http_proxy", 0)]) as channel, ThreadPoolExecutor(32) as pool:
        server = grpc.server(pool, [Handler()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(None).wait()


@contextmanager
def balancer(*upstreams, host="127.0.0.1"):
    """Yields its address, and hands TCP connections to the upstreams in turn."""
    turns = cycle(upstreams)

    def pump(source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(next(turns).rsplit(":", 1)) as other:
                threading.Thread(target=pump, args=(other, self.request), daemon=True).start()
                pump(self.request, other)

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        request_queue_size = 256

    with _serving(Server((host, 0), Handler)) as address:
        yield address


class Certificates:
    """A CA, a server named triton.test and a client that it signed, and a stranger. Each has NAME.pem and NAME.key."""

    def __init__(self, folder):
        self.folder = folder
        signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
        for name, more in {
            "ca": "-addext keyUsage=keyCertSign",
            "stranger": "",
            "server": f"{signed} -addext subjectAltName=DNS:triton.test",
            "client": signed,
        }.items():
            key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
            self._openssl(f"req -x509 {key} -out {name}.pem -days 2 -subj /CN={name} {more}")
        self._openssl("x509 -in client.pem -outform der -out client.pem.der")
        self._openssl("pkey -in client.key -outform der -out client.key.der")

    def _openssl(self, words):
        subprocess.run(["openssl", *words.split()], cwd=self.folder, check=True, capture_output=True)

    def __getitem__(self, name):
        return self.folder / name

    def server_context(self, mutual):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self["server.pem"], self["server.key"])
        context.load_verify_locations(self["ca.pem"])
        context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
        return context
