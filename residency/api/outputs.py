"""Results that go to files by name, whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
import pathlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Self

from residency.api.running import for_the_caller
from residency.core.errors import FileError, OptionError
from residency.core.spec import Spec
from residency.core.trees import Path, keyed_leaves, replaced
from residency.executor.call import Call
from residency.io.atomic import AtomicOutput, locked
from residency.io.dimensions import Dimensions
from residency.io.formats.table import output_for
from residency.io.locations import Location
from residency.io.overlap import footprint
from residency.io.regions import Backend, noting
from residency.ir.nodes import Value
from residency.report.run import Run
from residency.runtime.output_targets import (
    GivenArrays,
    OutputTarget,
    OutputTargets,
    TargetTree,
    is_number,
)
from residency.runtime.threads import CancelScope


def run_into(call: Call, layout: TargetTree, files: OutputFiles) -> Run:
    """Run a call, with its results laid out over the caller's arrays and these files."""
    call.output_targets = OutputTargets(layout)
    with files:
        try:
            run = for_the_caller(call)
        except BaseException as error:
            if files.has_begun:
                error.add_note("The unfinished output was removed, and no file was changed.")
            if isinstance(layout, Out) and layout.given.arrays:
                error.add_note(call.output_targets.account())
            raise
        files.commit()
    return run


def keys_of(result: Any) -> dict[Path, tuple[str, ...]]:
    """The keys, field names and positions that lead to each result."""
    found = {}
    for path, _ in keyed_leaves(result):
        tree, keys = result, []
        for key in path:
            keys.append(tree._fields[key] if hasattr(tree, "_fields") else str(key))
            tree = tree[key]
        found[path] = tuple(keys)
    return found


class OutputFiles:
    """Nothing takes its real name before `commit`. Leaving the `with` block removes the rest."""

    def __init__(self, locations: Sequence[Location], *, overwrite: bool) -> None:
        self._locations = locations
        self._outputs: dict[pathlib.Path, AtomicOutput] = {}
        self._output_targets: dict[tuple[Path, Location], _FileTarget] = {}
        self.unused: list[Location] | None = None
        """The outputs for which there is no array, once the results have been seen."""
        for location in locations:
            real = location.path.resolve()
            merges = any(at.is_inside for at in locations if at.path.resolve() == real)
            output = self._outputs[real] = output_for(location, merges=merges, overwrite=overwrite)
            if output.existed and not overwrite:
                raise FileError(
                    f"{location.path} exists.\nAdd --force to write to it, or in Python, the "
                    f"option overwrite=True.{' Its other arrays are kept.' * merges}"
                )
        for inner, outer in itertools.permutations(self._outputs.values(), 2):
            if outer.target in inner.target.parents:
                raise OptionError(f"{inner.shown} lies inside {outer.shown}.\nWrite it elsewhere.")

    def check_spares(self, arrays: Iterable[Any]) -> None:
        """An input may be replaced by name, but not as a part of something larger."""
        replacing = [x for x in self._outputs.values() if x.existed and not x.merges]
        places = (place for array in arrays for place in footprint(array)) if replacing else ()
        holders = {holder for place in places if (holder := getattr(place, "holder", None))}
        holders.update(*(holder.parents for holder in list(holders)))
        for output in (output for output in replacing if output.target in holders):
            inside = f"a place inside it, as in {output.shown}:/result"
            raise FileError(
                f"Replacing {output.shown} would delete an input.\n"
                f"Give {inside if output.holds_many else 'another name'}"
            )

    def output_targets(
        self, result: Any, wanted: Sequence[tuple[Path, Location]]
    ) -> dict[Path, OutputTarget]:
        """`wanted` has the part of the result that each location is for."""
        keys, places = keys_of(result), dict[Path, Location]()
        arrays = [p for p, x in keyed_leaves(result) if isinstance(x, Value) or is_number(x)]
        is_first, self.unused = self.unused is None, []
        taken: set[tuple[AtomicOutput, str]] = set()
        for prefix, location in wanted:
            under = [path for path in arrays if path[: len(prefix)] == prefix]
            output = self._outputs[location.path.resolve()]
            if not under and is_first:
                raise OptionError(
                    f"There is no array or number to write to {location}.\n"
                    "Return one from the pipeline, or leave that output out."
                )
            self.unused += [] if under else [location]
            if len(under) > 1 and not output.holds_many:
                raise OptionError(
                    f"There are {len(under)} results, and {location.path} can hold one.\nWrite to "
                    ".npz, .h5, .nc or .zarr, or give each a file: nest out like the result, or in "
                    f"the command, as in -o {keys[under[0]][0]}={location.path}"
                )
            for path in under:
                above, rest = keys[path][: len(prefix)], keys[path][len(prefix) :]
                inner = "/".join(filter(None, (location.inner, *rest))) or self._lone(output, above)
                inner *= output.holds_many
                if (output, inner) in taken or path in places:
                    raise OptionError(
                        f"{location} clashes with another output.\nGive each its own."
                    )
                taken.add((output, inner))
                output.inners.add(inner)
                places[path] = Location(location.path, inner, location.kind)
        for key in (key for key in places.items() if key not in self._output_targets):
            self._output_targets[key] = _FileTarget(self._outputs[key[1].path.resolve()], key[1])
        return {key[0]: self._output_targets[key] for key in places.items()}

    def _lone(self, output: AtomicOutput, above: Sequence[str]) -> str:
        sharing = [at for at in self._locations if self._outputs[at.path.resolve()] is output]
        is_named = output.needs_names or len(sharing) > 1 or sharing[0].is_inside
        return ("/".join(above) or "result") * is_named

    @property
    def has_begun(self) -> bool:
        return any(target.backend for target in self._output_targets.values())

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for output in self._outputs.values():
                stack.callback(output.discard)
                output.begin()
            self._discard = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        with CancelScope() as scope:
            scope.shield()
            self._discard.close()

    def commit(self) -> None:
        used = {target.output for target in self._output_targets.values() if target.backend}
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
            stack.enter_context(CancelScope()).shield()
            for output in outputs:
                output.commit()


class Written(str):
    """Stands for a result in a file. It is the place that `rs.open` takes."""

    spec: Spec


class _FileTarget:
    is_new = True

    def __init__(self, output: AtomicOutput, place: Location) -> None:
        self.output, self._place = output, place
        self.backend: Backend | None = None
        self.compression, self.chunk_shape = output.compression, None

    def check(self, name: str, spec: Spec, *, shape_is_known: bool) -> None:
        if shape_is_known and self.backend is None:
            self.output.check(self._place.inner, spec)

    def open(self, spec: Spec, axis: int, dimensions: Callable[[], Dimensions]) -> Backend:
        if self.backend is None:
            with noting(f"making {self._place}"):
                self.backend = self.output.create(self._place.inner, spec, axis, dimensions())
        assert self.backend.spec == spec
        return self.backend

    def returned(self) -> Written:
        assert self.backend is not None
        written = Written(self._place)
        written.spec = self.backend.spec
        return written


class Out:
    """The keyword `out`: arrays and paths, nested like the result. A path takes all under it."""

    def __init__(self, out: Any, *, overwrite: bool) -> None:
        leaves = keyed_leaves(out)
        self._wanted = [
            (p, Location.of(x, is_output=True))
            for p, x in leaves
            if isinstance(x, str | os.PathLike)
        ]
        self.given = GivenArrays(replaced(out, {path: None for path, _ in self._wanted}))
        self.files = OutputFiles([location for _, location in self._wanted], overwrite=overwrite)

    def assign(self, result: Any, unsure: Collection[Path]) -> Mapping[Path, OutputTarget]:
        given = self.given.assign(result, unsure)
        due = [(p, at) for p, at in self._wanted if all(p[:n] not in unsure for n in range(len(p)))]
        return {**given, **self.files.output_targets(result, due)}

    def check_apart(self, inputs: Mapping[str, Any]) -> None:
        self.given.check_apart(inputs)
        self.files.check_spares([*inputs.values(), *self.given.arrays])
