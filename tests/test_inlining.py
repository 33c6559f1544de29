"""A kernel that declares nothing is cut by what its body does, if that can be traced."""

import re

import numpy as np
import pytest

import residency as rs
from residency.trace import inlining
from tests.helpers import ROOT, assert_same, check, numbers

X = numbers(40, 8)


@rs.kernel
def second_difference(x):
    padded = np.pad(x, ((1, 1), (0, 0)), "edge")
    result = rs.xp(x).zeros(x.shape, x.dtype)
    result += padded[2:] - 2 * x + padded[:-2]
    return result - result.max(axis=1, keepdims=True)


def is_cut(run):
    return max(len(stage.chunks) for stage in run.plan._schedule.stages) > 1


def test_it_is_cut_and_stays_one_step(device):
    options = {"strategy": "streamed", "device": device, "chunk_bytes": 200}
    run = check(lambda x: second_difference(second_difference(x)), X, **options)
    assert is_cut(run) and list(run.plan.placement) == ["second_difference", "second_difference#2"]
    assert (run.crossings.count, run.plan.naive_crossings.count) == (2, 4)


def test_its_shape_is_known_without_returns():
    shortened = rs.kernel(lambda x: x[::2].sum(axis=1))
    assert rs.pipeline(lambda x: shortened(x).shape, strict=True)(X) == (20,)


def test_a_body_that_needs_data_is_opaque(chunked):
    signed = rs.kernel(lambda x: x if x.sum() > 0 else -x)
    run = check(lambda x: signed(x - 9), X, chunk_bytes=200, strict=True, **chunked)
    assert "like the first argument: lambda" in " ".join(str(run.plan).split())


def test_a_body_with_effects_sees_real_arrays_once():
    seen = []
    noting = rs.kernel(lambda x: seen.append(type(x)) or x + 1)
    assert_same(rs.pipeline(noting, chunk_bytes=200)(X), X + 1)
    assert seen == [np.ndarray]


def test_a_body_cannot_write_to_its_argument():
    @rs.kernel
    def overwrite(x):
        x[0] = 0
        return x

    with pytest.raises(ValueError, match="read-only"):
        rs.pipeline(overwrite)(X)
    assert_same(X, numbers(40, 8))


@pytest.mark.parametrize(("turns", "is_inlined"), [(40, True), (60, False)])
def test_a_body_past_the_limit_is_opaque(turns, is_inlined, monkeypatch):
    monkeypatch.setattr(inlining, "MOST_INLINED", 50)

    @rs.kernel
    def rolled(x):
        for _ in range(turns):
            x = x[::-1]
        return x

    run = check(rolled, X, strategy="cpu")
    assert all(op.is_inlined for op in run.plan._operations) == is_inlined


@pytest.mark.gpu
def test_the_manuals_model_is_a_step_that_copies_nothing():
    torch = pytest.importorskip("torch")
    page = (ROOT / "docs/kernels.md").read_text(encoding="utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], recipe := {"rs": rs})
    x, classify = np.random.default_rng(0).random((2**17, 64), "f4"), recipe["classify"]
    with torch.no_grad():
        expected = recipe["model"](torch.from_numpy(x * 2).cuda()).cpu().numpy() + 1
    pipeline = rs.pipeline(lambda x: classify(x * 2) + 1, strategy="streamed", chunk_bytes="1MiB")
    for audit in (False, False, True):
        run = pipeline.options(audit=audit).run(x)
        np.testing.assert_allclose(run.result, expected, atol=1e-3, strict=True)
    assert is_cut(run) and run.crossings.count == 2 and not run.audit.hidden
    assert run.audit.bytes_up == x.nbytes


def test_a_write_to_a_view_that_it_returned_is_not_lost():
    def clear(x):
        y = x + 1
        rs.kernel(lambda y: y[1:])(y)[:] = 0
        return y

    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(clear)(X)
