"""A real MLServer and a real KServe. Neither has a model config or statistics."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.peers.install import pinned_environment, private_network, running
from tests.peers.models.doubling import SHAPES, tensors

MODELS = Path(__file__).parent / "models"
PORTS = {"http": 8080, "grpc": 8081}  # Both servers' defaults, and free in a network of their own.


def mlserver(folder):
    (folder / "settings.json").write_text(json.dumps({"parallel_workers": 0, "host": "127.0.0.1", "debug": False}))
    for name in SHAPES:
        settings = {"inputs": tensors(name, "IN"), "outputs": tensors(name, "OUT")}
        settings |= {"name": name, "implementation": "on_mlserver.Doubling"}
        (folder / name).mkdir()
        (folder / name / "model-settings.json").write_text(json.dumps(settings))
    awaited = [
        "Uvicorn running on http://127.0.0.1:8080",
        "gRPC server running",
        *(f"Loaded model '{name}'" for name in SHAPES),
    ]
    return [pinned_environment("mlserver") / "mlserver", "start", folder], awaited


def kserve(folder):
    return [pinned_environment("kserve") / "python", MODELS / "on_kserve.py"], [
        "Uvicorn running",
        "Starting gRPC server on",
    ]


@dataclass
class Peer:
    name: str
    network: list
    shapes: Path


@pytest.fixture(scope="module", params=[mlserver, kserve])
def peer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param.__name__)
    (command, awaited), log = request.param(folder), folder / "log"
    environment = os.environ | {"PYTHONPATH": str(MODELS), "PYTHONUNBUFFERED": "1"}

    def ready():
        return all(line in log.read_text() for line in awaited)

    with private_network() as network, running([*network, *command], log, ready, cwd=folder, env=environment):
        yield Peer(request.param.__name__, network, folder / "shapes.jsonl")


@pytest.fixture(params=PORTS)
def protocol(request):
    return request.param


@pytest.fixture
def measure(peer, protocol, tmp_path):
    """Returns the finished process, and the shape of each request that the model saw."""

    def run(flags, data=None, code=0):
        peer.shapes.write_text("")
        (tmp_path / "d.json").write_text(json.dumps(data))
        words = [*flags.split(), "-i", protocol, "-u", f"127.0.0.1:{PORTS[protocol]}", "-o", "run.json"]
        command = [*peer.network, sys.executable, "-m", "loadgen", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == code, done.stdout + done.stderr
        return done, [json.loads(line) for line in peer.shapes.read_text().splitlines()]

    return run


def test_a_sweep_finds_what_works_and_says_what_it_used(peer, protocol, measure, tmp_path):
    done, shapes = measure("-m rows -b 3 --concurrency-range 1:4:3 --duration 1 -f r.csv")
    run = json.loads((tmp_path / "run.json").read_text())
    assert {tuple(shape) for shape in shapes} == {(3, 4)}
    assert 0 < sum(level["requests"] for level in run["levels"]) < len(shapes)
    for level in run["levels"]:
        assert (level["errors"], level["server"]) == ({}, None)
        assert level["throughput"]["value"] == pytest.approx(3 * level["requests"] / level["duration_s"])

    as_json = (peer.name, protocol) == ("mlserver", "http")  # KServe takes binary tensors without saying so.
    used = "HTTP, JSON inputs, JSON outputs" if as_json else {"http": "HTTP", "grpc": "gRPC"}[protocol]
    assert f"Requests go over {used}, with" in done.stdout
    assert ("sent as JSON" in done.stderr) == as_json
    assert "The server has no model config, so shapes are whole: IN=FP32[3,4]" in done.stdout
    assert "The server has no statistics" in done.stdout
    assert "Server:" not in done.stdout
    header, *rows = csv.reader((tmp_path / "r.csv").read_text().splitlines())
    assert header[:5] == ["Concurrency", "Inferences/Second", "Client Send", "Client Recv", "p50 latency"]
    assert [row[0] for row in rows if all(row)] == ["1", "4"]


def test_shape_gives_the_whole_shape_and_counts_match_the_models_own(protocol, measure):
    done, shapes = measure("-m free --shape IN:5,7 --request-rate-range 50 --request-count 50")
    assert "Request count: 50\n" in done.stdout
    # Over HTTP, one more finds the tensor format, and a warning says so.
    assert shapes == [[5, 7]] * (51 if protocol == "http" else 50)
    assert ("sent first" in done.stderr) == (protocol == "http")


def test_replies_are_read_rightly_with_no_metadata_to_go_by(measure):
    step = {"IN": {"datatype": "FP32", "content": [[1, 2.5]]}}
    data = {"data": [step], "validation_data": [{"OUT": {"datatype": "FP32", "content": [2, 5]}}]}
    _, shapes = measure("-m bare --input-data d.json --request-count 5", data)
    assert shapes[-5:] == [[1, 2]] * 5
    data["validation_data"][0]["OUT"]["content"] = [2, 6]
    done, _ = measure("-m bare --input-data d.json --request-count 5", data, code=99)
    assert "is 5.0, expected 6.0" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [("-m free", "--shape IN:"), ("-m absent", "absent"), ("-m rows --shared-memory system", "shared memory")],
)
def test_what_the_server_cannot_do_is_refused_by_name(measure, flags, words):
    done, shapes = measure(f"{flags} --duration 1", code=99)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert len(shapes) <= 2
