"""How `auto` measures, chooses and settles, and `breakeven`. No result here hangs on a speed."""

import time
from dataclasses import replace

import numpy as np
import pytest
import scipy.ndimage

import residency as rs
from residency.core.costs import Costs, Gpu, Timing, Timings
from residency.core.units import MIB
from residency.devices.simulated import SimulatedDevice
from residency.measure import autotuner as autotuners
from residency.measure.autotuner import Autotuner
from residency.planner.request import Request
from residency.planner.strategies import plan
from residency.report.breakeven import Breakeven, Point
from residency.runtime.device_context import DeviceContext, Tuning
from tests.helpers import add_one, along_rows, assert_same, numbers, python


def slow_on_the_host(x):
    """It takes a microsecond an element there, at least."""
    time.sleep(x.size * 1e-6 * isinstance(x, np.ndarray))
    return x + 1


def test_a_kernel_that_is_heavy_for_its_size_goes_to_the_gpu_and_stays(device):
    x = numbers(2**19)  # Half a second on the CPU, so that even a busy card is far faster.
    heavy = rs.pipeline(rs.kernel(slow_on_the_host, split=True), device=device)
    rs.pipeline(add_one, strategy="streamed", device=device)(x)
    assert [heavy.run(x).crossings.count for _ in range(8)] == [2] * 8
    assert rs.pipeline(add_one, device=device).run(x[:99]).crossings.count == 0


def test_an_uncut_kernel_is_judged_by_real_runs_and_never_sampled(device):
    seen = []
    uncut = rs.kernel(lambda x: (seen.append(float(x[0])), slow_on_the_host(x))[1])
    pipeline, x = rs.pipeline(uncut, device=device), np.full(2**15, 7, "f4")
    rs.pipeline(add_one, strategy="streamed", device=device)(x)
    assert [pipeline.run(x).crossings.count for _ in range(6)] == [0, 0, 2, 2, 2, 2]
    assert seen == [7] * 6


def test_a_redefined_kernel_has_no_stale_timing():
    sides = []
    for body in ("slow(x) + 99", "np.roll(x, 0) + 100"):
        step = rs.kernel(eval(f"lambda x: {body}", {"slow": slow_on_the_host, "np": np}), split=0)
        run = rs.pipeline(step, device="simulated").run(np.full(2**14, 99, "f4"))
        sides += run.plan.placement.values()
        assert run.result[0] == 199
    assert sides == ["gpu", "cpu"]


def host_only(x):
    return scipy.ndimage.maximum_filter1d(slow_on_the_host(x), 1)


def test_measuring_does_not_break_a_call_that_only_works_on_the_cpu(device, caplog):
    x, step = numbers(2**14), rs.kernel(host_only, split=True)
    rs.pipeline(add_one, strategy="streamed", device=device)(x)
    pipeline = rs.pipeline(step, device=device)
    for _ in range(3):
        assert_same(pipeline(x), x + 1)
    assert caplog.text.count('where="cpu"') == 1
    assert pipeline.plan(x).placement == {"host_only": "cpu"}
    calls = []
    impure = rs.kernel(lambda x: (calls.append(1), x + 0)[1], pure=False)
    assert_same(rs.pipeline(lambda x: step(impure(x)), device=device)(x), x + 1)
    assert calls == [1]


@pytest.mark.gpu
def test_tiny_calls_never_start_cuda():
    code = """
import sys, numpy as np, residency as rs
from residency.cli.demo import chain5
p = rs.pipeline(lambda x: rs.kernel(np.cumsum)(chain5(x)).sum())
for _ in range(300):
    p(np.ones(256)), chain5(np.ones(256))
print(set(p.plan(np.ones(256)).placement.values()), "cupy" in sys.modules)
"""
    assert python("-c", code).strip() == "{'cpu'} False"


class Trial:
    """An autotuner on a machine whose every measurement is given."""

    def __init__(self, monkeypatch, cpu, gpu=1e-5, *, started=True, size=MIB // 4):
        self.spent = []
        monkeypatch.setattr(Autotuner, "lost", 0.0)
        self.autotuner, self._started = Autotuner(), started
        self._trace = rs.pipeline(along_rows)._call("", (numbers(256, size // 1024),), {})
        self._trace = self._trace.trace(fresh=True)
        self._request = Request(
            replace(Tuning().machine(Gpu("a card", None)), costs=Costs(threads=8)), "auto"
        )
        for name, stand_in in {
            "time_on_cpu": lambda *_: {(0, "cpu"): Timing(0, cpu)},
            "gpu_figures": lambda *_: self._spend("samples", {(0, "gpu"): Timing(0, gpu)}),
            "cached": lambda _: None,
            "measured": lambda _: self._spend("calibration", (None, "")),
            "is_ready": lambda _: self._started,
            "try_context": lambda _: self._spend("start", "a context"),
        }.items():
            monkeypatch.setattr(autotuners, name, stand_in)

    def _spend(self, what, result):
        self.spent += [what] * (what not in self.spent)
        self._started = True
        return result

    def calls(self, count, **seconds):
        """The side of each call, as a letter, where a run on each side takes so long."""
        graph, sides = self._trace.graph(), ""
        for _ in range(count):
            advice = self.autotuner.advise(self._trace, graph, self._request, "auto")
            self.schedule = plan(graph, advice)
            (stage,) = self.schedule.stages
            self.autotuner.observe(self.schedule, {0: seconds[stage.side]})
            sides += stage.side[0]
        return sides


def test_nothing_is_spent_where_the_gpu_cannot_win(monkeypatch):
    trial = Trial(monkeypatch, cpu=1e-4, started=False)
    assert trial.calls(20_000, cpu=1e-4) == "c" * 20_000 and trial.spent == []


def test_cuda_starts_only_once_it_would_have_paid(monkeypatch):
    trial = Trial(monkeypatch, cpu=0.03, started=False)
    assert trial.calls(100, cpu=0.0055, gpu=5e-4) == "c" * 100 and trial.spent == []
    assert "yet to repay starting CUDA" in trial.schedule.placement[0].reason
    assert trial.calls(300, cpu=0.0055, gpu=5e-4).lstrip("c") > "g" * 50
    assert trial.spent == ["start", "calibration", "samples"]


def test_a_long_call_measures_at_once_and_a_short_one_does_not_calibrate(monkeypatch):
    trial = Trial(monkeypatch, cpu=20.0, started=False)
    assert trial.calls(1, gpu=1e-3) == "g" and trial.spent == ["start", "calibration", "samples"]
    trial = Trial(monkeypatch, cpu=0.01)
    assert trial.calls(1, gpu=1e-3) == "g" and trial.spent == ["start", "samples"]


def test_one_call_that_starting_cuda_would_slow_stays_on_the_cpu(monkeypatch):
    trial = Trial(monkeypatch, cpu=4.0, started=False)
    assert trial.calls(1, cpu=0.7) == "c" and trial.spent == []
    assert trial.calls(4, cpu=0.7, gpu=0.01) == "cggg"


def test_what_other_pipelines_have_lost_counts_towards_starting_cuda(monkeypatch):
    trial = Trial(monkeypatch, cpu=4.0, started=False)
    assert trial.calls(2, cpu=0.7) == "cc"
    trial.autotuner = Autotuner()
    assert trial.calls(1, gpu=0.01) == "g"


def test_a_late_start_is_corrected_like_any_other(monkeypatch):
    sides = Trial(monkeypatch, cpu=0.03, started=False).calls(500, cpu=0.0055, gpu=0.2)
    assert sides.strip("c") == "ggg" and sides.endswith("c")


def test_a_slow_first_call_moves_nothing(monkeypatch):
    trial = Trial(monkeypatch, cpu=1e-4)
    assert trial.calls(1, cpu=0.5) + trial.calls(9, cpu=1e-4) == "c" * 10


def test_an_integer_that_keeps_changing_stops_being_measured():
    calls = []
    step = rs.kernel(lambda x, frame: (calls.append(frame), x + frame)[1], split=True)
    pipeline = rs.pipeline(step, device="simulated")
    for frame in range(30):
        pipeline(numbers(4), frame)
    assert calls.count(0) > calls.count(29) == 2  # Its sample, and its run.


def test_a_kernel_that_is_slow_on_the_gpu_stays_on_the_cpu(monkeypatch):
    assert Trial(monkeypatch, cpu=0.01, gpu=0.1).calls(5, cpu=0.002) == "ccccc"


def test_real_runs_correct_the_figures_and_then_nothing_flips(monkeypatch):
    trial = Trial(monkeypatch, cpu=0.01)
    assert trial.calls(8, cpu=0.004, gpu=0.02) == "gggccccc"
    assert trial.schedule.seconds == pytest.approx(0.004, rel=0.3)
    assert trial.calls(50, cpu=0.2, gpu=1e-4) == "c" * 50


def test_a_wrong_change_is_undone_and_a_near_tie_makes_none(monkeypatch):
    assert Trial(monkeypatch, cpu=0.01).calls(12, cpu=0.1, gpu=0.02) == "gggcc" + "g" * 7
    predicted = Trial(monkeypatch, cpu=0.01, gpu=1)
    predicted.calls(1, cpu=1e-3)
    tie = 1.1 * predicted.schedule.seconds
    assert Trial(monkeypatch, cpu=0.01).calls(9, gpu=tie) == "g" * 9


def test_measured_costs_choose_the_chunks(monkeypatch):
    for seconds, chunks in ((1e-4, 1), (0.1, 8)):
        trial = Trial(monkeypatch, cpu=seconds, gpu=9)
        assert trial.calls(1, cpu=seconds) == "c" and len(trial.schedule.stages[0].chunks) == chunks


@pytest.mark.parametrize(
    ("costs", "size", "bound", "least_gain"),
    [
        ({"staging": ((10**11, 1.0),)}, 2**28, "link", 1),
        ({"staging": ((10**9, 1.0),)}, 2**28, "host memory", 1),
        ({"gpu_rate": 1e9}, 2**28, "compute", 10),
        ({}, 16, "launches", 1),
    ],
)
def test_a_plan_says_what_bounds_it(costs, size, bound, least_gain, context):
    context.machine = replace(context.machine, costs=Costs(**costs), piece_bytes=32 * MIB, depth=8)
    planned = rs.pipeline(add_one, strategy="streamed", device=context).plan(rs.Spec(size, "f4"))
    assert planned.bound == bound and planned.seconds > 0
    assert least_gain <= planned.most_gain < (1.1 if least_gain == 1 else 1e3)
    assert f"{bound}. Faster kernels could gain at most" in " ".join(str(planned).split())


def test_breakeven_resizes_what_goes_together(device):
    shapes = set()

    @rs.kernel(split=0, whole="table", along={"labels": 0}, returns=lambda x: x)
    def look_up(x, labels, table):
        shapes.add((len(x), len(labels), len(table)))
        return slow_on_the_host(x) + table[labels]

    arguments = numbers(64, 64), np.arange(64), numbers(64, 64)
    found = rs.pipeline(look_up, device=device).breakeven(*arguments, sizes=["1KiB", 2**17])
    assert [point.nbytes for point in found] == [2**10, 2**17]
    assert {(4, 4, 64), (512, 512, 64)} <= shapes and all(a == b for a, b, _ in shapes)
    assert found.crossover < 2**17 and found.modelled == (device == "simulated")
    assert ("modelled" in str(found)) == found.modelled


def test_breakeven_sweeps_from_a_spec_and_skips_sizes_that_do_not_run():
    step = rs.kernel(slow_on_the_host, split=True)
    found = rs.pipeline(lambda x: step(x) + x[300], device="simulated").breakeven(
        rs.Spec(4096, "f4")
    )
    assert [point.nbytes for point in found][:2] == [4096, 16384]
    assert "1.0 KiB did not run" in str(found)
    with pytest.raises(rs.OptionError, match="lists no sizes"):
        rs.pipeline(add_one).breakeven(numbers(4), sizes="1MiB")
    with pytest.raises(rs.PlanError, match="no step that can run on both"):
        rs.pipeline(rs.kernel(abs, where="cpu")).breakeven(numbers(4))
    with pytest.raises(rs.InputError, match="no array to resize"):
        rs.pipeline(add_one).breakeven(numbers())


@pytest.mark.parametrize(
    ("gains", "crossover", "text"),
    [
        ([0.1, 0.5, 2, 4], 2**13, "8.0 KiB."),
        ([2, 0.5, 2, 4], 2**13, "8.0 KiB."),
        ([2, 2, 2, 0.9], None, "never, up to 64.0 KiB."),
        ([2, 2, 2, 2], 2**10, "1.0 KiB or less."),
    ],
)
def test_the_crossover(gains, crossover, text):
    others = {"predicted_cpu": 1, "predicted_gpu": 2, "measured_gpu": 1}
    points = [Point(nbytes=2**10 * 4**n, measured_cpu=g, **others) for n, g in enumerate(gains)]
    found = Breakeven("", points, [], modelled=False)
    assert found.crossover == crossover and f"Crossover: {text} Predicted: never" in str(found)


@pytest.mark.parametrize(
    ("nbytes", "is_cut"), [(2 * MIB, False), (4 * MIB, False), (8 * MIB, True)]
)
def test_cheap_staging_does_not_cut_what_could_skip_the_conveyor(nbytes, is_cut):
    context = DeviceContext(SimulatedDevice())
    costs = Costs(copy_rates=(4e9, 40e9), staging=((2**23, 5e-4),), gpu_chunk_overhead=2e-5)
    context.machine = replace(context.machine, costs=replace(costs, timings=Timings()))
    planned = rs.pipeline(add_one, device=context).plan(rs.Spec(nbytes // 4, "f4"))
    (stage,) = planned._schedule.stages
    assert stage.side == "gpu" and (len(stage.chunks) > 1) == is_cut
