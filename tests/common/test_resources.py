"""Cores and memory follow the limits of control groups, here laid out in a folder."""

import os
from types import SimpleNamespace

import psutil
import pytest

from hecompile.common import resources

GB = 1 << 30
NO_LIMIT = 9223372036854771712  # as version 1 writes it
VERSION_2 = "30 20 0:26 {root} {folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = (
    "31 20 0:27 {root} {folder}/memory rw - cgroup cgroup rw,memory\n"
    "32 20 0:28 {root} {folder}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 {root} {folder}/cpuset rw - cgroup cgroup rw,cpuset"
)


@pytest.fixture
def limits(tmp_path, monkeypatch):
    """On a machine of 16 cores and 64 GB, of which 40 are free."""
    monkeypatch.setattr(resources, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    machine = SimpleNamespace(total=64 * GB, available=40 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)

    def read(memberships=None, mounts="", files=(), root="/"):
        folder = tmp_path / "control groups"
        if memberships:
            (tmp_path / "cgroup").write_text(memberships + "\n")
            own = mounts.format(root=root, folder=str(folder).replace(" ", r"\040"))
            (tmp_path / "mountinfo").write_text(f"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n{own}\n")
        for name, text in dict(files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{text}\n")
        memory = (resources.total_memory() / GB, resources.available_memory() / GB)
        return resources.available_cores(), *memory

    return read


def test_without_limits_the_machine_counts(limits):
    assert limits() == (16, 64, 40)
    files = {"cpu.max": "max 100000", "memory.max": "max", "memory.current": GB}
    assert limits("0::/", VERSION_2, files) == (16, 64, 40)


def test_version_2_does_not_count_cached_files_as_used(limits):
    files = {
        "cpu.max": "250000 100000",
        "memory.max": 8 * GB,
        "memory.current": 7 * GB,
        "memory.stat": f"anon {3 * GB}\nshmem {GB}\ninactive_file {2 * GB}\nactive_file {GB}",
    }
    assert limits("0::/", VERSION_2, files) == (2, 8, 4)


def test_the_tightest_group_above_binds_and_no_other(limits):
    files = {
        "pods/cpu.max": "50000 100000",
        "pods/memory.max": 6 * GB,
        "pods/memory.current": 5 * GB,
        "pods/a:b/cpu.max": "800000 100000",
        "pods/a:b/memory.max": 4 * GB,
        "pods/a:b/memory.current": GB,
        "pods/other/memory.max": GB,
    }
    assert limits("0::/pods/a:b", VERSION_2, files) == (1, 4, 1)


@pytest.mark.parametrize(("root", "below"), [("/docker/abc", ""), ("/", "docker/abc/")])
def test_version_1_in_a_container_and_on_its_host(limits, root, below):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": NO_LIMIT,
    } | {
        f"cpu,cpuacct/{below}cpu.cfs_quota_us": 300000,
        f"cpu,cpuacct/{below}cpu.cfs_period_us": 100000,
        f"memory/{below}memory.limit_in_bytes": 4 * GB,
        f"memory/{below}memory.usage_in_bytes": 3 * GB,
        f"memory/{below}memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
    }
    memberships = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n0::/"
    assert limits(memberships, VERSION_1, files, root) == (3, 4, 2)
