"""Readers, writers and raw files, on random shapes, storage chunks and orders."""

import operator
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from residency.core.pieces import chunk_of, pieces
from residency.core.spec import Spec
from residency.io import boxes, pool
from residency.io.flat import FlatFile
from residency.io.foreign import backend_of
from residency.io.regions import Region, copy_into
from residency.io.scratch import ScratchFolder
from tests.stored import Sliced


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(boxes, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(boxes, "_RUN_BYTES", 16)
    monkeypatch.setattr(pool, "_NEGLIGIBLE_ROW", 0)
    monkeypatch.setattr(pool, "_POURED_AT_ONCE", 100)


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(map(int, rng.integers(1, 14, rng.integers(1, 4))))
    storage_chunk = tuple(int(rng.integers(1, length + 2)) for length in shape)
    return (
        rng,
        rng.integers(0, 30000, shape, dtype=np.int16),
        storage_chunk,
        int(rng.integers(len(shape))),
    )


def pool_in(folder, room):
    return pool.IOPool(3, operator.call, lambda: room, ScratchFolder(str(folder)), None)


def in_parts(target, source, axis, rng):
    """Copy as a stage does: chunk by chunk, in pieces, on several threads."""
    step, most = int(rng.integers(1, 6)), int(rng.integers(2, 300))
    pairs = []
    for start in range(0, source.shape[axis], step):
        ends = [chunk_of(each, axis, range(start, start + step)) for each in (target, source)]
        pairs += [(ends[0][index], ends[1][index]) for index in pieces(Spec.of(ends[1]), most)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(copy_into, *zip(*pairs, strict=True)))


@pytest.mark.parametrize("room", [1, 10**9])
@pytest.mark.parametrize("seed", range(40))
def test_a_sink_gets_each_of_its_chunks_once_and_whole(seed, room, tmp_path):
    rng, x, storage_chunk, axis = random_case(seed)
    sink, lanes = Sliced(np.zeros_like(x), storage_chunk), pool_in(tmp_path, room)
    in_parts(Region.of(lanes.writer(backend_of("out", sink), axis)), x, axis, rng)
    lanes.flush()
    lanes.close()
    assert (sink.array == x).all() and (sink.moved == 1).all()
    assert all(boxes.is_aligned(box, storage_chunk, x.shape) for box in sink.boxes)


@pytest.mark.parametrize("room", [1, 10**9])
@pytest.mark.parametrize("seed", range(40))
def test_a_source_is_read_in_whole_chunks(seed, room, tmp_path):
    rng, x, storage_chunk, axis = random_case(seed)
    source, lanes, found = Sliced(x, storage_chunk), pool_in(tmp_path, room), np.zeros_like(x)
    in_parts(found, Region.of(lanes.reader(backend_of("x", source), axis)), axis, rng)
    lanes.close()
    assert (found == x).all()
    assert all(boxes.is_aligned(box, storage_chunk, x.shape) for box in source.boxes)


@pytest.mark.parametrize("seed", range(60))
def test_a_raw_file_in_any_order_and_columns(seed, tmp_path):
    rng, x, column, axis = random_case(seed)
    order, stored = list(rng.permutation(x.ndim)), np.dtype(">i2" if seed % 2 else "<i2")
    with tempfile.TemporaryFile(dir=tmp_path, buffering=0) as file:
        column = column if seed % 3 else None
        flat = FlatFile("x", file, x.shape, stored, offset=5, order=order, column=column)
        in_parts(Region.of(flat), x, axis, rng)
        if column is None:
            assert file.read()[5:] == x.transpose(order).astype(stored).tobytes()
        sink, lanes = Sliced(np.zeros_like(x), random_case(seed)[2]), pool_in(tmp_path, seed**3)
        lanes.copy(backend_of("out", sink), flat)
        lanes.close()
        in_parts(found := np.zeros_like(x), Region.of(flat), x.ndim - 1 - axis, rng)
    assert (found == x).all() and (sink.array == x).all()
