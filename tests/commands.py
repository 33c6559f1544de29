"""A folder with an input and a file of pipelines, and the command to run there."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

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


def left():
    return set(os.listdir())
