"""Matching this process's GPU to the server's."""

import json

import pytest

from loadgen import Client, LoadgenError
from loadgen.plan import Connection, Endpoint
from loadgen.targets.kserve.gpu_placement import SERIES, ServerGpus, gpu_uuids, match_gpu, usual_metrics_url
from loadgen.targets.metrics_page import parse
from tests.client.helpers import four
from tests.cuda_stand_in import UUIDS
from tests.proxy import Reply, http_proxy


def metrics_page(uuids, model, model_uuids):
    """As Triton's core writes it. A model on the CPU has no gpu_uuid."""
    lines = [f'nv_gpu_memory_total_bytes{{gpu_uuid="{uuid}"}} 85520809984' for uuid in uuids]
    labels = [f'gpu_uuid="{uuid}",' for uuid in model_uuids] or [""]
    return "\n".join(lines + [f'nv_inference_count{{{each}model="{model}",version="1"}} 0' for each in labels]) + "\n"


# Each letter is a GPU, in the order of a process's numbers. The model runs on those in capitals.
@pytest.mark.parametrize(
    ("ours", "device", "servers", "named", "expected", "warnings"),
    [
        ("a", 0, "A", None, 0, []),
        ("abcd", 2, "C", None, 0, []),
        ("c", 0, "abCd", None, 2, []),
        ("ab", 1, "Ba", None, 0, []),
        ("abcd", 3, "cd", None, 1, []),
        ("ab", 0, "Ba", None, 1, ["GPU 0, and the regions are on its GPU 1, so every request", "1 as --cuda-device"]),
        ("ab", 1, "AB", None, 1, ["GPU 0, and the regions are on its GPU 1, so some requests"]),
        ("ab", 0, "b", None, 0, ["do not list this process's GPU 0", "It lists GPU 1"]),
        ("c", 0, "abcd", None, 0, ["does not say which", "--server-cuda-device"]),
        ("c", 0, "abcd", 2, 2, []),
        ("ab", 1, "", None, 1, []),
        ("ab", 1, "", 0, 0, []),
    ],
)
def test_the_servers_number_is_that_of_the_same_gpu(ours, device, servers, named, expected, warnings):
    server = ServerGpus(
        frozenset(letter.lower() * 32 for letter in servers),
        frozenset(letter.lower() * 32 for letter in servers if letter.isupper()),
        frozenset(number for number, letter in enumerate(servers) if letter.isupper()),
    )
    heard = []
    assert match_gpu([letter * 10 for letter in ours], device, named, server, heard.append) == expected
    assert len(heard) == bool(warnings) and all(words in heard[0] for words in warnings)


def test_a_model_on_another_gpu_is_known_from_its_config_alone():
    heard = []
    assert match_gpu(["a", "b"], 0, None, ServerGpus(model_numbers=frozenset({1})), heard.append) == 0
    assert "so every request is copied between GPUs. Choose the model's GPU with --cuda-device." in heard[0]


def test_uuids_are_taken_only_from_a_page_that_names_the_model():
    page, second = parse(metrics_page(UUIDS, "yolo", UUIDS[1:]), SERIES), "bbbbbbbbbb00bbbbbbbbbbbbbbbbbbbb"
    assert gpu_uuids(page, {"yolo"}) == ({"a" * 32, second}, {second})
    assert gpu_uuids(page, {"other"}) == gpu_uuids([], {"yolo"}) == (set(), set())


def test_port_8002_is_asked_only_beside_tritons_usual_ports():
    endpoints = Endpoint("::1", 8001), Endpoint("host", 9000), Endpoint("host", 8000, prefix="/proxy")
    urls = [usual_metrics_url(Connection(endpoints=(endpoint,))) for endpoint in endpoints]
    assert urls == ["http://[::1]:8002/metrics", None, None]


@pytest.mark.gpu
@pytest.mark.stand_in
@pytest.mark.parametrize("use", ["reuse", "register"])
def test_a_process_that_sees_only_the_second_gpu_finds_it_by_uuid(triton, loadgen, use):
    """The proxy tells of the model as a Triton does that runs it on GPU 1."""
    registered = set()

    def as_on_gpu_1(request):
        if request.path == "/metrics":
            return Reply(200, metrics_page(UUIDS, "paced", UUIDS[1:]).encode())
        if request.path.endswith("/config"):
            groups = [{"kind": "KIND_GPU", "count": 1, "gpus": [1]}]
            return Reply(200, json.dumps(json.loads(request.forward().body) | {"instance_group": groups}).encode())
        if request.path.endswith("/infer"):
            registered.update(region["device_id"] for region in triton.regions("cuda"))
        return None

    with http_proxy(triton.http, as_on_gpu_1) as address:
        flags = ["-m", "paced", "-u", address, "--shared-memory", "cuda", "--shared-memory-use", use]
        flags += ["--request-count", 2, "--collect-metrics", "--metrics-url", address]
        outcome = loadgen(*flags, env={"CUDA_VISIBLE_DEVICES": 1})
        assert (outcome.code, registered, "GPU" in outcome.err) == (0, {1}, False), outcome.err
        outcome = loadgen(*flags)
        assert (outcome.code, registered) == (0, {0, 1}), outcome.err
        assert "every request is copied between GPUs. Give 1 as --cuda-device." in outcome.err


@pytest.mark.gpu
@pytest.mark.stand_in
def test_without_uuids_the_error_asks_for_the_servers_number(triton, loadgen):
    flags = "-m", "paced", "-i", "grpc", "-u", triton.grpc, "--shared-memory", "cuda", "--request-count", 2
    outcome = loadgen(*flags, env={"CUDA_VISIBLE_DEVICES": 1})
    assert outcome.code == 99 and "give its number with --server-cuda-device" in outcome.err
    outcome = loadgen(*flags, "--server-cuda-device", 1, env={"CUDA_VISIBLE_DEVICES": 1})
    assert outcome.code == 0, outcome.err


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_client_takes_both_numbers(triton):
    options = {"url": f"grpc://{triton.grpc}", "shared_memory": "cuda", "cuda_device": 1}
    with Client("paced", **options) as client:
        output = client.infer(four(3))["OUT"]
        assert (output.device.id, output.tolist(), triton.regions("cuda")[0]["device_id"]) == (1, [3] * 4, 1)
    with Client("paced", **options, server_cuda_device=0) as client, pytest.raises(LoadgenError) as caught:
        client.infer(four(3))
    assert "GPU 1 as its GPU 0" in str(caught.value) and "server_cuda_device=" in str(caught.value)
