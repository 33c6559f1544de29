"""Zarr stores in folders."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

from residency.core.spec import Spec
from residency.io.atomic import AtomicOutput
from residency.io.boxes import block_of
from residency.io.foreign import backend_of
from residency.io.locations import (
    FileError,
    Location,
    as_format,
    check_length,
    is_zarr,
    library,
)
from residency.io.opening import OpenFiles, check_dtype
from residency.io.regions import Backend


def open_zarr(location: Location, opening: OpenFiles) -> Backend:
    zarr, path = library("zarr", location.path), location.path
    with as_format(path, "Zarr"):
        is_named = bool(location.inner) and is_zarr(path / location.inner)
        array = zarr.open(path / location.inner if is_named else path, mode="r")
        if not isinstance(array, zarr.Array):
            members = zarr.open_group(path, mode="r").members(max_depth=None)
            arrays = {name: each for name, each in members if isinstance(each, zarr.Array)}
            array = arrays[location.choose(sorted(arrays))]
        elif location.inner and not is_named:
            raise FileError(
                f"{path} is one array, and has no {location.inner!r}.\nGive just {path}"
            )
        check_dtype(location, array.dtype)
        described = array.metadata.to_dict()
        codecs = [described.get(key) for key in ("codecs", "compressor", "filters")]
        if "pickle" in repr(codecs).lower():
            raise FileError(
                f"{location} is pickled, and reading it could run any code.\n"
                "If you trust it, load it yourself, and save it as a plain array."
            )
        folder = Path(array.store.root, array.path)
        opening.holders.update([path] * (folder != path))
        if opening.reads:
            outermost = (
                described["codecs"][-1] if "codecs" in described else described["compressor"]
            )
            kind = outermost and outermost.get("name", outermost.get("id"))
            _check_chunks(folder, is_blosc=kind == "blosc")
        return backend_of(str(location), array)


def _check_chunks(folder: Path, *, is_blosc: bool) -> None:
    """Zarr takes an empty shard for a missing one, and Blosc reads past a short chunk's end."""
    for path in (p for p in folder.rglob("*") if p.name[-1].isdigit() and p.is_file()):
        needed = 1
        if is_blosc:
            with path.open("rb") as file:
                needed = max(int.from_bytes(file.read(16)[12:], "little"), 16)
        check_length(path, path.stat().st_size, needed)


def _is_of_a_store(path: Path) -> bool:
    return is_zarr(path) or re.fullmatch(r"zarr\.json|\.z\w+|c?[\d.]*", path.name) is not None


class ZarrOutput(AtomicOutput):
    holds_many = True

    def begin(self) -> None:
        self._zarr, self._version = library("zarr", self.shown), None
        self._arrays: list[str] = []
        self.merges = self.merges and is_zarr(self.target)
        if self.existed and not self.merges:
            is_store = is_zarr(self.target)
            self.check_holds_only(lambda path: is_store and _is_of_a_store(path), "a Zarr store")
        if self.merges:
            with as_format(self.shown, "a Zarr group"):
                self._version = self._zarr.open_group(self.target, mode="r").metadata.zarr_format
        super().begin()

    def check(self, inner: str, spec: Spec) -> None:
        """It is compressed, so only writing shows whether the disk has room."""
        if {".", ".."} & set(inner.split("/")) or spec.dtype.char in "gG":
            raise FileError(f"Zarr cannot hold {spec} as {inner!r}.\nWrite it to a .npy file.")
        if self.merges:
            self._check_place(inner)

    def _check_place(self, inner: str) -> None:
        parts = inner.split("/")
        for depth in range(1, len(parts) + 1):
            if (old := self.target.joinpath(*parts[:depth])).exists():
                wanted = self._zarr.Array if depth == len(parts) else self._zarr.Group
                if not (is_zarr(old) and isinstance(self._zarr.open(old, mode="r"), wanted)):
                    raise FileError(f"{old} is in the way, and would be lost.\nGive another path.")

    def create(self, inner: str, spec: Spec, axis: int) -> Backend:
        chunks = block_of(spec, block_of(spec, None, axis))
        array = self._zarr.create_array(
            self.path,
            name=inner or None,
            shape=spec.shape,
            dtype=spec.dtype,
            chunks=chunks,
            zarr_format=self._version or 3,
            config={"write_empty_chunks": True},
        )
        self._arrays.append(inner)
        return backend_of(f"{self.shown}{f':/{inner}' * bool(inner)}", array, writing=True)

    def merge_again(self, ours: Path) -> None:
        """Its arrays move into the store one by one anyway."""
        self.merges = True
        for inner in self._arrays:
            self._check_place(inner)
        ours.rename(self.path)

    def commit(self) -> None:
        if not self.merges:
            super().commit()
            return
        zarr = self._zarr
        is_consolidated = zarr.open_group(self.target, mode="r").metadata.consolidated_metadata
        root: Any = zarr.open_group(self.target, mode="r+", use_consolidated=False)
        for inner in self._arrays:
            if parent := inner.rpartition("/")[0]:
                root.require_group(parent)
            self.replace(self.path / inner, self.target / inner)
        if is_consolidated is not None:
            with warnings.catch_warnings(action="ignore"):
                zarr.consolidate_metadata(self.target)
