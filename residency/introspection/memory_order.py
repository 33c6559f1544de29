"""Whether code could tell a real array in C order from the same array in another.

Nothing sees what is done to a real array, so this is read from the code, and errs toward yes.
"""

from __future__ import annotations

import dis
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

#: Among the `words` of code that does such things.
_IN_ORDER, _WITH_AN_ORDER, _WRITES = "order='K' or the like", "order=", "<writes>"
#: These follow the order, or tell it.
_READING = {"flags", "isfortran", "nditer", "strides", _IN_ORDER}
#: These share or copy by the order, which only a write can show.
_SHARING = {"ascontiguousarray", "asfortranarray", "ravel", "require", "reshape", _WITH_AN_ORDER}
_ANY_COUNT = 32
#: Each with the count of its arguments before the order.
_FLATTENING = {"flatten": 0, "ravel": 0, "tobytes": 0, "reshape": _ANY_COUNT}
_CONVERTING = {"array": 2, "asanyarray": 2, "asarray": 2, "astype": 1}
_WRITING_KEYWORDS = ("copy", "dst", "inplace", "out", "overwrite")
_WRITING = {"copyto", "fill", "iadd", "imul", "partition", "place", "put", "setitem", "shuffle"}


class _Call(NamedTuple):
    name: str
    positional: int
    keywords: tuple[str, ...]
    constants: list[object]
    is_numpys: bool
    """Whether it is written as a function, or as one of NumPy's, and so is no method."""
    is_discarded: bool


def use_of_order(words: Set[str], *, is_written: bool = False) -> str:
    """One of the words of some code whose effect depends on the order, if there is any."""
    telling = _READING | _SHARING if is_written or _WRITES in words else _READING
    return min(telling & words, default="")


def order_words(steps: Sequence[dis.Instruction], constants: Sequence[object]) -> set[str]:
    words = {_WRITES} if any(map(_assigns_in_place, steps, steps[1:])) else set()
    for call in _calls(steps, constants):
        letters = {x.upper() for x in call.constants if type(x) is str}
        if call.name in _FLATTENING:
            has_order = call.positional > _FLATTENING[call.name] + call.is_numpys
            is_open = (has_order or "order" in call.keywords) and letters.isdisjoint("CF")
            if is_open or not letters.isdisjoint("AK"):
                words.add(_IN_ORDER)
        elif call.name == "resize" and call.is_discarded:
            words.add(_IN_ORDER)
        elif _converts_to_an_order(call):
            words.add(_WITH_AN_ORDER)
        if _may_write(call):
            words.add(_WRITES)
    return words


def _converts_to_an_order(call: _Call) -> bool:
    if call.name in _CONVERTING:
        return "order" in call.keywords or call.positional > _CONVERTING[call.name]
    # A spline's or a filter's order is a number.
    return "order" in call.keywords and not any(type(x) is int for x in call.constants)


def _may_write(call: _Call) -> bool:
    """A call whose result is discarded is there for its effect."""
    function = vars(np).get(call.name)
    before_out = function.nin if type(function) is np.ufunc else 3 - (function is np.dot)
    return (
        (call.is_discarded and call.name not in ("append", "print"))
        or call.name in _WRITING
        or any(keyword.startswith(_WRITING_KEYWORDS) for keyword in call.keywords)
        or call.positional > before_out
    )


def _assigns_in_place(before: dis.Instruction, step: dis.Instruction) -> bool:
    if step.opname == "STORE_SUBSCR":
        return not (before.opname == "LOAD_CONST" and type(before.argval) is str)
    is_augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    is_part = step.opname == "STORE_ATTR" and step.argval in ("flat", "imag", "real")
    return is_augmented or is_part or step.opname == "STORE_SLICE"


def _calls(steps: Sequence[dis.Instruction], constants: Sequence[object]) -> Iterator[_Call]:
    """One that unpacks its arguments is taken to have any."""
    callees: dict[object, int] = {}
    for at, step in enumerate(steps):
        start = step.positions and step.positions[::2]  # A call starts where its callee does.
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            callees[start] = at
        elif step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
            first = callees.get(start, at)
            loads = (x for x in steps[first:at] if x.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
            last = steps[at - 1 - (steps[at - 1].opname == "PRECALL")]
            keywords: Any = ()
            if last.opname == "KW_NAMES" or step.opname == "CALL_KW":
                keywords = constants[last.arg or 0]
            yield _Call(
                str(steps[first].argval),
                _ANY_COUNT if "_EX" in step.opname else step.argval - len(keywords),
                keywords,
                [x.argval for x in loads],
                steps[first].opname == "LOAD_GLOBAL" or steps[first - 1].argval in ("np", "numpy"),
                steps[at + 1].opname == "POP_TOP",
            )
