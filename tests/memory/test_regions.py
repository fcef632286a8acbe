"""Regions and their names, with no server."""

import os
import pickle
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from loadgen.memory import regions

REVERSE = """import pickle, sys
from loadgen.memory.regions import attach
region = attach(pickle.load(sys.stdin.buffer))
region.write(300, region.read(256, 4)[::-1])
region.close()"""


@pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_another_process_shares_an_unlinked_region(kind):
    with closing(regions.create(kind, regions.new_name("test"), 304, 0)) as region:
        region.write(256, memoryview(b"a\0cd"))
        region.unlink()
        assert not (regions.SYSTEM_FOLDER / region.handle.name).exists()
        subprocess.run([sys.executable, "-c", REVERSE], input=pickle.dumps(region.handle), check=True)
        assert region.read(300, 4) == b"dc\0a"


def test_only_the_region_of_a_dead_local_owner_is_an_orphan():
    with subprocess.Popen(["true"]) as dead:
        pass
    own = regions.new_name("inputs")
    orphan = own.replace(f"-{os.getpid()}-", f"-{dead.pid}-")
    elsewhere = orphan.replace(orphan.split("-")[1], "0" * 12)
    assert [regions.is_orphan(each) for each in (orphan, own, elsewhere, "OUT", f"my-{orphan}")] == [True] + [False] * 4


@pytest.mark.parametrize("kind", ["system", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_memory_outlasts_an_attachment_and_lasts_as_long_as_a_view(kind):
    region = regions.create(kind, regions.new_name("test"), 8, 0)
    regions.attach(region.handle).close()
    region.write(4, bytes([1, 2, 3, 4]))
    view = region.memory.view(5, np.dtype(np.uint8), (3,))
    region.close()
    region.close()
    assert view.tolist() == [2, 3, 4]
    assert not (regions.SYSTEM_FOLDER / region.handle.name).exists()
