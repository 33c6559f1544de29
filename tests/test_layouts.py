"""Results lie in memory as NumPy's own do, so that libraries share and copy the same ones."""

import functools
import gc
import itertools
import operator
import re
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.signal

import residency as rs
import residency.ndimage
import residency.numpy as rnp
import residency.signal
from residency.core.trees import leaves
from residency.trace.layout_trials import Trial
from tests.helpers import assert_close, check, check_unless_refused, numbers
from tests.numpy_calls import STREAMING, WHOLE, program

X = numbers(4, 3, 5, dtype=float)
opaque = rs.kernel(lambda x: x + 1, where="cpu")
renamed, converted = np.ravel, np.asarray

LAYOUTS = {
    "C": np.copy,
    "rotated": lambda x: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0),
    "Fortran, with gaps": lambda x: np.asfortranarray(np.repeat(x, 2, 0))[::2],
}


def steps(array):
    return [
        step // array.itemsize for step, n in zip(array.strides, array.shape, strict=True) if n > 1
    ]


@pytest.mark.parametrize(
    "source",
    [x for x in STREAMING + WHOLE if "broadcast_arrays" not in x and ".view(" not in x]
    + ["np.clip(x, None, None)"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_that_is_taken_as_known_is_numpys(source, layout):
    call, given = program(source, np)
    given = list(map(LAYOUTS[layout], given))
    expected = leaves(call(*given))

    @rs.pipeline
    def work(*arrays):
        for found, numpys in zip(leaves(call(*arrays)), expected, strict=True):
            if getattr(found, "_layout", None) is not None:
                assert steps(found._layout) == steps(np.asarray(numpys))
            if hasattr(found, "_storage") and type(numpys) is np.ndarray:
                is_right = found.flags.owndata == numpys.flags.owndata
                assert not found._is_ordered or (np.diff(np.abs(steps(numpys))) <= 0).all()
                assert is_right or not found._storage.layout.has_known_owner

    work(*given)


ORDER = types.SimpleNamespace(of_blas="F")
TO_FORTRAN = [
    lambda y: np.asfortranarray(y),
    lambda y: np.asarray(y, order="F"),
    lambda y: np.asanyarray(y, None, "f"),
    lambda y: np.array(y, copy=None, order=ORDER.of_blas),
    lambda y, order="F": np.asarray(y, order=order),
    lambda y: np.require(y, requirements=["F"]),
    lambda y, letter="F": np.asarray(y, None, letter),
    lambda y: converted(y, order="F"),
]


@pytest.mark.parametrize("convert", TO_FORTRAN)
def test_what_may_be_in_fortran_order_already_is_not_silently_copied(convert):
    def function(x):
        convert(y := opaque(x.T))[...] = 1
        return y

    with pytest.raises(rs.TraceError, match="order in memory is not known"):
        rs.pipeline(function)(X)


@rs.kernel
def inlined(x, width=100):
    return np.tile(x * 2, 2)[1:, :width]


MADE = """
    np.sort(x.T); np.sort(x).T; np.fft.fft(x.T); np.pad(x.T, 300); np.roll(x.T, 1, 0); np.roll(x, 1)
    np.concatenate([x.T, x.T]); np.zeros_like(x.T); np.tile(x, (2, 1)); np.kron(x, x[:2, :2])
    x[:, [0, 1]]; x[:, [77, 3, 5]] * 2; x.T[[5, 1]]; x[:, x[0] > 0]; np.nonzero(x > 0)[1]
    np.cross(x[:, :3], x[:, 3:6]); np.isin(x, [1, 2]) * x; np.nanmedian(x, 0); x.T.reshape(-1)
    x.reshape(-1, 10, order="F"); x.ravel("F"); np.broadcast_to(x[0], (9, 90)) + 1; x.T.ravel("K")
    np.partition(x.T, 50); np.linspace(x[0], x[1], 200); np.linspace(0, 1, 200); np.take(x, [80], 1)
    np.einsum("ij,kj->ki", x, x); np.repeat(opaque(x.T), 2, 0); np.copy(opaque(x.T), order="C")
    ndimage.gaussian_filter(x.T, 2); ndimage.gaussian_filter(opaque(x.T), 2); signal.detrend(x, 0)
    signal.lfilter([1], [1, 0.5], x, 0); signal.filtfilt([1, 2], [1, 0.5], x); signal.hilbert(x.T)
    signal.resample_poly(x, 2, 3); x.copy("F"); inlined(x); inlined(x, 180)
    inlined(x.T); rs.kernel(lambda x: x * 2)(x.T); x / rs.kernel(lambda x: float(x.sum()))(x)
    np.add(x, 1, order="F"); np.add(x.T, 1, order="c"); x.T.copy(None); x.ravel("f"); x.T.ravel("c")
    x[:, x[0] > 0] * 2; np.sort(x[:, x[0] > x.mean()]) + 1; x[x[:, 0] > x.mean()].T * 2
    np.stack([x, x])[x.argmax() % 2] * 2; x[:, x[0] > x.mean()][::2].T - 1
    np.divmod(x.T, 2)[1]; np.modf(x)[0]; np.delete(x.T, 20, 1); np.zeros_like(x, order="f")
    signal.lfilter([1, 1], [1], np.tile(x, 3), 0) * 2; sum([x.T] * 2000)
""".strip()


@pytest.mark.parametrize(
    "taken",
    [
        lambda y: np.asarray(y, order="F"),
        lambda y: np.asfortranarray(np.asarray(y)),
        lambda y: np.ascontiguousarray(y),
        lambda y: np.require(y, requirements="O"),
        lambda y: np.require(np.asarray(y), requirements="O"),
        lambda y: y if y.base is None else y.copy(),
        lambda y: np.asarray(y).T.reshape(-1),
    ],
)
@pytest.mark.parametrize("made", re.split(r";\s*|\n\s*", MADE))
def test_a_result_is_shared_or_copied_as_numpys_own(made, taken):
    def function(x, library=rnp):
        scope = {"ndimage": residency.ndimage, "signal": residency.signal, "np": library, "x": x}
        z = taken(y := eval(made, globals() | scope))
        z += 1
        return y.copy(), z.copy()

    x = numbers(140, 90, dtype=float)
    assert_close(rs.pipeline(function)(x), function(x, np))


def test_a_long_loop_keeps_few_trials_and_numpys_order(monkeypatch):
    monkeypatch.setattr("residency.trace.layout_trials._LONGEST_CHAIN", 5)

    def function(x):
        x = x.T
        for _ in range(100):
            x = x * 0.9 + 1
        gc.collect()
        return sum(type(each) is Trial for each in gc.get_objects()), x.flags.f_contiguous

    trials, is_fortran = rs.pipeline(function)(X)
    assert trials < 20 and is_fortran


@pytest.mark.parametrize(
    "taken", [lambda y: np.require(y, requirements="O"), lambda y: y if y.base is None else +y]
)
def test_a_write_is_refused_after_asking_for_an_owner_that_is_not_known(taken):
    def function(x, writes):
        z = taken(y := opaque(x[0, 0]))
        if writes:
            z += 1
        return y + z

    check(lambda x: function(x, False), X)
    with pytest.raises(rs.TraceError, match="whether it owns its memory"):
        rs.pipeline(function)(X, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_owner_whose_shape_was_assigned_to_is_not_silently_copied():
    def function(x, returns_both):
        y = x + 1
        y.shape = (-1,)
        z = np.require(y, requirements="O")
        z += 1
        return (y, z) if returns_both else z

    check(lambda x: function(x, False), X)
    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(function)(X, True)


@pytest.mark.parametrize(
    "made",
    [
        lambda x: x.T * 2 + x.T.copy(),
        lambda x: np.ones(x.shape, order="F") + x,
    ],
)
def test_an_order_that_depends_on_the_size_is_not_taken_from_a_trial(made):
    with pytest.raises(rs.PlanError, match="not known to be in"):
        rs.pipeline(lambda x: made(x).ravel("K"))(numbers(300, 200, dtype=float))


@pytest.mark.parametrize("options", [{}, {"split": False}])
def test_a_kernel_gets_c_order_whether_or_not_it_is_inlined(options):
    kernel = rs.kernel(lambda x: x.ravel("K") + 1, **options)
    assert_close(rs.pipeline(lambda x: kernel(x.T))(X), X.T.ravel() + 1)


@pytest.mark.parametrize(
    "made", [lambda y: y, lambda y: np.hstack([y, y]), lambda y: np.sort(y) + 1]
)
@pytest.mark.parametrize("is_real", [False, True])
def test_a_write_is_not_lost_where_a_mask_selects_one_column(made, is_real):
    def function(x):
        y = made(x[:, x[0] > 2])
        (np.asarray(y) if is_real else y).reshape(-1)[:] = 0
        return y

    check_unless_refused(function, np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize("count", range(4))
@pytest.mark.parametrize("made", [lambda y: np.hstack([y, y]), lambda y: np.stack([y, y]) * 2])
def test_work_on_a_selection_has_the_order_for_its_real_length(made, count):
    def function(x):
        y = made(x[:, x[0] < count])
        return y.reshape(-1), np.asarray(y).ravel("K")

    check(function, np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize("dtype", ["f", "F"])
def test_a_dtypes_letter_is_not_taken_for_an_order(dtype):
    check(lambda x: np.asarray(opaque(x), dtype=dtype).view("u1"), X)


def test_another_objects_base_is_no_question_about_an_array():
    settings = types.SimpleNamespace(base=2.0)

    def function(x):
        top = np.asarray(y := opaque(x)).max()
        y /= top * settings.base
        return y

    check(function, X)


@pytest.mark.parametrize("made", re.split(r";\s*|\n\s*", MADE))
def test_a_real_copy_has_numpys_order(made):
    def function(x, library=rnp):
        scope = {"ndimage": residency.ndimage, "signal": residency.signal, "np": library, "x": x}
        y = eval(made, globals() | scope)
        return np.array(y).ravel("K"), np.array(y, complex).flatten(order="A")

    x = numbers(140, 90, dtype=float)
    assert_close(rs.pipeline(function)(x), function(x, np))


reshaping = rs.kernel(lambda x: (x + 1).reshape(x.shape))
OF_UNKNOWN_ORDER = [
    lambda x: x.T * 2 + x.T.copy(),
    lambda x: np.delete(x.T, np.array([150, 170]), 1),
    lambda x: opaque(x.T),
    lambda x: reshaping(x.T),
]


@pytest.mark.parametrize("made", OF_UNKNOWN_ORDER)
@pytest.mark.parametrize(
    "read",
    [
        lambda y: np.asarray(y).ravel("K"),
        lambda y: np.array(y).flatten(order="A"),
        lambda y: np.array(list(np.nditer(np.asarray(y)))),
        lambda y: scipy.linalg.block_diag(y).ravel("k"),
        lambda y: resized(np.array(y)),
        lambda y, letter="K": np.asarray(y).flatten(letter),
        lambda y: np.reshape(np.asarray(y), order="A", shape=-1),
    ],
)
def test_an_unknown_order_is_not_read_through_a_real_array(made, read):
    x = numbers(300, 200, dtype=float)
    with pytest.raises(rs.TraceError, match="order in memory is not known"):
        rs.pipeline(lambda x: read(made(x)))(x)
    check(lambda x: read(made(x).copy()), x)


def resized(array):
    array.resize(7, refcheck=False)
    return array


@pytest.mark.parametrize("made", OF_UNKNOWN_ORDER)
@pytest.mark.parametrize("real", [np.asarray, np.array, lambda y: scipy.linalg.block_diag(y)])
@pytest.mark.parametrize(
    "taken",
    [
        lambda a: a.T.reshape(-1),
        lambda a: renamed(a),
        lambda a: np.ascontiguousarray(a[:, 0]),
        lambda a: a.astype(a.dtype, "F", "no", True, False),
        lambda a: a if a.flags.c_contiguous else a.copy(),
    ],
)
def test_no_write_depends_on_the_unknown_order_of_a_real_array(made, real, taken):
    def function(x, copies):
        array = real(made(x).copy() if copies else made(x))
        taken(array)[...] = 0
        return array + 0

    x = numbers(300, 200, dtype=float)
    with pytest.raises(rs.TraceError, match=r"(?s)order in memory is not known.*\.copy\(\)"):
        rs.pipeline(function)(x, False)
    assert_close(rs.pipeline(function)(x, True), function(x, True))


def without_a_reshape(y, border=2):
    real = np.asarray(y[border:-border], dtype="f")
    real += np.asarray(scipy.ndimage.rotate(real, 10, order=1))[0, 0]
    return real


def without_a_write(y):
    found = {}
    found["all"] = np.sort(np.asarray(y).T.reshape(-1))
    return found, np.ravel(np.asarray(y)), np.asarray(y).flatten("F")


@pytest.mark.parametrize("made", OF_UNKNOWN_ORDER)
@pytest.mark.parametrize("use", [without_a_reshape, without_a_write])
def test_code_that_cannot_tell_the_order_needs_none(made, use):
    check(lambda x: use(made(x)), numbers(300, 200, dtype=float))


def sort(z):
    z.sort()


def set_flat(z):
    z.flat = 1


@pytest.mark.parametrize(
    "write",
    [
        sort,
        set_flat,
        lambda z: z.fill(0),
        lambda z: operator.iadd(z, 1),
        lambda z: np.negative(z, z),
        lambda z: np.clip(z, 0, 1, z),
        lambda z: np.nan_to_num(z, copy=False),
        lambda z: np.add(z, 1, **{"out": z}),  # noqa: PIE804
    ],
)
def test_any_way_to_write_can_tell_the_order(write):
    with pytest.raises(rs.TraceError, match="order in memory is not known"):
        rs.pipeline(lambda x: write(np.array(opaque(x.T)).ravel()))(X)


def on_real(x, made):
    real = np.asarray(made(x) * 2)
    flat = np.array(made(x))
    flat.T.reshape(-1)[:] = 0
    return real.ravel("K"), flat


@pytest.mark.parametrize("options", [{"where": "cpu"}, {"split": 0}, {"split": 0, "halo": 1}])
@pytest.mark.parametrize(
    "made",
    [
        lambda k, x: k(x),
        lambda k, x: k(k(x[:, 1:]) + 1).T,
        lambda k, x: (k(x) - 1).reshape(-1, 3).T,
        lambda k, x: k(x).T.reshape(-1, 3),
        lambda k, x: k(x)[::2],
        lambda k, x: np.atleast_2d(k(x).T),
    ],
)
def test_a_kernels_result_has_the_c_order_that_it_was_returned_in(made, options, chunked):
    kernel = rs.kernel(lambda x: x + 1, **options)
    x, made = numbers(40, 9, dtype=float), functools.partial(made, kernel)
    assert_close(rs.pipeline(lambda x: on_real(x, made), **chunked)(x), on_real(x, made))


@pytest.mark.parametrize("options", [{"where": "cpu"}, {"split": 0, "where": "cpu"}])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.copy("F"),
        lambda x: x[:, [2, 0, 1]],
        lambda x: (x * 2)[:, 2:-2],
        lambda x: scipy.signal.filtfilt([1, 2], [1, 0.5], x, padlen=3),
    ],
)
def test_a_kernels_result_has_any_other_order_that_it_was_returned_in(body, options, chunked):
    def function(x):
        total = float((y := kernel(x)).sum())
        y.reshape(-1)[:] = total
        return y.copy(), on_real(x, kernel)

    kernel, x = rs.kernel(body, **options), numbers(400, 9, dtype=float)
    assert_close(rs.pipeline(function, **chunked)(x), function(x))


@pytest.mark.parametrize(
    "kernel",
    [
        rs.kernel(lambda x: x[:, np.array([2, 0, 1])], split=0),
        rs.kernel(lambda x: (x.T @ x[:, :4]).T, split=0, reduce=np.add),
        rs.kernel(lambda x: np.broadcast_to(x[:, :1] + 1, x.shape), split=0),
    ],
)
@pytest.mark.parametrize("rows", [1, 4])
def test_no_order_is_taken_from_pieces_that_hide_it(kernel, rows):
    def function(x):
        return np.asarray(kernel(x)).ravel("K")

    x = numbers(12, 64, dtype=float)
    check_unless_refused(function, x, strategy="cpu", chunk_bytes=rows * x[0].nbytes)


@pytest.mark.parametrize("options", [{"split": 0}, {"split": False}])
@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[:, [2, 0, 1]],
        lambda x: (x.T * 2 + x[:, 0]).T,
        lambda x: rs.xp(x).sort(x.T, 0).T,
        lambda x: x.copy("F") if isinstance(x, np.ndarray) else x.copy("C"),
    ],
)
def test_no_order_is_taken_from_a_device_that_is_not_numpys(body, options, device):
    def function(x):
        total = float((y := kernel(x)).sum())
        y.reshape(-1)[:] = total
        return y

    kernel, x = rs.kernel(body, **options), numbers(400, 9, dtype=float)
    check_unless_refused(function, x, device=device, strategy="streamed")


@pytest.mark.parametrize(("window", "axis"), [(3, 0), (3, 1), ((3, 3), None)])
def test_real_windows_have_numpys_order(window, axis):
    windows = functools.partial(np.lib.stride_tricks.sliding_window_view, axis=axis)
    check(lambda x: np.asarray(windows(x + 1, window)).ravel("K"), numbers(9, 7, dtype=float))


pair = rs.kernel(lambda x: (x + 1, x[::-1] * 2), where="cpu")


@pytest.mark.parametrize("given", [lambda x: x, lambda x: x[x[:, 0] > 1]])
def test_an_item_of_a_kernels_tuple_has_its_own_rank_and_order(given):
    def function(x):
        y = pair(given(x))[1]
        y[0] = 7
        return np.asarray(pair(given(x))[1].T * 2).ravel("K"), np.array(y).ravel("K")

    check(function, np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize(
    ("body", "key"),
    [(lambda x: (x.T * 2, x.T + 1), 1), (lambda x: {"a": x.T * 2, "b": x[0] + 1, "c": 3}, "a")],
)
def test_one_of_a_kernels_results_has_its_own_order(body, key):
    kernel = rs.kernel(body, where="cpu")
    check(lambda x: on_real(x, lambda x: kernel(x)[key]), X)


def test_an_element_of_a_kernels_result_is_not_read_to_learn_a_layout():
    check(lambda x: np.asarray(opaque(x)[-1] * X).ravel("K"), np.ones(2**22))


@pytest.mark.parametrize("shapes", list(itertools.permutations([3, 7, 20, 41])))
@pytest.mark.parametrize("indices", ["ij,jk,kl", "ij,jk,kl->lji", "ij,kj,lj->lik"])
def test_an_optimized_einsum_has_numpys_order(indices, shapes):
    lengths = dict(zip("ijkl", shapes, strict=True))
    terms = indices.partition("->")[0].split(",")
    given = [numbers(*map(lengths.get, term), dtype=float) for term in terms]
    check(lambda *x: np.asarray(np.einsum(indices, *x, optimize=True)).ravel("K"), *given)


@pytest.mark.parametrize(
    "made",
    [
        lambda x: x[:, np.where(x[0] > 0)[0]],
        lambda x: np.delete(x, np.flatnonzero(x[0] < 0), 1),
        lambda x: np.unique(x > 9, axis=1) * 1.0,
        lambda x: (y := x[:, np.nonzero(x[0] > 0)[0]]).copy() + y,
        lambda x: np.squeeze(x[:, x[0] < 1][::-1]),
        lambda x: np.fft.fft(x.T * 1).real,
        lambda x: rs.kernel(lambda x: x + 1)(x.T),
        lambda x: rs.kernel(lambda x: (x + 1)[:, 0], where="cpu")(x),
        lambda x: np.diff(pair(x)[1], axis=0) @ x.T,
        lambda x: rs.kernel(lambda x: (x + 1)[:, 1:], where="cpu")(x).astype(float, copy=False),
    ],
)
@pytest.mark.parametrize(
    "taken",
    [
        lambda y: y.ravel(),
        lambda y: (float(y.sum()), y.reshape(-1))[1],
        lambda y: np.asarray(y).T.reshape(-1),
        lambda y: np.ascontiguousarray(y),
    ],
)
def test_a_write_through_a_flattened_result_is_numpys_or_refused(made, taken):
    def function(x):
        taken(y := made(x))[...] = -1
        return y + 0

    check_unless_refused(function, np.arange(12.0).reshape(3, 4))


def test_a_view_of_what_was_empty_in_a_trial_may_share_its_memory():
    def function(x):
        np.flip(y := np.repeat(x, (x[0] < 1).astype(int), axis=1))[...] = 0
        return y

    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(function)(np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize("part", [np.s_[:, :, 0], np.s_[::-1, ::2], np.s_[:, :2, ::2]])
def test_a_compact_real_array_merges_axes_as_numpys_view(part, monkeypatch):
    def function(x):
        np.asarray((y := x + 1)[part]).reshape(-1)[:] = 0
        return y, np.asarray(np.broadcast_to(y[0, 0], (3, 5))).ravel("K")

    monkeypatch.setattr("residency.trace.exports._SPARE_BYTES", 0)
    check(function, numbers(4, 9, 5, dtype=float))


def test_a_key_is_not_taken_for_an_order():
    check(lambda x, p: np.asarray(opaque(x)).ravel() * p["K"], X, {"K": 2.0})


def test_a_trial_uses_no_object_of_the_users_again():
    class Reader:
        reads = 0

        def __array__(self, dtype=None, copy=None):
            Reader.reads += 1
            return X

    def function(x, asks):
        y = np.concatenate([x.T, rnp.array(Reader()).T]) + rnp.zeros_like(Reader()).T[0]
        return y.reshape(-1) if asks else y

    rs.pipeline(function)(X, False)
    unasked, Reader.reads = Reader.reads, 0
    rs.pipeline(function)(X, True)
    assert Reader.reads == unasked


def test_a_trial_keeps_no_real_array_alive():
    def function(x):
        flat = np.ones(600)
        alive, y = weakref.ref(flat), x.T + rnp.asarray(flat.reshape(20, 30))
        del flat
        float(y.sum())
        gc.collect()
        return alive() is None, y

    assert rs.pipeline(function)(numbers(30, 20, dtype=float))[0]


@pytest.mark.parametrize(
    "made", [lambda x: np.tile(x, np.array([3000, 3000])), lambda x: np.pad(x, 10_000)]
)
def test_a_trial_of_a_huge_result_is_small(made):
    tracemalloc.start()
    try:
        rs.pipeline(lambda x: made(x).reshape(-1).shape)(numbers(30, 20, dtype=float))
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()
