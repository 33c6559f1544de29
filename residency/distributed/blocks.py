"""The small tasks that move host data between slabs, and where that data lies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from residency.core.errors import InputError, KernelError
from residency.core.pieces import chunk_of
from residency.core.spec import HostArray, Spec, conforms
from residency.distributed.counts import REPORT
from residency.ir.nodes import ValueId
from residency.runtime.results import describe
from residency.trace.inputs import accepted

Key = tuple[Any, ...]


class Block(NamedTuple):
    key: Key
    span: range
    """Its range along the axis that the value is cut along, if it is."""
    owner: str | None
    """The worker that has it, where that is known."""


class Distribution(NamedTuple):
    """A value that is in the outcomes of some tasks."""

    axis: int | None
    outcomes: Sequence[Block]
    entry: tuple[ValueId, int]


def picked(
    outcome: Mapping[object, Any], entry: tuple[ValueId, int], name: str, spec: Spec | None
) -> Any:
    """`spec` is given where nobody can plan again if it is wrong."""
    found = outcome[REPORT].returned[entry[0]]
    if spec is not None and not (isinstance(found, Spec) and conforms(found, spec)):
        raise KernelError(
            f"{name} turned out to be {describe(found)}, and the lazy array was built for {spec}.\n"
            "Declare returns= on the kernels that lead to it, with None for a length that depends "
            "on the data. Or use run(...), which plans again."
        )
    return outcome[entry]


def checked(block: Any, name: str, spec: Spec) -> HostArray:
    """A block of the user's Dask array, which need not be what the array says."""
    array = np.asarray(accepted(f"A block of {name}", np.asanyarray(block)))
    if array.shape != spec.shape or not np.can_cast(array.dtype, spec.dtype):
        raise InputError(
            f"{name} says that a block is {spec}, and it is {Spec.of(array)}.\n"
            "Give the right dtype and chunks where the Dask array is made, as in map_blocks."
        )
    return array.astype(spec.dtype, copy=False)


def part(block: Any, axis: int, inside: range) -> HostArray:
    """A copy, since a view would keep all of the block alive."""
    return np.array(chunk_of(block, axis, inside), order="C")


def loaded(block: Any) -> HostArray:
    return np.asarray(block)


def concatenated(axis: int, *blocks: Any) -> HostArray:
    return np.concatenate(list(map(np.asarray, blocks)), axis)
