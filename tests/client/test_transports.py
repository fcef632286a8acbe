"""Requests over TLS, through proxies and past their timeouts, blocking and from asyncio."""

import asyncio

import numpy as np
import pytest

from loadgen import Client, LoadgenError
from tests.client.helpers import (
    PROTOCOLS,
    WAYS,
    calling,
    connect,
    four,
    frozen,
)
from tests.proxy import Certificates, http_proxy, refusal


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


def test_a_loop_that_ends_with_a_request_open_loses_no_slot(triton):
    async def leave():
        await client.infer_async(four(0))
        task = asyncio.create_task(client.infer_async(four(1)))
        await asyncio.sleep(0)
        return task

    with connect(triton, "parallel", shared_memory="system", max_in_flight=1) as client:
        assert asyncio.run(leave()).cancelled()
        assert asyncio.run(client.infer_async(four(2)))["OUT"].tolist() == [2] * 4
