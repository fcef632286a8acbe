"""A client's life: closing, a server that restarts, and forks."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack

import pytest

from loadgen import LoadgenError
from loadgen.demo.server import free_ports
from tests.client.helpers import (
    MEMORIES,
    PROTOCOLS,
    answered,
    calling,
    connect,
    eventually,
    four,
)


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


def test_a_script_need_not_close_and_a_forked_child_is_refused(triton):
    code = f"""
import asyncio, os, numpy, loadgen
client = loadgen.Client("paced", url="{triton.http}", shared_memory="system")
inputs = {{"IN": numpy.ones(4, "f")}}
asyncio.run(client.infer_async(inputs))
if os.fork() == 0:
    try:
        client.infer(inputs)
    except loadgen.LoadgenError as error:
        print(error, flush=True)
    client.close()
    os._exit(0)
os.wait()
print(client.infer(inputs)["OUT"], asyncio.run(client.infer_async(inputs))["OUT"])
"""
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=60).splitlines() == [
        "this client was made before a fork. Make one in each process.",
        "[1. 1. 1. 1.] [1. 1. 1. 1.]",
    ]


FORKING = """
import asyncio, os, sys, numpy, loadgen, tritonclient.grpc

url, memory, grpc_address = sys.argv[1], sys.argv[2] or None, sys.argv[3]
make = lambda: loadgen.Client("paced", url=url, shared_memory=memory, timeout=20)

def use(client, value):
    inputs = {"IN": numpy.full(4, value, "f")}
    print(int(client.infer(inputs)["OUT"][0]), int(asyncio.run(client.infer_async(inputs))["OUT"][0]), flush=True)

assert tritonclient.grpc.InferenceServerClient(grpc_address).is_server_live()  # The application uses grpcio itself.
with make() as parent:
    use(parent, 1)
    for value, leave in ((2, os._exit), (3, sys.exit)):  # As a data loader's worker ends, and as gunicorn's does.
        if os.fork() == 0:
            with make() as child:
                use(child, value)
            leave(0)
        assert os.wait()[1] == 0
    use(parent, 4)
"""


@PROTOCOLS
@MEMORIES
def test_a_forked_child_makes_its_own_client_and_the_parents_carries_on(triton, protocol, memory):
    url = f"{protocol}://{triton.url(protocol).replace('127.0.0.1', 'localhost')}"
    done = subprocess.run(
        [sys.executable, "-c", FORKING, url, memory or "", triton.grpc], capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stdout.splitlines()) == (0, ["1 1", "2 2", "3 3", "4 4"]), done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.gpu
def test_a_child_has_cuda_regions_unless_its_parent_used_cuda_first(triton):
    code = f"""
import os, numpy, loadgen

def use():
    try:
        with loadgen.Client("paced", url="grpc://{triton.grpc}", shared_memory="cuda") as client:
            print(client.infer({{"IN": numpy.ones(4, "f")}})["OUT"].tolist(), flush=True)
    except loadgen.LoadgenError as error:
        print(str(error).splitlines()[-1], flush=True)

for _ in range(2):
    if os.fork() == 0:
        use()
        os._exit(0)
    os.wait()
    use()
"""
    child, parent, late_child, parent_again = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).splitlines()
    assert [child, parent, parent_again] == ["[1.0, 1.0, 1.0, 1.0]"] * 3
    assert "forked after its parent used CUDA" in late_child
