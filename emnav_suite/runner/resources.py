"""How many jobs fit in the cores and the memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

JOB_BYTES = 2 << 30  # the memory that is reserved for a job, and on a GPU as much again
PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def read_memory_limits(core_count: int) -> Iterator[int]:
    """Yield the host's memory, Slurm's allocation, and the limit of each enclosing cgroup, in bytes."""
    yield psutil.virtual_memory().total
    for variable, factor in ("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", core_count):
        if megabytes := int(os.environ.get(variable) or 0):  # 0 is the whole node
            yield factor * megabytes << 20
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controller, cgroup = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1 or v2
        for path in (Path(cgroup) / file_name).parents:
            with suppress(OSError, ValueError):  # no such controller, or "max"
                yield int(Path(f"{CGROUP_ROOT}/{controller}/{path}", file_name).read_text())


def get_max_workers() -> int:
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(core_count, min(read_memory_limits(core_count)) // JOB_BYTES))
