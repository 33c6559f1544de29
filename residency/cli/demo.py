"""`residency demo`: five kernels in a row, under every strategy."""

from typing import Any

import numpy as np

from residency.api.pipeline import pipeline
from residency.cli.commands import CommandResult
from residency.core.units import GIB, MIB, parse_bytes
from residency.executor.options import Options
from residency.report.text import paragraph, sections
from residency.runtime.memory import host_memory
from residency.runtime.registry import machine_for
from residency.runtime.threads import CORES
from residency.trace.kernel import kernel

_SIMULATED_BYTES = 64 * MIB
#: The "cpu" strategy is the slowest, so the number of cores bounds the size.
_BYTES_PER_CORE = 64 * MIB
_MOST_BYTES = 1 * GIB
#: Inputs, results and temporaries of the whole-array strategies must fit on each side.
_SHARE_OF_MEMORY = 16


@kernel(split=True)
def scale(x: Any) -> Any:
    return 1.5 * x + 0.25


@kernel(split=True)
def root(x: Any) -> Any:
    return np.sqrt(np.abs(x))


@kernel(split=True)
def compress(x: Any) -> Any:
    return np.log1p(x)


@kernel(split=True)
def squash(x: Any) -> Any:
    return np.tanh(x)


@kernel(split=True)
def center(x: Any) -> Any:
    return x * x - 0.5


@pipeline
def chain5(x: Any) -> Any:
    return center(squash(compress(root(scale(x)))))


def run_demo(device: str, size: str | None) -> CommandResult:
    machine = machine_for(Options().updated({"device": device}).device)
    gpu = machine.gpu
    if size is not None:
        nbytes = parse_bytes(size, "--size")
    elif gpu is None or gpu.modelled or machine.missing:
        nbytes = _SIMULATED_BYTES
    else:
        memory = min(host_memory(), gpu.memory or 4 * GIB)
        nbytes = min(_MOST_BYTES, CORES * _BYTES_PER_CORE, memory // _SHARE_OF_MEMORY)
    x = np.random.default_rng(0).random(max(nbytes // 4, 1), dtype=np.float32)
    comparison = chain5.options(device=device).compare(x)
    missing = paragraph(machine.missing) if gpu is None else ""
    text = sections(str(comparison["streamed"].plan), str(comparison), missing)
    return CommandResult(text, {}, shown=comparison)
