"""Stages, chunks and counts. None of this needs a device to run on."""

import mmap

import numpy as np
import pytest

import residency as rs
from residency.cli.demo import chain5
from residency.core.pieces import count_pieces, pieces
from residency.core.units import GIB, MIB
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext
from tests.helpers import (
    add_one,
    along_columns,
    along_rows,
    check,
    double,
    moved,
    negate_on_cpu,
    numbers,
)

BIG = rs.Spec((2**14, 2**14), "f4")


def plan_of(fn, *specs, strategy="streamed", device="simulated", **options):
    return rs.pipeline(fn, strategy=strategy, device=device, **options).plan(*specs)


def stages(plan):
    return [(stage.side, *stage.steps) for stage in plan._schedule.stages]


@pytest.mark.parametrize(
    ("strategy", "count", "naive"),
    [("naive", 10, 10), ("resident", 2, 10), ("streamed", 2, 10), ("auto", 2, 10), ("cpu", 0, 0)],
)
def test_five_kernels(strategy, count, naive):
    plan = plan_of(chain5, BIG, strategy=strategy)
    crossings = plan.crossings
    assert (crossings.count, crossings.uploads, crossings.downloads) == (count, *[count // 2] * 2)
    assert crossings.bytes_up == crossings.bytes_down == count // 2 * GIB
    assert plan.naive_crossings.count == naive
    assert list(plan.placement) == ["scale", "root", "compress", "squash", "center"]


def test_a_run_of_expressions_is_one_step():
    plan = plan_of(lambda x, y: add_one(np.sqrt(x * 2 + 1) - y / 3) * 4, BIG, BIG)
    assert list(plan.placement) == ["sqrt((x * 2) + 1) - (y / 3)", "add_one", "add_one * 4"]
    assert plan.naive_crossings.count == 3 + 2 + 2


def test_repeated_kernels_get_their_own_names_and_unused_ones_none():
    def work(x):
        double(x)
        return add_one(add_one(x))

    assert list(plan_of(work, BIG).placement) == ["add_one", "add_one#2"]


def test_a_gpu_value_read_on_both_sides_comes_down_once_and_never_goes_up(device):
    def work(x):
        y = add_one(x)
        return negate_on_cpu(y), negate_on_cpu(negate_on_cpu(y)), double(y)

    run = check(work, numbers(99), strategy="streamed", device=device, chunk_bytes=64)
    assert moved(run.crossings) == [("up", "x"), ("down", "add_one"), ("down", "double")]


def test_a_change_of_axis_stays_on_the_device():
    plan = plan_of(lambda x: along_columns(along_rows(x)), BIG)
    assert stages(plan) == [("gpu", "along_rows"), ("gpu", "along_columns")]
    assert plan.crossings.count == 2
    assert "Kept on the device for a later stage: along_rows (1.0 GiB)" in str(plan)


def test_elementwise_neighbours_follow_a_kernels_axis():
    plan = plan_of(lambda x: double(along_columns(add_one(x))), BIG)
    assert stages(plan) == [("gpu", "add_one", "along_columns", "double")]
    assert "16 × axis 1" in str(plan)


def test_work_on_a_small_input_does_not_break_the_stream():
    def flat_field(frames, dark, flat):
        return (frames.astype(np.float32) - dark) / (flat - dark)

    plane = rs.Spec((1024, 1024), "f4")
    plan = plan_of(flat_field, rs.Spec((2048, 1024, 1024), "u2"), plane, plane)
    assert plan.peak_device_bytes < 2 * GIB
    assert "128 × axis 0" in str(plan)


def test_results_that_stream_one_input_share_a_stage():
    plane = rs.Spec((1024, 1024), "f4")
    frames = rs.Spec((8000, 1024, 1024), "f4")
    plan = plan_of(lambda x, dark, flat: (x - dark, x / (flat - dark)), frames, plane, plane)
    assert plan.peak_device_bytes < 2 * GIB


def test_uncut_kernels_in_a_loop_are_not_all_held_at_once():
    uncut = rs.kernel(lambda x, shift: np.roll(x, shift), returns=lambda x: x)
    plan = plan_of(lambda x: sum(uncut(x, shift) for shift in range(40)), BIG)
    assert plan.crossings.count == 2 and plan.peak_device_bytes < 5 * GIB


def test_a_thousand_steps_stay_resident(device):
    def loop(x):
        for _ in range(500):
            x = add_one(x) - 2
        return x

    run = check(loop, numbers(64), strategy="streamed", device=device, chunk_bytes=128)
    assert (run.crossings.count, run.plan.naive_crossings.count) == (2, 2000)


def test_a_short_leading_axis_gives_way_to_a_longer_one():
    plan = plan_of(add_one, rs.Spec((2, 2**33), "f4"))
    assert "axis 1" in str(plan) and plan.peak_device_bytes < 2 * GIB


def test_chunks_whose_results_are_merged_are_longer():
    plans = plan_of(lambda x: x + 1, BIG), plan_of(lambda x: (x + 1).sum(), BIG)
    plain, merged = (plan._schedule.stages[0].count for plan in plans)
    assert plain == 2 * merged


def test_auto_puts_no_barrier_between_stages_that_it_does_not_cut():
    def scores(x):
        y = on_gpu(x)
        return (y - y.mean()) / y.std()

    on_gpu = rs.kernel(lambda x: x + 1, split=True, where="gpu")
    small, large = (plan_of(scores, x, strategy="auto") for x in (rs.Spec(2**21, "f4"), BIG))
    assert (len(stages(small)), len(stages(large))) == (1, 2)
    check(scores, numbers(2**21), strategy="auto", device="simulated")


def test_auto_keeps_the_barriers_between_opaque_kernels():
    opaque = rs.kernel(lambda x: np.sort(x), where="gpu", split=False, returns=lambda x: x)
    plan = plan_of(lambda x: opaque(opaque(x)), rs.Spec(2**19, "f4"), strategy="auto")
    assert len(stages(plan)) == 2


def test_chunks_stay_under_two_to_the_31_elements():
    plan = plan_of(add_one, rs.Spec(2**32, "u1"), chunk_bytes="1TiB", device="cuda")
    assert plan._schedule.stages[0].chunks[0].stop < 2**31


def test_a_terabyte_plans_as_one_stage():
    plan = plan_of(chain5, rs.Spec(2**38, "f4"))
    assert len(stages(plan)) == 1 and plan.peak_device_bytes < 2 * GIB


def test_a_gpu_only_kernel_is_planned_in_chunks_without_a_gpu():
    plan = plan_of(rs.kernel(lambda x: x + 1, split=0, where="gpu"), BIG, device="cuda")
    assert "16 × axis 0" in str(plan) and "until a GPU samples it" in " ".join(str(plan).split())


def test_planning_reads_no_data():
    unreadable = mmap.mmap(-1, 64 * MIB, prot=0)  # Touching it would end the process.
    x = np.frombuffer(unreadable, np.float32)
    assert plan_of(chain5, x).crossings.bytes_up == 64 * MIB


def test_what_cannot_fit_is_refused_with_the_way_out():
    small = DeviceContext(SimulatedDevice(capacity=GIB))
    spectrum = rs.kernel(np.sort, split=False)
    with pytest.raises(rs.PlanError, match=r"(?s)sort needs 2.0 GiB .* has 1.0 GiB.*add split=0"):
        plan_of(spectrum, BIG, device=small)
    with pytest.raises(rs.PlanError, match='Use "streamed"'):
        plan_of(add_one, BIG, device=small, strategy="resident")
    on_cpu = plan_of(spectrum, BIG, device=small, strategy="auto")
    assert on_cpu.placement == {"sort": "cpu"} and "would need 2.0 GiB" in str(on_cpu)


@pytest.mark.parametrize("strategy", ["naive", "resident", "streamed"])
def test_the_estimated_peak_is_the_observed_one_without_temporaries(strategy, device):
    def work(x):
        return double(add_one(x))

    run = check(work, numbers(2**16), strategy=strategy, device=device, chunk_bytes="16KiB")
    assert 0.9 <= run.plan.peak_device_bytes / run.peak_device_bytes <= 1.2


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (5, 3), (2, 3, 11), (1, 40)])
@pytest.mark.parametrize("limit", [4, 24, 50, 1000])
def test_pieces_cover_an_array_in_order(shape, limit):
    x = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    parts = [x[index].ravel().tolist() for index in pieces(rs.Spec.of(x), limit)]
    assert [element for part in parts for element in part] == x.ravel().tolist()
    assert all(0 < 4 * len(part) <= limit for part in parts)
    assert len(parts) == count_pieces(rs.Spec.of(x), limit)
