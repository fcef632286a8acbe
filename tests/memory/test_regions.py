"""Regions, their names and their layout, with no server."""

import os
import pickle
import subprocess
import sys
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadgen.errors import LoadgenError
from loadgen.memory import names, regions
from loadgen.memory.layout import Slices, slice_bytes

REVERSE = """import pickle, sys
from loadgen.memory.regions import attach
region = attach(pickle.load(sys.stdin.buffer))
region.write(300, region.read(256, 4)[::-1])
region.close()"""


@pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_process_shares_a_sealed_region(kind):
    with closing(regions.create(kind, names.new_name("test"), 304, 0)) as region:
        region.write(256, memoryview(b"a\0cd"))
        region.seal()
        assert not (regions.SYSTEM_FOLDER / region.handle.name).exists()
        subprocess.run([sys.executable, "-c", REVERSE], input=pickle.dumps(region.handle), check=True)
        assert region.read(300, 4) == b"dc\0a"


def test_only_the_region_of_a_dead_local_owner_is_an_orphan():
    with subprocess.Popen(["true"]) as dead:
        pass
    own = names.new_name("inputs")
    orphan = own.replace(f"-{os.getpid()}-", f"-{dead.pid}-")
    elsewhere = orphan.replace(orphan.split("-")[1], "0" * 12)
    assert [names.is_orphan(each) for each in (orphan, own, elsewhere, "OUT", f"my-{orphan}")] == [True] + [False] * 4


@given(st.dictionaries(st.sampled_from("ABC"), st.integers(1, 1000), min_size=1), st.integers(1, 5))
def test_slices_are_aligned_apart_and_inside_the_region(sizes, count):
    slices = Slices(regions.Handle("system", "r", slice_bytes(sizes) * count), sizes, count)
    places = sorted((at.offset, at.size) for slot in range(count) for at in slices.places(slot).values())
    assert all(offset % 256 == 0 for offset, _ in places)
    assert all(sum(one) <= other[0] for one, other in pairwise([*places, (slices.region.size, 0)]))


def test_a_missing_cupy_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    with pytest.raises(LoadgenError, match=r"(?s)needs CuPy.*pip install cupy-cuda12x.*--shared-memory system"):
        regions.free_bytes("cuda", 0)


@pytest.mark.parametrize(
    ("gpus", "words"), [(0, r"no usable GPU \(cudaErrorNoDevice\)"), (2, r"(?s)no GPU 2.*--cuda-device from 0 to 1")]
)
def test_a_missing_gpu_is_named(monkeypatch, gpus, words):
    def count():
        if not gpus:
            raise RuntimeError("cudaErrorNoDevice")
        return gpus

    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=RuntimeError)
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(runtime=runtime))
    with pytest.raises(LoadgenError, match=words):
        regions.free_bytes("cuda", 2)
