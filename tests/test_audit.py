"""The audit counts the copies of any CUDA code, and tells which of them could go."""

import json
import runpy
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import residency as rs
from residency.devices import driver
from residency.measure import cupti
from tests.helpers import ROOT, python
from tests.stand_ins import PAGEABLE_RATE, PINNED_RATE, as_cupy

X = np.random.default_rng(0).random(2**20, np.float32)
EXAMPLE = ROOT / "examples" / "round_trips.py"


def source(line):
    return Path(line.file).read_text().splitlines()[line.number - 1].strip()


def found(audit, kind):
    return [finding for finding in audit.findings if finding.kind == kind]


def test_each_copy_has_its_way_size_memory_and_line(cuda):
    pinned, first, second = cuda.pinned(X), *(cuda.empty(X.shape, X.dtype) for _ in range(2))
    with rs.audit() as audit:
        first.set(pinned)
        cuda.copy_within(second, first)
        (second[:1000] + 1).get()
    seen = [(copy.direction, copy.nbytes, copy.pinned) for copy in audit.copies]
    assert seen == [("up", X.nbytes, True), ("within", X.nbytes, True), ("down", 4000, False)]
    assert source(audit.copies[0].line) == "first.set(pinned)"
    assert source(audit.copies[2].line) == "(second[:1000] + 1).get()"
    assert (audit.bytes_up, audit.bytes_within, audit.bytes_down) == (X.nbytes, X.nbytes, 4000)
    assert (audit.crossings, audit.avoidable, audit.findings) == (2, 0, ())
    assert all(1e6 < group.rate < 1e13 for group in audit.lines) and audit.seconds > 0


def test_copies_outside_the_block_are_left_out(cuda):
    x = cuda.asarray(X)
    with rs.audit() as outer:
        x.get()
        with rs.audit() as inner:
            x[:10].get()
        x[:20].get()
    x.get()
    assert [copy.nbytes for copy in outer.copies] == [X.nbytes, 40, 80]
    assert [copy.nbytes for copy in inner.copies] == [40]


@pytest.mark.parametrize("landing", ["pageable", "pinned"])
def test_a_round_trip_names_both_lines(cuda, landing):
    out = cuda.pinned(X) if landing == "pinned" else None
    with rs.audit() as audit:
        host = (cuda.asarray(X) + 1).get(out=out)
        cuda.asarray(host)
    (trip,) = found(audit, "round trip")
    assert [source(line)[:8] for line in trip.lines] == ["host = (", "cuda.asa"]
    assert (trip.copies, trip.nbytes, audit.avoidable) == (2, 2 * X.nbytes, 2)
    assert trip.seconds == pytest.approx(sum(copy.seconds for copy in audit.copies[1:]))
    assert "rs.pipeline" in trip.remedy and "Round trip: What" in str(audit)


@pytest.mark.parametrize("landing", ["pageable", "pinned"])
def test_data_that_the_host_changed_made_no_round_trip(cuda, landing):
    x, out = cuda.asarray(np.zeros_like(X)), cuda.pinned(X) if landing == "pinned" else None
    with rs.audit() as audit:
        host = x.get(out=out)
        host[123_457] = 1
        x.set(host)
    assert (audit.crossings, audit.avoidable) == (2, 0)


def test_frames_through_one_buffer_are_neither_repeats_nor_round_trips(cuda):
    buffer, x = cuda.pinned(X), cuda.empty(X.shape, X.dtype)
    with rs.audit() as audit:
        for frame in range(4):
            buffer[...] = X + frame
            x.set(buffer)
            (x * 3).get(out=buffer)
    assert (audit.crossings, audit.findings) == (8, ())


def test_repeated_uploads_are_all_but_the_first(cuda):
    with rs.audit() as audit:
        for _ in range(4):
            cuda.asarray(X.copy())
    (repeats,) = audit.findings
    assert (repeats.kind, repeats.copies, audit.avoidable) == ("repeated upload", 3, 3)


@pytest.mark.parametrize(("count", "kinds"), [(10, []), (200, ["tiny copies"])])
def test_many_tiny_copies(cuda, count, kinds):
    x = cuda.asarray(X)
    with rs.audit() as audit:
        total = sum(float(x[at]) for at in range(count))
    assert total == pytest.approx(X[:count].sum()) and audit.crossings == count
    assert [finding.kind for finding in audit.findings] == kinds
    assert all(finding.seconds > count * 1e-5 for finding in audit.findings)


def test_pageable_copies_are_held_against_pinned_ones(rig):
    cuda = as_cupy(rig)
    with rs.audit() as audit:
        cuda.asarray(X).get()
    (slow,) = audit.findings
    assert slow.kind == "pageable" and "5.0 GB/s" in slow.text and "50.0 GB/s here" in slow.text
    assert slow.seconds == pytest.approx(
        X.nbytes / PAGEABLE_RATE - X.nbytes / PINNED_RATE, rel=1e-4
    )


def test_other_threads_are_heard(cuda):
    x = cuda.asarray(X)
    with rs.audit() as audit:
        threads = [threading.Thread(target=x[: n + 1].get) for n in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(copy.nbytes for copy in audit.copies) == [4, 8, 12, 16]
    assert {Path(copy.line.file).name for copy in audit.copies} == {"test_audit.py"}


def test_an_error_in_the_block_passes_and_the_audit_is_whole(cuda):
    with pytest.raises(ZeroDivisionError), rs.audit() as audit:
        cuda.asarray(X)
        with pytest.raises(rs.DeviceError, match="after its with block"):
            _ = audit.crossings
        raise ZeroDivisionError
    assert audit.crossings == 1


@pytest.mark.parametrize("wait", ["its stream", "all", "an event"])
def test_a_pinned_download_is_read_once_it_has_landed(rig, wait):
    device, host = rig.allocate(X, "device"), rig.allocate(0 * X, "pinned")
    waits = {"its stream": ("cuStreamSynchronize", 7), "all": ("cuCtxSynchronize",)}
    with rs.audit() as audit:
        rig.copy(host, device, stream=7, lands=False)
        with rig.call("cuStreamSynchronize", 8):
            pass
        with rig.call(*waits.get(wait, ["cuEventSynchronize"])):
            host[...] = device
        rig.copy(device, host, name="cuMemcpyAsync")
    assert audit.avoidable == 2


def test_memory_that_is_freed_managed_or_strided_is_never_read(rig):
    device, host = rig.allocate(X, "device"), rig.allocate(X, "pinned")
    with rs.audit() as audit:
        rig.copy(device, host, name="cuMemcpy2D_v2")
        rig.copy(host, device, stream=7)
        rig.memory[id(host)] = host, "managed"
        with rig.call("cuMemcpyAsync", device.ctypes.data, host.ctypes.data, 2**60):
            pass
    assert [copy.digest for copy in audit.copies] == [None, None]


def test_faults_migrations_and_thrashing(rig):
    with rs.audit() as audit:
        rig.allocate(X, "device")
        rig.page("CPU_PAGE_FAULT_COUNT", 0x1000, 0x7F00DEADBEEF)
        rig.page("GPU_PAGE_FAULT", 0x1000, 5)
        rig.page("BYTES_TRANSFER_HTOD", 0x9000, 2**20, 1000)
        rig.page("THROTTLING", 0x9000, 2**20)
        for _ in range(3):
            rig.page("BYTES_TRANSFER_HTOD", 0x1000, 4096, 2000)
            rig.page("BYTES_TRANSFER_DTOH", 0x1000, 4096, 2000)
    assert len(rig.counters.kind) == 5
    paging, (thrashing,) = audit.paging, audit.findings
    assert (paging.cpu_faults, paging.gpu_faults, paging.is_thrashing) == (1, 5, True)
    assert (paging.bytes_up, paging.bytes_down) == (2**20 + 3 * 4096, 3 * 4096)
    assert (thrashing.nbytes, thrashing.seconds) == (6 * 4096, pytest.approx(12e-6))
    assert "1 page fault on the CPU and 5 on the GPU" in " ".join(str(audit).split())
    for counter, is_thrashing in (("BYTES_TRANSFER_DTOH", False), ("THRASHING", True)):
        with rs.audit() as later:
            rig.page(counter, 0x1000, 4096)
        assert later.paging.is_thrashing == is_thrashing


def test_pages_that_could_not_be_counted_are_not_called_none(rig):
    rig.allocate(X, "device")
    with rs.audit() as audit:
        pass
    assert audit.paging is None and "Managed memory was not watched" in str(audit)
    assert not (rig.subscriber or rig.kinds)


def test_lost_records_are_owned_up_to(rig):
    with rs.audit() as audit:
        rig.dropped = 3
        rig.record("MEMCPY")
    assert "4 records got lost" in str(audit)


def test_another_profiler_is_named_as_the_cause(rig):
    rig.subscribe(print, None)
    with pytest.raises(rs.DeviceError, match="one tool at a time"), rs.audit():
        pytest.fail("The block ran.")
    assert rig.subscriber is print


def test_without_cupti_the_error_says_what_to_install(rig, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupti.cupti", None)
    with pytest.raises(rs.DeviceError, match=r"pip install .*audit"), rs.audit():
        pytest.fail("The block ran.")


def test_without_a_driver_the_error_points_to_the_simulated_device(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(cupti, "driver", driver.driver.__wrapped__)
    with pytest.raises(rs.DeviceError, match='device="simulated"'), rs.audit():
        pytest.fail("The block ran.")


def check_the_example(record):
    assert (record["crossings"], record["avoidable"]) == (10, 8)
    trips = sorted(f["lines"] for f in record["findings"] if f["kind"] == "round trip")
    first = int(trips[0][0].rpartition(":")[2])
    assert "scale(" in EXAMPLE.read_text().splitlines()[first - 1]
    numbers = [[int(line.rpartition(":")[2]) - first for line in trip] for trip in trips]
    assert numbers == [[0, 1], [1, 2], [2, 3], [3, 4]]


def test_the_example_through_the_command(rig, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", as_cupy(rig))
    script = f"import runpy; e = runpy.run_path({str(EXAMPLE)!r}); e['process'](e['signal'](99999))"
    Path("s.py").write_text(script)
    check_the_example(json.loads(command("audit", "--json", "--report", "a.html", "s.py").out))
    assert Path("a.html").read_text().count("Round trip: What") == 4


@pytest.mark.gpu
def test_the_example_on_a_gpu():
    pytest.importorskip("cupti")
    record = json.loads(python("-m", "residency", "audit", "--json", EXAMPLE))
    check_the_example(record)
    assert record["paging"]["gpu_faults"] == 0


def test_the_mended_example_does_the_same_in_two_crossings(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    mended = runpy.run_path(str(EXAMPLE.with_name("round_trips_mended.py")))["process"]
    assert rs.testing.assert_crossings(mended, X, at_most=2).count == 2
    np.testing.assert_allclose(
        mended(X), np.tanh(np.log1p(np.sqrt(1.5 * X + 0.25))) ** 2 - 0.5, atol=1e-6
    )


@pytest.mark.gpu
def test_pytorch_is_heard_too():
    pytest.importorskip("cupti")
    torch = pytest.importorskip("torch")
    with rs.audit() as audit:
        host = (torch.from_numpy(X).cuda() + 1).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        host.cuda()
    assert (audit.crossings, audit.avoidable) == (3, 2)
    assert [copy.pinned for copy in audit.copies] == [False, True, True]


def test_a_script_runs_as_python_would_run_it(rig, command):
    Path("lib").mkdir()
    Path("lib/beside.py").write_text("WORD = 'beside'")
    Path("lib/s.py").write_text(
        "import beside, os, sys, threading, time\n"
        "threading.Thread(target=lambda: time.sleep(0.05) or print('late')).start()\n"
        "print(__name__, beside.WORD, sys.argv[1:])\n"
        "os.chdir('lib')\n"
        "sys.exit()\n"
    )
    before = sys.argv.copy()
    said = command("audit", "--report", "a.html", "lib/s.py", "--json", "-h")
    assert said.out.startswith("__main__ beside ['--json', '-h']\nlate\n  0 crossings")
    assert sys.argv == before and Path("../a.html").exists()


@pytest.mark.parametrize(
    ("ending", "said"),
    [("1 / 0", "raised ZeroDivisionError"), ("raise SystemExit(3)", "exited with 3")],
)
def test_a_script_that_fails_is_still_reported(rig, command, monkeypatch, ending, said):
    monkeypatch.setitem(sys.modules, "cupy", as_cupy(rig))
    Path("s.py").write_text(f"import cupy, numpy\ncupy.asarray(numpy.ones(9))\n{ending}")
    output = command("audit", "s.py", status=1)
    assert "1 crossing (72 B up" in output.out and "s.py:2" in output.out
    assert said in output.err and "runpy" not in output.err


def test_a_missing_script(command):
    assert "Name a Python script" in command("audit", "none.py", status=2).err
