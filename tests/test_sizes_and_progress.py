"""Sizes as people type them, and the progress bar."""

import io
import re
import sys
import threading

import numpy as np
import pytest

import residency as rs
from residency.core.units import parse_bytes
from tests.helpers import add_one, along_columns, along_rows, assert_same, numbers

SIZES = {
    2**31: ["2GiB", "2 gib", " 2Gi ", "2 gibibytes", "2048 MiB", "2\N{NO-BREAK SPACE}GiB", 2**31],
    2 * 10**9: ["2 gb", "2GB", "2G", "2 Gigabytes", "2e9", 2e9, "2,000,000,000", "2_000_000_000"],
    512 * 10**6: ["512M", "512m", "0.512 GB", "512 000 000 bytes", np.int64(512 * 10**6)],
    10**9: ["1e9", "1E+9 B", "1 000 MB"],
}


@pytest.mark.parametrize(("nbytes", "size"), [(n, s) for n, sizes in SIZES.items() for s in sizes])
def test_a_size(nbytes, size):
    assert parse_bytes(size, "memory_limit") == nbytes


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("1,5 GB", "decimals or thousands"),
        ("1,500MB", "decimals or thousands"),
        ("50%", "percentage"),
        (0.5, "share of the memory"),
        ("8 Gbit", "counts bits"),
        *((size, "not a positive size") for size in ("", "GB", "-1", 0, "2 2", "2XB", "2ib", True)),
    ],
)
def test_what_is_no_size_names_the_cause(size, cause):
    with pytest.raises(rs.OptionError, match=f"^memory_limit=.*{cause}"):
        rs.pipeline(add_one, memory_limit=size)


def last_bar(text):
    return text.strip().rpartition("\r")[2]


def test_the_bar_fills_with_a_rate_and_the_time_left(chunked, capsys):
    x = numbers(512, 512)
    pipeline = rs.pipeline(lambda x: along_columns(along_rows(x)), chunk_bytes="64KiB", **chunked)
    pipeline(x)
    assert capsys.readouterr().err == ""
    for call in (pipeline.options(progress=True), lambda x: pipeline.run(x, progress=True).result):
        assert_same(call(x), along_columns(along_rows(x)))
        shown = last_bar(capsys.readouterr().err)
        assert re.search(r"100%.*2\.00M/2\.00M \[\d\d:\d\d<00:00, [\d.]+\w?B/s\]", shown)
    assert not any("tqdm" in type(thread).__module__ for thread in threading.enumerate())


def test_the_bar_fills_when_the_run_is_planned_again(chunked, capsys):
    halved = rs.kernel(lambda x: x[::2])
    rs.pipeline(lambda x: add_one(halved(x)), progress=True, **chunked)(numbers(4096))
    assert "100%" in last_bar(capsys.readouterr().err)


def test_a_map_counts_its_items(capsys):
    assert len(list(rs.pipeline(add_one, progress=True).map([numbers(3)] * 7))) == 7
    shown = capsys.readouterr().err
    assert "7/7" in last_bar(shown) and "B/s" not in shown


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("is_long", [False, True])
def test_auto_shows_a_bar_on_long_runs_in_a_terminal(is_terminal, is_long, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr("residency.core.progress._LONG_SECONDS", 0 if is_long else 3600)
    rs.pipeline(add_one, progress="auto")(numbers(9))
    assert ("100%" in stream.getvalue()) == (is_terminal and is_long)


def test_a_functions_own_progress_is_its_own():
    for work in (lambda x, progress: x + progress, lambda x, **more: x + more["progress"]):
        assert rs.pipeline(work).run(np.array(1), progress=2).result == 3
