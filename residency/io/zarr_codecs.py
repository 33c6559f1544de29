"""Faster ways into and out of a Zarr array in a folder: zarrs, and writing its files directly."""

from __future__ import annotations

import copy
import importlib
import importlib.util
import json
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from residency.core.files import write_whole
from residency.core.spec import HostArray
from residency.io.boxes import Box, cells, within
from residency.io.regions import Frames

#: Those for which zarrs gives just what zarr-python does.
_EXACT = {"blosc", "bytes", "crc32c", "gzip", "sharding_indexed", "transpose", "zlib", "zstd"}
_DEFAULT_ZSTD = {"level": 0, "checksum": False}
_ABSENT = 2**64 - 1

#: The process in which zarrs has started its threads. A forked child would wait for them forever.
_started: list[int] = []


def with_zarrs(array: Any) -> Any:
    """The same array with zarrs as its own codec pipeline, or None. No setting changes."""
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(key) for key in ("codecs", "compressor", "filters")]
    described = json.dumps(codecs, default=str)
    names = set(re.findall(r'"(?:name|id)": "([^"]*)"', described))
    is_plain = array.dtype.kind in "biufc" and array.dtype.isnative and array.ndim > 0
    # zarrs swaps the real and imaginary parts of some big-endian chunks.
    is_plain &= array.dtype.kind != "c" or '"big"' not in described
    if not (is_plain and names <= _EXACT and metadata.get("order", "C") == "C"):
        return None
    if importlib.util.find_spec("zarrs") is None or set(_started) - {os.getpid()}:
        return None
    _started[:] = [os.getpid()]
    stored = copy.copy(array.metadata)
    if stored.fill_value is None:  # zarr-python takes it for zero.
        object.__setattr__(stored, "fill_value", array.dtype.type(0))
    with warnings.catch_warnings(action="ignore"):
        kind = importlib.import_module("zarrs").ZarrsCodecPipeline
        pipeline = kind.from_array_metadata_and_store(stored, array.store)
    if pipeline.impl is None:
        return None
    inner = copy.copy(array._async_array)
    vars(inner).update(metadata=stored, codec_pipeline=pipeline)
    return type(array)(inner)


class ChunkFiles:
    """Those of an array whose chunks are bare or one zstd frame, with any checksums and shards."""

    def __init__(self, array: Any, codecs: list[str], sharding: dict[str, Any]) -> None:
        self._array, self._has_checksum, self._sharding = array, "crc32c" in codecs, sharding
        self.is_zstd = "zstd" in codecs
        self.frames = Frames(array.chunks, array.fill_value or 0)

    @classmethod
    def of(cls, array: Any) -> ChunkFiles | None:
        """None if it is stored in another way, or with a level or a checksum that was chosen."""
        metadata, sharding = array.metadata.to_dict(), dict[str, Any]()
        if not (array.ndim and array.dtype.isnative and array.dtype.kind in "biufc"):
            return None
        if metadata["zarr_format"] == 2:
            compressor = dict(metadata["compressor"] or {})
            is_zstd = _DEFAULT_ZSTD | compressor == _DEFAULT_ZSTD | {"id": "zstd"}
            fits = (
                metadata["order"] == "C" and not metadata["filters"] and (is_zstd or not compressor)
            )
            return cls(array, ["zstd"] * is_zstd, sharding) if fits else None
        codecs = metadata["codecs"]
        if _names(codecs) == ["sharding_indexed"]:
            codecs = (sharding := codecs[0]["configuration"])["codecs"]
            if _names(sharding["index_codecs"]) not in (["bytes"], ["bytes", "crc32c"]):
                return None
        fits = " ".join(_names(codecs)).removesuffix(" crc32c") in ("bytes", "bytes zstd")
        is_regular = metadata["chunk_grid"]["name"] == "regular"
        return cls(array, _names(codecs), sharding) if fits and is_regular else None

    def encode(self, box: Box, content: HostArray) -> bool:
        """Write one storage chunk, with fewer copies than zarrs. False if a part may be empty."""
        array, fill = self._array, self.frames.fill
        parts = [content[within(chunk, box)] for chunk in cells(box, array.chunks, array.shape)]
        if fill != fill or any(x.flat[0] == fill and (x == fill).all() for x in parts):
            return False
        encoded = [_padded(part, self.frames) for part in parts]
        if self.is_zstd:
            encoded = list(map(importlib.import_module("numcodecs").Zstd(0).encode, encoded))
        self.write(box, [np.frombuffer(frame, np.uint8) for frame in encoded])
        return True

    def write(self, box: Box, frames: Sequence[HostArray]) -> None:
        array = self._array
        cell = array.shards or array.chunks
        parts = [_checked(frame) if self._has_checksum else [frame] for frame in frames]
        content = self._shard(box, parts) if self._sharding else parts[0]
        place = tuple(side.start // n for side, n in zip(box, cell, strict=True))
        path = Path(array.store.root, array.path, array.metadata.encode_chunk_key(place))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, *content)

    def _shard(self, box: Box, parts: list[list[Any]]) -> list[Any]:
        """Its index has an offset and a length for each chunk, also for those beyond the edge."""
        array, has_checksum = self._array, "crc32c" in _names(self._sharding["index_codecs"])
        counts = [whole // each for whole, each in zip(array.shards, array.chunks, strict=True)]
        is_first = self._sharding.get("index_location") == "start"
        index = np.full((*counts, 2), _ABSENT, "<u8")
        offset = (16 * math.prod(counts) + 4 * has_checksum) * is_first
        for chunk, part in zip(cells(box, array.chunks, array.shape), parts, strict=True):
            sides = zip(chunk, box, array.chunks, strict=True)
            place = tuple((side.start - own.start) // n for side, own, n in sides)
            index[place] = offset, (length := sum(map(len, part)))
            offset += length
        listed = _checked(index) if has_checksum else [index]
        chunks = [piece for part in parts for piece in part]
        return [*listed, *chunks] if is_first else [*chunks, *listed]


def _padded(part: HostArray, frames: Frames) -> HostArray:
    if part.shape == frames.shape:
        return np.ascontiguousarray(part)
    whole = np.full(frames.shape, frames.fill, part.dtype)
    whole[tuple(map(slice, part.shape))] = part
    return whole


def _names(codecs: Sequence[dict[str, Any]]) -> list[str]:
    """With a mark on any that has other settings than the default."""
    defaults = {"bytes": {"endian": "little"}, "zstd": _DEFAULT_ZSTD}
    return [
        codec["name"] + "*" * (usual | codec.get("configuration", {}) != usual and bool(usual))
        for codec in codecs
        for usual in [defaults.get(codec["name"], {})]
    ]


def _checked(content: HostArray) -> list[Any]:
    checksum = importlib.import_module("numcodecs").CRC32C.checksum(content.reshape(-1).view("u1"))
    return [content, checksum.to_bytes(4, "little")]
