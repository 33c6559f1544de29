"""Writing variables into a netCDF file."""

from __future__ import annotations

import math
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import Spec
from residency.io import boxes
from residency.io.atomic import AtomicOutput
from residency.io.dimensions import Dimension, Dimensions, Group, added_to
from residency.io.foreign import backend_of
from residency.io.formats.netcdf import close_file, dimension_of, open_file, variables_in
from residency.io.library_locks import lock_for
from residency.io.locations import as_format, library
from residency.io.regions import Backend


class NetcdfOutput(AtomicOutput):
    """The results go into a new file. netCDF cannot delete, so an old one is merged by a copy."""

    holds_many = needs_names = True

    def begin(self) -> None:
        self._kind = library("netCDF4", self.shown).Dataset
        self._results: dict[str, Dimensions] = {}
        self._file: Any = None
        self._storage: dict[str, dict[str, Any]] = {}
        self._shapes: dict[str, boxes.Shape] = {}
        self._lengths: dict[str, int] = {}
        self._model = "NETCDF4"
        super().begin()
        with lock_for(self._kind):
            try:
                with as_format(self.shown, "netCDF"), open_file(self._kind, self.target) as old:
                    self._storage = {name: _storage(each) for name, each in variables_in(old)}
                    self._shapes = {name: each.shape for name, each in variables_in(old)}
                    self._lengths = {name: len(each) for name, each in old.dimensions.items()}
                    self._model = old.data_model if self.merges else self._model
            except FileError:
                if self.merges:
                    raise
            self._file = self._kind(self.path, "w")
        self.check_space(self.target.stat().st_size if self.merges else 0)

    def check(self, inner: str, spec: Spec) -> None:
        self.check_space(spec.nbytes * (1 + self.merges))
        is_modern = self._model in ("NETCDF4", "NETCDF3_64BIT_DATA")
        held = "b1 i1 i2 i4 f4 f8" + " u1 u2 u4 u8 i8" * is_modern
        if spec.dtype.str[1:] not in held.split() or ("/" in inner and self._model != "NETCDF4"):
            raise FileError(
                f"{self.shown}, as {self._model}, cannot hold {spec} as {inner!r}.\n"
                "Cast it with astype, or write to a .zarr store."
            )
        if self.merges:
            with lock_for(self._kind), open_file(self._kind, self.target) as old:
                self._check_place(old, inner)

    def _check_place(self, group: Any, inner: str) -> None:
        name, _, rest = inner.partition("/")
        if name in (group.variables if rest else {**group.groups, **group.dimensions}):
            raise FileError(f"In {self.shown}, {name} is in the way.\nGive another path.")
        if rest and name in group.groups:
            self._check_place(group.groups[name], rest)

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        self._results[inner] = dimensions
        with lock_for(self._kind):
            storage = {} if self.merges else self._storage.get(inner, {})
            variable = self._add(self._file, inner, spec, dimensions, storage)
            backend = backend_of(f"{self.shown}:/{inner}", variable, writing=True)
        backend.spec = spec
        return backend

    def complete(self) -> None:
        close_file(self._file)
        if self.merges:
            self.merge_again(self.path.rename(self.path.parent.with_name("first.nc")))

    def merge_again(self, ours: Path) -> None:
        with as_format(self.shown, "netCDF"), lock_for(self._kind), ExitStack() as stack:
            old = stack.enter_context(open_file(self._kind, self.target))
            results = stack.enter_context(open_file(self._kind, ours))
            if self._results.keys() & dict(variables_in(old)):
                new = stack.enter_context(self._kind(self.path, "w", format=old.data_model))
                _copy_group(old, new, {f"/{inner}" for inner in self._results})
            else:
                new = stack.enter_context(self._kind(shutil.copyfile(self.target, self.path), "a"))
            for inner, dimensions in self._results.items():
                self._check_place(old, inner)
                result = results[inner]
                spec = Spec(result.shape, vars(result).get("dtype", result.dtype))
                storage = self._storage.get(inner, {})
                _copy_values(result, self._add(new, inner, spec, dimensions, storage))

    def discard(self) -> None:
        try:
            if getattr(self, "_file", None) is not None:
                close_file(self._file)
        finally:
            super().discard()

    def _add(self, file: Any, inner: str, spec: Spec, dimensions: Dimensions, storage: Any) -> Any:
        parent, _, name = inner.rpartition("/")
        group = file.createGroup(parent) if parent else file
        groups = self.with_results(dict(_groups_in(file, self._lengths)))
        chosen = added_to(groups, inner, dimensions, spec.shape)
        for (dimension, is_new), length in zip(chosen, spec.shape, strict=True):
            if is_new and not _is_inherited(group, dimension.name):
                group.createDimension(dimension.name, length)
                if (values := dimension.positions(length)) is not None:
                    _add_coordinates(group, dimension, values)
        chunks = boxes.kept_chunks(storage.get("chunksizes"), self._shapes.get(inner, ()), spec)
        storage = storage | {"chunksizes": chunks}
        dtype = np.int8 if spec.dtype.kind == "b" else spec.dtype.str[1:]
        names = [each.name for each, _ in chosen]
        variable = group.createVariable(name, dtype, names, fill_value=False, **storage)
        variable.set_auto_maskandscale(False)
        if spec.dtype.kind == "b":  # As xarray marks it.
            variable.setncattr("dtype", "bool")
        return variable


def _groups_in(group: Any, lengths: Mapping[str, int]) -> Iterator[tuple[str, Group]]:
    """`lengths` has those that unlimited dimensions had, before their variables were left out."""
    names: Group = dict.fromkeys([*group.variables, *group.groups])
    for name, each in group.dimensions.items():
        names[name] = len(each) or lengths.get(name, 0), dimension_of(each)
    yield group.path.strip("/"), names
    for inner in group.groups.values():
        yield from _groups_in(inner, {})


def _is_inherited(group: Any, name: str) -> bool:
    return group is not None and (name in group.dimensions or _is_inherited(group.parent, name))


def _attributes(holder: Any) -> dict[str, Any]:
    """Text that is not UTF-8 keeps its bytes."""
    return {
        key: holder.getncattr(key, "latin-1").encode("latin-1") if "\ufffd" in str(x) else x
        for key, x in vars(holder).items()
    }


def _add_coordinates(group: Any, dimension: Dimension, values: Any) -> None:
    if group.data_model != "NETCDF4" and values.dtype.kind == "U":
        return
    if values.dtype.itemsize < 4 or (group.data_model != "NETCDF4" and values.dtype.kind != "f"):
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.float64)
    dtype = str if values.dtype.kind == "U" else values.dtype.str[1:]
    variable = group.createVariable(dimension.name, dtype, [dimension.name])
    variable[:] = values
    variable.setncatts(dimension.attrs)


def _storage(variable: Any) -> dict[str, Any]:
    """The arguments of `createVariable` for the same chunks and compression."""
    if not isinstance(chunks := variable.chunking(), list):
        return {}
    used = variable.filters()
    storage = {key: used[key] for key in ("shuffle", "complevel", "fletcher32")}
    storage["compression"] = next((k for k in ("zlib", "zstd", "bzip2", "szip") if used[k]), None)
    if szip := used["szip"]:
        storage |= {"szip_coding": szip["coding"], "complevel": 1}
        storage["szip_pixels_per_block"] = szip["pixels_per_block"]
    if blosc := used["blosc"]:
        storage |= {"compression": blosc["compressor"], "blosc_shuffle": blosc["shuffle"]}
    return storage | {"chunksizes": chunks}


def _copy_group(old: Any, new: Any, skipped: Collection[str]) -> None:
    if old.cmptypes or old.vltypes or old.enumtypes:
        raise FileError(
            f"{old.filepath()} defines types of its own, which would be lost.\nWrite to a new file."
        )
    new.setncatts(_attributes(old))
    for name, dimension in old.dimensions.items():
        new.createDimension(name, None if dimension.isunlimited() else len(dimension))
    for name, variable in old.variables.items():
        if f"{old.path.rstrip('/')}/{name}" not in skipped:
            attrs = _attributes(variable)
            options = _storage(variable) | {"fill_value": attrs.pop("_FillValue", None)}
            dtype = variable.dtype if variable.dtype is str else variable.dtype.str[1:]
            copy = new.createVariable(name, dtype, variable.dimensions, **options)
            copy.setncatts(attrs)
            _copy_values(variable, copy)
    for name, group in old.groups.items():
        _copy_group(group, new.createGroup(name), skipped)


def _copy_values(source: Any, target: Any) -> None:
    target.set_auto_maskandscale(False)
    target.set_auto_chartostring(False)
    shape, chunks = source.shape, target.chunking()
    block = boxes.block_of(Spec(shape, float), tuple(chunks) if isinstance(chunks, list) else None)
    for box in boxes.cells(boxes.whole(shape), block, shape) if math.prod(shape) else ():
        target[boxes.slices(box) or ...] = source[boxes.slices(box) or ...]
