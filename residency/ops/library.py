"""A call of a library's function, which is NumPy's or SciPy's on the CPU and CuPy's on the GPU.

Its rule is written as for `einsum`: a letter for each axis along which the function works on every
slice by itself, and a dot for each that it takes whole. With no rule it is an opaque step.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from residency.codegen.lowering import cast
from residency.core.copies import unaudited
from residency.core.namespaces import cupy_has, device_library, is_cupy, is_on_device
from residency.core.spec import Spec
from residency.core.trees import leaves, map_leaves
from residency.ir.callees import Description
from residency.ir.calls import Arguments, Body, Check, Returns, new_memory
from residency.ir.nodes import Cuts, IndexMap, Inline, Scratch, SplitRule, Value
from residency.ir.samples import Samples, as_tuple
from residency.ir.splits import Axis
from residency.ops.creation import symbolic
from residency.ops.inference import Inferred, infer
from residency.ops.primitive import Primitive, UnsupportedError, binder, described, is_symbolic

LETTERS = "abcdefghijklmnopqrstuvwxyzαβγδεζηθικλμνξοπρστυφχψω"  # noqa: RUF001
_LARGEST_TABLE = 2**16

#: The functions whose counterparts in CuPy have failed their trial.
_differing: set[str] = set()


@dataclass(frozen=True)
class Cut:
    """An operand with the labels of its axes."""

    array: Any
    dims: str


@dataclass(frozen=True)
class LibraryCall(Primitive):
    name: str
    function: Callable[..., Any]
    dims: tuple[str, ...] | None = None
    """For each array, or "" for one that is a table. An axis with a capital letter is not cut."""
    out: tuple[str | int, ...] | None = None
    """The result's axes, as labels or lengths. A label that it lacks is summed over."""
    dtype: np.dtype[Any] | None = None
    """That of `out`. Without the two, calls on small arrays tell."""
    halos: tuple[tuple[int, int, IndexMap], ...] = ()
    """More cuts: an axis of the first operand with labels, its place in the result, and its map."""
    check: Check | None = None
    """For a result that was cut in one of those ways."""
    by_position: bool = False
    """Whether the function takes `start`: where its chunk begins, in the one cut with a halo."""
    scratch: Scratch | None = None
    """Without it, samples tell."""
    on_gpu: Callable[..., Any] | None = None
    why_cpu: str = ""
    shortest: int | None = 16
    """How short a trial may make the axes that are not cut. None leaves them as they are."""
    is_view: bool = False
    """Such a call takes its one array alone."""
    is_writable: bool = True
    passes: int = 0
    is_step: bool = True
    """False for what is part of an expression, as an index is."""
    inline: Inline | None = None
    traceable: Callable[..., Any] | None = None
    takes_any_arguments = True

    def label(self, args: Sequence[Any]) -> str:
        return self.name

    @property
    def pattern(self) -> str:  # type: ignore[override]
        return self.name

    @property
    def checks_values(self) -> bool:  # type: ignore[override]
        is_linalg = "linalg" in str(getattr(self.function, "__module__", ""))
        return not self.is_view and (self.dims is None or is_linalg or not self.is_step)

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.dims is None:  # It may tell a scalar from an array with no axes.
            args, kwargs = map_leaves(_as_scalar, (args, kwargs))
        return self.function(*args, **kwargs)

    def describe(self, arguments: Arguments, samples: Samples) -> Description:
        values, given = arguments.values, self.dims or [""] * len(arguments.values)
        dims = [own or "." * value.spec.ndim for own, value in zip(given, values, strict=True)]
        lengths = self._lengths(dims, values)
        found: Inferred | None
        if self.out is not None:
            shape = [lengths[x] if isinstance(x, str) else x for x in self.out]
            places = {x: (at,) for at, x in enumerate(self.out) if isinstance(x, str)}
            found = Inferred(Spec(shape, np.dtype(self.dtype)), places)
        else:
            tables = [
                None if own else samples.arrays.get(v.id)
                for own, v in zip(given, values, strict=True)
            ]
            operands = [
                x
                if type(x) is np.ndarray and x.size <= _LARGEST_TABLE and self.dims
                else value.spec
                for x, value in zip(tables, values, strict=True)
            ]
            call = functools.partial(arguments.call, self.evaluate)
            found = infer(call, operands, dims, lengths, self.shortest, is_guess=self.dims is None)
        if found is None:
            return replace(self.unplanned(arguments), may_alias=True)
        rules = self._rules(values, dims, lengths, found)
        on_gpu: Callable[..., Any] = functools.partial(
            _on_device, self.on_gpu or self.function, found.returns
        )
        if self.dims is None and found.trial is not None:
            on_gpu = _Compared(repr(self.function), arguments, on_gpu, found.trial)
        merge = operator.add if any(rule.combine == "merge" for rule in rules) else None
        body = Body(arguments, self.evaluate, on_gpu, merge=merge, traceable=self.traceable)
        if self.check is not None:
            body = replace(body, on_chunk=functools.partial(_checked, body, self.check))
        if self.by_position:
            rules = [replace(rule, by_position=bool(rule.index_map.halo)) for rule in rules]
            body = replace(body, on_chunk=functools.partial(_at_position, body))
        traits: dict[str, Any] = {
            "guessed": self.dims is None,
            "unproven": True,
            "passes": self.passes,
        }
        traits |= {"is_step": self.is_step and not self.is_view, "inline": self.inline}
        description = described(
            found.returns, rules, body, self.scratch or Scratch(), self._why_cpu(values), **traits
        )
        return replace(
            description,
            measured=None if self.scratch else new_memory(),
            may_alias=found.may_alias,
            gives_an_array=found.gives_an_array,
            keeps_order=found.keeps_order,
        )

    def _why_cpu(self, values: Sequence[Value]) -> str:
        module, name = (str(getattr(self.function, x, "")) for x in ("__module__", "__name__"))
        is_librarys = module.startswith(("numpy", "scipy")) and not self.on_gpu
        is_lacking = is_librarys and not cupy_has(module, name, sum(x.spec.nbytes for x in values))
        return f"CuPy has no {name}" if is_lacking else self.why_cpu

    def _lengths(self, dims: Sequence[str], values: Sequence[Value]) -> dict[str, int]:
        lengths: dict[str, int] = {}
        for own, value in zip(dims, values, strict=True):
            for label, n in zip(own, value.spec.shape, strict=True):
                if label != "." and lengths.setdefault(label, n) == 1:
                    lengths[label] = n
                elif label != "." and n not in (1, lengths[label]):
                    specs = " and ".join(str(value.spec) for value in values)
                    raise ValueError(f"The operands of {self.name} do not line up: {specs}.")
        return lengths

    def _rules(
        self, values: Sequence[Value], dims: Sequence[str], lengths: dict[str, int], found: Inferred
    ) -> list[SplitRule]:
        specs, rules = as_tuple(found.returns), list[SplitRule]()
        for label, n in lengths.items():
            if n < 2 or label.isupper() or any(own.count(label) > 1 for own in dims):
                continue
            axes = (own.find(label) for own in dims)
            inputs = tuple(
                a if a >= 0 and v.spec.shape[a] > 1 else None
                for a, v in zip(axes, values, strict=True)
            )
            if label in found.places:
                rules.append(SplitRule(n, inputs, found.places[label], n))
            elif self.out is not None:
                rules.append(SplitRule(n, inputs, (None,), n, combine="merge"))
        for axis, place, index_map in self.halos:
            first = next(at for at, own in enumerate(self.dims or ()) if own)
            inputs = tuple(axis if at == first else None for at in range(len(values)))
            cut = Axis(axis, 0, values[first].spec.shape[axis], inputs, (place, place), index_map)
            rules += cut.rule([place % specs[0].ndim], specs[0].shape[place])
        if not all(x.size for x in (*specs, *(value.spec for value in values))):
            return []
        return sorted(rules, key=lambda rule: (rule.combine == "merge", rule.outputs[0] or 0))


def _checked(body: Body, check: Check, cuts: Cuts) -> Body:
    return replace(body, check=check) if any(rule.index_map.halo for rule, _ in cuts) else body


def _at_position(body: Body, cuts: Cuts) -> Body:
    start = sum(side.start for rule, side in cuts if rule.index_map.halo)
    cpu, gpu = (functools.partial(each, start=start) for each in (body.cpu, body.gpu))
    return replace(body, cpu=cpu, gpu=gpu)


def library_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], **fields: Any
) -> Any:
    """Record a call. It has a rule if any argument is a `Cut`."""
    dims: list[str] = []
    has_rule = any(type(leaf) is Cut for leaf in leaves((args, kwargs)))

    def bare(leaf: Any) -> Any:
        if type(leaf) is Cut:
            dims.append(leaf.dims)
            return symbolic(leaf.array)
        leaf = _as_scalar(leaf)
        dims.extend(
            [""] * (is_symbolic(leaf) or isinstance(leaf, np.ndarray) or is_on_device(leaf))
        )
        return leaf

    # A library may not destroy its input here, and it need not be told that it may.
    kwargs = {key: x for key, x in kwargs.items() if not key.startswith("overwrite")}
    args, kwargs = map_leaves(bare, (tuple(args), kwargs))
    name = getattr(function, "__name__", "")
    if not has_rule and repr(function) in _differing:
        fields["why_cpu"] = f"CuPy's {name} gave another result on a trial"
    fields.setdefault("name", name)
    primitive = LibraryCall(function=function, dims=tuple(dims) if has_rule else None, **fields)
    return binder(*leaves((args, kwargs))).bind(primitive, args, kwargs)


def _as_scalar(x: Any) -> Any:
    return x[()] if type(x) is np.ndarray and not x.ndim else x


def labels(rank: int, whole: Collection[int] = ()) -> str:
    return "".join("." if axis in whole else LETTERS[axis] for axis in range(rank))


def along(
    function: Callable[..., Any], data: str = "", axis: str = "axis", **fields: Any
) -> Callable[..., Any]:
    """The rule for a function that works along the axes in one parameter, and no others.

    `data` names the parameter with the array, if that is not the first.
    """
    signature = inspect.signature(function)
    data = data or next(iter(signature.parameters))

    def rule(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given, x = bound.arguments, symbolic(bound.arguments[data])
        for name, each in given.items():
            # Any other array must be a table that all slices share.
            arrays = (
                leaf for leaf in leaves(each) if is_symbolic(leaf) or type(leaf) is np.ndarray
            )
            if name not in (data, "sos") and any(leaf.ndim != 1 for leaf in arrays):
                raise UnsupportedError
        axes = given.get(axis, signature.parameters[axis].default)
        whole = range(x.ndim) if axes is None or not x.ndim else normalize_axis_tuple(axes, x.ndim)
        given[data] = Cut(x, labels(x.ndim, whole))
        return library_call(function, bound.args, bound.kwargs, **fields)

    return rule


@dataclass
class _Compared:
    """A function of CuPy's that no rule vouches for. Its first call is on a trial's arrays.

    If it raises, the call runs again on the CPU.
    """

    name: str
    arguments: Arguments
    function: Callable[..., Any]
    trial: Callable[[], tuple[Any, list[Any]]]
    has_passed: bool = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self.has_passed:
            expected, arrays = self.trial()
            _differing.add(self.name)
            with unaudited():
                library = device_library.get()()
                found = self.arguments.call(
                    self.function, given := list(map(library.array, arrays))
                )
                # The operands too, in case it writes to them.
                pairs = zip(leaves((found, given)), leaves((expected, arrays)), strict=True)
                for ours, theirs in pairs:
                    np.testing.assert_allclose(ours.get(), theirs, 1e-4, 1e-5, strict=True)
            _differing.discard(self.name)
            self.has_passed = True
        with unaudited():
            for x in filter(is_on_device, leaves((args, kwargs))):
                if x.dtype.kind in "fc" and not np.isfinite(x).all().get():
                    raise FloatingPointError("The trial does not vouch for a NaN or an infinity.")
        return self.function(*args, **kwargs)


def _on_device(function: Callable[..., Any], returns: Returns, /, *args: Any, **kwargs: Any) -> Any:
    """With NumPy's dtypes, and its error for a matrix that is singular."""
    checking: Any = contextlib.nullcontext()
    if any(map(is_cupy, leaves((args, kwargs)))):
        checking = importlib.import_module("cupyx").errstate(linalg="raise")
    with checking:
        result = function(*args, **kwargs)
    pairs = zip(leaves(result), as_tuple(returns), strict=True)
    arrays = [
        cast(x, spec.dtype) if np.can_cast(x.dtype, spec.dtype, "same_kind") else x
        for x, spec in pairs
    ]
    return getattr(returns, "_make", tuple)(arrays) if isinstance(returns, tuple) else arrays[0]
