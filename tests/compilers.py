"""Generated kernels without a GPU: run through the host's compiler, and compiled by NVRTC."""

import contextlib
import ctypes
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from residency.codegen import fused, kernels, nvrtc, templates
from residency.codegen.interpreter import OutOfBoundsError

#: Each thread is a block of its own, and they take turns.
AS_CUDA = """
#include <math.h>
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define atomicAdd(place, n) (*(place) += n)
#define __shared__
#define __syncthreads()
#define __shfl_xor_sync(mask, x, gap) (x)
struct { long long x; } blockIdx, blockDim = {1}, threadIdx;
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
"""
HALF = "typedef _Float16 f2;"


@functools.cache
def built(kernel):
    parameters = kernel.source.partition(f"void {kernel.name}(")[2].partition(")")[0]
    names = ", ".join(each.split()[-1] for each in parameters.split(","))
    driver = f"""extern "C" void run({parameters}) {{
        for (blockIdx.x = 0; blockIdx.x < threads; ++blockIdx.x) {kernel.name}({names});
    }}"""
    source = AS_CUDA + kernel.source.replace(templates.HALF, HALF) + driver
    with tempfile.TemporaryDirectory() as folder:
        command = "g++ -std=c++17 -w -shared -fPIC -Wl,-Bsymbolic -x c++ - -o".split()
        subprocess.run([*command, f"{folder}/k.so"], input=source, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so").run


def as_argument(x):
    if isinstance(x, np.ndarray):
        return ctypes.c_void_p(x.ctypes.data)
    if not isinstance(x, np.generic):
        return ctypes.c_longlong(x)
    if x.dtype.kind != "c":
        return np.ctypeslib.as_ctypes_type("f4" if x.dtype == "f2" else x.dtype)(x)
    part = np.ctypeslib.as_ctypes_type(x.real.dtype)
    fields = {"_fields_": [("re", part), ("im", part)]}
    return type("Complex", (ctypes.Structure,), fields)(x.real, x.imag)


def on_the_host(monkeypatch):
    """Make the simulated device run the generated source. Gives the set of what it has run."""
    sources = set()

    def outputs(graph, scalars, arrays, shape, starts):
        arrays = [np.ascontiguousarray(x).reshape(x.shape) for x in arrays]
        work = fused.Fused(graph, scalars, arrays, shape, shape, starts)
        layout, space, integers = work.laid_out()
        results = [np.empty(shape, kind) for kind in graph.output_kinds]
        if not results[0].size:
            return results
        kernel, threads = kernels.kernel_for(graph, layout, space)
        sources.add(kernel.source)
        if "reduce" in graph.operations:  # One thread takes each row.
            kernel, threads = kernels._by_rows(graph, layout, 1), results[0].size // space[-1]
        fault = [np.zeros(1, "i4")] * ("checked" in graph.operations)
        built(kernel)(*map(as_argument, (*arrays, *scalars, *integers, *fault, *results, threads)))
        if np.any(fault):
            raise OutOfBoundsError
        return results

    monkeypatch.setattr(fused, "with_numpy", outputs)
    return sources


@contextlib.contextmanager
def all_sources_checked():
    """NVRTC's front end must accept the source of all that the simulated device has run."""
    spaces, interpret = {}, fused.with_numpy

    def noted(graph, scalars, arrays, shape, starts):
        if 0 not in shape:
            layout, space, _ = fused.Fused(graph, scalars, arrays, shape, shape, starts).laid_out()
            spaces[graph, layout] = space
        return interpret(graph, scalars, arrays, shape, starts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "with_numpy", noted)
        yield
    if spaces and has_nvrtc():
        sources = {kernels.kernel_for(*key, space)[0].source for key, space in spaces.items()}
        bodies = (x.removeprefix(templates.PRELUDE).replace('extern "C"', "") for x in sources)
        unit = "".join(f"namespace k{at} {{\n{body}}}\n" for at, body in enumerate(bodies))
        assert not nvrtcs_complaint(templates.PRELUDE + unit, "--fdevice-syntax-only")


def has_nvrtc():
    return bool(importlib.util.find_spec("nvidia") and _nvrtc_path())


def _nvrtc_path():
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    return next((x for each in folders for x in Path(each).glob("*/lib/libnvrtc.so.*")), None)


def nvrtcs_complaint(source, *more):
    """Empty if it compiles."""
    library, program = ctypes.CDLL(_nvrtc_path()), ctypes.c_void_p()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"", 0, None, None)
    options = [each.encode() for each in (*nvrtc.OPTIONS, "-arch=compute_90", "-w", *more)]
    failed = library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * 9)(*options))
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size := ctypes.c_size_t()))
    library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return f"{failed}: {log.value.decode()}" if failed else ""
