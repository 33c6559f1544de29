"""Writing arrays into a Zarr store, or an OME-Zarr image."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.errors import FileError
from residency.core.spec import HostArray, Spec
from residency.io.atomic import AtomicOutput
from residency.io.boxes import Box, block_of, kept_chunks
from residency.io.dimensions import Dimension, Dimensions, Group, added_to
from residency.io.foreign import backend_of
from residency.io.formats import ome_zarr
from residency.io.formats.zarr import (
    COORDINATES,
    dimension_of,
    image_above,
    members_of,
    names_of,
    node_at,
)
from residency.io.locations import as_format, is_zarr, library
from residency.io.regions import Backend

_LOSSLESS = re.compile("blosc|zstd|gzip|zlib|lz4|lzma|bz2|crc32|adler32|fletcher32", re.IGNORECASE)


def _is_of_a_store(path: Path) -> bool:
    return is_zarr(path) or re.fullmatch(r"zarr\.json|\.z\w+|c?[\d.]*", path.name) is not None


def _json(attrs: Any) -> dict[str, Any]:
    return {key: np.asarray(each).item() for key, each in attrs.items()}


class ZarrOutput(AtomicOutput):
    """Into an old store, each new array is moved by itself."""

    holds_many = True
    compression = "zstd"

    def begin(self) -> None:
        self._zarr, self._version = library("zarr", self.shown), 3
        self._results: dict[str, tuple[Spec, Dimensions]] = {}
        self._added: list[str] = []
        self.merges = self.merges and is_zarr(self.target)
        if self.existed and not self.merges:
            is_store = is_zarr(self.target)
            self.check_holds_only(lambda path: is_store and _is_of_a_store(path), "a Zarr store")
        if self.merges:
            with as_format(self.shown, "a Zarr group"):
                self._zarr.open_group(self.target, mode="r", use_consolidated=False)
        if (old := self._old("")) is not None:
            self._version = old.metadata.zarr_format
        super().begin()

    def _old(self, inner: str) -> Any:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return node_at(self._zarr, self.target, inner)
        return None

    def check(self, inner: str, spec: Spec) -> None:
        """It is compressed, so only writing shows whether the disk has room."""
        if {".", ".."} & set(inner.split("/")) or spec.dtype.char in "gG":
            raise FileError(f"Zarr cannot hold {spec} as {inner!r}.\nWrite it to a .npy file.")
        if self.merges:
            self._check_place(inner)

    def _check_place(self, inner: str) -> None:
        parts = inner.split("/")
        for depth in range(1, len(parts) + 1):
            wanted = self._zarr.Array if depth == len(parts) else self._zarr.Group
            place = "/".join(parts[:depth])
            if (self.target / place).exists() and not isinstance(self._old(place), wanted):
                raise FileError(
                    f"{self.shown}/{place} is in the way, and would be lost.\nGive another path."
                )
        if image_above(self._zarr, self.target, inner):
            raise FileError(
                f"{self.shown}:/{inner} is a level of an OME-Zarr image, whose other levels and "
                "axes would no longer fit.\nWrite a new .ome.zarr."
            )
        if self._groups_around(inner).get("/".join(parts[:-1]), {}).get(parts[-1]):
            raise FileError(
                f"{self.shown}:/{inner} is a dimension of other arrays.\nGive another path."
            )

    def _groups_around(self, inner: str) -> dict[str, Group]:
        """The old store's groups above and below a result, less the arrays that are replaced."""
        *parents, _ = inner.split("/")
        nodes: dict[str, Any] = {}
        for depth in range(len(parents) + 1) if self.merges else ():
            if isinstance(old := self._old(path := "/".join(parents[:depth])), self._zarr.Group):
                nodes |= {path: old} | members_of(
                    self._zarr, old, 0 if depth < len(parents) else None
                )
        groups: dict[str, Group] = {}
        for path in sorted(filter(None, nodes), key=lambda path: path.count("/")):
            parent, _, name = path.rpartition("/")
            taken, array = groups.setdefault(parent, {}), nodes[path]
            taken.setdefault(name, None)
            if isinstance(array, self._zarr.Array) and path not in self.inners:
                for axis, length in zip(names_of(array), array.shape, strict=True):
                    above = (x for at, x in groups.items() if path.startswith(f"{at}/") or not at)
                    is_own = f"{parent}/{axis}".lstrip("/") in nodes  # Else it may be inherited.
                    if axis and not any(x.get(axis) for x in ([taken] if is_own else above)):
                        taken[axis] = length, dimension_of(axis, length, nodes[parent], array)
        return groups

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        self._results[inner] = spec, dimensions
        array = self._array(inner, spec, axis)
        return backend_of(f"{self.shown}{f':/{inner}' * bool(inner)}", array, writing=True)

    def _array(self, inner: str, spec: Spec, axis: int) -> Any:
        """With the chunks and the lossless compression of the array that it replaces."""
        storage: dict[str, Any] = {"chunks": block_of(spec, block_of(spec, None, axis))}
        old = self._old(inner)
        if isinstance(old, self._zarr.Array) and old.metadata.zarr_format == self._version:
            kept = [each for each in old.compressors if _LOSSLESS.match(type(each).__name__)]
            storage["compressors"] = kept or ("auto" if old.compressors else None)
            with contextlib.suppress(NotImplementedError):  # A rectilinear grid fits one shape.
                if kept_chunks(old.chunks, old.shape, spec):
                    storage |= {"chunks": old.chunks, "shards": old.shards}
        return self._zarr.create_array(
            self.path,
            name=inner or None,
            shape=spec.shape,
            dtype=spec.dtype,
            zarr_format=self._version,
            config={"write_empty_chunks": True},
            fill_value=None,  # xarray would take any other for missing data, in version 2.
            **storage,
        )

    def _name_axes(self, inner: str, names: list[str], attrs: dict[str, Any]) -> None:
        """Names are given last, since they must fit the store as it is by then."""
        if self._version == 2:
            attrs = attrs | {"_ARRAY_DIMENSIONS": names}
        else:  # Zarr takes them only for a new array.
            path = self.path / inner / "zarr.json"
            path.write_text(json.dumps(json.loads(path.read_bytes()) | {"dimension_names": names}))
        self._zarr.open_array(self.path, path=inner, mode="r+").attrs.update(attrs)

    def secure(self) -> None:
        around = (self._groups_around(inner) for inner in self._results)
        groups = self.with_results({path: x for each in around for path, x in each.items()})
        for inner, (spec, dimensions) in self._results.items():
            chosen = added_to(groups, inner, dimensions, spec.shape)
            coords = dict(self._coordinates(inner, chosen, spec))
            attrs = {COORDINATES: coords} if coords else {}
            self._name_axes(inner, [each.name for each, _ in chosen], attrs)
        super().secure()

    def _coordinates(
        self, inner: str, chosen: list[tuple[Dimension, bool]], spec: Spec
    ) -> Iterator[tuple[str, Any]]:
        """Write them beside an array of a group. A store that is one array gets attributes."""
        for (each, is_new), length in zip(chosen, spec.shape, strict=True):
            if not is_new or (values := each.positions(length)) is None:
                continue
            attrs = _json(each.attrs)
            if not inner:
                even = {"step": each.step, "start": each.start}
                yield (
                    each.name,
                    {"attrs": attrs} | (even if each.step else {"data": values.tolist()}),
                )
                continue
            place = f"{inner.rpartition('/')[0]}/{each.name}".lstrip("/")
            dtype = str if values.dtype.kind == "U" else values.dtype
            options = {"zarr_format": self._version, "fill_value": None, "dtype": dtype}
            self._zarr.create_array(self.path, name=place, shape=length, **options)[...] = values
            self._name_axes(place, [each.name], attrs)
            self._added.append(place)

    def merge_again(self, ours: Path) -> None:
        self.merges = True
        for inner in self._results:
            self._check_place(inner)
        ours.rename(self.path)

    def commit(self) -> None:
        if not self.merges:
            super().commit()
            return
        zarr, above = self._zarr, set[Path]()
        root = zarr.open_group(self.target, mode="r+", use_consolidated=False)
        for inner in (*self._added, *self._results):
            if parent := inner.rpartition("/")[0]:
                root.require_group(parent)
            self.replace(self.path / inner, self.target / inner)
            above.update(self.target / folder for folder in Path(inner).parents)
        for folder in sorted(above, reverse=True):
            if zarr.open_group(folder, mode="r").metadata.consolidated_metadata is not None:
                with warnings.catch_warnings(action="ignore"):
                    zarr.consolidate_metadata(folder)


class OmeZarrOutput(ZarrOutput):
    """One image, of one resolution."""

    holds_many = False

    def check(self, inner: str, spec: Spec) -> None:
        super().check(inner, spec)
        self._described(spec, [None] * spec.ndim)

    def _described(self, spec: Spec, dimensions: Dimensions) -> tuple[list[int], Any]:
        if (found := ome_zarr.described(dimensions, spec.shape)) is None:
            raise FileError(
                f"{self.shown} cannot hold {spec}: an image has two or three axes of space, and "
                "at most one of time and one other.\nWrite to a plain .zarr store."
            )
        return found

    def create(self, inner: str, spec: Spec, axis: int, dimensions: Dimensions) -> Backend:
        order, attrs = self._described(spec, dimensions)
        self._version = 3
        self._zarr.create_group(self.path, attributes=attrs)
        self._names = [each["name"] for each in attrs["ome"]["multiscales"][0]["axes"]]
        stored = Spec([spec.shape[each] for each in order], spec.dtype)
        array = backend_of(
            str(self.shown), self._array("0", stored, order.index(axis)), writing=True
        )
        return array if order == sorted(order) else _Transposed(array, spec, order)

    def complete(self) -> None:
        self._name_axes("0", self._names, {})


class _Transposed(Backend):
    activity, is_chunked = None, True

    def __init__(self, stored: Backend, spec: Spec, order: list[int]) -> None:
        super().__init__(stored.name, spec)
        self._stored, self._order = stored, order
        chunk = stored.storage_chunk or stored.shape
        self.storage_chunk = tuple(chunk[order.index(axis)] for axis in range(spec.ndim))

    def _write(self, box: Box, source: HostArray) -> None:
        self._stored.write(tuple(box[axis] for axis in self._order), source.transpose(self._order))
