"""A plan fits one screen, in the user's own names."""

import re

import numpy as np

import residency as rs
from residency import signal
from tests.helpers import numbers

ON_DEVICE = {"device": "simulated", "strategy": "streamed"}


def sharpen(image, psf, turns):
    estimate = image
    for _ in range(turns):
        ratio = image / (signal.fftconvolve(estimate, psf, "same") + 1e-6)
        update = signal.fftconvolve(ratio, psf, "same")
        estimate = estimate * update / update.mean()
    return estimate


def test_a_loop_is_folded():
    specs = rs.Spec((2048, 2048), "f4"), rs.Spec((9, 9), "f4")
    short, long = (str(rs.pipeline(sharpen, **ON_DEVICE).plan(*specs, n)) for n in (10, 100))
    assert len(short.splitlines()) == len(long.splitlines()) < 40
    assert re.search(r"99 × .*fftconvolve", long) and "..." not in long


def test_a_long_expression_is_named_by_its_line():
    pipeline = rs.pipeline(lambda x: np.sqrt(np.exp(np.log1p(np.abs(np.tanh(np.sinh(x) * x))))))
    (step,) = pipeline.plan(numbers(4)).placement
    assert re.search(r"test_folding\.py:\d+", step)


def test_a_guessed_size_is_in_no_total_or_verdict():
    plan = str(rs.pipeline(lambda x: x[x > 0], **ON_DEVICE).plan(rs.Spec((2**20,), "f4")))
    assert "4.0 MiB + ?" in plan and "8.0 MiB" not in plan.partition("Estimated")[0]
    assert "bound by" not in plan


def test_an_input_keeps_its_size_when_a_selection_takes_its_name():
    def positive(x):
        x = x[x > 0]
        return x * 2

    plan = str(rs.pipeline(positive, **ON_DEVICE).plan(rs.Spec((2**20,), "f4")))
    assert re.search(r"up +x +4\.0 MiB", plan) and re.search(r"down +x \* 2 +\?", plan)


def test_an_input_is_drawn_beside_the_line_between_two_steps(tmp_path):
    first, second = rs.kernel(np.negative, split=True), rs.kernel(np.add, split=True)
    plan = rs.pipeline(lambda x, y: second(first(x), y)).plan(numbers(4), numbers(4))
    page = plan.save(tmp_path / "plan.html").read_text(encoding="utf-8")
    (line,) = re.findall(r'd="M([\d.]+) [\d.]+V[\d.]+"[^>]*><title>negative:', page)
    (left,) = re.findall(r'<title>y \(input.*?<rect x="([\d.]+)"', page)
    assert float(line) < float(left)
