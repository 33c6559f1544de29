"""`residency calibrate`: measure this machine, keep the figures, and print them."""

import time

from residency.core.errors import DeviceError, OptionError
from residency.core.units import counted
from residency.devices.discovery import find_link
from residency.executor.options import Options
from residency.measure.cache import measured
from residency.measure.calibration import GpuFigures, HostFigures
from residency.report.text import paragraph, sections, table
from residency.runtime.device_context import DeviceContext
from residency.runtime.registry import machine_for, try_context
from residency.runtime.threads import CORES


def run_calibrate(device: str) -> None:
    option = Options().updated({"device": device}).device
    if option == "simulated":
        raise OptionError(
            "The simulated device is a model, with nothing to measure.\nOmit --device."
        )
    machine = machine_for(option)
    if option != "auto" and machine.missing:
        raise DeviceError(f"device={option!r} is not available.\n{machine.missing}")
    context = try_context(option) if machine.gpu else None
    started = time.perf_counter()
    calibration, kept = measured(context)
    took = f"Measured in {time.perf_counter() - started:.1f} s"
    outcome = f"It could not be kept: {kept}" if isinstance(kept, str) else f"Kept in {kept}"
    on_gpu = paragraph(machine_for(option).missing)
    if context and calibration.gpu:
        on_gpu = _gpu(calibration.gpu, context)
    print(sections(_host(calibration.host), on_gpu, f"{took}. {outcome}"))


def _host(host: HostFigures) -> str:
    pairs = zip(host.threads, host.copy_rates, strict=True)
    rows = [[f"copy with {counted(threads, 'thread')}", _rate(rate)] for threads, rate in pairs]
    rows += [
        ["copy into fresh memory, one thread", _rate(host.fresh_rates[0])],
        ["copy into fresh memory, all threads", _rate(host.fresh_rates[-1])],
        ["arithmetic, all threads over one", f"{1 + host.efficiency * (CORES - 1):.1f}×"],
        ["starting threads", _time(host.thread_overhead)],
        ["each chunk", _time(host.chunk_overhead)],
    ]
    return f"The host, with {counted(CORES, 'core')} allowed\n\n{table(rows, right=[1])}"


def _gpu(gpu: GpuFigures, context: DeviceContext) -> str:
    rates = [
        ["link", "up", "down", "each way at once"],
        ["pinned", *map(_rate, gpu.pinned_rates)],
        ["pageable", *map(_rate, gpu.pageable_rates)],
        [
            "pageable, staged by threads",
            "",
            "",
            _rate(gpu.staged_bytes[-1] / gpu.staging_seconds[-1]),
        ],
    ]
    if link := find_link(context.device.index):
        rates.append([f"rated (PCIe {link.generation} ×{link.lanes})", *[_rate(link.rate)] * 3])
    else:
        rates.append(["rated", *["not known"] * 3])
    rows = [
        ["device bandwidth, read and write", _rate(gpu.device_rate)],
        ["copy latency", _time(gpu.copy_latency)],
        ["launch overhead", _time(gpu.launch_overhead)],
        ["starting a stage", _time(gpu.stage_overhead)],
        ["each further chunk", _time(gpu.chunk_overhead)],
    ]
    return sections(context.device.gpu.name, table(rates, right=(1, 2, 3)), table(rows, right=[1]))


def _rate(rate: float) -> str:
    return f"{rate / 1e9:,.1f} GB/s"


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us"
