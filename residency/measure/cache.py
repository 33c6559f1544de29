"""Keeping calibrations in the user's cache folder. Whatever goes wrong only means measuring again.

A file is JSON: `format`, the `machine` that it describes, and the `host` and `gpu` figures. Its
name has the format's version and a digest of the machine, so that all can share one folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import platform
from pathlib import Path
from typing import Any

from residency.core.files import cache_folder, write_whole
from residency.devices.discovery import find_driver, find_link
from residency.measure.calibration import Calibration, GpuFigures, HostFigures
from residency.measure.probes import calibrate
from residency.runtime.device_context import DeviceContext
from residency.runtime.memory import host_memory
from residency.runtime.threads import CORES

FORMAT = 1

_log = logging.getLogger("residency")
#: What this process has read or measured, by file name. It serves where nothing can be written.
_known: dict[str, Calibration] = {}


def cached(context: DeviceContext | None) -> Calibration | None:
    machine = described(context)
    if (name := _file_name(machine)) not in _known:
        try:
            stored = json.loads((cache_folder() / name).read_text(encoding="utf-8"))
            _known[name] = _parsed(stored, machine)
        except (OSError, RuntimeError, ValueError, TypeError, KeyError):
            return None
    return _known[name]


def measured(context: DeviceContext | None) -> tuple[Calibration, Path | str]:
    """A new calibration, with its file, or else the reason why it could not be kept."""
    machine = described(context)
    name = _file_name(machine)
    calibration = _known[name] = calibrate(context)
    stored = {"format": FORMAT, "machine": machine, **dataclasses.asdict(calibration)}
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_whole(cache_folder() / name, json.dumps(stored, indent=1))
    except (OSError, RuntimeError) as error:
        _log.info("The calibration could not be kept: %s", error)
        return calibration, str(error)
    return calibration, cache_folder() / name


def described(context: DeviceContext | None) -> dict[str, Any]:
    """All that the figures depend on, as far as the system tells."""
    machine = {"cpu": _processor(), "cores": CORES, "memory": round(host_memory() / 2**30)}
    if context is None:
        return machine
    driver, link = find_driver(), find_link(context.device.index)
    return {
        **machine,
        "gpu": context.device.gpu.name,
        "index": context.device.index,
        "driver": driver.version if driver else "",
        "link": [link.generation, link.lanes] if link else None,
    }


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _file_name(machine: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(machine, sort_keys=True).encode()).hexdigest()
    return f"calibration-{FORMAT}-{digest[:16]}.json"


def _parsed(stored: Any, machine: dict[str, Any]) -> Calibration:
    if (stored["format"], stored["machine"]) != (FORMAT, machine):
        raise ValueError("It describes another machine.")
    host = _figures(HostFigures, stored["host"])
    gpu = _figures(GpuFigures, stored["gpu"]) if "gpu" in machine else None
    if not (host.fresh_rates and 0 < len(host.threads) == len(host.copy_rates)):
        raise ValueError("A list has the wrong length.")
    if gpu is not None:
        curve = (gpu.staged_bytes, gpu.staging_seconds)
        if any(len(each) != 3 for each in (gpu.pinned_rates, gpu.pageable_rates, *curve)):
            raise ValueError("A list has the wrong length.")
        if any(list(each) != sorted(set(each)) for each in curve):
            raise ValueError("A list does not rise.")
    return Calibration(host, gpu)


def _figures(kind: Any, stored: Any) -> Any:
    figures = {}
    for field in dataclasses.fields(kind):
        given, is_list = stored[field.name], field.type.startswith("tuple")
        if not all(1e-9 < number < 1e15 for number in (given if is_list else [given])):
            raise ValueError("A figure is impossible.")
        figures[field.name] = tuple(given) if is_list else given
    return kind(**figures)
