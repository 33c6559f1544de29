"""A pipeline's in-place changes to its arguments: each is written back, used, or refused."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from residency.core.errors import TraceError
from residency.ir.calls import values_in
from residency.ir.nodes import Value
from residency.trace.storage import Storage, Version
from residency.trace.trace import Trace


@dataclass(slots=True)
class Change:
    """The latest change to one argument."""

    name: str
    source: str
    storage: Storage
    is_read: bool = False
    """Whether it has reached anything."""


class Mutated(NamedTuple):
    """The result of a pipeline that writes to its arguments."""

    result: Any
    arrays: dict[int, Any]
    """What each becomes, by its number among the inputs."""


def note_reads(
    changes: Iterable[Change], trace: Trace, wanted: Any, kept: Sequence[Value] = ()
) -> None:
    """Mark the changes that reach what is wanted, or anything that is computed and kept."""
    if unread := [change for change in changes if not change.is_read]:
        used, lasting = set(values_in(wanted)), set(kept)
        for op in reversed(trace.operations.values()):
            if op.traits.opaque or not (
                used.isdisjoint(op.outputs) and lasting.isdisjoint(op.outputs)
            ):
                used.update(op.inputs)
        for change in unread:
            change.is_read = change.storage.version.value in used


def with_changes(
    result: Any,
    changes: Sequence[Change],
    trace: Trace,
    mutates: Collection[str] | bool,
    value_of: Callable[[Version], Value],
) -> Any:
    """The result, with the changes that are to be written back."""
    written = {}
    for change in changes:
        if mutates is True or change.name.partition("[")[0] in (mutates or ()):
            if (argument := change.storage.argument) is None or argument.name != change.name:
                raise TraceError(
                    f"{change.name} is replaced by {change.source}, and mutates writes back only "
                    f"arrays that are changed in place.\nWrite {change.name}[...] = y instead."
                )
            if change.storage.retired:
                raise TraceError(f"{change.name} {change.storage.retired}")
            written[argument.id[1]] = value_of(change.storage.version)
    result = Mutated(result, written) if written else result
    note_reads(changes, trace, result)
    for change in (change for change in changes if not change.is_read):
        parameter = change.name.partition("[")[0]
        raise TraceError(
            f"The pipeline changes {change.name} ({change.source}), and no result has the change. "
            "The caller's arrays stay as they are.\n"
            f'Return the new value, or change it in place with the option mutates="{parameter}".'
        )
    return result
