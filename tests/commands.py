"""A folder with an input and a file of pipelines, and the command to run there."""

import contextlib
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import residency as rs
from residency.cli import main
from tests.helpers import numbers

X = numbers(12, 10, 6)

PIPELINES = """
import contextvars, os, time
import numpy as np
import residency as rs
from residency.cli import main

rows = rs.kernel(lambda x: np.cumsum(x, axis=1), split=0)
columns = rs.kernel(lambda x: np.cumsum(x, axis=0), split=1)
select = rs.kernel(lambda x: x[x > 4])
pair = rs.kernel(lambda x: (x[0], 3))
other = rs.kernel(lambda x: {3}, where="cpu")

same = rs.pipeline(lambda x: x.copy())
turn = rs.pipeline(lambda x: columns(rows(x)))
clean = rs.pipeline(lambda x, dark, gain=1.0: (x - dark) * gain)
echo = rs.pipeline(lambda x, value=None, text="": (x.sum(), repr(value), repr(text)))
noisy = rs.pipeline(lambda x: print("from the pipeline") or x + 1)
several = rs.pipeline(lambda x: {"low": x - 1, "high": x + 1, "top": x.max()})
unknown = rs.pipeline(lambda x: (select(x), pair(x)))
smooth = rs.pipeline(lambda x: rs.ndimage.gaussian_filter(x, 1) * 2)
crop = rs.pipeline(lambda x: x[1::2, 2:, ::-1])
project = rs.pipeline(lambda x: x.max(axis=0).T)
mixed = rs.pipeline(lambda x: x[:, :6] + x[:, :6].transpose(0, 2, 1))
mask = rs.pipeline(lambda x: x > 4)
odd = rs.pipeline(lambda x: (x + 1, other(x)))

@rs.kernel(split=0)
def wrong(x):
    return np.cumsum(x, axis=0)

def forgetful(x):
    x + 1

def flagged(x, invert: bool):
    return -x if invert else x

@rs.kernel(returns=lambda x: x, where="cpu")
def beside(x, words):
    assert contextvars.Context().run(main, words.split()) == 0
    return x

def mistaken(x):
    return wrong(x)

@rs.kernel(split=0, returns=lambda x: x)
def failing(x):
    return x + 1 // 0

@rs.kernel(split=0, returns=lambda x: x)
def slow(x):
    open("begun", "w").close()
    while not os.path.exists("signalled"):
        time.sleep(0.01)
    time.sleep(0.3)
    return x
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("p.py").write_text(PIPELINES)
    np.save("x.npy", X)
    return tmp_path


@pytest.fixture
def command(folder, capsys):
    def call(*words, status=0):
        found, said = main(list(words)), capsys.readouterr()
        assert found == status, said.err
        return said

    return call


class ThroughPython:
    """`rs.open` and `out`. Each method gives a refusal's text, if `refused` expects one."""

    def __init__(self, command):
        self._command = command

    def write(self, pipeline, place, out, *, force=False, raw=False, refused=False, **options):
        function = runpy.run_path("p.py")[pipeline]
        pipeline = function if isinstance(function, rs.Pipeline) else rs.pipeline(function)
        with pytest.raises(rs.FileError) if refused else contextlib.nullcontext() as caught:
            pipeline.options(overwrite=force, **options).run(rs.open(place, raw=raw), out=out)
        return str(caught.value) if refused else None

    def read(self, place, *, raw=False, **options):
        self.write("same", place, "back.npy", force=True, raw=raw, **options)
        return np.load("back.npy")

    def refusal(self, place):
        said = self.write("same", place, "never.npy", refused=True)
        assert not any(name.startswith("never") for name in left())
        return said


class ThroughTheCommand(ThroughPython):
    def write(self, pipeline, place, out, *, force=False, raw=False, refused=False, **options):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        flags += ["--force"] * force + ["--raw"] * raw
        words = ["run", f"p.py:{pipeline}", str(place), "-o", out, *flags]
        return self._command(*words, status=int(refused)).err


@pytest.fixture(params=[ThroughPython, ThroughTheCommand])
def way(request, command):
    return request.param(command)


def left():
    return set(os.listdir())
