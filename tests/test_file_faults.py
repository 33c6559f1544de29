"""Faults in a read, a kernel and a write, and Ctrl-C, with data that is stored."""

import gc
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import residency as rs
from tests.helpers import along_columns, along_rows, assert_same, notes, numbers, python
from tests.stored import SOURCES, Sliced, contents, in_hdf5
from tests.test_scratch import open_in

X = np.arange(120 * 24, dtype=np.float32).reshape(120, 24) % 1000


pytestmark = pytest.mark.usefixtures("ctrl_c_raises")


@pytest.fixture(params=["cpu", "streamed"])
def options(request, context):
    return {"strategy": request.param, "device": context, "chunk_bytes": 480}


class Fuse:
    """Blows once, on its call with this number."""

    def __init__(self, at, error):
        self.left, self.error, self._lock = at, error, threading.Lock()

    def __call__(self, *_):
        with self._lock:
            self.left -= 1
            is_due = self.left == 0
        if is_due and self.error is KeyboardInterrupt:
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait(0.15)
        elif is_due:
            raise self.error("injected")


@pytest.mark.parametrize("error", [OSError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["read", "kernel", "write"])
@pytest.mark.parametrize("chunks", [None, (7, 7)])
def test_a_fault_leaves_nothing_behind(place, error, chunks, options, device, tmp_path, request):
    if (place, error, options["strategy"]) == ("kernel", MemoryError, "streamed"):
        error = KeyError  # On the device, the stage would be run again.

    def held():
        if device == "cuda":
            return pytest.importorskip("cupy").get_default_memory_pool().used_bytes()
        return options["device"].device.memory.used

    fuse = Fuse(3, error)
    hooks = {name: fuse if name == place else None for name in ("read", "kernel", "write")}

    @rs.kernel(split=1, returns=lambda x: x)
    def second(x):
        if hooks["kernel"]:
            hooks["kernel"]()
        return along_columns(x)

    limits = {"memory_limit": X.nbytes // 2, "host_limit": X.nbytes // 2, "scratch": tmp_path}
    pipeline = rs.pipeline(lambda x: second(along_rows(x % 3)), **options, **limits)
    source = Sliced(X.copy(), chunks, hooks["read"])
    sink = Sliced(np.zeros_like(X), chunks, hooks["write"])
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    before = held()
    with pytest.raises(error) as caught:
        pipeline.run(source, out=sink)
    calls = len(source.boxes), len(sink.boxes)
    assert re.search(r"was written|had begun", notes(caught.value))
    if "All of out was written" in notes(caught.value):  # Ctrl-C came during the last writes.
        assert error is KeyboardInterrupt and (sink.moved == 1).all()
    if error is not KeyboardInterrupt:
        said = {"read": "while reading x[", "kernel": "in kernel second", "write": "writing out["}
        assert said[place] in notes(caught.value)
    assert [t.name for t in threading.enumerate() if t.name.startswith("residency-io")] == []
    assert open_in(tmp_path) == []
    del caught  # The kernel's own frame holds its chunk.
    assert held() == before
    options["device"].release()
    assert options["device"].results.nbytes == 0 and (source.array == X).all()
    assert calls == (len(source.boxes), len(sink.boxes))
    pipeline.run(source, out=sink)
    assert_same(sink.array, along_columns(along_rows(X % 3)))


@pytest.mark.parametrize("chunks", [None, (7, 24)])
def test_the_error_says_just_what_was_written(chunks, options):
    taken = set()

    def full_at_70_rows(box):
        """It counts rows, since threads may write them out of order."""
        taken.update(box[0])
        if len(taken) > 70:
            raise OSError("No space left on device")

    sinks = {"a": Sliced(np.zeros_like(X), chunks, full_at_70_rows), "b": np.array(0, "f4")}
    with pytest.raises(OSError, match="No space") as caught:
        rs.pipeline(lambda x: {"a": x + 1, "b": x.max()}, **options).run(X, out=sinks)
    said = re.search(r"out\['a'\] was written in (.*) along axis 0, of 120", notes(caught.value))
    rows = [row for a, b in re.findall(r"(\d+):(\d+)", said[1]) for row in range(int(a), int(b))]
    assert rows == [row for row in range(120) if (sinks["a"].array[row] == X[row] + 1).all()]
    assert 60 < len(rows) <= 70 and "Nothing was written to out['b']." in notes(caught.value)


@pytest.mark.parametrize("kind", ["chunked HDF5", "Zarr", "netCDF", "sliced"])
def test_eight_threads_get_their_own_results_and_counts(kind, options, tmp_path):
    pipeline = rs.pipeline(lambda x, shared: along_rows(x) + shared, **options)
    row = numbers(12)
    shared, inputs = SOURCES[kind](row, tmp_path), [numbers(30 + n, 12, seed=n) for n in range(8)]
    pairs = [(SOURCES[kind](x, tmp_path), SOURCES[kind](0 * x, tmp_path)) for x in inputs]
    barrier = threading.Barrier(8)

    def one(pair):
        barrier.wait(60)
        return pipeline.run(pair[0], shared, out=pair[1]).crossings

    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(one, pairs))
    for x, (_, out), crossings in zip(inputs, pairs, counts, strict=True):
        assert_same(contents(out), along_rows(x) + row)
        expected = (x.nbytes + row.nbytes, x.nbytes) if options["strategy"] != "cpu" else (0, 0)
        assert (crossings.bytes_up, crossings.bytes_down) == expected


def test_a_torn_read_does_not_reach_out(tmp_path):
    dataset, out = in_hdf5(X + 1, tmp_path, chunks=(7, 24), compression="gzip"), np.zeros_like(X)
    dataset.id.write_direct_chunk((70, 0), b"damaged")
    with pytest.raises(OSError) as caught:
        rs.pipeline(lambda x: x).run(dataset, out=out)
    assert "Nothing was written" in notes(caught.value) and not out.any()


def test_the_collector_closes_no_netcdf_file_under_a_read(options):
    """It would, on any thread, for those that were left open. netCDF then crashes."""
    states = []
    variable = type("Variable", (Sliced,), {"__module__": "netCDF4"})
    source = variable(X, hook=lambda box: states.append(gc.isenabled()))
    assert_same(rs.pipeline(along_rows, **options)(source), along_rows(X))
    assert states and not any(states) and gc.isenabled()


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_read_does_not_wait_for_a_collection_that_waits_for_it(is_nested):
    code = f"""if True:
        import contextlib, gc, os, threading, time, netCDF4
        from residency.io.library_locks import lock_for

        began, closed = threading.Event(), threading.Event()

        class LeftOpen:
            def __del__(self):
                began.set()
                time.sleep(0.2)
                with lock_for(netCDF4.Dataset):
                    closed.set()

        def read():
            with lock_for(netCDF4.Dataset) if {is_nested} else contextlib.nullcontext():
                cycle = [LeftOpen()]
                cycle.append(cycle)
                del cycle
                threading.Thread(target=gc.collect).start()
                began.wait()
                with lock_for(netCDF4.Dataset):
                    pass

        with lock_for(netCDF4.Dataset):  # Collections are watched from the first use on.
            gc.collect()
        threading.Thread(target=read).start()
        print(closed.wait(10), flush=True)
        os._exit(0)
    """
    assert python("-c", code).strip() == "True"
