"""A pipeline's options, checked when they are given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, get_args

from residency.core.errors import OptionError, choices
from residency.core.units import parse_bytes
from residency.planner.schedule import Strategy
from residency.runtime.registry import DeviceOption
from residency.runtime.station import Station


class PipelineOptions(TypedDict, total=False):
    strategy: Strategy
    device: str
    chunk_bytes: int | str | None


@dataclass(frozen=True, slots=True)
class Options:
    strategy: Strategy = "auto"
    device: DeviceOption = "auto"
    chunk_bytes: int | None = None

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
    if isinstance(value, Station):
        return value
    if isinstance(value, str):
        if value in ("auto", "simulated"):
            return value
        if match := re.fullmatch(r"cuda(?::([0-9]+))?", value):
            return f"cuda:{int(match[1] or 0)}"
    fix = choices(value, ["auto", "cuda", "cuda:N", "simulated"])
    if str(value) == "cpu":
        fix = 'To stay on the CPU, use strategy="cpu".'
    raise OptionError(f"There is no device {value!r}.\n{fix}")


def _chunk_bytes(value: Any) -> Any:
    return None if value is None else parse_bytes(value, "chunk_bytes")


_READERS = {"strategy": _strategy, "device": _device, "chunk_bytes": _chunk_bytes}
