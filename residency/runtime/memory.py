"""How much host memory this process may use."""

from __future__ import annotations

import functools
from pathlib import Path

import psutil


def host_memory() -> int:
    """The least of the machine's memory, its container's limit and the process's own limits."""
    return min([_installed(), *_containers_limits(), *_process_limits().values()])


def free_memory(*, with_swap: bool = False) -> int:
    """What more the process could take now."""
    used = psutil.Process().memory_info()
    swap = psutil.swap_memory().free if with_swap else 0
    private = used.rss - getattr(used, "shared", 0)
    spare = [psutil.virtual_memory().available + swap]
    spare += [limit - private for limit in _containers_limits()]
    parts = used._asdict() | {"rss": private}
    spare += [limit - parts[part] for part, limit in _process_limits().items()]
    return max(int(min(spare)), 0)


@functools.cache
def _installed() -> int:
    return int(psutil.virtual_memory().total)


@functools.cache
def _containers_limits() -> list[int]:
    """A batch system sets its limit on a group somewhere above the process's own."""
    try:
        groups = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        groups = []
    paths = [Path("/"), *(Path(path) for _, kinds, path in groups if kinds in ("", "memory"))]
    limits = []
    for folder in {str(above).lstrip("/") for path in paths for above in (path, *path.parents)}:
        names = [Path(folder, "memory.max"), Path(folder, "memory.high")]
        for name in (*names, Path("memory", folder, "memory.limit_in_bytes")):
            try:
                limits.append(int(("/sys/fs/cgroup" / name).read_text()))
            except (OSError, ValueError):
                continue
    return limits


def _process_limits() -> dict[str, int]:
    """Those that `ulimit` sets, by the part of the process's memory that each applies to."""
    if not psutil.LINUX:
        return {}
    kinds = {"vms": psutil.RLIMIT_AS, "data": psutil.RLIMIT_DATA, "rss": psutil.RLIMIT_RSS}
    limits = {part: psutil.Process().rlimit(kind)[0] for part, kind in kinds.items()}
    return {part: limit for part, limit in limits.items() if limit != psutil.RLIM_INFINITY}
