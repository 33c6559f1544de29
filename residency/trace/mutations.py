"""A pipeline's in-place changes to its arguments: each is written back, used, or refused."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from residency.core.errors import TraceError
from residency.ir.calls import values_in
from residency.ir.nodes import Value
from residency.trace.trace import Trace


class Change(NamedTuple):
    """The latest change to one argument."""

    name: str
    value: Value
    source: str
    argument: Value | None = None
    """The input of which `value` is the new state. None if it stands for a part, or for none."""


class Mutated(NamedTuple):
    """The result of a pipeline that writes to its arguments."""

    result: Any
    arrays: dict[int, Any]
    """What each becomes, by its number among the inputs."""


def with_changes(
    result: Any, changes: Sequence[Change], trace: Trace, mutates: Collection[str] | bool
) -> Any:
    """The result, with the changes that are to be written back."""
    written = {}
    for change in changes:
        parameter = change.name.partition("[")[0]
        if mutates is True or parameter in (mutates or ()):
            if change.argument is None:
                raise TraceError(
                    f"{change.name} is changed through a view or by assignment ({change.source}), "
                    "and mutates writes back only whole arrays that are changed in place.\n"
                    f"Change all of it, as in {change.name} += y, or return the new value."
                )
            written[change.argument.id[1]] = change.value
    result = Mutated(result, written) if written else result
    used = set(values_in(result))
    for op in reversed(trace.operations.values()):
        if op.traits.opaque or not used.isdisjoint(op.outputs):
            used.update(op.inputs)
    for change in (change for change in changes if change.value not in used):
        parameter = change.name.partition("[")[0]
        raise TraceError(
            f"The pipeline changes {change.name} ({change.source}), and no result has the change. "
            "The caller's arrays stay as they are.\n"
            f'Return the new value, or change it in place with the option mutates="{parameter}".'
        )
    return result
