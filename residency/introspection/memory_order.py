"""Whether code could tell a real array in C order from the same array in another.

Nothing sees what is done to a real array, so this is read from the code, and errs toward yes.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable, Sequence

#: Among the `words` of code that makes such calls.
_WITH_AN_ORDER, _RESIZE = "order=", "ndarray.resize"
_TAKING_AN_ORDER = {"array", "asanyarray", "asarray", "astype", "flatten", "tobytes"}
#: These share or copy by the order, or follow it, or tell it.
_BY_ORDER = {
    *"ascontiguousarray asfortranarray flags isfortran nditer ravel require reshape".split(),
    *("strides", _WITH_AN_ORDER, _RESIZE),
}


def use_of_order(names: Iterable[str]) -> str:
    """One of these names whose effect depends on the order, if there is any."""
    return min(_BY_ORDER.intersection(names), default="")


def order_words(steps: Sequence[dis.Instruction], constants: Sequence[object]) -> set[str]:
    words, callees = set[str](), dict[object, int]()
    for at, step in enumerate(steps):
        start = step.positions and step.positions[::2]  # A call starts where its callee does.
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL"):
            callees[start] = at
        elif step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") and start in callees:
            name, given = steps[callees[start]].argval, steps[callees[start] : at]
            has_order = "_EX" in step.opname or any(_is_an_order(x, constants) for x in given)
            if name in _TAKING_AN_ORDER and has_order:
                words.add(_WITH_AN_ORDER)
            if name == "resize" and steps[at + 1].opname == "POP_TOP":
                words.add(_RESIZE)
    return words


def _is_an_order(step: dis.Instruction, constants: Sequence[object]) -> bool:
    """Whether it loads an order's letter, a variable by that name, or keywords with that one."""
    if step.opname not in ("LOAD_CONST", "KW_NAMES"):
        return "order" in step.argrepr
    constant = constants[step.arg or 0]
    return "order" in constant if type(constant) is tuple else constant in tuple("ACFKacfk")
