import asyncio
import os
import signal
from functools import partial

import psutil
import pytest

from loadgen.load.pool import WorkerLostError
from loadgen.load.processes import ProcessLauncher, usable_cores
from loadgen.load.worker import Worker


@pytest.fixture
def cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def count(membership, files):
        for name, text in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return usable_cores(tmp_path, tmp_path / "self")

    return count


def test_with_no_quota_the_affinity_decides(cores):
    assert cores("0::/a", {"a/cpu.max": "max 100000"}) == 16


def test_the_tightest_quota_above_the_process_decides(cores):
    assert cores("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "350000 100000"}) == 3


def test_a_container_sees_its_own_group_at_the_root(cores):
    assert cores("0::/", {"cpu.max": "50000 100000"}) == 1


@pytest.mark.parametrize(("quota", "expected"), [("400000", 4), ("-1", 16)])
def test_version_1_has_a_tree_for_each_controller(cores, quota, expected):
    files = {"cpu/cpu.cfs_quota_us": quota, "cpu/cpu.cfs_period_us": "100000"}
    assert cores("5:memory:/x\n4:cpu,cpuacct:/docker/x", files) == expected


def with_a_worker(scenario):
    """Gives the scenario a handle and its process, once that has answered a call."""

    async def run():
        launcher = ProcessLauncher("loadgen.errors")
        (handle,) = await launcher.launch(1, None)
        process = psutil.Process(int(handle.name.split()[-1]))
        try:
            assert (await handle.call(Worker.end)).fault is None
            await scenario(handle, process)
        finally:
            await handle.end(closed=False)
            await launcher.close()
        assert not process.is_running()

    asyncio.run(run())


def test_a_worker_outlives_the_terminals_signals_and_a_call_that_is_given_up():
    async def scenario(handle, process):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            process.send_signal(number)
        abandoned = asyncio.create_task(handle.call(Worker.end))
        await asyncio.sleep(0)
        abandoned.cancel()
        assert "AssertionError" in (await handle.call(partial(Worker.collect, wait_s=0))).fault  # No level is held.
        process.suspend()  # It must still be ended.

    with_a_worker(scenario)


def test_a_call_to_a_worker_that_dies_says_how_it_died():
    async def scenario(handle, process):
        process.kill()
        for _ in range(2):
            with pytest.raises(WorkerLostError, match=f"worker process {process.pid} was killed by SIGKILL"):
                await handle.call(Worker.end)

    with_a_worker(scenario)
