"""Every function of the Array API (2024.12) that takes an array works with no graph break."""

import numpy as np
import pytest

import residency as rs
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

#: The functions, by their arguments.
TAKING = {
    "x": """
        abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log
        log1p log2 log10 negative positive reciprocal round sign signbit sin sinh square sqrt tan
        tanh trunc asarray from_dlpack ones_like zeros_like tril triu matrix_transpose flip unstack
        argmax argmin count_nonzero argsort sort max mean min prod std sum var diff
        fft.rfft fft.rfftn fft.ihfft fft.fftshift fft.ifftshift
        linalg.diagonal linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose linalg.pinv
        linalg.qr linalg.svd linalg.svdvals linalg.trace linalg.vector_norm""",
    "x, y": """
        add atan2 copysign divide equal floor_divide greater greater_equal hypot less less_equal
        logaddexp maximum minimum multiply nextafter not_equal pow remainder subtract vecdot
        linalg.cross linalg.vecdot""",
    "z": "conj imag real fft.fft fft.ifft fft.fftn fft.ifftn fft.irfft fft.irfftn fft.hfft",
    "i": "bitwise_invert nonzero unique_all unique_counts unique_inverse unique_values",
    "i, i[::-1]": "bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor",
    "x > 0.3": "all any logical_not",
    "x > 0.5, y > 0.5": "logical_and logical_or logical_xor",
    "square": """
        linalg.cholesky linalg.det linalg.eigh linalg.eigvalsh linalg.inv linalg.slogdet""",
    "x, square": "matmul linalg.matmul",
    "x, y, axes=([2], [2])": "tensordot linalg.tensordot",
    "x[0, 0], y[0, 1]": "meshgrid linalg.outer",
    "x, axis=1": "cumulative_prod cumulative_sum expand_dims",
    "x, 2": "full_like repeat roll",
    "x, (2, 0, 1)": "permute_dims",
    "x, (2, 6, 4, 3)": "broadcast_to",
    "x, (1, 2, 1)": "tile",
    "x, (-1, 6)": "reshape",
    "x, 0, 2": "moveaxis",
    "x, 0.2, 0.8": "clip",
    "x, y[0]": "broadcast_arrays",
    "[x, y]": "concat stack",
    "x[:1], axis=0": "squeeze",
    "x, xp.float32": "astype can_cast result_type",
    "x, i[0, 0], axis=1": "take",
    "x, i, axis=1": "take_along_axis",
    "xp.sort(x[0, 0]), y": "searchsorted",
    "x > 0.5, x, y": "where",
    "square, 3": "linalg.matrix_power",
    "square, x.mT": "linalg.solve",
}
CALLS = {
    name: f"xp.{name}({arguments})" for arguments, names in TAKING.items() for name in names.split()
} | {
    "empty_like": "xp.empty_like(x).shape",
    "finfo": "xp.finfo(x if xp is not np else x.dtype).eps",
    "iinfo": "xp.iinfo(i if xp is not np else i.dtype).max",
    "result_type": "xp.result_type(x, xp.float32).char",
}


def test_all_are_here():
    assert len(CALLS) == 160


@pytest.mark.parametrize("name", CALLS)
def test_under_strict(name, chunked):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 6, 4, 3))
    arrays = x, y, x + 1j * y, rng.integers(0, 4, x.shape), x.mT @ x + np.eye(3)
    function = eval(
        f"lambda x, y, z, i, square: (lambda xp: {CALLS[name]})(x.__array_namespace__())"
    )
    found = rs.pipeline(function, strict=True, chunk_bytes=200, **chunked)(*arrays)
    if name == "unique_values":  # The standard leaves their order open.
        assert_close(np.sort(found), np.sort(function(*arrays)))
    else:
        assert_close(found, function(*arrays), rtol=1e-9)
