"""Finding a GPU without starting CUDA.

Starting CUDA takes a second, fixes which GPUs a process sees, and breaks it in forked children.
Planning must not do that, so it asks the driver's management library (NVML) instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from residency.core.costs import UNKNOWN_GPU, Gpu
from residency.devices import nvcomp

#: It prints the UUID of each card in CUDA's order. Another process runs it, since it starts CUDA.
_LISTING = """
from uuid import UUID
from cuda.bindings import driver
driver.cuInit(0)
for number in range(driver.cuDeviceGetCount()[1] or 0):
    print(f"GPU-{UUID(bytes=driver.cuDeviceGetUuid(number)[1].bytes)}")
"""
_SIMULATE = 'To try a pipeline without a GPU, use device="simulated".'
_visible: dict[object, tuple[object, list[tuple[str, Gpu]]]] = {}


@dataclass(frozen=True, slots=True)
class Link:
    """The PCIe link that a card and its slot both support."""

    generation: int
    lanes: int

    @property
    def rate(self) -> float:
        """Bytes a second each way, after line coding and before the packets' overhead."""
        per_lane = 2.0**self.generation / (8 if self.generation < 3 else 8.125)
        return per_lane * self.lanes * 1e9


@dataclass(frozen=True, slots=True)
class Driver:
    cuda_major: int
    """The newest CUDA that it supports; 0 if it did not say."""
    cards: tuple[Gpu, ...] | None
    """None if the driver is there, but only CUDA itself can list its GPUs."""
    version: str = ""
    links: tuple[Link | None, ...] = ()
    uuids: tuple[str, ...] = ()
    """One for each card, as are the links. The cards are in NVML's order."""


def find_gpu(index: int) -> Gpu | str:
    """The GPU that CUDA would number `index`, or else what is missing and how to get it."""
    if (driver := find_driver()) is None:
        return _without_a_driver(_has_cupy())
    if not _has_cupy():
        return f"{_cupy_advice(driver)} {_SIMULATE}"
    cards = None if driver.cards is None else [gpu for _, gpu in visible_cards()]
    if cards is None:
        return UNKNOWN_GPU
    if index >= len(cards):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if hidden is None else f" with CUDA_VISIBLE_DEVICES={hidden!r}"
        fix = f'Use "cuda:0" to "cuda:{len(cards) - 1}".' if cards else _SIMULATE
        return f"There is no GPU {index}: the NVIDIA driver shows {len(cards)}{why}. {fix}"
    return cards[index]


def find_link(index: int) -> Link | None:
    """The link of the GPU that CUDA would number `index`, if the driver tells."""
    driver, gpu = find_driver(), find_gpu(index)
    cards = zip(driver.cards or (), driver.links, strict=False) if driver else ()
    return next((link for card, link in cards if card is gpu), None)


def is_slow_to_ask() -> bool:
    """Whether there is a driver that has yet to be asked, which takes about 0.1 s."""
    return "pynvml" not in sys.modules and _has_driver() and _has_cupy()


def cuda_library() -> ctypes.CDLL:
    """Loading it starts nothing. Importing NVIDIA's bindings would add 0.1 s to a first call."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def find_driver() -> Driver | None:
    if not _has_driver():
        return None
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError_LibraryNotFound:  # As in some containers, and on embedded boards.
        return Driver(0, None)
    except nvml.NVMLError:
        return None

    def ask(question: str, *about: Any) -> Any:
        """None if the driver will not say."""
        with contextlib.suppress(nvml.NVMLError):
            return None if None in about else getattr(nvml, f"nvml{question}")(*about)
        return None

    def card(handle: Any) -> Gpu:
        memory = ask("DeviceGetMemoryInfo", handle)
        return Gpu(
            ask("DeviceGetName", handle) or UNKNOWN_GPU.name,
            memory and memory.total,
            encodes=nvcomp.is_installed(),
        )

    def link(handle: Any) -> Link | None:
        figures = [ask(f"DeviceGetMaxPcieLink{each}", handle) for each in ("Generation", "Width")]
        return Link(*figures) if all(figures) else None

    try:
        count = ask("DeviceGetCount")
        handles = [ask("DeviceGetHandleByIndex", index) for index in range(count or 0)]
        return Driver(
            cuda_major=(ask("SystemGetCudaDriverVersion") or 0) // 1000,
            cards=None if count is None else tuple(map(card, handles)),
            version=ask("SystemGetDriverVersion") or "",
            links=tuple(map(link, handles)),
            uuids=tuple(ask("DeviceGetUUID", handle) or "" for handle in handles),
        )
    finally:
        nvml.nvmlShutdown()


def visible_cards() -> list[tuple[str, Gpu]]:
    """The cards that CUDA would number, each with a name that it has in every process.

    A number is no such name: each job of a batch system may see its own card as 0.
    """
    settings = os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER")
    driver = find_driver()
    if (known := _visible.get(key := (id(driver), *settings))) is None:
        known = _visible[key] = driver, _listed(driver, *settings)  # It keeps that id in use.
    return known[1]


def _listed(
    driver: Driver | None, setting: str | None, order_by: str | None
) -> list[tuple[str, Gpu]]:
    entries = None if setting is None else [entry.strip() for entry in setting.split(",")]
    if driver is None or driver.cards is None:
        return [(entry, UNKNOWN_GPU) for entry in entries or ["0"]]
    names = (uuid or str(at) for at, uuid in enumerate(driver.uuids or [""] * len(driver.cards)))
    cards = list(zip(names, driver.cards, strict=True))
    is_by_speed = order_by != "PCI_BUS_ID"
    if is_by_speed and any(driver.uuids) and len(set(driver.cards)) > 1:
        order = _fastest_first()
        cards.sort(key=lambda card: -(card[1].memory or 0))  # A guess, if CUDA cannot be asked.
        cards.sort(key=lambda card: order.index(card[0]) if card[0] in order else len(order))
    visible = []
    for entry in map(str, range(len(cards))) if entries is None else entries:
        named = [card for card in cards if entry.startswith("GPU-") and card[0].startswith(entry)]
        if entry.isdecimal() and int(entry) < len(cards):
            visible.append(cards[int(entry)])
        elif entry.startswith(("GPU-", "MIG-")):
            visible.append(named[0] if named else (entry, UNKNOWN_GPU))
        else:  # CUDA stops at the first entry that is not valid.
            break
    return visible


@functools.cache
def _fastest_first() -> list[str]:
    """The UUIDs in CUDA's order, which for unequal cards only CUDA knows."""
    settings = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-c", _LISTING]
    return subprocess.run(command, env=settings, capture_output=True, text=True).stdout.split()


@functools.cache
def _has_driver() -> bool:
    try:
        return bool(cuda_library())
    except OSError:
        return False


@functools.cache
def _has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


@functools.cache
def _without_a_driver(has_cupy: bool) -> str:
    return (
        "No NVIDIA driver was found. If this machine has an NVIDIA GPU, install its driver "
        "(in a container, pass the GPU in, as with docker run --gpus all), and check that "
        f"nvidia-smi runs. {'' if has_cupy else _cupy_advice(None) + ' '}{_SIMULATE}"
    )


def _cupy_advice(driver: Driver | None) -> str:
    major = 12 if driver is not None and 0 < driver.cuda_major < 13 else 13
    other = ' (or "cupy-cuda12x[ctk]" for a CUDA 12 driver)' if driver is None else ""
    return f'CuPy is not installed. Run: pip install "cupy-cuda{major}x[ctk]"{other}.'
