"""Registering and releasing regions, with servers that restrict it or defer it."""

import json
import threading
from contextlib import contextmanager

import pytest
import uvloop

from loadgen import Client, LoadgenError
from loadgen.memory import regions
from loadgen.plan import Connection, Endpoint
from loadgen.targets.kserve.control import Control
from loadgen.targets.kserve.region_registry import RegionRegistry
from tests.client.helpers import KINDS, four
from tests.proxy import Reply, http_proxy, refusal


@contextmanager
def deferring(triton, longest):
    """A proxy that acts as Triton does from 2.53 with a busy region: it agrees to unregister, and does so later.

    That is once `longest` more have been asked for, or on the third look at the list with no request between.
    Yields its address, and the names that were registered.
    """
    deferred, registered, looks, lock = [], [], [], threading.Lock()

    def rule(request):
        with lock:
            looks[:] = [*looks, request] if request.path.endswith("/status") else []
            if request.path.endswith("/register"):
                registered.append(request.path.split("/")[-2])
            if unregistering := request.path.endswith("/unregister"):
                deferred.append(request.path.removeprefix("/v2/"))
            while len(deferred) > (0 if len(looks) >= 3 else longest):
                triton.call(deferred.pop(0), {})
        return Reply(200, b"") if unregistering else None

    with http_proxy(triton.http, rule) as address:
        yield address, registered
    for path in deferred:
        triton.call(path, {})


@KINDS
@pytest.mark.parametrize("client", ["loadgen", "tritonclient"])
def test_register_mode_uses_no_name_twice_so_a_deferred_unregistering_does_no_harm(triton, loadgen, kind, client):
    steps = [{"IN": [step] * 4} for step in range(3)]
    expected = [{"OUT": step["IN"]} for step in steps]
    (loadgen.folder / "d.json").write_text(json.dumps({"data": steps, "validation_data": expected}))
    with deferring(triton, longest=9) as (address, registered):
        outcome = loadgen(
            *("-m", "quick", "-u", address, "--shared-memory", kind, "--shared-memory-use", "register"),
            *("--client", client, "--input-data", "d.json", "--concurrency-range", 2, "--request-count", 16),
        )
    assert outcome.code == 0 and "Request count: 16" in outcome.out, outcome.err
    assert len(set(registered)) == len(registered) >= 2 * 16
    assert not {region["name"] for region in triton.regions(kind)} & set(registered)


@pytest.mark.gpu
@pytest.mark.stand_in
def test_gpu_memory_is_freed_only_once_the_server_has_unmapped_it(triton, cuda_events):
    async def run(address):
        endpoint = Endpoint("127.0.0.1", int(address.rpartition(":")[2]))
        control = Control(Connection("http", (endpoint,)), endpoint)
        registry = RegionRegistry("cuda", 0, [control])
        assert await registry.release([await registry.create(regions.new_name("test"), 55)]) is None
        assert history() == ["malloc", "open"]
        await registry.close(pytest.fail)
        await control.close()

    def history():
        return [event.name for event in cuda_events() if event.size == 55]

    with deferring(triton, longest=9) as (address, _):
        uvloop.run(run(address))
    assert history() == ["malloc", "open", "close", "free"]


def test_a_restricted_api_names_the_header(own_triton, loadgen):
    flags = ["--http-restricted-api=shared-memory:key=secret", "--grpc-restricted-protocol=shared-memory:key=secret"]
    server = own_triton(["quick"], flags=flags)
    outcome = loadgen("-m", "quick", "-u", server.http, "--shared-memory", "system", "--request-count", 1)
    assert outcome.code == 99 and "expecting header 'key'" in outcome.err
    assert "restricts its shared-memory API. Give the header that it expects with -H" in outcome.err

    options, inputs = {"url": f"grpc://{server.grpc}", "shared_memory": "system"}, {"IN": four(1)["IN"][None]}
    with Client("quick", **options) as client, pytest.raises(LoadgenError, match=r"(?s)protocol-key.*with headers="):
        client.infer(inputs)
    with Client("quick", **options, headers={"triton-grpc-protocol-key": "secret"}) as client:
        assert client.infer(inputs)["OUT"].tolist() == [[1] * 4]


def test_a_server_that_refuses_client_regions_names_its_flag(triton):
    words = "Client shared memory is disabled. Start the server with '--allow-client-shm=true' to enable."
    with (
        http_proxy(triton.http, lambda call: refusal(400, words) if "sharedmemory" in call.path else None) as address,
        Client("paced", url=address, shared_memory="system") as client,
        pytest.raises(LoadgenError, match=r"\nStart Triton with --allow-client-shm=true"),
    ):
        client.infer(four(1))
