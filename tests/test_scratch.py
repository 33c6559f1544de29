"""More data than the host can hold."""

import logging
import os
import shutil
import time

import numpy as np
import psutil
import pytest

import residency as rs
from residency.runtime.threads import CORES
from tests.helpers import (
    add_one,
    along_columns,
    along_rows,
    assert_same,
    negate_on_cpu,
    notes,
    numbers,
    python,
)
from tests.stored import Sliced

X = numbers(48, 40, 4)


def open_in(folder):
    """A scratch file has no name, so only the process's descriptors show it."""
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    paths = [os.path.realpath(link) for link in links]
    return [path for path in paths if path.startswith(f"{folder}/")]


@pytest.fixture(params=["cpu", "streamed"])
def options(request, context, tmp_path, monkeypatch):
    monkeypatch.setattr("residency.io.boxes._BLOCK_BYTES", 1024)
    monkeypatch.setattr("residency.io.boxes._RUN_BYTES", 64)
    monkeypatch.setattr("residency.io.pool._NEGLIGIBLE_ROW", 0)
    limits = {"memory_limit": X.nbytes // 2, "host_limit": X.nbytes // 2, "chunk_bytes": 1500}
    return {"strategy": request.param, "device": context, "scratch": tmp_path, **limits}


WORK = {
    "a change of axis": lambda x: along_columns(along_rows(x)),
    "two changes": lambda x: along_rows(along_columns(along_rows(x) % 5) % 5),
    "a step on the CPU": lambda x: along_rows(negate_on_cpu(along_columns(x))),
    "read along both axes": lambda x: along_columns(y := along_rows(x)) + along_rows(y - y.max()),
}


@pytest.mark.parametrize("work", WORK)
def test_what_fits_nowhere_goes_to_scratch_and_is_removed(work, options, tmp_path, caplog):
    caplog.set_level(logging.INFO, "residency")
    seen = []
    sink = Sliced(np.zeros_like(X), hook=lambda box: seen.extend(open_in(tmp_path)))
    rs.pipeline(WORK[work], **options).run(Sliced(X), out=sink)
    assert_same(sink.array, WORK[work](X))
    assert seen and f"goes to scratch, in {tmp_path}" in caplog.text
    assert open_in(tmp_path) == [] and os.listdir(tmp_path) == []


def test_what_fits_stays_in_memory(options, caplog):
    caplog.set_level(logging.INFO, "residency")
    work = WORK["a change of axis"]
    assert_same(rs.pipeline(work, **options | {"host_limit": 2 * X.nbytes})(X), work(X))
    assert "scratch" not in caplog.text
    assert_same(rs.pipeline(work, **options | {"host_limit": 2 * X.nbytes - 1})(X), work(X))
    assert "scratch" in caplog.text


@pytest.mark.parametrize("axis", [0, 1])
def test_ragged_pieces_go_to_scratch_too(axis, options, caplog):
    caplog.set_level(logging.INFO, "residency")
    shape = [None if at == axis else length for at, length in enumerate(X.shape)]

    @rs.kernel(split=axis, returns=rs.Spec(shape, "f4"))
    def select(x):
        return np.compress(np.moveaxis(x, axis, 0)[:, 0, 0] > 2, x, axis)

    def work(x):
        return (y := select(x)), add_one(y).max(axis=axis)

    sink = Sliced(np.zeros_like(select(X)), chunks=(5, 7, 4))
    _, largest = rs.pipeline(work, **options).run(X, out=(sink, None)).result
    assert_same((sink.array, largest), work(X))
    assert "goes to scratch" in caplog.text
    with pytest.raises(rs.PlanError, match="host_limit is"):
        rs.pipeline(select, **options)(X)


def test_host_limit_holds_for_what_a_step_needs_whole():
    large = np.ones(2**23, "f4")
    pipeline = rs.pipeline(lambda x: np.unique(x * 2), strategy="cpu", host_limit="8MiB")
    with pytest.raises(rs.PlanError, match=r"unique .* at once, .* host_limit is 8.0 MiB"):
        pipeline(large)


def test_a_graph_break_that_is_too_large_is_named():
    def work(x):
        (y := np.zeros(x.shape, "f4"))[1:] = np.diff(x, axis=0)
        return y

    with pytest.raises(rs.PlanError, match=r"(?s)break at \S*test_scratch.py.*residency\.numpy"):
        rs.pipeline(work, host_limit=X.nbytes // 2).run(X, out=X.copy())


def test_scratch_is_removed_after_a_failure(options, tmp_path):
    @rs.kernel(split=1, returns=lambda x: x)
    def failing(x):
        raise KeyError(open_in(tmp_path))

    with pytest.raises(KeyError) as caught:
        rs.pipeline(lambda x: failing(along_rows(x)), **options).run(X, out=X.copy())
    assert caught.value.args[0] and open_in(tmp_path) == []


def test_a_small_disk_is_named(options, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"(?s)needs 30.0 KiB of scratch.*option scratch") as caught:
        rs.pipeline(WORK["a change of axis"], **options).run(X, out=X.copy())
    assert "Nothing was written to out." in notes(caught.value)


def test_a_scratch_folder_must_exist(tmp_path):
    with pytest.raises(rs.OptionError, match="not a folder"):
        rs.pipeline(add_one, scratch=tmp_path / "absent")


@pytest.mark.parametrize("work", [add_one, lambda x: x, lambda x: x - x.mean()])
def test_a_result_too_large_for_memory_is_refused_at_once(work, chunked):
    rows = psutil.virtual_memory().total + psutil.swap_memory().total
    source = Sliced(np.broadcast_to(np.float32(1), (rows // 1024, 1024)))
    with pytest.raises(rs.PlanError, match=r"(?s)The result needs .* out=") as caught:
        rs.pipeline(work, **chunked)(source)
    assert isinstance(caught.value, MemoryError) and source.boxes == []


def test_a_kernel_that_needs_too_much_at_once_is_refused_by_name():
    source = Sliced(np.broadcast_to(np.float32(1), (2**30, 2**14)))
    median = rs.kernel(np.median, where="cpu")
    for work in (median, lambda x: median(x + 1)):
        with pytest.raises(rs.PlanError, match=r"(?s)^median .* all of .*split=0"):
            rs.pipeline(work, strategy="cpu")(source)
    assert source.boxes == []


def test_more_than_the_process_may_hold(tmp_path):
    """Input, intermediate and result are each larger than the memory that is left to it."""
    code = f"""if True:
        import os, resource
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import numpy as np, psutil, residency as rs
        class Ones:
            shape, dtype, written = (1024, 512, 256), np.dtype("f4"), 0
            def __getitem__(self, index):
                return np.broadcast_to(np.float32(1), self.shape)[index]
            def __setitem__(self, index, value):
                rows, columns = np.arange(1, 1025), np.arange(1, 513)[index[1]]
                assert (value[..., 0] == np.outer(rows, columns)).all()
                self.written += value.size
        first = rs.kernel(lambda x: np.cumsum(x, axis=1), split=0)
        second = rs.kernel(lambda x: np.cumsum(x, axis=0), split=1)
        p = rs.pipeline(lambda x: second(first(x)), strategy="cpu", scratch={str(tmp_path)!r})
        limit = psutil.Process().memory_info().data + 3 * 2**27
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        print(p.run(Ones(), out=Ones()).result.written)
    """
    assert int(python("-c", code)) == 2**27


@pytest.mark.parametrize("declared", [{"returns": rs.Spec(None, "i8")}, {"reduce": np.add}])
def test_results_do_not_pile_up_behind_a_slow_chunk(declared):
    started, ahead = [], []

    @rs.kernel(split=0, **{"returns": rs.Spec(1, "i8")} | declared)
    def slow_at_first(x):
        started.append(x[0])
        if x[0] == 0 and not ahead:
            time.sleep(0.3)
            ahead.append(len(started))
        return x.sum(keepdims=True) if "reduce" in declared else x

    found = rs.pipeline(slow_at_first, strategy="cpu", chunk_bytes=8)(np.arange(3000))
    assert found.sum() == sum(range(3000)) and ahead[0] <= 8 * CORES
