import asyncio
import gc

import numpy as np
import pytest

from loadgen import LoadgenError
from tests.client.ways import PROTOCOLS, WAYS, calling, connect, four


@PROTOCOLS
@WAYS
def test_a_loan_is_written_and_read_in_place(triton, protocol, way):
    with calling(way) as infer, connect(triton, "quick", protocol, shared_memory="system") as client:
        with client.borrow({"IN": (2, 4)}) as loan:
            loan.inputs["IN"][...] = 1
            first = infer(loan)["OUT"]
            assert first.tolist() == [[1] * 4] * 2
            loan.inputs["IN"][1] = 2
            assert infer(client, {"IN": np.zeros((2, 4), np.float32)})["OUT"].sum() == 0  # In another slice.
            infer(loan)
            assert first.tolist() == [[1] * 4, [2] * 4]
            with pytest.raises(TypeError):
                loan.inputs["IN"] = first
        with pytest.raises(LoadgenError, match="only inside its block"):
            infer(loan)
    del client, loan
    gc.collect(1)
    assert first.sum() == 12  # A view that is kept too long must not crash.


def test_tasks_take_turns_at_the_slices(triton):
    async def one(client, number):
        async with client.borrow() as loan:
            loan.inputs["IN"][...] = number
            return (await loan.infer_async())["OUT"].tolist()

    async def main():
        async with connect(triton, "quick", shared_memory="system", max_in_flight=2) as client:
            return await asyncio.gather(*(one(client, number) for number in range(10)))

    assert asyncio.run(main()) == [[[number] * 4] for number in range(10)]


@pytest.mark.parametrize(
    ("model", "memory", "shapes", "words"),
    [
        ("quick", None, None, "Make the client with shared_memory="),
        ("batcher", "system", None, r"'IN' needs a shape.*\n.*to fit \[-1,-1\]"),
        ("quick", "system", {"in": (1, 4)}, "has no input 'in'"),
        ("quick", "system", {"IN": (1, 5)}, r"the model takes \[-1,4\]"),
        ("text", "system", None, "BYTES, which has no fixed size"),
    ],
)
def test_what_cannot_be_lent_is_explained(triton, model, memory, shapes, words):
    client = connect(triton, model, shared_memory=memory)
    with client, pytest.raises(LoadgenError, match=words), client.borrow(shapes):
        pass


@pytest.mark.gpu
@PROTOCOLS
@WAYS
def test_gpu_arrays_go_in_and_come_out(triton, protocol, way):
    import cupy

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    before, client = triton.regions("cuda"), connect(triton, "paced", protocol, shared_memory="cuda")
    with calling(way) as infer, client, cupy.cuda.Stream(non_blocking=True):
        strided = cupy.arange(8, dtype=cupy.float32)[::2]
        got = [infer(client, {"IN": each})["OUT"] for each in (strided, Foreign(strided + 1), four(9)["IN"])]
        with client.borrow() as loan:
            with cupy.cuda.Stream(non_blocking=True):
                loan.inputs["IN"].fill(7)
            got.append(infer(loan)["OUT"].copy())
    assert all(isinstance(array, cupy.ndarray) for array in got)
    assert [array.tolist() for array in got] == [[0, 2, 4, 6], [1, 3, 5, 7], [9] * 4, [7] * 4]
    assert triton.regions("cuda") == before


@pytest.mark.gpu
def test_an_output_that_came_in_the_reply_is_on_the_gpu_too(triton):
    import cupy

    with connect(triton, "batcher", shared_memory="cuda") as client:
        output = client.infer({"IN": cupy.asarray([[1, 2, 3]], cupy.int32)})["OUT"]
    assert isinstance(output, cupy.ndarray) and output.tolist() == [[1, 2, 3]]
