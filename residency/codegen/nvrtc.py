"""Compiling and launching the library's own CUDA source.

`cupy.RawKernel` will not do: it always flushes subnormal single-precision values to zero.
"""

from __future__ import annotations

import functools
from typing import Any

_BLOCK = 256
#: A fused multiply-add rounds once where NumPy rounds twice.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false")


def launch(cupy: Any, source: str, name: str, threads: int, *arguments: Any) -> None:
    """Start at least so many threads of the kernel `name`, on the current stream."""
    if threads:
        kernel = compiled(cupy, source, name, cupy.cuda.runtime.getDevice())
        kernel((-(-threads // _BLOCK),), (_BLOCK,), arguments)


@functools.lru_cache(maxsize=1024)
def compiled(cupy: Any, source: str, name: str, device: int) -> Any:
    binary, _ = cupy.cuda.compiler.compile_using_nvrtc(source, _OPTIONS, cache_in_memory=True)
    module = cupy.cuda.Module()
    module.load(binary)
    return module.get_function(name)
