"""The cores and memory that this process may use, inside a container too."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def read(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []


def cgroups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, whose limits apply too, under cgroup v1 and v2."""
    for line in read(MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (group, *group.parents))


def usable_cores() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    for group in cgroups("cpu"):
        quota = read(group / "cpu.max") or read(group / "cpu.cfs_quota_us") + read(
            group / "cpu.cfs_period_us"
        )
        if quota and quota[0].isdigit():
            cores = min(cores, ceil(int(quota[0]) / int(quota[1])))
    return cores


def free_memory() -> int:
    """In bytes. Page cache counts as free, since the kernel gives it up on demand."""
    free = psutil.virtual_memory().available
    for group in cgroups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            [used] = read(group / "memory.current") or read(group / "memory.usage_in_bytes")
            words = read(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            files = sum(
                int(stat.get(f"total_{name}", stat[name])) for name in ("active_file", "inactive_file")
            )
            free = min(free, int(limit[0]) - int(used) + files)
    return free
