import asyncio
import json
import signal
import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from loadgen import Client, LoadgenError
from loadgen.demo.server import free_ports
from tests.client.ways import PROTOCOLS, WAYS, answered, calling, connect, eventually, four
from tests.proxy import Certificates, Reply, http_proxy, page, refusal
from tests.support import start_triton


@pytest.fixture(scope="module")
def server(installation):
    """Its model answers after 200 ms. Freezing it makes sure that a short timeout comes first."""
    with start_triton(installation, ["parallel"]) as running:
        yield running


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def names(triton):
    return {region["name"] for region in triton.regions()}


@PROTOCOLS
@WAYS
def test_a_refusal_has_the_servers_words_and_costs_no_slice(triton, protocol, way):
    seen = []
    with calling(way) as infer, connect(triton, "refusing", protocol, shared_memory="system") as client:
        for _ in range(2):
            with pytest.raises(LoadgenError, match="planned refusal"):
                infer(client, four(1))
            seen.append(names(triton))
    assert seen[0] == seen[1]


@PROTOCOLS
@WAYS
@pytest.mark.parametrize("memory", [None, "system"])
def test_a_late_reply_reaches_no_other_request(server, protocol, way, memory):
    with calling(way) as infer, connect(server, "parallel", protocol, shared_memory=memory) as client:
        infer(client, four(0))
        with frozen(server), pytest.raises(TimeoutError, match=r"did not answer within 0\.05 s") as caught:
            infer(client, four(1), timeout=0.05)
        assert isinstance(caught.value, LoadgenError)
        assert infer(client, four(2))["OUT"].tolist() == [2] * 4
    assert server.regions() == []


@WAYS
@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_an_abandoned_slice_is_lent_again_only_once_the_server_has_written_it(server, way, ending):
    timeout = 0.05 if ending == "timeout" else 60

    async def in_a_task():
        await client.infer_async(four(0))
        with frozen(server), pytest.raises(TimeoutError):
            await asyncio.wait_for(client.infer_async(four(5), timeout=timeout), 0.3)
        async with client.borrow():
            return output.tolist(), names(server)

    def blocking():
        with frozen(server), ExitStack() as stack:
            stack.enter_context(pytest.raises(TimeoutError if ending == "timeout" else KeyboardInterrupt))
            if ending == "interrupt":
                stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.default_int_handler))
                threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            client.infer(four(5), timeout=timeout)
        with client.borrow():
            return output.tolist(), names(server)

    with connect(server, "parallel", shared_memory="system", max_in_flight=1) as client:
        with client.borrow() as first:
            output = first.infer()["OUT"]  # Kept past its block, to watch the slice.
        registered = names(server)
        assert (blocking() if way == "blocking" else asyncio.run(in_a_task())) == ([5] * 4, registered)


def test_a_slice_whose_request_a_proxy_gave_up_is_never_used_again(triton):
    answers = [None, page(504, "Gateway Timeout"), None]

    def rule(request):
        return answers.pop(0) if request.path.endswith("/infer") else None

    with http_proxy(triton.http, rule) as address, Client("paced", url=address, shared_memory="system") as client:
        with client.borrow() as loan:
            loan.inputs["IN"][...] = 1
            old = loan.infer()["OUT"]
        with pytest.raises(LoadgenError, match="504"):
            client.infer(four(2))
        assert (client.infer(four(3))["OUT"].tolist(), old.tolist()) == ([3] * 4, [1] * 4)


def test_waiting_for_a_turn_counts_towards_the_timeout(triton):
    with connect(triton, "paced", shared_memory="system", max_in_flight=1) as client:
        with client.borrow(), pytest.raises(TimeoutError, match="max_in_flight"):
            client.infer(four(1), timeout=0.02)
        assert client.infer(four(2))["OUT"].tolist() == [2] * 4


def test_a_loop_that_ends_with_a_request_open_loses_no_slot(triton):
    async def leave():
        await client.infer_async(four(0))
        task = asyncio.create_task(client.infer_async(four(1)))
        await asyncio.sleep(0)
        return task

    with connect(triton, "parallel", shared_memory="system", max_in_flight=1) as client:
        assert asyncio.run(leave()).cancelled()
        assert asyncio.run(client.infer_async(four(2)))["OUT"].tolist() == [2] * 4


def test_closing_lets_the_requests_in_flight_finish_and_refuses_those_that_wait(triton):
    async def main():
        async with connect(triton, "parallel", shared_memory="system", max_in_flight=1) as client:
            await client.infer_async(four(0))
            tasks = [asyncio.create_task(client.infer_async(four(number))) for number in (1, 2)]
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks, return_exceptions=True)

    first, second = asyncio.run(main())
    assert (first["OUT"].tolist(), str(second)) == ([1] * 4, "the client is closed.")


def test_clients_and_loans_carry_on_after_the_server_restarts(own_triton):
    ports = free_ports()
    server = own_triton(["paced"], ports=ports)
    with ExitStack() as stack:
        calls = []
        for way in ("blocking", "asyncio"):
            infer = stack.enter_context(calling(way))
            for protocol in ("grpc", "http"):
                for memory in (None, "system"):
                    client = stack.enter_context(connect(server, "paced", protocol, shared_memory=memory))
                    calls.append(lambda infer=infer, client=client: infer(client, four(3)))
                loan = stack.enter_context(client.borrow())
                loan.inputs["IN"][...] = 3
                calls.append(lambda infer=infer, loan=loan: infer(loan))
        idle = stack.enter_context(connect(server, "paced", shared_memory="system"))
        assert [call()["OUT"].tolist() for call in (*calls, lambda: idle.infer(four(3)))] == [[3] * 4] * 13

        server.process.kill()
        server.process.wait()
        for call in calls:
            with pytest.raises(LoadgenError, match="connect"):
                call()

        server = own_triton(["paced"], ports=ports)
        assert [call()["OUT"].tolist() for call in (*calls, lambda: idle.infer(four(3)))] == [[3] * 4] * 13
        eventually(lambda: answered(server, "paced") == 13)
    assert server.regions() == []


@WAYS
def test_headers_and_a_prefix_pass_a_tls_proxy_and_secrets_stay_out_of_errors(triton, tmp_path, way):
    files, seen = Certificates(tmp_path), []

    def rule(request):
        seen.append(request.headers["x-key"])
        return refusal(400, f"no {seen[-1]}") if refusing else None

    refusing = False
    tls = {"ca_file": files["ca.pem"], "certificate_file": files["client.pem"], "key_file": files["client.key"]}
    with calling(way) as infer, http_proxy(triton.http, rule, prefix="/t", tls=files.server_context(True)) as address:
        options = {"url": f"https://{address}/t", "headers": {"X-Key": "open-sesame"}, **tls}
        with pytest.raises(LoadgenError, match="tls_server_name="), Client("batcher", **options):
            pass
        with Client("batcher", tls_server_name="triton.test", **options) as client:
            large = np.arange(1_000_000, dtype=np.int32)[None]
            assert (infer(client, {"IN": large})["OUT"] == large).all()
            refusing = True
            with pytest.raises(LoadgenError, match=r"^no \(hidden\)$"):
                infer(client, {"IN": large[:, :1]})
    assert set(seen) == {"open-sesame"}


def test_grpc_works_over_tls_with_headers(own_triton, tmp_path):
    files = Certificates(tmp_path)
    flags = [
        "--grpc-use-ssl=1",
        f"--grpc-server-cert={files['server.pem']}",
        f"--grpc-server-key={files['server.key']}",
    ]
    server = own_triton(["batcher"], flags=[*flags, "--grpc-restricted-protocol=inference:key=open-sesame"])
    options = {"url": f"grpcs://{server.grpc}", "ca_file": files["ca.pem"], "tls_server_name": "triton.test"}
    inputs = {"IN": np.arange(1_000_000, dtype=np.int32)[None]}
    for way in ("blocking", "asyncio"):
        with calling(way) as infer:
            with Client("batcher", headers={"triton-grpc-protocol-key": "open-sesame"}, **options) as client:
                assert (infer(client, inputs)["OUT"] == inputs["IN"]).all()
            with Client("batcher", **options) as client, pytest.raises(LoadgenError, match="restricted"):
                infer(client, inputs)


def test_a_server_with_no_binary_tensors_gets_json(triton):
    kinds = []

    def rule(request):
        if request.path.endswith("/infer"):
            kinds.append((request.headers["content-type"], "inference-header-content-length" in request.headers))
        return Reply(200, json.dumps({"name": "plain", "extensions": []}).encode()) if request.path == "/v2" else None

    with http_proxy(triton.http, rule) as address, Client("text", url=address) as client:
        assert client.infer({"TEXT": [["ab"]], "TIMES": np.int32([[2]])})["UPPER"].tolist() == [[b"ABAB"]]
    assert kinds == [("application/json", False)]
