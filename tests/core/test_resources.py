import os

import pytest

from covidapp.core import resources


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_cpu_count", "expected_bytes"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "2000000"}, 2, 2_000_000),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "5"}, 3, 5),
        (
            "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "7"},
            4,
            7,
        ),
        (
            "1:cpu:/\n2:memory:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "9"},
            64,
            9,
        ),
    ],
)
def test_cgroup_limits_override_host_resources(
    tmp_path, monkeypatch, cgroup, files, expected_cpu_count, expected_bytes
):
    for name, text in {"cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert resources.get_cpu_count.__wrapped__() == expected_cpu_count
    assert resources.get_memory_limit_bytes() == expected_bytes
