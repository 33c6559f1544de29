"""The modules that take the place of NumPy's and SciPy's."""

import importlib
import pickle
import re

import numpy as np
import pytest
import scipy

import residency as rs
import residency.numpy
from residency.ndimage import rules
from residency.ops import signals
from tests.helpers import assert_close, assert_same, numbers
from tests.numpy_calls import program, with_a_nan

MODULES = ("fft", "ndimage", "signal", "special")
TABLES = {
    "sos": scipy.signal.butter(3, 0.3, output="sos"),
    "ba": scipy.signal.butter(2, 0.3),
    "cross": np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool),
}
CALLS = f"""
    {"; ".join(f"signal.{name}(a, b[:3, :4], {mode!r})" for name in ("convolve", "fftconvolve", "correlate2d") for mode in ("full", "same", "valid"))}
    signal.correlate(z, z[:2, :3], "same"); signal.oaconvolve(x, y[:4, :1, :], "same", axes=0)
    signal.convolve2d(n, n[:3, :2]); signal.fftconvolve(x, y[:3, :2, :3], "same")
    signal.lfilter(k, 1, v); signal.lfilter(*ba, a, axis=0); signal.lfilter([1, 2, 1], [4], x, 0)
    signal.sosfilt(sos, a, axis=0); signal.sosfiltfilt(sos, b); signal.filtfilt(*ba, b)
    signal.savgol_filter(b, 5, 2); signal.hilbert(b); signal.detrend(a, 0); signal.resample(b, 9, axis=1)
    signal.czt(b, 6); signal.zoom_fft(b, [0.1, 0.5]); signal.decimate(np.tile(b, 3), 2)
    signal.decimate(np.tile(v, 9), 3, 12, "fir"); signal.resample_poly(np.tile(v, 9), 2, 3)
    signal.resample_poly(np.tile(w, 5), 6, 4, window=[1, 2, 3, 2, 1]); signal.upfirdn(k, v, 3, 2)
    signal.upfirdn([1, 2], a, 5, 1, axis=0); signal.upfirdn(w[:11], v, 1, 4)
    signal.spectrogram(np.tile(v, 9), 2.0, nperseg=16); signal.spectrogram(a, nperseg=4, axis=0)
    signal.stft(np.tile(w, 7), nperseg=12, noverlap=7); signal.stft(v, nperseg=8, boundary=None)
    signal.welch(b, nperseg=8); signal.periodogram(b, 3.0); signal.periodogram(z, nfft=12)

    fft.fft(x, workers=2); fft.rfft(n, axis=0); fft.irfft(z, 12); fft.irfftn(x + 1j * y, axes=(1, 2))
    fft.dct(a); fft.idst(b, 3, norm="ortho"); fft.dctn(x, axes=(0, 2)); fft.hfft(z); fft.fftshift(a)
    fft.ifft2(x, overwrite_x=True); fft.hfft2(x + 1j * y)
    special.erf(x); special.expit(a); special.gammaln(w); special.softmax(a, axis=1)
    special.logsumexp(x, 1); special.log_softmax(b, axis=0); special.xlogy(w, v * v)

    ndimage.gaussian_filter1d(x, 0.7, 0); ndimage.uniform_filter1d(a, 3, 0, mode="wrap")
    ndimage.minimum_filter1d(n, 4, 0); ndimage.maximum_filter1d(a, 3, 0, origin=1)
    ndimage.correlate1d(a, k, 0, origin=-1); ndimage.convolve1d(n, [1, 3, 1, 2], 0, mode="wrap")
    ndimage.correlate1d(a, [-1, 0, 1], 0, mode="constant", cval=2); signal.lfilter([1, 0, -1], 1, v)
    signal.convolve2d(b, n[:3, :2]); signal.correlate2d((n * 40).astype("u1"), n[:3, :2].astype("i1"))
    signal.detrend(n); signal.detrend(z, 0); signal.detrend(x, 1, "constant")
    signal.convolve2d(a, np.eye(3)); signal.convolve(w, [0, 0.5, 2, 0], "same")
    ndimage.prewitt(x, 0); ndimage.gaussian_laplace(a, 0.6); ndimage.rank_filter(n, 2, 3)
    ndimage.gaussian_gradient_magnitude(x, 0.5, mode="nearest", truncate=3)
    ndimage.percentile_filter(a, 30, footprint=cross, mode="wrap"); ndimage.binary_opening(m)
    ndimage.binary_closing(n > 2, cross, 2); ndimage.grey_opening(a, 3); ndimage.grey_closing(n, (2, 3))
    ndimage.white_tophat(a, 3); ndimage.black_tophat(n, footprint=cross); ndimage.white_tophat(m, 2)
    ndimage.morphological_gradient(n, 3); ndimage.morphological_laplace(a, 2)
    ndimage.binary_hit_or_miss(m, np.array([[0, 1], [0, 0]]))
    ndimage.gaussian_filter(x, 1, output=(t := np.empty_like(y))), t
    ndimage.correlate1d(a, k, output=(t := np.zeros((2, 18, 7), "f4"))[1]), t
""".replace("\n", ";").split(";")  # noqa: E501
CALLS = [call.strip() for call in CALLS if call.strip()]
OPAQUE = [
    "ndimage.label(m)",
    "ndimage.zoom(a, 1.5)",
    "ndimage.zoom((m * 255).astype('u1'), 2)",
    "ndimage.zoom(np.tile(b, 25), 0.5, order=1)",
    "ndimage.maximum(np.arange(99.0) + k[0], np.arange(99) // 2, np.arange(40))",
    "ndimage.center_of_mass(a * a)",
    "ndimage.binary_fill_holes(m)",
    "ndimage.distance_transform_edt(m)",
    "ndimage.generic_filter(a, np.max, 3)",
    "ndimage.sum_labels(a, n, [1, 2])",
    "ndimage.label(m, output=(t := np.zeros(m.shape, 'i4'))), t",
    "signal.find_peaks(v, height=0)",
    "signal.find_peaks(v, height=v.min())",
    "signal.medfilt(v)",
    "signal.detrend(v, bp=[9, 20])",
    "signal.lfilter(*ba, v, zi=np.zeros(2))",
    "signal.sosfilt(signal.butter(2, np.array([0.1, 0.3]), 'band', output='sos'), v)",
    "fft.fftfreq(len(v)) * fft.fft(v, fft.next_fast_len(39))",
]

#: The first refuse a NaN. In the others, SciPy's results depend on where a line starts.
NEEDS_FINITE = re.compile(
    "fftconvolve|oaconvolve|detrend|uniform|maximum_f|percentile|grey|tophat|morphological"
)


def run_as_scipy(source, change=list, **options):
    plain, arrays = program(
        source, np, **TABLES, **{name: getattr(scipy, name) for name in MODULES}
    )
    ours, _ = program(
        source, residency.numpy, **TABLES, **{name: getattr(rs, name) for name in MODULES}
    )
    run = rs.pipeline(ours, **options).run(*change(arrays))
    assert_close(run.result, plain(*change(arrays)), rtol=2e-5)
    return run


@pytest.mark.parametrize("source", CALLS)
def test_each_rule_is_cut_and_gives_scipys_result(source, chunked):
    for chunk_bytes in (1, 200):
        plan = run_as_scipy(source, strict=True, chunk_bytes=chunk_bytes, **chunked).plan
        assert all(op.traits.rules and not op.traits.guessed for op in plan._operations)
        assert chunk_bytes > 1 or max(len(stage.chunks) for stage in plan._schedule.stages) > 1
        assert not any("failed" in placed.reason for placed in plan._schedule.placement)


@pytest.mark.parametrize("source", OPAQUE)
def test_the_rest_gives_scipys_result(source, chunked):
    run_as_scipy(source, **chunked)


@pytest.mark.parametrize("source", [x for x in CALLS + OPAQUE if not NEEDS_FINITE.search(x)])
def test_a_nan_goes_just_where_it_does_in_scipy(source, chunked):
    run_as_scipy(source, with_a_nan, chunk_bytes=200, **chunked)


@pytest.mark.parametrize(("last", "side"), [(1.0, "gpu"), (np.nan, "cpu"), (np.inf, "cpu")])
def test_a_function_without_a_rule_takes_only_finite_data_on_the_gpu(last, side, device):
    x = np.append(np.arange(29.0), last).reshape(5, 6)
    work = rs.pipeline(lambda x: rs.ndimage.shift(x, 1, order=1), strategy="resident")
    run = work.options(device=device).run(x)
    assert_close(run.result, scipy.ndimage.shift(x, 1, order=1))
    assert set(run.plan.placement.values()) == {side}


def test_a_long_line_of_single_precision_loses_its_trend(device):
    x = np.linspace(0, 10, 2**21, dtype="f4")
    found = rs.pipeline(rs.signal.detrend, strategy="resident", device=device)(x)
    assert found.dtype == x.dtype and abs(found).max() < 1e-4


def test_a_large_value_spoils_no_sum_that_scipy_takes_directly(chunked):
    x = np.where(np.arange(100_000) == 5, 1e18, 1)
    found = rs.pipeline(rs.signal.convolve, **chunked)(x, np.ones(200))
    assert (found[300:-300] == 200).all()


def test_a_frequency_response_has_the_precision_of_its_own_length(chunked):
    taps = np.ones(95, "f4")
    found = rs.pipeline(lambda x: rs.signal.freqz(x, worN=15), **chunked)(taps)
    assert_close(found, scipy.signal.freqz(taps, worN=15))


def test_every_rule_is_called_here():
    sources = " ".join(CALLS)
    assert not [
        name for name in (*signals._HANDLERS, *rules._HANDLERS) if f".{name}(" not in sources
    ]


@pytest.mark.parametrize("name", ["numpy", "numpy.fft", "numpy.linalg", *MODULES])
def test_a_module_has_all_of_its_originals_names(name):
    ours = importlib.import_module(f"residency.{name}")
    theirs = importlib.import_module(name if "numpy" in name else f"scipy.{name}")
    scope = {}
    exec(f"from residency.{name} import *", scope)
    assert set(theirs.__all__) <= scope.keys() & set(dir(ours))


def test_outside_a_pipeline_they_are_the_originals():
    x = numbers(20)
    assert type(rs.numpy.zeros(3)) is np.ndarray and rs.numpy.asarray(x) is x
    assert_same(rs.signal.fftconvolve(x, x[:3]), scipy.signal.fftconvolve(x, x[:3]))
    assert rs.special.erf is scipy.special.erf and rs.numpy.float32 is np.float32
    for function in (rs.numpy.zeros, rs.signal.sosfilt, rs.ndimage.label):
        assert pickle.loads(pickle.dumps(function)) is function


def test_a_symbol_leads_to_them():
    def found(x):
        assert rs.xp(x) is x.__array_namespace__() is residency.numpy
        assert rs.scipy(x).signal is rs.signal and rs.scipy(x).linalg is scipy.linalg
        return x

    rs.pipeline(found)(numbers(3))


def test_a_library_cannot_overwrite_the_callers_array(chunked):
    x = numbers(16, 8).astype(complex)
    rs.pipeline(lambda x: rs.fft.fft(x, overwrite_x=True), **chunked)(x)
    assert_same(x, numbers(16, 8).astype(complex))


def test_a_rank_filter_has_a_nan_just_where_its_window_has(chunked):
    x = numbers(40)
    x[17] = np.nan
    found = rs.pipeline(lambda x: rs.ndimage.rank_filter(x, 1, 5), chunk_bytes=24, **chunked)(x)
    assert np.flatnonzero(np.isnan(found)).tolist() == [15, 16, 17, 18, 19]


def test_a_halo_wraps_around_work_that_depends_on_position(chunked):
    def blurred(x):
        y = x + rs.numpy.arange(len(x), dtype=x.dtype)[:, None]
        z = x + 1
        z[0], z[-3:] = 7, 2
        return [rs.ndimage.uniform_filter(each, 5, mode="wrap") for each in (y, z)]

    x = np.ones((40, 3))
    assert_close(rs.pipeline(blurred, chunk_bytes=200, **chunked)(x), blurred(x))
