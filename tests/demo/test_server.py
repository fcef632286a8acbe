import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpcclient

from loadgen.demo import server
from loadgen.demo.server import MODELS, free_ports, serve, usual_ports
from loadgen.errors import LoadgenError


def traces(pid, log):
    """A function that lists what remains of this running server: processes, shared memory and its folder."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    mapped = {each.path for each in processes[0].memory_maps() if each.path.startswith("/dev/shm/")}
    assert len(processes) > 1 and mapped

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return lambda: [*filter(alive, processes), *filter(os.path.exists, [*mapped, Path(log).parent])]


def infer(address, model, name, values, **options):
    tensor = grpcclient.InferInput(name, values.shape, grpcclient.np_to_triton_dtype(values.dtype))
    with grpcclient.InferenceServerClient(address, **options) as client:
        reply = client.infer(model, [tensor.set_data_from_numpy(values)])
    return reply.as_numpy(reply.get_response().outputs[0].name)


def test_the_demo_models_answer_on_loopback_and_leave_nothing(installation):
    with serve(installation, MODELS, ["yolo", "paced"]) as running:
        assert infer(running.grpc, "paced", "IN", np.arange(4, dtype=np.float32)).tolist() == [0, 1, 2, 3]
        for rows in (1, 2, 1):
            assert infer(running.grpc, "yolo", "images", np.ones((rows, 3, 384, 640), "f2")).shape == (rows, 84, 5040)
        sockets = psutil.Process(running.process.pid).net_connections()
        listening = {":".join(map(str, each.laddr)).removeprefix("::ffff:") for each in sockets if not each.raddr}
        assert listening == {running.http, running.grpc, running.metrics}
        remains = traces(running.process.pid, running.log)
    assert remains() == []


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_server_leaves_nothing(installation, fate):
    with serve(installation, MODELS, ["paced"]) as running:
        remains = traces(running.process.pid, running.log)
        running.process.send_signal(fate)
    assert remains() == []


def test_the_server_goes_when_its_parent_is_killed(installation):
    script = """
from loadgen.demo.fetch import fetch
from loadgen.demo.server import MODELS, serve
with serve(fetch(print), MODELS, ["paced"]) as server:
    print(server.process.pid, server.log, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as parent:
        pid, log = parent.stdout.readline().rstrip().split(maxsplit=1)
        remains = traces(int(pid), log)
        os.killpg(parent.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while remains() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert remains() == []


def test_a_failed_start_quotes_the_cause_from_the_log(installation):
    with pytest.raises(LoadgenError, match=r"(?s)did not start.*absent"), serve(installation, MODELS, ["absent"]):
        pass


def test_another_server_on_the_port_is_not_taken_for_ours(installation):
    with serve(installation, MODELS, []) as first:
        ports = (int(first.http.split(":")[1]), *free_ports((0, 0)))
        with pytest.raises(LoadgenError, match="already in use"), serve(installation, MODELS, [], ports=ports):
            pass


def test_two_servers_can_share_a_grpc_port(installation):
    a, b, c, d, shared = free_ports((0,) * 5)
    flags = ["--reuse-grpc-port=1"]
    with serve(installation, MODELS, ["paced"], ports=(a, shared, b), flags=flags) as first:
        with serve(installation, MODELS, [], ports=(c, shared, d), flags=flags) as second:
            assert second.grpc == first.grpc
        assert infer(first.grpc, "paced", "IN", np.ones(4, np.float32)).sum() == 4


def test_a_server_with_grpc_tls_gets_ready(installation, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    flags = ["--grpc-use-ssl=1", f"--grpc-server-key={key}", f"--grpc-server-cert={certificate}"]
    with serve(installation, MODELS, ["paced"], flags=flags) as running:
        values = np.ones(4, np.float32)
        assert infer(running.grpc, "paced", "IN", values, ssl=True, root_certificates=certificate).sum() == 4


def test_the_usual_ports_are_given_up_when_one_is_taken(monkeypatch):
    usual = free_ports()
    monkeypatch.setattr(server, "USUAL_PORTS", usual)
    assert usual_ports() == usual
    with socket.create_server(("127.0.0.1", usual[1])):
        others = usual_ports()
    assert len(set(others)) == 3 and usual[1] not in others
