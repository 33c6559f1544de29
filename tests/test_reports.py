"""Printed plans and runs, the log line, and `compare`."""

import itertools
import logging

import numpy as np
import pytest

import residency as rs
from residency.api.agreement import Tolerance, check_agreement
from residency.cli.demo import chain5
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext
from tests.helpers import (
    STRATEGIES,
    TINY,
    add_one,
    along_columns,
    along_rows,
    negate_on_cpu,
    numbers,
)

PLAN = """\
work(frames float32[16384,16384], dark float32[16384])
strategy "streamed", on the simulated device

               naive  planned
  crossings        9        5
  bytes      8.0 GiB  4.0 GiB

  stage  side  steps                      chunks
  1      gpu   frames - dark, along_rows  16 × axis 0
  2      gpu   along_columns              16 × axis 1
  3      cpu   negate_on_cpu              1024 × axis 0
  4      gpu   add_one                    16 × axis 0

  up    frames          1.0 GiB  input of frames - dark
  up    dark           64.0 KiB  input of frames - dark
  down  along_columns   1.0 GiB  input of negate_on_cpu, on the CPU
  up    negate_on_cpu   1.0 GiB  input of add_one
  down  add_one         1.0 GiB  result of the pipeline

  Kept on the device for a later stage: along_rows (1.0 GiB).

  On the GPU: frames - dark, along_rows, along_columns, add_one, because it can
  run on the GPU.

  On the CPU: negate_on_cpu, because it has where="cpu"
"""


def test_a_plan_prints_every_decision_with_its_reason():
    @rs.pipeline(strategy="streamed", device="simulated")
    def work(frames, dark):
        return add_one(negate_on_cpu(along_columns(along_rows(frames - dark))))

    text = str(work.plan(rs.Spec((2**14, 2**14), "f4"), rs.Spec(2**14, "f4")))
    assert text[: len(PLAN) - 1] == PLAN[:-1]
    assert max(map(len, text.splitlines())) <= 80


def test_each_run_logs_one_line_beside_the_naive_plan(caplog, device):
    with caplog.at_level(logging.INFO, logger="residency"):
        chain5.options(strategy="streamed", device=device)(numbers(256))
    [record] = caplog.records
    assert (record.name, record.levelname) == ("residency", "INFO")
    assert record.message.startswith(
        "chain5: 2 crossings, 2.0 KiB (naive plan: 10 crossings, 10.0 KiB)"
    )
    assert ("modelled" in record.message) == (device == "simulated")


def test_a_run_on_the_cpu_claims_no_saving(caplog):
    with caplog.at_level(logging.INFO, logger="residency"):
        run = chain5.options(strategy="cpu").run(numbers(256))
    assert "0 crossings, 0 B (naive plan: 0 crossings, 0 B)" in caplog.text
    assert "naive" not in str(run) and run.peak_device_bytes == 0


def test_a_run_prints_what_it_observed(device):
    run = chain5.options(strategy="naive", device=device).run(numbers(256))
    assert "observed" in str(run) and str(run).count("input of") == 5
    assert run.modelled == (device == "simulated") == ("(modelled)" in str(run))
    assert run.seconds > 0 and run.peak_device_bytes >= 2048


def test_observed_counts_come_from_the_device(hardware, monkeypatch):
    context = DeviceContext(hardware, TINY)
    upload = context.device.upload
    monkeypatch.setattr(context.device, "upload", lambda *copy: [upload(*copy), upload(*copy)])
    run = chain5.options(strategy="streamed", device=context).run(numbers(256))
    assert run.crossings.bytes_up == 2 * run.plan.crossings.bytes_up


def test_compare_tabulates_every_strategy(device):
    table = chain5.options(device=device).compare(numbers(2**16))
    assert sorted(table) == sorted(STRATEGIES)
    counts = [table[name].crossings.count for name in ("naive", "resident", "streamed", "cpu")]
    assert counts == [10, 2, 2, 0]
    assert all(row.seconds > 0 for row in table.values())
    assert "speed-up over naive" in str(table) and "results agree" in str(table)
    assert table.modelled == (device == "simulated") == ("Times are modelled" in str(table))


@pytest.mark.parametrize(
    "faulty",
    [
        rs.kernel(lambda x: np.cumsum(x), split=True),
        rs.kernel(lambda x: x + 1, split=True).gpu(lambda x: x + 1.1),
        rs.kernel(lambda x, count=itertools.count(): x + next(count)),  # noqa: B008
    ],
    ids=["wrong split", "wrong GPU body", "stateful"],
)
def test_compare_raises_when_strategies_disagree(faulty, device):
    with pytest.raises(rs.VerificationError, match=r'Strategies "naive" and "\w+" disagree'):
        rs.pipeline(faulty, device=device, chunk_bytes=64).compare(numbers(99))


def test_compare_sees_a_few_wrong_elements_at_chunk_borders(device):
    blur = rs.kernel(lambda x: rs.scipy(x).ndimage.uniform_filter1d(x, 3), split=0)
    with pytest.raises(rs.VerificationError, match=r'(?s)"streamed" disagree: .* halo of 1 '):
        rs.pipeline(blur, device=device, chunk_bytes="1MiB").compare(np.arange(2.0**18) % 2)


def test_compare_leaves_out_what_cannot_run():
    on_gpu = rs.kernel(lambda x: x + 1, split=True, where="gpu")
    small = DeviceContext(SimulatedDevice(capacity=2**16))
    table = rs.pipeline(on_gpu, device=small).compare(numbers(2**15))
    assert list(table) == ["streamed", "auto"]
    assert '"cpu" did not run' in str(table) and "speed-up over streamed" in str(table)


def test_agreement_allows_rounding_and_nothing_more():
    def agreement(left, right, tolerance=1e-4):
        return check_agreement(
            ("a", "b"), np.array(left), np.array(right), Tolerance(tolerance), same_sides=True
        )

    assert agreement([1.0, 2.0, 1e-9, np.nan, np.inf], [1.00001, 2.0, 0, np.nan, np.inf]) == []
    for wrong in ([1.0, 2.1], [1.0, np.nan], [1.0, np.inf], [1.0], [1, 2]):
        with pytest.raises(rs.VerificationError):
            agreement([1.0, 2.0], wrong)
    with pytest.raises(rs.VerificationError):
        agreement([1.0, np.inf], [1.0, 2.0])
    mask, one_off = np.zeros(10**5, int), np.arange(10**5) // (10**5 - 1)
    assert "1 of 100,000 elements" in agreement(mask, one_off)[0]
    with pytest.raises(rs.VerificationError):
        agreement(mask, one_off, tolerance=0)


def test_a_stage_that_only_begins_a_step_says_so():
    centred = rs.pipeline(lambda x: x - x.mean(), device="simulated", strategy="streamed")
    lines = str(centred.plan(rs.Spec(2**26, "f4"))).splitlines()
    first, second = (line for line in lines if "× axis" in line)
    assert "part of x - mean(x)" in first and "x - mean(x)" in second and "part" not in second
