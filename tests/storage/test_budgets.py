import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import tiga as tg
from tiga.kernels import threads
from tiga.storage import budgets
from tiga.storage.budgets import GiB, MiB, cgroup_limits, format_bytes, parse_budget, parse_tiers


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, 0), (np.int64(5), 5), ("17", 17), ("3B", 3), ("2KiB", 2048), (" 512 MiB ", 512 * MiB)],
)
def test_budgets(value, expected):
    assert parse_budget(value) == expected


@pytest.mark.parametrize("value", [-1, True, 1.5, None, "", "1GB", "1.5GiB", "-1MiB", "MiB", "٣"])
def test_what_is_not_a_budget(value):
    with pytest.raises(ValueError, match="512MiB"):
        parse_budget(value)


def test_tiers_get_their_canonical_names():
    assert parse_tiers({"host": "1KiB", "ssd": 5, "hbm": 0}) == {
        "ram": 1024,
        "nvme": 5,
        "device": 0,
    }


@pytest.mark.parametrize("memory", [{"tape": 1}, {"ram": 1, "host": 2}, {"nvme": "auto"}])
def test_bad_tiers(memory):
    with pytest.raises(ValueError, match="tier"):
        parse_tiers(memory)


def test_sizes_in_words():
    assert list(map(format_bytes, [0, 1023, 1536, GiB])) == ["0 B", "1023 B", "1.5 KiB", "1 GiB"]


@pytest.mark.parametrize(
    ("membership", "files", "smallest"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 700, "c/memory.max": 1}, 700),
        ("0::/a", {"a/memory.max": 700, "a/memory.high": 600}, 600),
        ("0::/seen/from/the/host", {"memory.max": 500}, 500),
        ("0::/", {"memory.max": "max"}, None),
        (
            "5:cpu,cpuacct:/c\n4:memory:/a/b\n0::/",
            {
                "memory/a/b/memory.limit_in_bytes": 9223372036854771712,
                "memory/a/memory.limit_in_bytes": 400,
                "memory/c/memory.limit_in_bytes": 1,
            },
            400,
        ),
        ("4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": 300}, 300),
    ],
    ids=["v2 ancestor", "v2 high", "v2 container", "v2 unlimited", "v1 ancestor", "v1 container"],
)
def test_cgroup_trees(tmp_path, membership, files, smallest):
    write_cgroups(tmp_path, membership, files)
    assert min(cgroup_limits(tmp_path), default=None) == smallest


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/seen/from/the/host", {"cpu.max": "5000 10000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("4:cpuset:/\n3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1000}, 8),
        (
            "3:cpu,cpuacct:/a/b\n0::/",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": 2000, "cpu,cpuacct/a/cpu.cfs_period_us": 1000},
            2,
        ),
        ("3:cpuacct,cpu:/a", {"cpu/cpu.cfs_quota_us": 4000, "cpu/cpu.cfs_period_us": 1000}, 4),
    ],
)
def test_threads_follow_the_cpu_quota(tmp_path, monkeypatch, membership, files, expected):
    write_cgroups(tmp_path, membership, files)
    monkeypatch.setattr(threads, "cpu_quotas", partial(threads.cpu_quotas, tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("TIGA_NUM_THREADS", raising=False)
    assert threads.thread_count() == expected
    monkeypatch.setenv("TIGA_NUM_THREADS", "16")
    assert threads.thread_count() == 16


def write_cgroups(root, membership, files):
    tree = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in (tree | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{value}\n")


def test_a_system_without_cgroups(tmp_path):
    assert not list(cgroup_limits(tmp_path))


@pytest.mark.parametrize(
    ("limits", "held", "expected"),
    [([], 0, 8 * GiB), ([64 * GiB, GiB], 0, 512 * MiB), ([GiB], 896 * MiB, 96 * MiB)],
)
def test_auto_is_a_share_of_the_smallest_limit(monkeypatch, limits, held, expected):
    monkeypatch.setattr(budgets, "cgroup_limits", lambda: limits)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16 * GiB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=held))
    assert parse_budget("auto") == expected


def test_memory_that_is_freed_after_its_scope_is_not_pooled():
    with tg.execution(memory={"ram": "8MiB"}) as run:
        tg.empty(1 << 18)
        assert run.memory_report()["pooled_bytes"] == 1 << 20
        survivor = tg.empty(1 << 18)
    del survivor
    assert run.memory_report()["pooled_bytes"] == run.memory_report()["live_bytes"]["ram"] == 0
