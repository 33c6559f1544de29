"""What is assumed of the system, of Python's version and of other libraries."""

import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import residency as rs
from residency.core import locks
from residency.devices.cuda_memory import largest_block
from residency.runtime import memory
from tests.helpers import add_one, assert_same, numbers, python


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")
def test_a_limit_on_resident_memory_is_honoured():
    code = """if True:
        import resource
        from residency.runtime.memory import free_memory, host_memory
        resource.setrlimit(resource.RLIMIT_RSS, (2**29, 2**29))
        print(host_memory(), free_memory() < 2**29)
    """
    assert python("-c", code).split() == [str(2**29), "True"]


@pytest.mark.parametrize("name", ["job/memory.high", "memory.high", "job/memory.max"])
def test_a_control_groups_limits_are_honoured(name, monkeypatch):
    files = {"/proc/self/cgroup": "0::/job\n", f"/sys/fs/cgroup/{name}": "1000000\n"}
    monkeypatch.setattr(Path, "read_text", lambda path: files.get(str(path), "max\n"))
    assert memory._containers_limits.__wrapped__() == [1_000_000]


@pytest.mark.parametrize(("pooled", "wanted"), [(6400, 1000), (6400, 10**6), (0, 1000)])
def test_an_allocator_is_asked_how_much_it_can_give(pooled, wanted):
    def allocate(size):
        if size > max(pooled, 100):
            raise MemoryError

    truth = max(min(pooled, wanted), 100)
    assert 0.95 * truth <= largest_block(allocate, 100, wanted) <= truth


def test_dask_arrays_with_query_planning_are_refused():
    code = """if True:
        import dask.array, residency as rs
        for method in ("__call__", "run"):
            try:
                getattr(rs.pipeline(abs), method)(dask.array.ones(9, chunks=3))
            except rs.InputError as error:
                print(error)
    """
    said = python("-c", code, DASK_ARRAY__QUERY_PLANNING="True")
    assert said.count('"array.query-planning" to False') == 2


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_name_what_is_not_imported():
    scope = {"rs": rs}
    source = """if True:
        @rs.kernel(split=0, halo=lambda n: n)
        def shifted(x: cp.ndarray, n: Count = 0) -> cp.ndarray:
            return x + 1

        @rs.pipeline
        def work(x: cp.ndarray):
            return shifted(x)
    """
    exec(source, scope)
    assert_same(list(scope["work"].map([numbers(4)])), [numbers(4) + 1])


@pytest.mark.parametrize("method", ["__call__", "run", "plan", "map"])
def test_an_interrupt_leaves_no_lock_held(method, device):
    def interrupted(x):
        for lock in list(locks._lasting):
            lock.acquire()
        raise KeyboardInterrupt

    options = {"device": device, "strategy": "streamed"}
    rs.pipeline(add_one, **options)(numbers(4))
    with pytest.raises(KeyboardInterrupt):
        list(getattr(rs.pipeline(interrupted, **options), method)(numbers(4, 4)))
    assert len(locks._lasting) > 4 and not any(lock._is_owned() for lock in locks._lasting)
    assert_same(list(rs.pipeline(add_one, **options).map([numbers(4)])), [numbers(4) + 1])


def test_files_and_scratch_need_no_call_that_only_unix_has(tmp_path):
    x = numbers(600, 256)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "work.py").write_text(
        "import residency as rs\n"
        "rows = rs.kernel(lambda x: x.cumsum(1), split=0)\n"
        "columns = rs.kernel(lambda x: x.cumsum(0), split=1)\n"
        "work = rs.pipeline(lambda x: columns(rows(x)), host_limit=2**18, chunk_bytes=2**15)\n"
    )
    code = f"""if True:
        import mmap, os, sys
        import dask.threaded, h5py, psutil, tifffile
        for name in "pread preadv pwrite pwritev posix_fallocate".split():
            delattr(os, name)
        del mmap.MADV_DONTNEED
        sys.modules.update(fcntl=None, resource=None)
        os.chdir({str(tmp_path)!r})
        from residency.cli import main
        for source, target in [("x.npy", "y.tif"), ("y.tif", "y.h5:/y"), ("y.h5:/y", "y.npy")]:
            assert not main(["run", "work.py:work", source, "-o", target, "--strategy", "cpu"])
    """
    python("-c", code)
    for _ in range(3):
        x = x.cumsum(1).cumsum(0)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), x, 1e-3)
