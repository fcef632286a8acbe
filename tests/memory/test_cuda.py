"""CUDA errors and their advice, through real CuPy."""

import sys
from contextlib import closing

import pytest

from loadgen.errors import LoadgenError
from loadgen.memory import cuda, regions
from tests.cuda_stand_in import UUIDS

# The stand-in's call that fails with its status, the driver's CUDA version, and words that only this cause has.
CAUSES = {
    "out of memory": ("cudaMalloc:2", 12020, "The GPU is out of memory"),
    "Jetson": ("cudaIpcGetMemHandle:801", 12020, "no CUDA IPC, as on Jetson and under WSL2"),
    "old driver": ("cudaGetDeviceCount:35", 11040, "supports CUDA 11.4, which is too old"),
    "no driver": ("cudaGetDeviceCount:35", 0, "No NVIDIA driver is loaded"),
    "driver updated": ("cudaGetDeviceCount:803", 12020, "does not match its kernel module"),
    "no GPU": ("cudaGetDeviceCount:100", 12020, "CUDA_VISIBLE_DEVICES"),
    "exclusive GPU": ("cudaSetDevice:46", 12020, "--compute-mode=DEFAULT"),
    "forked": ("cudaSetDevice:3", 12020, "'spawn'"),
    "unknown": ("cudaMalloc:999", 12020, "Check nvidia-smi, or use --shared-memory system"),
}


@pytest.mark.gpu
@pytest.mark.stand_in
@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_has_its_own_advice(monkeypatch, cause):
    failure, driver, advice = CAUSES[cause]
    monkeypatch.setenv("STAND_IN_FAIL", failure)
    monkeypatch.setenv("STAND_IN_DRIVER", str(driver))
    with pytest.raises(LoadgenError) as caught:
        regions.create("cuda", regions.new_name("test"), 16, 0)
    message = str(caught.value)
    assert [words for _, _, words in CAUSES.values() if words in message] == [advice]
    assert f"cudaError{failure.partition(':')[2]}:" in message


@pytest.mark.gpu
def test_more_than_the_gpu_holds_is_out_of_memory():
    with pytest.raises(LoadgenError, match=r"(?s)cannot allocate 1,125,899,906,842,624 bytes.*out of memory.*lower -b"):
        regions.create("cuda", regions.new_name("test"), 1 << 50, 0)


@pytest.mark.gpu
def test_a_gpu_that_is_not_there_is_named_with_the_choices():
    import cupy

    count = cupy.cuda.runtime.getDeviceCount()
    with pytest.raises(LoadgenError, match=rf"no GPU {count}.\nGive --cuda-device from 0 to {count - 1}"):
        cuda.free_bytes(count)


def test_a_missing_cupy_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(LoadgenError, match=r"(?s)needs CuPy.*pip install cupy-cuda12x.*--shared-memory system"):
        cuda.free_bytes(0)


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_uuid_with_a_zero_byte_gives_its_start():
    whole = [uuid.removeprefix("GPU-").replace("-", "") for uuid in UUIDS]
    assert cuda.uuid_prefixes(0) == [whole[0], whole[1][:10]]


@pytest.mark.gpu
@pytest.mark.stand_in
def test_gpu_memory_is_freed_with_its_last_view(cuda_events):
    with closing(regions.create("cuda", regions.new_name("test"), 77, 0)) as region:
        view = region.memory.view(0, "uint8", (4,))
    assert [event.name for event in cuda_events() if event.size == 77] == ["malloc"]
    del view
    assert [event.name for event in cuda_events() if event.size == 77] == ["malloc", "free"]
