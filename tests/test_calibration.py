"""Calibrating a machine, and keeping the figures."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest

from residency.cli import main
from residency.core.costs import Costs
from residency.devices.discovery import Link
from residency.devices.simulated import SimulatedDevice
from residency.measure import cache, probes
from residency.runtime.device_context import DeviceContext
from tests.helpers import python

#: As format 1 wrote it, but for the machine.
FORMAT_1 = """{"format": 1,
 "host": {"threads": [1, 4], "copy_rates": [7e9, 2e10], "fresh_rates": [2e9, 8e9],
  "efficiency": 0.9, "thread_overhead": 1e-4, "chunk_overhead": 2e-5},
 "gpu": {"pinned_rates": [5e10, 4e10, 3e10], "pageable_rates": [9e9, 8e9, 4e9],
  "staged_bytes": [10, 80, 640], "staging_seconds": [1.0, 2.0, 9.0],
  "copy_latency": 1e-5, "launch_overhead": 5e-6, "device_rate": 2e12,
  "stage_overhead": 4e-4, "chunk_overhead": 1e-4}}"""


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """A device context, and the file of its calibration."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_known", {})
    context = DeviceContext(SimulatedDevice())
    machine = cache.described(context)
    path = tmp_path / "residency" / cache._file_name(machine)
    path.parent.mkdir()
    path.write_text(json.dumps({**json.loads(FORMAT_1), "machine": machine}))
    return context, path


def test_format_1_opens_whole_and_is_written_back_the_same(kept, monkeypatch):
    context, path = kept
    before, calibration = json.loads(path.read_text()), cache.cached(context)
    costs = calibration.applied_to(Costs())
    assert (costs.up_rate, costs.down_rate, costs.link_rate) == (5e10, 4e10, 3e10)
    assert costs.copy_rates == (7e9, 2e10) and costs.calibrated
    assert [costs.staging_seconds(n) for n in (5, 80, 1200)] == [0.5, 2.0, 16.0]
    path.unlink()
    monkeypatch.setattr(cache, "calibrate", lambda context: calibration)
    assert cache.measured(context) == (calibration, path)
    assert json.loads(path.read_text()) == before and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace("0.9", "NaN"),
        lambda text: text.replace("0.9", "0"),
        lambda text: text.replace("0.9", '"fast"'),
        lambda text: text.replace("[1, 4]", "[]"),
        lambda text: text.replace("[1, 4]", "4"),
        lambda text: text.replace("staged_bytes", "other"),
        lambda text: text.replace("640", "80"),
        lambda text: text.replace("50000000000.0, ", ""),
        lambda text: text.replace('"driver": "', '"driver": "other'),
    ],
)
def test_a_damaged_file_is_no_calibration(damage, kept):
    context, path = kept
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert cache.cached(context) is None


def test_other_hardware_has_another_file(kept, monkeypatch):
    context, _ = kept
    other = SimulatedDevice()
    other.gpu = replace(other.gpu, name="another card")
    assert cache.cached(DeviceContext(other)) is None and cache.cached(context) is not None
    monkeypatch.setattr(cache, "CORES", cache.CORES + 1)
    assert cache.cached(context) is None


def test_a_failed_write_keeps_the_old_file_and_the_new_figures(kept, monkeypatch):
    context, path = kept
    before, new = path.read_text(), replace(cache.cached(context), gpu=None)
    monkeypatch.setattr(cache, "calibrate", lambda context: new)

    def full(*paths):
        raise OSError("No space left")

    monkeypatch.setattr(os, "replace", full)
    assert cache.measured(context) == (new, "No space left") and cache.cached(context) is new
    assert path.read_text() == before and os.listdir(path.parent) == [path.name]


def test_the_command_measures_the_allowed_cores_even_if_nothing_can_be_kept(tmp_path):
    (blocked := tmp_path / "a file").touch()
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    code += "from residency.cli import main; raise SystemExit(main(['calibrate']))"
    output = python("-c", code, XDG_CACHE_HOME=str(blocked), CUDA_VISIBLE_DEVICES="")
    assert "1 core allowed" in output and "could not be kept" in output
    assert "copy with 1 thread" in output and "2 threads" not in output


@pytest.mark.parametrize(("device", "status"), [("simulated", 2), ("cuda:99", 1)])
def test_the_command_refuses_what_it_cannot_measure(device, status, capsys):
    assert main(["calibrate", "--device", device]) == status
    assert capsys.readouterr().err.startswith("residency: ")


def test_rated_speeds():
    rates = [round(Link(generation, 16).rate / 1e9, 1) for generation in (2, 3, 5)]
    assert rates == [8.0, 15.8, 63.0]


@pytest.mark.gpu
def test_the_command_on_a_gpu(tmp_path):
    output = python("-m", "residency", "calibrate", XDG_CACHE_HOME=str(tmp_path))
    (path,) = (tmp_path / "residency").iterdir()
    assert "rated" in output and str(path) in output
    assert len(json.loads(path.read_text())["gpu"]["pinned_rates"]) == 3


def test_a_probe_times_its_chunks_and_no_check_of_its_kernel():
    lengths = set()

    def body(x):
        lengths.add(len(x))
        return x

    probes._stage_seconds(np.ones(4096, np.uint8), None, 4, body)
    assert lengths == {1024}
