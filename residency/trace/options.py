"""A kernel's options, checked when it is declared. Functions among them are checked per call."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NoReturn, TypedDict

import numpy as np

from residency.core.costs import Side
from residency.core.errors import OptionError, choices
from residency.core.spec import Spec
from residency.ir.calls import Returns
from residency.ir.nodes import IndexMap
from residency.ir.splits import Axis, Split, SplitOption, is_whole_number

Pair = tuple[int, int]
ByAxis = dict[int | None, Pair]
"""A setting for each axis. The key None stands for all of them."""


class KernelOptions(TypedDict, total=False):
    split: SplitOption
    whole: str | Sequence[str] | None
    along: Mapping[str, int | Sequence[int | None]] | None
    halo: int | Mapping[int, int | Pair] | Callable[..., Any] | None
    trim: bool
    periodic: bool | int | Sequence[int] | Callable[..., Any] | None
    stride: int | Pair | Mapping[int, int | Pair] | Callable[..., Any] | None
    reduce: Callable[[Any, Any], Any] | None
    carry: str | None
    where: Side | None
    mutates: str | Sequence[str] | None
    pure: bool
    tolerance: float | None
    returns: Returns | Callable[..., Returns] | None


class Checked:
    """The options of one kernel, in one form each."""

    def __init__(self, fn: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.name = function_name(fn)
        self.signature = signature_of(fn)
        self._given = given = {key: value for key, value in options.items() if value is not None}
        self.split = Split.parse(self.name, given.get("split"))
        self.whole = self._parameters("whole", given.get("whole", ()))
        self.mutates = self._parameters("mutates", given.get("mutates", ()))
        self.carry = self._parameters("carry", [given["carry"]])[0] if "carry" in given else None
        self.along = self._along(given.get("along", {}))
        self.trim, self.pure = self._flag("trim"), self._flag("pure")
        self.reduce = given.get("reduce")
        self.tolerance = self._tolerance(given.get("tolerance", 0.0))
        self.where: Side | None = given.get("where")
        if self.where not in (None, "cpu", "gpu"):
            self._refuse(f"has where={self.where!r}", choices(self.where, ["cpu", "gpu"]))
        if self.reduce is not None and not callable(self.reduce):
            self._refuse(f"has reduce={self.reduce!r}", "Give a function of two, such as np.add.")
        self._readers: dict[str, Callable[[Any], Any]] = {
            "halo": self._halo,
            "stride": self._stride,
            "periodic": self._periodic,
            "returns": self._returns,
        }
        self._reads = {o: self._read_by(o) for o in self._readers if callable(given.get(o))}
        self._fixed = {
            option: read(given[option])
            for option, read in self._readers.items()
            if option in given and option not in self._reads
        }
        self._refuse_contradictions()

    def has(self, option: str) -> bool:
        return option in self._given

    def varies(self, option: str) -> bool:
        return option in self._reads

    def value(self, option: str, parameters: Callable[[], Mapping[str, Any]]) -> Any:
        """An option's value for one call, or None. `parameters` gives arrays as `Spec`s."""
        if option not in self._reads:
            return self._fixed.get(option)
        known = parameters()
        named = {name: known[name] for name in self._reads[option] if name in known}
        return self._readers[option](self._given[option](**named))

    def with_index_maps(
        self, axes: list[Axis], parameters: Callable[[], Mapping[str, Any]]
    ) -> list[Axis]:
        """`axes`, each with its halo and stride."""
        if not (self.has("halo") or self.has("stride")):
            return axes
        halos, strides, wraps = (self.value(o, parameters) for o in ("halo", "stride", "periodic"))
        for number in () if isinstance(wraps, bool) or not axes else wraps or ():
            if not -axes[0].rank <= number < axes[0].rank:
                fault = f"is periodic along axis {number}, and its arguments have {axes[0].rank}"
                self._refuse(fault, "Axes count from 0. Give one that exists, or True.")
        reaching = []
        for axis in axes:
            before, after = (0, 0) if halos is None else self._on(axis, "halo", halos)
            take, give = (1, 1) if strides is None else self._on(axis, "stride", strides)
            index_map = IndexMap(before, after, take, give)
            if index_map.halo:
                periodic = wraps is True or not set(wraps or ()).isdisjoint(_names_of(axis))
                index_map = replace(index_map, periodic=periodic, trim=self.trim)
            reaching.append(replace(axis, index_map=index_map))
        return reaching

    def _on(self, axis: Axis, option: str, settings: ByAxis) -> Pair:
        found = {settings[key] for key in (*_names_of(axis), None) if key in settings}
        if len(found) != 1:
            self._refuse_axis(option, axis.number)
        return found.pop()

    def _refuse_axis(self, option: str, axis: int) -> NoReturn:
        self._refuse(
            f"may be cut along axis {axis}, and its {option} does not name that axis once",
            f"A dict names every axis that may be cut. Add {axis}: {int(option == 'stride')} if "
            f"the kernel needs no {option} there, or leave the axis out of split.",
        )

    def _refuse_contradictions(self) -> None:
        halos = self._fixed.get("halo", {})
        has_halo = self.varies("halo") or any(map(sum, halos.values()))
        wraps = self.varies("periodic") or self._fixed.get("periodic")
        for option in ("halo", "stride", "reduce", "carry", "along", "tolerance"):
            if self.has(option) and not self.split.axes:
                self._refuse(f"has {option} but no split", "Add split, to say what may be cut.")
        if self.carry and (self.split.axes == "any" or len(self.split.axes) > 1):
            self._refuse("has carry, and may be cut along several axes", "Give split just one.")
        for option in filter(self.has, ("halo", "stride", "reduce") if self.carry else ()):
            fix = f"Keep what it needs in the state, or leave the {option} to another kernel."
            self._refuse(f"has both carry and {option}", fix)
        if has_halo and self.reduce is not None and self.trim:
            self._refuse(
                "has both halo and reduce, so each halo would be counted twice",
                "Split it into a kernel with halo and one with reduce. If the kernel drops its own "
                "halo before it reduces, add trim=False.",
            )
        if wraps and not self.has("halo"):
            self._refuse("has periodic but no halo", "Add halo, or remove periodic.")
        if wraps and not self.trim:
            self._refuse(
                "has periodic and trim=False", "A kernel that wraps drops nothing. Remove one."
            )
        if not self.trim and not any(map(self.has, ("halo", "reduce", "returns"))):
            self._refuse("has trim=False but no halo", "Add the halo that it drops.")
        for name in set(self.whole) & set(self.along):
            self._refuse(f"names {name!r} in both whole and along", "Keep it in one.")
        for option in ("halo", "stride"):
            named = self._fixed.get(option, {None: None})
            for axis, _ in () if self.split.axes == "any" or None in named else self.split.axes:
                # A negative axis and a positive one may be the same. Only a call can tell.
                if axis not in named and all((key < 0) == (axis < 0) for key in named):
                    self._refuse_axis(option, axis)

    def _halo(self, given: Any) -> ByAxis:
        if isinstance(given, tuple | list):
            self._refuse(
                f"has halo={given!r}, which could mean one number for each axis, or for each side",
                "Give a dict: {0: 4, 1: 2} for axes, or {0: (4, 2)} for before and after.",
            )
        fix = "Give a whole number from 0, or a dict from axis to one, or to (before, after)."
        return self._by_axis("halo", given, lambda n: (n, n), 0, fix)

    def _stride(self, given: Any) -> ByAxis:
        fix = "Give a whole number from 1, or (inputs, outputs), or a dict from axis to either."
        return self._by_axis("stride", given, lambda n: (n, 1), 1, fix)

    def _by_axis(
        self, option: str, given: Any, paired: Callable[[Any], Any], least: int, fix: str
    ) -> ByAxis:
        settings: ByAxis = {}
        for axis, setting in given.items() if isinstance(given, Mapping) else [(None, given)]:
            pair = setting if isinstance(setting, tuple | list) else paired(setting)
            valid = len(pair) == 2 and all(is_whole_number(n) and n >= least for n in pair)
            if not valid or (isinstance(given, Mapping) and not is_whole_number(axis)):
                self._refuse(f"has {option}={given!r}", fix)
            settings[axis] = (int(pair[0]), int(pair[1]))
        return settings

    def _periodic(self, given: Any) -> bool | tuple[int, ...]:
        if isinstance(given, bool | np.bool_):
            return bool(given)
        axes = given if isinstance(given, tuple | list | set | range) else [given]
        if not all(map(is_whole_number, axes)):
            self._refuse(f"has periodic={given!r}", "Give True, an axis, or a tuple of axes.")
        return tuple(axes)

    def _returns(self, given: Any) -> Returns:
        if isinstance(given, Spec):
            return given
        if isinstance(given, tuple | list) and {type(spec) for spec in given} == {Spec}:
            return given if isinstance(given, tuple) else tuple(given)
        raise OptionError(
            f"{self.name}'s returns is {given!r}.\n"
            "Give an rs.Spec(shape, dtype), a tuple of them, or a function that gives either."
        )

    def _along(self, given: Any) -> dict[str, tuple[int | None, ...]]:
        fix = 'Give a dict from parameter to axes, as in {"labels": 0, "darks": (None, 1, 2)}.'
        if not isinstance(given, Mapping):
            self._refuse(f"has along={given!r}", fix)
        along = {}
        for name in self._parameters("along", list(given)):
            axes = given[name] if isinstance(given[name], tuple | list) else [given[name]]
            named = [axis for axis in axes if axis is not None]
            if not all(map(is_whole_number, named)) or len(set(named)) < len(named):
                self._refuse(f"has along={given!r}", f"{fix} Name an axis once.")
            along[name] = tuple(axes)
        return along

    def _tolerance(self, given: Any) -> float:
        if isinstance(given, bool) or not (
            isinstance(given, Real) and 0 <= float(given) < math.inf
        ):
            fix = "Give a share of the values' spread, from 0, such as 1e-3."
            self._refuse(f"has tolerance={given!r}", fix)
        return float(given)

    def _flag(self, option: str) -> bool:
        given = self._given.get(option, True)
        if not isinstance(given, bool | np.bool_):
            self._refuse(f"has {option}={given!r}", "Give True or False.")
        return bool(given)

    def _read_by(self, option: str) -> list[str]:
        """The kernel's parameters that an option's function names. Its others need defaults."""
        if any(each.kind is each.VAR_KEYWORD for each in self.signature.parameters.values()):
            return list(signature_of(self._given[option]).parameters)
        names = [
            name
            for name, parameter in signature_of(self._given[option]).parameters.items()
            if name in self.signature.parameters or parameter.default is parameter.empty
        ]
        return self._parameters(option, names)

    def _parameters(self, option: str, given: Any) -> list[str]:
        names = list(given) if isinstance(given, tuple | list | set | frozenset) else [given]
        for name in names:
            if not isinstance(name, str) or name not in self.signature.parameters:
                raise OptionError(
                    f"{self.name}'s {option} names {name!r}, which is not one of its parameters.\n"
                    f"{choices(name, self.signature.parameters)}"
                )
        return names

    def _refuse(self, fault: str, fix: str) -> NoReturn:
        raise OptionError(f"{self.name} {fault}.\n{fix}")


def _names_of(axis: Axis) -> tuple[int, int]:
    return axis.number, axis.number - axis.rank


def function_name(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    """A function's signature; one that takes anything, for built-ins that publish none."""
    try:
        if sys.version_info >= (3, 14):  # An annotation may name what only a type checker imports.
            import annotationlib

            return inspect.signature(fn, annotation_format=annotationlib.Format.FORWARDREF)
        return inspect.signature(fn)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)
