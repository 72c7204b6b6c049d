"""CPU and memory limits of this process. In a container, `os` reports the host's and ignores the cgroup quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@cache
def get_cpu_count() -> int:
    """Return the number of usable CPUs: the smaller of the affinity mask and the cgroup quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory in _find_cgroup_directories("cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(numbers := _read_integers(directory, file_names)) == 2:
                quota, period = numbers
                counts.append(math.ceil(quota / period))
    return min(counts)


def get_memory_limit_bytes() -> int | None:
    """Return the smaller of physical memory and the cgroup limit, or None if neither is known."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for directory in _find_cgroup_directories("memory"):
        limits += _read_integers(directory, ["memory.max", "memory.limit_in_bytes"])
    return min(limits, default=None)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup (v1 or v2) and its ancestors, any of which can set a limit."""
    for line in PROCESS_CGROUP_FILE.read_text().splitlines() if PROCESS_CGROUP_FILE.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = Path(name.lstrip("/"))
            yield from (root / path for path in (cgroup, *cgroup.parents))


def _read_integers(directory: Path, file_names: list[str]) -> list[int]:
    """Read the integers in the files that exist. "max" and -1 mean no limit, and are omitted."""
    numbers = []
    for name in file_names:
        with suppress(OSError):
            numbers += [int(token) for token in (directory / name).read_text().split() if token.isdecimal()]
    return numbers
