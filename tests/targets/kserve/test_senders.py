"""What a real Triton receives from each sender, and what each makes of the reply."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from loadgen.errors import LoadgenError
from loadgen.inputs.workload import Request, Tensor
from loadgen.plan import Endpoint
from loadgen.targets import make_sender
from tests.support import DATATYPES
from tests.targets.driving import (
    CLIENTS,
    HALVES,
    NUMPY,
    WAYS,
    Waiter,
    described,
    exchange,
    job_for,
    received,
    sample,
    strings,
)
from tests.wire import frames as f
from tests.wire.peer import GrpcPeer, on_uvloop, serving

MAIN_WAYS = ("grpc", "stream", "binary-binary", "json-json")
every_client = pytest.mark.parametrize("client", CLIENTS)


@pytest.fixture(autouse=True)
def _fresh_records(triton):
    triton.records("recorder")


def assert_echoed(triton, way, client, requests, times=2, **transport):
    """Each is sent again, since a sender may keep what it built the first time."""
    names = [each.name for each in requests[0].inputs if each.datatype not in HALVES or not way.endswith("json")]
    job = job_for(triton, way, client, requests, [f"OUT_{name}" for name in names], **transport)
    order = [index for index in range(len(requests)) for _ in range(times)]
    replies = exchange(job, [[index] for index in order])
    for index, reply, record in zip(order, replies, triton.records("recorder"), strict=True):
        sent = {each.name: described(each) for each in requests[index].inputs}
        assert received(record) == sent
        assert {each.name: described(each) for each in reply()} == {f"OUT_{name}": sent[name] for name in names}


def of_every_datatype(way, size):
    datatypes = [each for each in DATATYPES if each not in HALVES or not way.startswith("json")]
    return Request(tuple(sample(each, size, seed, "json" in way) for seed, each in enumerate(datatypes)))


@every_client
@pytest.mark.parametrize("way", WAYS)
def test_every_datatype_arrives_and_returns_unchanged(triton, way, client):
    assert_echoed(triton, way, client, [of_every_datatype(way, size) for size in (4, 1000, 20_000)])


@every_client
@pytest.mark.parametrize(("way", "datatype"), [*zip(MAIN_WAYS, ("FP16", "BF16", "FP32", "BYTES"), strict=True)])
def test_large_tensors_arrive_and_return_unchanged(triton, way, datatype, client):
    size = 50_000_000 if client == "loadgen" else 5_000_000  # tritonclient need only pass gRPC's limit of 4 MiB.
    assert_echoed(triton, way, client, [Request((sample(datatype, size, text="json" in way),))], times=1)


@every_client
@pytest.mark.parametrize("way", ["grpc", "stream"])
@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compressed_requests_arrive_unchanged(triton, way, client, compression):
    assert_echoed(triton, way, client, [of_every_datatype(way, size) for size in (4, 20_000)], compression=compression)


@every_client
@pytest.mark.parametrize("way", MAIN_WAYS)
def test_batches_and_empty_tensors_arrive(triton, way, client):
    rows = Tensor("INT16", "INT16", (3, 1), (b"\x01\x00", b"\xff\x7f", b"\x00\x80"))
    words = Tensor("BYTES", "BYTES", (3, 1), tuple(strings([word]) for word in (b"a", b"", b"ccc")))
    assert_echoed(triton, way, client, [Request((rows, Tensor("FP32", "FP32", (3, 0), (b"",) * 3), words))])


@every_client
def test_json_carries_the_extremes_of_each_datatype(triton, client):
    rows = {name: [np.iinfo(NUMPY[name]).min, np.iinfo(NUMPY[name]).max] for name in DATATYPES if "INT" in name}
    rows["FP32"] = [np.finfo("f4").max, np.finfo("f4").smallest_subnormal, 0.1, np.inf, -np.inf, np.nan]
    inputs = [Tensor(name, name, (1, len(row)), (np.array(row, NUMPY[name]).tobytes(),)) for name, row in rows.items()]
    assert_echoed(triton, "json-binary", client, [Request(tuple(inputs))])


@every_client
def test_bytes_that_json_cannot_hold_are_refused_naming_the_binary_form(triton, client):
    job = job_for(triton, "json-binary", client, [Request((sample("BYTES", 100),))], ["OUT_BYTES"])
    with pytest.raises(LoadgenError, match=r"(?s)'BYTES'.*not UTF-8.*--input-tensor-format binary"):
        exchange(job)


@every_client
@pytest.mark.parametrize("way", MAIN_WAYS)
def test_parameters_arrive_with_their_types(triton, way, client):
    own = {"yes": True, "no": False, "least": -(2**63), "one": 1, "half": 0.5, "whole": 2.0, "text": 'é:"', "nil": ""}
    scheduling = {"priority": 1, "timeout": 60_000_000}  # Triton keeps these two from the model.
    exchange(job_for(triton, way, client, [Request((sample("INT32", 4),))], ["OUT_INT32"], parameters=own | scheduling))
    [record] = triton.records("recorder")
    assert repr(sorted(record["parameters"].items())) == repr(sorted(own.items()))


@every_client
@pytest.mark.parametrize("way", MAIN_WAYS)
def test_each_slot_gets_its_own_reply_which_can_be_kept_on_disk(triton, way, client):
    requests = [Request((sample("INT64", 64, seed),)) for seed in range(6)]
    rounds = [range(6), range(5, -1, -1)]
    replies = exchange(job_for(triton, way, client, requests, ["OUT_INT64"]), rounds)
    assert [described(pickle.loads(pickle.dumps(reply))()[0]) for reply in replies] == [
        described(requests[index].inputs[0]) for each in rounds for index in each
    ]


@pytest.mark.parametrize(
    ("way", "client", "compression"),
    [
        *((way, client, "none") for way in MAIN_WAYS for client in CLIENTS),
        ("grpc", "loadgen", "gzip"),
        ("stream", "loadgen", "deflate"),
    ],
)
def test_varied_requests_are_unique_across_slots_and_workers(triton, way, client, compression):
    """What lies before the tail, and the other input, stay as they were."""
    datatypes = [each for each in DATATYPES if each not in HALVES or "json" not in way]
    fixed = [sample("UINT8" if each == "INT8" else "INT8", 2) for each in datatypes]
    varied = [sample(each, 56, text=True) for each in datatypes[:-1]]
    varied.append(Tensor("BYTES", "BYTES", (1, 2), (strings([b"a", b'"]}]']),)))
    job = job_for(
        triton, way, client, map(Request, zip(varied, fixed, strict=True)), ["OUT_INT8"], compression=compression
    )
    for worker in range(2):
        rounds = [slots for index in range(len(datatypes)) for slots in ([index, index], [index])]
        exchange(replace(job, first_variation=2**47 - 2, worker=worker, workers=2), rounds)
    records = triton.records("recorder")
    for index, (tensor, other) in enumerate(zip(varied, fixed, strict=True)):
        own = [record for number, record in enumerate(records) if number // 3 % len(datatypes) == index]
        seen = {bytes.fromhex(record["inputs"][tensor.name]["hex"]) for record in own}
        assert len(seen) == len(own) == 6
        assert all(received(record)[other.name] == described(other) for record in own)
        if tensor.datatype == "BYTES":
            assert {(each[:13], len(each)) for each in seen} == {(strings([b"a"]) + b'\x10\0\0\0"]}]', 25)}
        else:
            kept = 0 if "INT" in tensor.datatype else 8
            assert {(each[:kept], len(each)) for each in seen} == {(tensor.data[:kept], 56)}


@pytest.mark.parametrize("way", ["grpc", "binary-binary", "json-binary"])
def test_a_large_varied_batch_changes_only_at_its_end(triton, way):
    row = sample("FP32", 40_000, text=True).data
    request = Request((Tensor("FP32", "FP32", (2, 10_000), (row, row)),))
    job = replace(job_for(triton, way, "loadgen", [request], ["OUT_FP32"]), first_variation=5)
    echoes = [np.frombuffer(reply()[0].data, "f4") for reply in exchange(job, [[0, 0], [0]])]
    assert [list(each[-2:] * 2**24) for each in echoes] == [[5, 0], [6, 0], [7, 0]]
    assert all(each[:-2].tobytes() == (row * 2)[:-8] for each in echoes)


@on_uvloop
async def test_each_refused_stream_is_a_failure_and_is_not_sent_again():
    def refuse_some(peer, stream_id, _):
        peer.write(f.reply(stream_id) if len(peer.requests) % 5 else f.reset(stream_id, 7))

    peers, job = [], job_for(None, "grpc", "loadgen", [Request((sample("FP32", 4),))], ["OUT_FP32"])
    async with serving(lambda: GrpcPeer(peers, refuse_some, f.settings())) as (pool, _):
        sender = make_sender(replace(job, endpoint=Endpoint(pool.address.host, pool.address.port)))
        for number in range(1, 481):  # Well past the point at which replies are matched by their pattern.
            await sender.open(1, 1, waiter := Waiter(1))
            sender.send(0, 0, None)
            sender.flush()
            assert (await waiter.outcomes[0] is None) == bool(number % 5)
        await sender.close()
    assert len(peers[0].requests) == 480
