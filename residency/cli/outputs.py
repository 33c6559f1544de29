"""Matching a pipeline's results to the files that `-o` names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from residency.api.outputs import OutputFiles, keys_of
from residency.cli.inputs import split_name
from residency.core.errors import OptionError, choices
from residency.core.spec import HostArray, Spec
from residency.core.trees import Path, keyed_leaves
from residency.io.boxes import Box
from residency.io.dimensions import Dimensions
from residency.io.locations import Location
from residency.io.regions import Backend, Compression
from residency.ir.nodes import Value
from residency.runtime.output_targets import OutputTarget

#: A result with no more elements is printed, if it is not saved.
MOST_SHOWN = 64


class Outputs:
    def __init__(self, words: Sequence[str], *, overwrite: bool) -> None:
        named = [split_name(word) for word in words]
        if len({bool(name) for name, _ in named}) > 1:
            raise OptionError("Some outputs have a name and some have none.\nName all, or none.")
        self._names = [name for name, _ in named if name]
        self._locations = [Location.of(text, is_output=True) for _, text in named]
        self.files = OutputFiles(self._locations, overwrite=overwrite)
        self._dropped: dict[Path, _Dropped] = {}

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        self.files.check_spares(inputs.values())

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        dropped = {
            path: self._dropped.setdefault(path, _Dropped())
            for path, leaf in keyed_leaves(result)
            if isinstance(leaf, Value) and leaf.spec.size > MOST_SHOWN and path not in unsure
        }
        return {**dropped, **self.files.output_targets(result, self._wanted(result, unsure))}

    def _wanted(self, result: Any, unsure: Collection[Path]) -> list[tuple[Path, Location]]:
        """The part of the result that each output is for."""
        locations = self._locations
        if len(locations) < 2 and not self._names:
            return [((), location) for location in locations]
        if () in unsure:
            return []
        tops = {keys[0] if keys else "result": path[:1] for path, keys in keys_of(result).items()}
        names = self._names or list(tops)
        if len(names) != len(locations):
            raise OptionError(
                f"There are {len(locations)} outputs for these results: {', '.join(tops)}.\n"
                f"Give one for each, or name them, as in -o {names[0]}={locations[0]}"
            )
        for name in (name for name in names if name not in tops):
            raise OptionError(
                f"There is no result {name!r}.\n{choices(name, tops)} If = is part of the file's "
                "name, begin that with ./"
            )
        return [(tops[name], at) for name, at in zip(names, locations, strict=True)]


class _Dropped:
    """The target of a result that is only computed. Its spec stands for it."""

    is_new = True
    compression: Compression = ""
    chunk_shape = None

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        return

    def open(self, spec: Spec, axis: int, dimensions: Callable[[], Dimensions]) -> Backend:
        self._spec = spec
        return _Nowhere("nowhere", spec)

    def returned(self) -> Spec:
        return self._spec


class _Nowhere(Backend):
    def _write(self, box: Box, source: HostArray) -> None:
        return
