"""`verify` names the first kernel whose declaration is wrong, and passes the right ones."""

import numpy as np
import pytest
import scipy.sparse

import residency as rs
from residency.devices.simulated import SimulatedDevice
from residency.runtime.device_context import DeviceContext
from tests.helpers import add_one, along_rows, notes, numbers
from tests.random_chains import random_chain

X = np.random.default_rng(0).random((24, 10), dtype=np.float32)


@pytest.fixture(params=["auto", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def verify(request):
    return lambda fn, *args, **kwargs: rs.pipeline(fn, device=request.param).verify(*args, **kwargs)


def blur(x):
    return rs.scipy(x).ndimage.gaussian_filter(x, sigma=1)


def centre(x):
    return x - x.mean(axis=0)


def wrapping(x):
    return np.roll(x, 1, axis=0)


def total(x):
    return x.sum(axis=0)


def bump(x):
    x += 1
    return x


def scatter(x):
    result = x * 2
    np.copyto(x[:1], x[1:2])
    return result


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (blur, {"split": True, "halo": 2}, "along axis 0.*halo is too short"),
        (blur, {"split": True, "halo": {0: 4, 1: 1}}, "along axis 1.*halo is too short"),
        (wrapping, {"split": 0, "halo": 1}, "without periodic"),
        (centre, {"split": True}, "along axis 0.*not independent"),
        (total, {"split": 0}, "does not keep the axes"),
        (total, {"split": 0, "reduce": np.maximum}, "reduce does not merge"),
        (bump, {"split": True}, 'mutates="x"'),
        (bump, {"pure": False}, 'mutates="x"'),
        (scatter, {}, 'mutates="x"'),
    ],
)
def test_the_first_faulty_kernel_is_named(fn, options, message, verify):
    faulty, later = rs.kernel(fn, **options), rs.kernel(lambda x: x[::-1], split=0)
    x = X.copy()
    with pytest.raises(rs.VerificationError, match=rf"(?s)^{fn.__name__} \(test_verify.*{message}"):
        verify(lambda x: later(faulty(add_one(x) * 2)), x)
    assert np.array_equal(x, X)


def test_right_declarations_pass(verify):
    kernels = [
        rs.kernel(blur, split=True, halo=4),
        rs.kernel(wrapping, split=0, halo=1, periodic=True),
        rs.kernel(centre, split=1),
        rs.kernel(bump, split=True, mutates="x"),
        rs.kernel(lambda x: x + np.random.default_rng().random(), pure=False),
        rs.kernel(lambda x: np.where(x > 1.5, np.nan, x), split=True),
        rs.kernel(total, split=0, reduce=np.add),
    ]
    compress = rs.kernel(scipy.sparse.csr_array, where="cpu")
    expand = rs.kernel(lambda table: table.toarray(), where="cpu")
    scale = rs.kernel(lambda x, by: x * by.reshape(1, 1), split=True)
    chosen = rs.kernel(lambda x: x[x > 0.5], split=True, returns=rs.Spec(None, "f4"))

    def work(x):
        side = chosen(scale(expand(compress(x)), x.max())), rs.ndimage.median_filter(x, 3)
        for kernel in kernels:
            x = kernel(x)
        return x, side

    assert verify(work, X) is None


@pytest.mark.parametrize("seed", range(10))
def test_random_chains_pass(seed, verify):
    chain, x, _ = random_chain(seed)
    assert verify(chain, x) is None


def test_a_gpu_body_that_disagrees_or_writes_is_named(device):
    rounding = rs.kernel(lambda x: x * 2, split=True).gpu(lambda x: x * 2.01)
    pipeline = rs.pipeline(rounding, device=device)
    with pytest.raises(
        rs.VerificationError, match=r"(?s)on the GPU, on whole.*computes differently"
    ):
        pipeline.verify(X)
    pipeline.verify(X, rtol=1e-2)
    pipeline.options(atol=2e-2).verify(X)
    with pytest.raises(rs.VerificationError):
        pipeline.verify(X, rtol=1e-4, atol=0)
    writing = rs.kernel(lambda x: x + 1, split=True).gpu(bump)
    with pytest.raises(rs.VerificationError, match="writes to its argument x on the GPU"):
        rs.pipeline(writing, device=device).verify(X)


@pytest.mark.gpu
def test_a_cast_out_of_range_is_named():
    @rs.kernel(split=True)
    def to_bytes(x):
        return x.astype(np.uint8)

    with pytest.raises(rs.VerificationError, match=r"^to_bytes \(test_verify.*first 254 against 0"):
        rs.pipeline(to_bytes, device="cuda").verify(np.full(8, -2.0))


def test_a_gpu_only_kernel_is_held_to_its_own_whole_result(device):
    rs.pipeline(rs.kernel(centre, split=1, where="gpu"), device=device).verify(X)
    with pytest.raises(rs.VerificationError, match="not independent"):
        rs.pipeline(rs.kernel(centre, split=0, where="gpu"), device=device).verify(X)


def test_a_functions_own_tolerance_parameters_reach_it():
    seen = []
    rs.pipeline(lambda x, rtol: seen.append(rtol) or along_rows(x)).verify(X, rtol="mine")
    assert set(seen) == {"mine"}
    with pytest.raises(rs.OptionError, match="not a tolerance"):
        rs.pipeline(along_rows).verify(X, atol=-1)


@pytest.mark.parametrize("library", ["scipy.ndimage.label", "skimage.filters.sobel"])
def test_a_library_for_the_host_is_told_about_where(library, device):
    module, _, name = library.rpartition(".")
    function = getattr(pytest.importorskip(module), name)
    pipeline = rs.pipeline(rs.kernel(lambda x: function(x)), strategy="resident", device=device)
    with pytest.raises(Exception) as caught:
        pipeline(numbers(5, 5))
    assert 'where="cpu"' in notes(caught.value)
    with pytest.raises(rs.VerificationError, match='where="cpu"'):
        pipeline.verify(numbers(5, 5))


def test_an_input_larger_than_the_device_is_checked_in_chunks_that_fit():
    small = DeviceContext(SimulatedDevice(capacity=30_000))
    assert rs.pipeline(add_one, device=small).verify(numbers(200, 200)) is None
    with pytest.raises(rs.VerificationError, match="on the GPU, in chunks"):
        rs.pipeline(rs.kernel(centre, split=1).gpu(np.flip), device=small).verify(numbers(200, 200))


def test_rounding_around_zero_raises_no_alarm(verify):
    smear = rs.kernel(lambda x: np.fft.irfft(np.fft.rfft(x), len(x)), split=0, halo=2, where="cpu")
    verify(smear, (np.arange(4000) % 500 == 0).astype(float))
    x = np.random.default_rng(0).standard_normal(100_000, np.float32)
    summed = rs.kernel(total, split=0, reduce=np.add).gpu(lambda x: x[::2].sum() + x[1::2].sum())
    assert verify(summed, x - x.mean()) is None


@pytest.mark.parametrize("data", [X + 100, X.astype("f2")], ids=["offset", "half precision"])
def test_the_data_does_not_hide_a_short_halo(data):
    short = rs.kernel(lambda x: blur(x.astype(np.promote_types(x.dtype, "f4"))), split=0, halo=2)
    with pytest.raises(rs.VerificationError, match="halo is too short"):
        rs.pipeline(short).verify(data)


@pytest.mark.parametrize("length", [75, 98, 99, 255, 999])
def test_a_kernel_that_depends_on_its_position_is_caught(length):
    alternating = rs.kernel(lambda x: x * (-1) ** rs.xp(x).arange(len(x)), split=0)
    with pytest.raises(rs.VerificationError, match="not independent"):
        rs.pipeline(alternating).verify(numbers(length))


def test_state_and_an_impure_kernels_declaration_are_checked():
    kept = np.zeros_like(X)
    accumulate = rs.kernel(lambda x: np.add(kept, x, out=kept), where="cpu")
    with pytest.raises(rs.VerificationError, match="keeps state"):
        rs.pipeline(accumulate).verify(X)
    with pytest.raises(rs.VerificationError, match="the plan expects"):
        rs.pipeline(rs.kernel(total, pure=False, returns=lambda x: x)).verify(X)
