import os

import pytest

from loadgen.load.processes import usable_cores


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
