import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import residency as rs
from residency.core.trees import named_leaves
from residency.runtime.device_context import Tuning

ROOT = Path(__file__).parent.parent
STRATEGIES = ["auto", "naive", "resident", "streamed", "cpu"]
TINY = Tuning(
    piece_bytes=256,
    direct_bytes=0,
    job_bytes=160,
    slots=2,
    helpers=2,
    depth=2,
    lead=1,
    smallest_pooled=1024,
)
RELAYED = replace(
    TINY, depth=4, smallest_relayed=0, up_relays=2, down_relays=2, up_burst=128, down_burst=128
)


@rs.kernel(split=True)
def add_one(x):
    return x + 1


@rs.kernel(split=True)
def double(x):
    return x * 2


@rs.kernel(split=True, where="cpu")
def negate_on_cpu(x):
    assert type(x) is np.ndarray
    return -x


@rs.kernel(split=0)
def along_rows(x):
    return np.cumsum(x, axis=1)


@rs.kernel(split=1)
def along_columns(x):
    return np.cumsum(x, axis=0)


def numbers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, on which both sides compute exactly."""
    return np.random.default_rng(seed).integers(1, 9, shape).astype(dtype)


def assert_same(found, expected):
    """The same nesting, shapes, dtypes and values."""
    found, expected = (dict(named_leaves("result", tree)) for tree in (found, expected))
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name, strict=True)


def check(fn, *args, **options):
    """Run `fn` as a pipeline. It must give the plain result and the planned crossings."""
    run = rs.pipeline(fn, **options).run(*args)
    assert_same(run.result, fn(*args))
    assert sorted(map(repr, run.crossings)) == sorted(map(repr, run.plan.crossings))
    return run


def assert_close(found, expected, rtol=1e-5):
    """Like `assert_same`, but floats may differ by `rtol` of the largest."""
    found, expected = (dict(named_leaves("result", tree)) for tree in (found, expected))
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        wanted = np.asarray(wanted)
        if wanted.dtype.kind in "fc":
            atol = rtol * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(found[name], wanted, 0, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found[name], wanted, err_msg=name, strict=True)


def moved(crossings):
    return [(crossing.direction, crossing.value) for crossing in crossings]


def notes(error):
    return "\n".join(error.__notes__)


def python(*arguments, **environment):
    """Run a new interpreter that sees this checkout, and give its output."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_unless_refused(function, x, **options):
    """For a result that depends on what NumPy shares, where that may not be known."""
    try:
        found = rs.pipeline(function, **options)(x)
    except rs.TraceError as error:
        assert "share its memory" in str(error) or "order in memory" in str(error)
    else:
        assert_close(found, function(x))
