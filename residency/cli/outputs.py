"""Matching a pipeline's results to the files that `-o` names."""

from __future__ import annotations

import contextlib
import itertools
import pathlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from residency.cli.inputs import split_name
from residency.core.errors import OptionError, choices
from residency.core.spec import HostArray, Spec
from residency.core.trees import Path, keyed_leaves
from residency.graph.nodes import Value
from residency.io.atomic import AtomicOutput, locked
from residency.io.boxes import Box
from residency.io.formats.table import output_for
from residency.io.locations import FileError, Location
from residency.io.opening import OpenFiles
from residency.io.regions import Backend, noting
from residency.runtime.outlets import Outlet, is_number
from residency.runtime.threads import Gate

#: A result with no more elements is printed, if it is not saved.
MOST_SHOWN = 64

Label = tuple[str, ...]
"""The keys, field names and positions that lead to a result."""


@dataclass(frozen=True)
class Written:
    """Stands for a result that is not in memory."""

    spec: Spec
    location: Location | None


def labels(result: Any) -> dict[Path, Label]:
    found = {}
    for path, _ in keyed_leaves(result):
        tree, label = result, []
        for key in path:
            label.append(tree._fields[key] if hasattr(tree, "_fields") else str(key))
            tree = tree[key]
        found[path] = tuple(label)
    return found


class Outputs:
    """Nothing takes its real name before `commit`. Leaving the `with` block removes the rest."""

    def __init__(self, words: Sequence[str], *, force: bool) -> None:
        self._wanted = [(name, Location.of(text)) for name, text in map(split_name, words)]
        if len({bool(name) for name, _ in self._wanted}) > 1:
            raise OptionError("Some outputs have a name and some have none.\nName all, or none.")
        self._outputs: dict[pathlib.Path, AtomicOutput] = {}
        self._outlets: dict[tuple[Path, Location | None], _Outlet] = {}
        self.unused: list[Location] | None = None
        """The outputs for which there is no array, once the results have been seen."""
        for _, location in self._wanted:
            real = location.path.resolve()
            merges = any(at.is_inside for _, at in self._wanted if at.path.resolve() == real)
            output = self._outputs[real] = output_for(location, merges=merges, force=force)
            if output.existed and not force:
                kept = " Its other arrays are kept." * merges
                raise FileError(f"{location.path} exists.\nAdd --force to write to it.{kept}")
        for inner, outer in itertools.permutations(self._outputs.values(), 2):
            if outer.target in inner.target.parents:
                raise OptionError(f"{inner.shown} lies inside {outer.shown}.\nWrite it elsewhere.")

    def check_spares(self, opening: OpenFiles) -> None:
        """An input may be replaced by name, but not as a part of something larger."""
        holders = {path.resolve() for path in opening.holders}
        holders.update(*(path.resolve().parents for path in (*opening.paths, *opening.holders)))
        for output in self._outputs.values():
            if output.target in holders and not output.merges:
                inside = f"a place inside it, as in {output.shown}:/result"
                raise FileError(
                    f"Replacing {output.shown} would delete an input.\n"
                    f"Give {inside if output.holds_many else 'another name'}"
                )

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for output in self._outputs.values():
                stack.callback(output.discard)
                output.begin()
            self._discard = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        with Gate() as gate:
            gate.shield()
            self._discard.close()

    def commit(self) -> None:
        used = {outlet.output for outlet in self._outlets.values() if outlet.backend}
        outputs = [output for output in self._outputs.values() if output in used]
        for output in outputs:
            with noting(f"finishing {output.shown}"):
                output.complete()
        with contextlib.ExitStack() as stack:
            for folder in sorted({output.target.parent for output in outputs}):
                stack.enter_context(locked(folder))
            for output in outputs:
                with noting(f"finishing {output.shown}"):
                    output.catch_up()
                    output.secure()
            stack.enter_context(Gate()).shield()
            for output in outputs:
                output.commit()

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        """A output is new, so it overlaps nothing."""

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, Outlet]:
        leaves, named = dict(keyed_leaves(result)), labels(result)
        arrays = [p for p, leaf in leaves.items() if isinstance(leaf, Value) or is_number(leaf)]
        places: dict[Path, Location | None] = {
            path: None
            for path, leaf in leaves.items()
            if isinstance(leaf, Value) and leaf.spec.size > MOST_SHOWN and path not in unsure
        }
        taken: set[tuple[AtomicOutput, str]] = set()
        is_first, self.unused = self.unused is None, []
        for prefix, location in [] if () in unsure and self._is_several else self._prefixes(named):
            under = [path for path in arrays if named[path][: len(prefix)] == prefix]
            output = self._outputs[location.path.resolve()]
            if not under and is_first:
                raise OptionError(
                    f"There is no array or number to write to {location}.\n"
                    "Return one from the pipeline, or leave that output out."
                )
            self.unused += [] if under else [location]
            if len(under) > 1 and not output.holds_many:
                first = named[under[0]][0]
                raise OptionError(
                    f"There are {len(under)} results, and {location.path} can hold one.\nWrite to "
                    f".npz, .h5 or .zarr, or give each a file, as in -o {first}={location.path}"
                )
            for path in under:
                rest = named[path][len(prefix) :]
                inner = "/".join(filter(None, (location.inner, *rest))) or self._lone(
                    output, prefix
                )
                inner *= output.holds_many
                if (output, inner) in taken or places.get(path):
                    raise OptionError(
                        f"{location} clashes with another output.\nGive each its own."
                    )
                taken.add((output, inner))
                places[path] = Location(location.path, inner, location.kind)
        return {path: self._outlet(path, place) for path, place in places.items()}

    @property
    def _is_several(self) -> bool:
        return len(self._wanted) > 1 or any(name for name, _ in self._wanted)

    def _prefixes(self, named: Mapping[Path, Label]) -> list[tuple[Label, Location]]:
        """The part of the result that each output is for."""
        tops = list(dict.fromkeys(label[0] if label else "result" for label in named.values()))
        locations = [location for _, location in self._wanted]
        if not self._is_several:
            return [((), location) for location in locations]
        names = [name for name, _ in self._wanted if name] or tops
        if len(names) != len(locations):
            raise OptionError(
                f"There are {len(locations)} outputs for these results: {', '.join(tops)}.\n"
                f"Give one for each, or name them, as in -o {tops[0]}={locations[0]}"
            )
        for name in (name for name in names if name not in tops):
            raise OptionError(
                f"There is no result {name!r}.\n{choices(name, tops)} If = is part of the file's "
                "name, begin that with ./"
            )
        return [
            ((name,) * (() not in named), at) for name, at in zip(names, locations, strict=True)
        ]

    def _lone(self, output: AtomicOutput, prefix: Label) -> str:
        sharing = [at for _, at in self._wanted if self._outputs[at.path.resolve()] is output]
        is_named = output.needs_names or len(sharing) > 1 or sharing[0].is_inside
        return prefix[0] if prefix and is_named else "result" * is_named

    def _outlet(self, path: Path, place: Location | None) -> _Outlet:
        if (path, place) not in self._outlets:
            output = self._outputs[place.path.resolve()] if place else None
            self._outlets[path, place] = _Outlet(output, place)
        return self._outlets[path, place]


class _Outlet:
    """An array in a output. Without one, a result that is only computed."""

    def __init__(self, output: AtomicOutput | None, place: Location | None) -> None:
        self.output, self._place = output, place
        self.backend: Backend | None = None

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        if self.output and self._place and shape_is_known and self.backend is None:
            self.output.check(self._place.inner, spec)

    def open(self, spec: Spec, axis: int) -> Backend:
        if self.backend is None and self.output and self._place:
            with noting(f"making {self._place}"):
                self.backend = self.output.create(self._place.inner, spec, axis)
        self.backend = self.backend or _Nowhere("nowhere", spec)
        assert self.backend.spec == spec
        return self.backend

    def returned(self) -> Written:
        assert self.backend is not None
        return Written(self.backend.spec, self._place)


class _Nowhere(Backend):
    def _write(self, box: Box, source: HostArray) -> None:
        return
