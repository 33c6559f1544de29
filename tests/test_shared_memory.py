"""Whatever way a function writes to a view, the write reaches all that share its memory."""

import operator
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from scipy.linalg.blas import dgemv

import residency as rs
import residency.ndimage
import residency.numpy as rnp
import residency.signal
from residency.core.trees import leaves
from tests.helpers import assert_close, assert_same, check, numbers
from tests.numpy_calls import STREAMING, WHOLE, program

X = numbers(4, 3, 5, dtype=float)
opaque = rs.kernel(lambda x: x + 1, where="cpu")
renamed = as_strided


def assign(target, index, value):
    target[index] = value


def add_to(target, index):
    target[index] += 5


VIEWS = {
    "a row": lambda y, k: y[k],
    "a column": lambda y, k: y[:, k],
    "a strided line": lambda y, k: y[:, 1, k],
    "a row's row": lambda y, k: y[k][k],
    "a part of a row": lambda y, k: y[k][::-1].T,
    "a row with an axis more": lambda y, k: y[k, None],
    "a row of a part": lambda y, k: y[1:][k],
    "a row, by a reshaped scalar": lambda y, k: y[k.reshape(())],
    "a row of a selection": lambda y, k: (add_to(y, y > 2), y[k])[1],
    "a copy, by an array without axes": lambda y, k: y[np.array(1)],
    "a copy, by a symbolic one": lambda y, k: y[k[...]],
    "a copy, by one of each": lambda y, k: y[k, np.array(1)],
}
WRITES = {
    "an item": lambda view: assign(view, 0, -1),
    "all": lambda view: assign(view, slice(None), -1),
    "in place": lambda view: add_to(view, 0),
    "a mask": lambda view: assign(view, view > 1, -1),
    "a list": lambda view: add_to(view, [0]),
    "fill": lambda view: view.fill(-1),
    "sort": lambda view: view.sort(0),
    "out": lambda view: np.negative(view, out=view),
    "at": lambda view: np.add.at(view, [0, 0], 1),
    "copyto": lambda view: np.copyto(view, -1),
    "a library": lambda view: np.asarray(view).fill(-1),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_a_computed_index_is_as_in_numpy(view, write):
    def work(x):
        y = x + 1
        WRITES[write](VIEWS[view](y, y.argmax() % 2 + 1))
        return y

    check(work, X)


@pytest.mark.parametrize("write", ["all", "a library"])
@pytest.mark.parametrize("view", VIEWS)
def test_what_a_computed_index_selects_follows_its_array(view, write):
    def work(x):
        y = x + 1
        selected = VIEWS[view](y, y.argmax() % 2 + 1)
        before = selected * 1
        WRITES[write](y)
        return before, selected * 1

    check(work, X)


def test_a_selected_row_is_read_again_without_a_graph_break():
    def work(x):
        y = x + 1
        row, item = y[k := y[:, 0, 0].argmax()], y[k, 0, 0]
        y *= 2
        return row + item

    assert_same(rs.pipeline(work, strict=True)(X), work(X))


def test_a_view_without_axes_is_one():
    def work(x):
        y = x + 1
        item = y[1, y.argmax() % 3, 2, ...]
        item += 100
        y *= 2
        return y, item + 0, np.shares_memory(x[x.argmax() % 2], x)

    check(work, X)


def test_reversed_rows_are_views_in_a_function_that_names_shuffle():
    def work(x, shuffle=False):
        y = x + 1
        row = next(reversed(y))
        row += 1
        return y

    check(work, X)


@pytest.mark.parametrize("write", [operator.itruediv, lambda y, z: np.divide(y, z, out=y)])
@pytest.mark.parametrize("by_warning", [False, True])
def test_a_write_stays_when_its_error_is_caught(write, by_warning):
    def work(x):
        y = x + 1
        with warnings.catch_warnings(action="error"):
            try:
                with np.errstate(divide="warn" if by_warning else "raise"):
                    write(y, 0)
            except (FloatingPointError, RuntimeWarning):
                return -y
        return y

    check(work, abs(X))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", [lambda y: y[1:], lambda y: y.T[1], np.real, np.imag])
def test_a_view_is_written_to_where_errors_may_be_caught(view, write):
    def work(x):
        y = x + 1j
        try:
            with np.errstate(all="raise"):
                WRITES[write](view(y))
        except FloatingPointError:
            return x
        return y

    check(work, X)


def solved_by_a_local_name(y):
    (solve,) = scipy.linalg.get_lapack_funcs(["gesv"], dtype=float)
    return solve(y.T, y[0])[2]


COPIES = {
    "a series": lambda y: assign(pd.Series(y[0]), 1, -1.0),
    "a series that shares": lambda y: assign(pd.Series(y[0], copy=False), 1, -1.0),
    "an index": lambda y: (pd.Index(y[0]), add_to(y, 0))[0].to_numpy(),
    "lapack": lambda y: scipy.linalg.lapack.dgetrf(y.T)[0],
    "blas": lambda y: dgemv(1.0, np.eye(4), np.ones(4), 1.0, y[1]),
    "a local name": solved_by_a_local_name,
    "asarray with a dtype": lambda y: add_to(np.asarray(y, float), 0),
    **{
        f"{order} of {view}": lambda y, order=order, view=view: add_to(
            eval(view, {"y": y}).astype(float, order=order, copy=False), 0
        )
        for order in "CFAK"
        for view in ("y", "y.T", "y[:, 1]")
    },
}


@pytest.mark.parametrize("case", COPIES)
def test_what_is_copied_from_an_array_is_copied_from_a_symbol(case):
    def work(x):
        made = COPIES[case](y := x * 2)
        return y, 0 if made is None else made

    x = np.random.default_rng(0).random((4, 4))
    assert_close(rs.pipeline(work)(x), work(x))


def test_storing_in_a_real_array_keeps_no_other_variable_alive():
    def work(x):
        real, other = np.zeros(x.shape), np.ones(3)
        is_alive = weakref.ref(other)
        real[...] = x + 1
        del other
        return real, is_alive() is None

    assert_same(rs.pipeline(work)(X), work(X))


def test_counts_by_chained_indices_reach_the_caller():
    def count(table, pairs):
        for i, j in pairs:
            table[i][j] += 1

    table = np.zeros((2, 3), int)
    rs.pipeline(count, mutates="table")(table, np.array([[0, 2], [1, 1], [0, 2]]))
    assert table.tolist() == [[0, 0, 2], [0, 1, 0]]


def test_a_flattened_column_keeps_its_values_or_is_refused():
    def work(x):
        y = x + 1
        flat = y[:, 0, y.argmax() % 2].ravel()
        y *= 2
        return flat

    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(work)(X)


@pytest.mark.parametrize("through_the_view", [False, True])
def test_a_librarys_write_to_what_may_be_shared_is_not_lost(through_the_view):
    def work(x):
        y = x + 1
        pair = [np.real_if_close(y), y]
        np.asarray(pair.pop(through_the_view - 1))[0] = -1
        return pair[0] * 1

    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(work)(X.ravel())


@pytest.mark.parametrize(
    "write",
    [
        lambda y: np.fill_diagonal(y[:, :3], y[::-1, 0]),
        lambda y: np.place(y, np.arange(12).reshape(3, 4) > 0, y),
        lambda y: np.place(arr=y, mask=y > 5, vals=[1, 2]),
        lambda y: np.copyto(dst=y, src=y[1]),
    ],
)
def test_numpys_own_writes_take_overlaps_and_keywords(write):
    check(lambda x: (write(y := x + 0), y)[1], np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize("made", [lambda x: x + 1, opaque, lambda x: (x + 1)[x[1].argmin()]])
def test_nan_to_num_works_in_place(made):
    def work(x):
        returned = np.nan_to_num(y := made(x), copy=False, nan=-1)
        returned += 1
        return y

    check(work, np.array([[1, np.nan, 2], [3, 4, 5]]))


@pytest.mark.parametrize(
    "cast",
    [lambda y: y.astype(float, copy=False), lambda y: y.conj()],
)
def test_what_copies_only_some_dtypes_may_share_an_unknown_one(cast):
    def work(x, returns_both):
        z = cast(y := opaque(x))
        z += 1
        return (y, z) if returns_both else z

    check(lambda x: work(x, False), X)
    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(work)(X, True)


@pytest.mark.parametrize("made", [opaque, np.unique, lambda x: np.diff(x[x > 1])])
def test_parts_of_a_result_that_is_not_known_yet_can_be_changed(made):
    def work(x):
        y, z = made(x), made(x + 1)
        y[0] += 1
        y[1:] *= 2
        np.array_split(z, 2)[1][...] = 0
        return y, z

    for _ in range(12):  # Python rewrites the code of a function that it has often run.
        check(work, X)


@pytest.mark.parametrize(
    ("work", "is_refused"),
    [
        (lambda x: (y := np.squeeze(x[x[:, 0, 0] == x[0, 0, 0], 0]), y[0]), False),
        (lambda x: (y := opaque(opaque(x[0, 0]).sum() * x[0])[0], np.atleast_2d(y)), True),
        (lambda x: (y := np.where(x[x > 1].sum() > 0, 1.0, 0), np.squeeze(y)), False),
    ],
)
def test_a_guessed_rank_does_not_decide_what_is_a_view(work, is_refused):
    def function(x):
        y, z = work(x)
        y += 1
        return y, z

    if is_refused:
        with pytest.raises(rs.TraceError, match="may share its memory"):
            rs.pipeline(function)(X)
    else:
        check(function, X)


@pytest.mark.parametrize(
    "made",
    [
        opaque,
        lambda x: opaque(x).sum(),
        lambda x: np.unique(x).max(),
        lambda x: np.round(rs.kernel(np.sum, where="cpu")(x), 2),
        rs.kernel(lambda x: float(x.sum()), where="cpu"),
    ],
)
def test_augmented_assignment_changes_an_array_and_replaces_a_scalar_of_unknown_rank(made, chunked):
    def work(x):
        history, value = [], made(x)
        for _ in range(3):
            history.append(value)
            value *= 0.5
        history[1] += 1
        return x + history[2], value, history

    def alone(x):
        value = made(x)
        value += 1
        value *= 2
        return value

    assert_close(rs.pipeline(work, **chunked)(X), work(X))
    run = rs.pipeline(alone, **chunked).run(X)
    assert_close(run.result, alone(X))
    assert not run.breaks


@pytest.mark.parametrize(
    "convert", [rnp.asarray, rnp.array, np.copy, lambda y: rnp.asarray(y, float)]
)
@pytest.mark.parametrize(
    "body", [lambda x: [float(x.min()), 2.0], lambda x: (x + 1, x * 2), np.sum, lambda x: x + 1]
)
def test_whatever_a_kernel_returns_is_converted_to_an_array(body, convert):
    def work(x):
        array = alias = convert(y := kernel(x))
        array += 1
        return y, alias * 2

    kernel = rs.kernel(body, where="cpu")
    check(work, X)


def test_a_kernels_python_number_is_not_transposed():
    with pytest.raises(TypeError, match="no axes to reorder"):
        rs.pipeline(lambda x: np.transpose(rs.kernel(lambda x: 3.0, where="cpu")(x)))(X)


def test_a_write_that_may_reach_a_mutated_argument_is_refused():
    def work(x):
        np.real_if_close(x)[0] = -1

    with pytest.raises(rs.TraceError, match="x may share its memory"):
        rs.pipeline(work, mutates="x")(X.copy())


@pytest.mark.parametrize("write", ["a list", "at", "copyto"])
def test_numpys_own_writes_need_no_known_order(write):
    def work(x):
        v = x + 1
        v[1] = x[x > 0].mean()
        WRITES[write](w := v.max(-1))
        return w

    check(work, np.asfortranarray(X))


#: NumPy still lets these be written to, with a warning.
CALLS = [call for call in STREAMING + WHOLE if "broadcast_arrays" not in call]


@pytest.mark.parametrize("writes_to_the_result", [False, True])
@pytest.mark.parametrize("source", CALLS)
def test_each_result_is_a_view_or_a_copy_as_in_numpy_or_is_refused(source, writes_to_the_result):
    call, given = program(source, np)

    def work(*arrays):
        result = call(*(copies := [x.copy() for x in arrays]))
        for x in leaves(result if writes_to_the_result else copies):
            if isinstance(x, np.ndarray) and x.flags.writeable:
                x[...] = 1
        return copies if writes_to_the_result else result

    try:
        found = rs.pipeline(work)(*given)
    except rs.TraceError as error:
        assert "may share its memory" in str(error)
    else:
        assert_close(found, work(*given), 1e-3)


SWAPPED = np.arange(1, 7, dtype=np.dtype("u2").newbyteorder())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.view("u1"),
        lambda x: x[1:].copy().view(">i2"),
        lambda x: x.byteswap().view("<u2"),
        lambda x: x.tobytes(),
        lambda x: np.asarray(x).byteswap().view(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(np.array(x[::2]), "u1"),
    ],
)
def test_the_bytes_of_a_swapped_argument_are_refused(work):
    with pytest.raises(rs.TraceError, match=r"(?s)x is .*-endian.*x\.astype"):
        rs.pipeline(work)(SWAPPED)
    native = SWAPPED.astype("u2")
    assert np.array_equal(rs.pipeline(work)(native), work(native))


@pytest.mark.parametrize(
    "work",
    [
        lambda x: np.asarray(x) + x,
        lambda x: x.astype("f4").view("u4"),
        lambda x: np.median(x.view()) + x.astype(x.dtype.newbyteorder("=")),
    ],
)
def test_a_swapped_argument_is_otherwise_as_in_numpy(work):
    check(work, SWAPPED)


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
def test_a_cast_of_a_swapped_argument_may_or_may_not_be_a_copy(dtype):
    def work(x, returns_both):
        y = x.astype(dtype, copy=False)
        y += 1
        return (y, x) if returns_both else y

    assert rs.pipeline(work)(SWAPPED, False).tolist() == (SWAPPED + 1).tolist()
    with pytest.raises(rs.TraceError, match="may share its memory"):
        rs.pipeline(work)(SWAPPED, True)


PARTS = {
    "an argument": lambda x: x,
    "a result": lambda x: x + 1,
    "a result in another order": lambda x: x.T + 1,
    "a copy": lambda x: x[1].copy(),
    "a sum": lambda x: x.sum(0),
    "a product": lambda x: np.dot(x, x.mT),
    "repeats": lambda x: np.repeat(x, 2, 0),
    "a row": lambda x: (x + 1)[0],
    "most": lambda x: (x + 1)[1:],
    "all, as a view": lambda x: (x + 1)[...],
    "a computed row": lambda x: (x + 1)[(x > 0).any().astype(int), 0],
    "a part of an argument": lambda x: x[2],
}


def in_a_sparse_array(y):
    data = y.reshape(-1)
    return scipy.sparse.csr_array((data, np.arange(y.size), [0, y.size]))


def given_views(is_view):
    """Two equal arguments, which own their memory or are small parts of larger arrays."""
    return [np.stack([X] * 5)[1] if is_view else X.copy() for _ in range(2)]


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(
    "taken",
    [
        lambda y: np.require(y, requirements="O"),
        lambda y: np.require(y, None, ["OWNDATA", "W"]),
        lambda y: y if y.flags.owndata else y.copy(),
        lambda y: y if y.flags["OWNDATA"] else y.copy(),
        lambda y: y if y.base is None else y.copy(),
        lambda y: in_a_sparse_array(y).data,
    ],
)
def test_code_that_copies_by_who_owns_the_memory_does_as_in_numpy(taken, part, is_view):
    def function(x):
        y = PARTS[part](x)
        z = taken(y)
        y += 1
        z *= 2
        return y.copy(), z.copy()

    ours, numpys = given_views(is_view)
    assert_close(rs.pipeline(function, mutates=True)(ours), function(numpys))
    assert_close(ours, numpys)


def test_a_view_knows_its_base_without_a_graph_break():
    def function(x):
        y, z = x + 1, x * 2
        z.shape = (-1,)
        facts = y[0].base is y, y[1:].T[0].base is y, y.base is None, z.base is None
        return [*facts, z[1:].base is z, y[0].flags.owndata, x[0].base is x], y[0].base.sum()

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert_close(rs.pipeline(function, strict=True)(X.copy()), function(X.copy()))


def test_the_base_of_a_real_array_gives_no_numbers_that_were_never_fetched():
    with pytest.raises(TypeError):
        rs.pipeline(lambda x: np.asarray((x + 1)[0]).base.sum())(X)


def test_memory_that_is_in_use_cannot_be_resized():
    def function(x):
        y = x + 1
        np.require(y, requirements="O").resize(9999, refcheck=False)

    with pytest.raises(ValueError, match="cannot resize"):
        rs.pipeline(function)(X)


@pytest.mark.parametrize(
    "made",
    [
        lambda x, np: x + 1,
        lambda x, np: (x + 1)[0],
        lambda x, np: np.asarray(numbers(6, 6, dtype=float).copy()),
    ],
)
@pytest.mark.parametrize("work", [scipy.linalg.det, scipy.linalg.lu])
def test_scipy_takes_no_real_array_for_its_own_copy(made, work, monkeypatch):
    """It overwrites what conversion gives it, if that is another object and has no base."""
    monkeypatch.setattr("residency.trace.exports._SPARE_BYTES", 0)

    def function(x, np=rnp):
        y = made(x, np)
        return work(y), y.copy()

    x = numbers(8, 6, 6, dtype=float)
    assert_close(rs.pipeline(function)(x), function(x, np))


@pytest.mark.parametrize("spare", [0, 2**30])
@pytest.mark.parametrize(
    "work",
    [
        lambda y: scipy.linalg.circulant(y[0]),
        lambda y: as_strided(y[3, 2], (4, 5), (-y.strides[0], y.strides[2])),
        lambda y: as_strided(np.asarray(y[3, 2]), (9,), (-y.itemsize,)),
        lambda y: renamed(np.asarray(y[0, 0]), (9,), (8,)),
        lambda y: renamed(np.asarray(d := np.diagonal(y[0])), (2, 2), d.strides * 2),
        lambda y: as_strided(y[:, 0, 0], (3, 2), y[:, 0, 0].strides * 2),
        lambda y: as_strided(np.diagonal(y[0]), (2, 2), np.diagonal(y[0]).strides * 2),
    ],
)
def test_strides_reach_the_same_elements_as_in_numpy(work, spare, monkeypatch):
    monkeypatch.setattr("residency.trace.exports._SPARE_BYTES", spare)

    def function(x):
        strided = work(y := x + 1)
        y *= 2
        return strided.copy()

    check(function, X)


def test_a_write_is_refused_while_a_library_holds_what_numpy_might_have_copied():
    def function(x, keeps):
        y = opaque(x.T)
        kept = [np.asarray(y)]
        kept.append(kept)
        total = kept[0].sum()
        kept = kept if keeps else None
        y += 1
        return y * total

    check(lambda x: function(x, False), X)
    with pytest.raises(rs.TraceError, match="may or may not share"):
        rs.pipeline(lambda x: function(x, True))(X)


def test_an_inner_product_of_vectors_is_a_scalar():
    assert rs.pipeline(lambda v: isinstance(np.inner(v, v), np.floating))(X[0, 0])


def test_a_write_is_refused_while_a_library_holds_what_may_be_a_view():
    def function(x):
        y = (x + 1)[0, 0]
        real = np.asarray(np.real_if_close(y))
        y += 1
        return real.copy()

    with pytest.raises(rs.TraceError, match="may or may not share"):
        rs.pipeline(function)(X)


@pytest.mark.parametrize("is_real", [False, True])
@pytest.mark.parametrize("part", ["y", "y.T", "y[1]", "y[:, 1]"])
@pytest.mark.parametrize(
    "conversion",
    [
        "np.array(a)",
        "np.array(a, order='C')",
        "np.array([a, a])",
        "np.asarray(a)",
        "np.asarray(a, order='C')",
        "np.ascontiguousarray(a)",
    ],
)
def test_a_conversion_has_numpys_order_and_shares_what_it_does(conversion, part, is_real):
    def function(x, np=rnp):
        y = X + 1 if is_real else x + 1
        z = eval(conversion, {"np": np, "a": eval(part, {"y": y})})
        flat = z.reshape(-1)
        flat += 1
        z *= 2
        return y.copy(), z.copy(), flat.copy()

    assert_close(rs.pipeline(function)(X), function(X, np))


GAPPED = {
    "all": lambda y: y,
    "a column": lambda y: y[:, 0, 0],
    "a crop": lambda y: y[0, :, 1:],
    "reversed": lambda y: y[0, 0, ::-1],
    "a plane, transposed": lambda y: y[0].T,
    "a diagonal": lambda y: np.diagonal(y[0]),
    "real parts": lambda y: y.real[0],
    "windows": lambda y: sliding_window_view(y[0, 0], 2),
    "a broadcast": lambda y: np.broadcast_to(y[0, 0], (2, *y[0, 0].shape)),
}


@pytest.mark.parametrize("spare", [0, 2**30])
@pytest.mark.parametrize("crop", [np.s_[...], np.s_[:, :, 1:], np.s_[::-1, :, ::2]])
@pytest.mark.parametrize("library", [np, rnp])
@pytest.mark.parametrize("convert", ["ascontiguousarray", "asfortranarray"])
@pytest.mark.parametrize("part", GAPPED)
def test_what_has_gaps_is_copied_to_be_contiguous(part, convert, library, crop, spare, monkeypatch):
    monkeypatch.setattr("residency.trace.exports._SPARE_BYTES", spare)

    def function(x):
        before = getattr(library, convert)(GAPPED[part](x))
        x *= 2
        return before.copy()

    ours, numpys = ((np.tile(X, (2, 1, 1)) + 1j)[crop] for _ in range(2))
    assert_close(rs.pipeline(function, mutates=True)(ours), function(numpys))


@pytest.mark.parametrize(
    "made", [lambda x: x[x[:, 0, 0] > 0], lambda x: x[[2, 0]], lambda x: x * 2, np.round]
)
@pytest.mark.parametrize("crop", [np.s_[...], np.s_[:, :, 1:]])
def test_usual_results_may_be_written_to_while_a_real_array_is_held(made, crop):
    def function(x):
        real = np.asarray(y := made(x * 1))
        y -= real.min()
        return y, real.copy()

    check(function, X[crop])


def test_an_owner_that_was_dropped_costs_no_more_breaks():
    def function(x):
        total = np.require(y := x + 1, requirements="O").sum()
        for _ in range(5):
            y *= 0.5
        return y + total

    assert len(rs.pipeline(function).run(X).breaks) == 1


@pytest.mark.parametrize("other", [np.s_[...], np.s_[:2]])
def test_comparing_the_bases_of_arguments_is_refused(other):
    whole = X.copy()
    with pytest.raises(rs.TraceError, match="reads the base"):
        rs.pipeline(lambda a, b: a.base is b.base)(whole[2:], whole[other])
    assert rs.pipeline(lambda a, b: a.base is not None)(whole[2:], X)


def test_rows_of_a_result_that_is_not_known_yet_take_no_graph_break():
    kernel = rs.kernel(lambda x: np.array(np.asarray(x) * 2), where="cpu")
    assert_close(rs.pipeline(lambda x: kernel(x)[[2, 0]], strict=True)(X), X[[2, 0]] * 2)
