"""Compiling and launching the library's own CUDA source. Compiled kernels are kept on disk.

`cupy.RawKernel` will not do: it always flushes subnormal single-precision values to zero.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from typing import Any

from residency.core.files import cache_folder, write_whole

BLOCK = 256
#: A fused multiply-add rounds once where NumPy rounds twice.
OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")


def launch(
    cupy: Any, source: str, name: str, threads: int, *arguments: Any, block: int = BLOCK
) -> None:
    """Start at least so many threads of the kernel `name`, on the current stream."""
    if threads:
        kernel = compiled(cupy, source, name, cupy.cuda.runtime.getDevice())
        kernel((-(-threads // block),), (block,), arguments)


@functools.lru_cache(maxsize=1024)
def compiled(cupy: Any, source: str, name: str, device: int) -> Any:
    target = cupy.cuda.Device(device).compute_capability, cupy.cuda.nvrtc.getVersion(), OPTIONS
    file = hashlib.sha256(f"{target}{source}".encode()).hexdigest()
    if (binary := _read(file)) is None:
        binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, OPTIONS, cache_in_memory=True)
        with contextlib.suppress(OSError, RuntimeError):
            (folder := cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
            write_whole(folder / file, hashlib.sha256(binary).digest() + binary)
    module = cupy.cuda.Module()
    module.load(binary)
    return module.get_function(name)


def _read(file: str) -> bytes | None:
    """A file starts with the digest of the rest, so that a damaged one is compiled again."""
    try:
        content = (cache_folder() / "kernels" / file).read_bytes()
    except (OSError, RuntimeError):
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None
