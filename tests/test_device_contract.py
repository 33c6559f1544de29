"""What the runtime relies on, held against both devices."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import residency as rs
from residency.devices.protocol import Meter
from residency.runtime.pinned import PinnedBlock
from tests.helpers import assert_same, numbers


class Bench:
    def __init__(self, device, helpers):
        self.device, self.meter = device, Meter()
        self._helpers, self._blocks = helpers, []

    def pinned(self, like):
        block = PinnedBlock(like.nbytes)
        block.pin(self.device, self._helpers)
        self._blocks.append(block)
        array = block.memory[: like.nbytes].view(like.dtype).reshape(like.shape)
        array[...] = like
        return array

    def tally(self, name, direction):
        return self.meter.tally_for(rs.Crossing(name, direction, "a test", 0, 0))

    def up(self, host):
        device = self.device
        array = device.empty(rs.Spec.of(host))
        device.uploads.wait(device.compute.record())
        device.upload(array, self.pinned(host), self.tally("x", "up"))
        device.compute.wait(device.uploads.record())
        device.uploads.synchronize()
        return array

    def down(self, array):
        device, host = self.device, self.pinned(np.zeros(array.shape, array.dtype))
        device.downloads.wait(device.compute.record())
        device.download(host, array, self.tally("y", "down"))
        device.downloads.record().synchronize()
        return host.copy()


@pytest.fixture
def bench(hardware):
    with ThreadPoolExecutor(1) as helpers:
        bench = Bench(hardware, helpers)
        with hardware.session(bench.meter).issuing():
            yield bench
            hardware.compute.synchronize()


@pytest.mark.parametrize("dtype", "?bBhHiIlLefdFD")
def test_a_round_trip_keeps_every_dtype(bench, dtype):
    x = numbers(5, 7, dtype=dtype)
    assert_same(bench.down(bench.up(x)), x)


def test_copies_are_counted_as_they_are_made(bench):
    x = bench.up(numbers(100))
    assert (bench.meter.crossings.uploads, bench.meter.crossings.downloads) == (1, 0)
    bench.down(x[:10] + 1)
    assert list(bench.meter.crossings) == [
        rs.Crossing("x", "up", "a test", 400, 1),
        rs.Crossing("y", "down", "a test", 40, 1),
    ]


def test_numpy_calls_dispatch_to_the_device(bench):
    x = numbers(4, 6)
    result = np.cumsum(np.maximum(bench.up(x), 3), axis=1)
    assert bench.device.owns(result) and not bench.device.owns(x)
    assert_same(bench.down(result), np.cumsum(np.maximum(x, 3), axis=1))


def test_a_reduction_gives_a_device_array(bench):
    x = numbers(4, 6)
    total = bench.up(x).sum()
    assert bench.device.owns(total) and total.shape == ()
    assert float(total) == x.sum()


def test_xp_and_scipy_make_device_arrays(bench):
    x = bench.up(numbers(9))
    made = rs.xp(x).arange(9, dtype=np.float32) + rs.xp(x).asarray(numbers(9))
    assert_same(bench.down(made), np.arange(9, dtype=np.float32) + numbers(9))
    widest = rs.scipy(x).ndimage.maximum_filter(x, 3)
    assert_same(bench.down(widest), rs.scipy(numbers(9)).ndimage.maximum_filter(numbers(9), 3))


def test_device_arrays_refuse_to_mix_with_the_host(bench):
    x = bench.up(numbers(3))
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(x)
    with pytest.raises(TypeError):
        x + numbers(3)
    with pytest.raises(TypeError):
        numbers(3) + x
    with pytest.raises(TypeError):
        rs.xp(x).sqrt(numbers(3))


def test_contiguous_copies_only_when_it_must(bench):
    x = bench.up(numbers(4, 6))
    assert bench.device.contiguous(x) is x
    assert_same(bench.down(bench.device.contiguous(x.T)), numbers(4, 6).T)


def test_a_write_to_a_guarded_input_never_reaches_it(bench):
    x = bench.up(numbers(5))
    with contextlib.suppress(ValueError):
        bench.device.guarded(x, at_risk=True)[...] = 0
    assert_same(bench.down(x), numbers(5))


def test_pinned_memory_is_recognized(bench):
    x = numbers(2048)
    pinned = bench.pinned(x)
    assert bench.device.is_pinned(pinned) and bench.device.is_pinned(pinned[5::3])
    assert not bench.device.is_pinned(x)


def test_memory_is_metered(bench):
    first, second = (bench.device.empty(rs.Spec(2**20, "u1")) for _ in range(2))
    del first, second
    third = bench.device.empty(rs.Spec(2**10, "u1"))
    assert (bench.meter.held_bytes, bench.meter.peak_bytes) == (third.nbytes, 2**21)


def test_capacity_is_finite(bench):
    with pytest.raises(MemoryError):
        bench.device.empty(rs.Spec(bench.device.gpu.memory + 1, "u1"))


def set_real_part(x):
    z = rs.xp(x).zeros(x.shape, np.complex64)
    z.real = x
    return z


@pytest.mark.parametrize(
    "idiom",
    [
        lambda x: x * rs.xp(x).mgrid[:4, :6][0],
        lambda x: rs.xp(x).r_[x[0], x[1]],
        lambda x: x + (rs.xp(x).random.default_rng(0).random(x.shape) < 2),
        lambda x: rs.scipy(x).sparse.csr_matrix(x) @ x[0],
        lambda x: rs.xp(x).add.reduce(x, axis=1),
        lambda x: x.astype(rs.xp(x).float64) * rs.xp(x).finfo(x.dtype).bits,
        lambda x: copy.deepcopy(x) * len(f"{x.mean():.3f}"),
        set_real_part,
    ],
)
def test_idioms_that_serve_both_sides(bench, idiom):
    assert_same(bench.down(idiom(bench.up(numbers(4, 6)))), idiom(numbers(4, 6)))
