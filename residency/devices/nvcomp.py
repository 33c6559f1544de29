"""zstd on the device, by nvCOMP. It never decodes here, since it does not check its input.

It takes its memory from the driver. With `set_device_allocator` on CuPy's pool, a process hung.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from residency.core.errors import DeviceError
from residency.core.spec import HostArray
from residency.devices.protocol import DeviceArray, Tally

_counting = threading.Lock()


@functools.cache
def is_installed() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvcomp"))


@functools.cache
def _streams(cupy: Any, index: int) -> Iterator[Any]:
    """They are never destroyed, since a codec still uses its stream as it goes."""
    return itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(2)])


class NvcompEncoder:
    def __init__(self, cupy: Any, index: int) -> None:
        try:
            self._nvcomp = nvcomp = importlib.import_module("nvidia.nvcomp")
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(
                f"nvCOMP is installed, and could not be loaded: {error}\n"
                "Install its build for this version of CUDA, or remove it."
            ) from error
        self._cupy, self._stream = cupy, next(_streams(cupy, index))
        raw = {"algorithm": "Zstd", "bitstream_kind": nvcomp.BitstreamKind.RAW}
        self._codec = nvcomp.Codec(**raw, device_id=index, cuda_stream=self._stream.ptr)

    def encode(
        self, rows: DeviceArray, after: Any, into: HostArray, tally: Tally
    ) -> list[HostArray]:
        with self._stream as stream:
            stream.wait_event(after)
            try:
                batch = self._codec.encode(self._nvcomp.as_arrays(list(rows), stream.ptr))
            finally:
                stream.synchronize()  # Unlike nvCOMP's own wait, it lets other threads run.
            encoded = [self._cupy.asarray(batch[at]).view(np.uint8) for at in range(len(rows))]
            frames = np.split(into, np.cumsum([each.size for each in encoded]))[:-1]
            try:
                for each, frame in zip(encoded, frames, strict=True):
                    each.get(stream, out=frame, blocking=False)
            finally:
                stream.synchronize()
        with _counting:
            for frame in frames:
                tally.count("down", frame.nbytes)
        return frames
