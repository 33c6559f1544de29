"""Which of a trace's specs are guesses, and what the pipeline's function has read of others.

A guess passes on to all that follows from it, unless a callee's result is fixed. Unknown lengths
leave the dtype and the rank known. A result that is guessed altogether does not.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from residency.core.errors import KernelError
from residency.ir.callees import Description
from residency.ir.nodes import Operation, Value, ValueId


class Guesses:
    def __init__(self, earlier: Guesses | None = None) -> None:
        """Those of a revision remember what was read of the `earlier` ones."""
        self._culprits: dict[int, int] = {}
        """For each operation whose outputs are a guess, the one whose unknown result is why."""
        self._opaque: dict[int, int] = {}
        """The same, where not even the dtype and the rank are known."""
        self._read: dict[tuple[ValueId, str], Any] = earlier._read if earlier else {}

    def note(self, operation: Operation, described: Description) -> None:
        """Take in an operation whose real result is not known."""
        number, traits = operation.id, operation.traits
        culprits = self.behind_any(operation.inputs) if self._culprits else []
        if traits.guessed or described.body.declared:
            culprits.append(number)
        if culprits and (traits.unsure or not described.fixed):
            self._culprits[number] = culprits[0]
            unknown = [self._opaque[x.id[0]] for x in operation.inputs if x.id[0] in self._opaque]
            if traits.guessed or (unknown and not described.fixed):
                self._opaque[number] = (
                    unknown[0] if unknown and described.returns is not None else number
                )

    def behind(self, value: Value, attribute: str) -> int | None:
        return (self._opaque if attribute in ("dtype", "ndim") else self._culprits).get(value.id[0])

    def behind_any(self, values: Sequence[Value]) -> list[int]:
        return [self._culprits[v.id[0]] for v in values if v.id[0] in self._culprits]

    def read(self, value: Value, attribute: str) -> Any:
        """Part of a value's spec, for the pipeline's function. No revision may then change it."""
        return self._read.setdefault((value.id, attribute), getattr(value.spec, attribute))

    def read_type(self, value: Value) -> None:
        """The function has asked whether it is an array or a scalar, and of what dtype."""
        self._read[value.id, "type"] = value.name, _type_of(value)

    def check_reads(self, now: Mapping[ValueId, Any]) -> None:
        """`now` has what each value has become in a revision."""
        for (key, attribute), read in self._read.items():
            if attribute == "type":
                if key in now and _type_of(now[key]) is not read[1]:
                    raise KernelError(
                        f"The pipeline tested the type of {read[0]} before its kernel had run, and "
                        f"took it for {read[1].__name__}, which it is not.\n"
                        "Declare returns= on that kernel."
                    )
            elif (
                isinstance(value := now.get(key), Value) and getattr(value.spec, attribute) != read
            ):
                raise KernelError(
                    f"The pipeline read the {attribute} of {value.name} as {read}, which a sample "
                    f"had suggested, and the real value is {value.spec}.\n"
                    "Declare returns= on the kernel with reduce that it comes from."
                )


def _type_of(result: Any) -> type:
    if not isinstance(result, Value):
        return type(result)
    return np.ndarray if result.spec.shape else result.spec.dtype.type
