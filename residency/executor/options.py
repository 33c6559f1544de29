"""A pipeline's options, checked when they are given."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypedDict, get_args

from residency.core.errors import OptionError, choices
from residency.core.namespaces import is_a
from residency.core.progress import Progress
from residency.core.units import parse_bytes
from residency.planner.schedule import Strategy
from residency.runtime.device_context import DeviceContext
from residency.runtime.registry import DeviceOption


class PipelineOptions(TypedDict, total=False):
    strategy: Strategy
    device: str
    chunk_bytes: int | str | None
    memory_limit: int | str | None
    host_limit: int | str | None
    scratch: str | os.PathLike[str] | None
    progress: Progress
    output: Literal["host", "device"]
    client: Any
    mutates: bool | str | Sequence[str] | None
    strict: bool
    overwrite: bool
    fuse: bool
    profile: bool | None
    audit: bool
    prefetch: bool
    rtol: float | None
    atol: float | None


@dataclass(frozen=True, slots=True)
class Options:
    strategy: Strategy = "auto"
    device: DeviceOption = "auto"
    chunk_bytes: int | None = None
    memory_limit: int | None = None
    host_limit: int | None = None
    scratch: str | None = None
    progress: Progress = False
    output: Literal["host", "device"] = "host"
    client: Any = None
    mutates: bool | tuple[str, ...] = False
    strict: bool = False
    overwrite: bool = False
    fuse: bool = True
    profile: bool | None = None
    """None leaves it to the method: only some give a run to look at."""
    audit: bool = False
    prefetch: bool = True
    rtol: float | None = None
    atol: float | None = None

    def profiled(self) -> Options:
        """For a call whose run will be seen."""
        return replace(self, profile=True) if self.profile is None else self

    def updated(self, given: Mapping[str, Any]) -> Options:
        for name in given:
            if name not in _READERS:
                raise OptionError(f"A pipeline has no option {name!r}.\n{choices(name, _READERS)}")
        return replace(self, **{name: _READERS[name](value) for name, value in given.items()})


def _strategy(value: Any) -> Any:
    if not isinstance(value, str) or value not in get_args(Strategy):
        raise OptionError(f"There is no strategy {value!r}.\n{choices(value, get_args(Strategy))}")
    return value


def _device(value: Any) -> Any:
    if isinstance(value, DeviceContext):
        return value
    if isinstance(value, str):
        if value in ("auto", "simulated"):
            return value
        if match := re.fullmatch(r"cuda(?::([0-9]+))?", value):
            return f"cuda:{int(match[1] or 0)}"
    fix = choices(value, ["auto", "cuda", "cuda:N", "simulated"])
    if str(value) == "cpu":
        fix = 'To stay on the CPU, use strategy="cpu", or in the command, --strategy cpu.'
    raise OptionError(f"There is no device {value!r}.\n{fix}")


def _output(value: Any) -> Any:
    if not isinstance(value, str) or value not in ("host", "device"):
        raise OptionError(f"There is no output {value!r}.\n{choices(value, ['host', 'device'])}")
    return value


def _client(value: Any) -> Any:
    if value is not None and not is_a(value, "distributed", "Client"):
        raise OptionError(
            f"client={value!r} is not a Dask client.\n"
            "Give distributed.Client(cluster), or distributed.Client(address)."
        )
    if value is not None and value.asynchronous:
        raise OptionError(
            "The client is asynchronous, and a pipeline waits for its result.\n"
            "Give one that was made without asynchronous=True."
        )
    return value


def _mutates(value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return bool(value)
    names = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise OptionError(
            f"mutates={value!r} names no parameter.\nGive a name, several, or True for all."
        )
    return names


def _truth(option: str, value: Any) -> Any:
    if not isinstance(value, bool):
        raise OptionError(f"{option}={value!r} is not a truth value.\nGive True or False.")
    return value


def _progress(value: Any) -> Any:
    if not isinstance(value, bool) and not (isinstance(value, str) and value == "auto"):
        raise OptionError(f'progress={value!r} is not a choice.\nGive True, False or "auto".')
    return value


def _scratch(value: Any) -> Any:
    if value is None:
        return None
    folder = os.path.expanduser(value) if isinstance(value, str | os.PathLike) else ""
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        raise OptionError(
            f"scratch={folder or value!r} is not a folder that can be written to.\n"
            "Create it, or give another."
        )
    return os.path.abspath(folder)


def _size(option: str, value: Any) -> Any:
    return None if value is None else parse_bytes(value, option)


def _tolerance(option: str, value: Any) -> Any:
    if value is not None and not (isinstance(value, Real) and float(value) >= 0):
        raise OptionError(
            f"{option}={value!r} is not a tolerance.\nGive a number from 0, such as 1e-5."
        )
    return None if value is None else float(value)


_SIZES = ("chunk_bytes", "memory_limit", "host_limit")
_SWITCHES = ("strict", "overwrite", "fuse", "audit", "prefetch")
_READERS: dict[str, Callable[[Any], Any]] = {
    "strategy": _strategy,
    "device": _device,
    "output": _output,
    "client": _client,
    "mutates": _mutates,
    **{option: functools.partial(_truth, option) for option in _SWITCHES},
    "profile": lambda value: None if value is None else _truth("profile", value),
    "progress": _progress,
    "scratch": _scratch,
    **{option: functools.partial(_size, option) for option in _SIZES},
    **{option: functools.partial(_tolerance, option) for option in ("rtol", "atol")},
}
