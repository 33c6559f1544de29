"""Whether code could tell a real array in C order from the same array in another.

Nothing sees what is done to a real array, so this is read from the code, and errs toward yes.
"""

from __future__ import annotations

import dis
import itertools
from collections.abc import Iterator, Sequence, Set

import numpy as np

#: Marks among the `words` of code.
_READS, _SHARES, _WRITES = "<reads in memory order>", "<shares by memory order>", "<writes>"
_NAMING = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_FLATTENING = {"flatten", "ravel", "reshape", "tobytes"}
_SHARING = set(
    "ascontiguousarray asfortranarray flags isfortran ravel require reshape strides".split()
)
_TAKING_AN_ORDER = {"array", "asanyarray", "asarray", "astype"}
_WRITING = set(
    "at copyto fill fill_diagonal place put put_along_axis putmask setfield shuffle".split()
)
#: Methods that work in place, and have the name of a function that does not.
_IN_PLACE = {"partition", "resize", "sort"}


def dependence_on_order(words: Set[str]) -> str:
    """What code with these words does that depends on the order, if anything."""
    if _READS in words:
        return 'takes elements in that order, as ravel("K") does'
    if {_SHARES, _WRITES} <= words:
        return "writes in place, perhaps to what that order makes a view or a copy, as in reshape"
    return ""


def order_marks(steps: Sequence[dis.Instruction], keywords: Set[str]) -> set[str]:
    names = {step.argval for step in steps if step.opname in _NAMING}
    marks = {_READS} if "nditer" in names else set()
    if names & _SHARING or "order" in keywords:
        marks.add(_SHARES)
    if names & _WRITING or keywords & {"out", "output"} or _assigns_in_place(steps):
        marks.add(_WRITES)
    for name, count, last, is_discarded in _calls(steps):
        if (name in _FLATTENING and last in ("K", "A")) or (name == "resize" and is_discarded):
            marks.add(_READS)
        if name in _TAKING_AN_ORDER and count > 1 and last in ("C", "F"):
            marks.add(_SHARES)
        has_out = type(ufunc := vars(np).get(name)) is np.ufunc and count > ufunc.nin
        if has_out or (name in _IN_PLACE and is_discarded):
            marks.add(_WRITES)
    return marks


def _assigns_in_place(steps: Sequence[dis.Instruction]) -> bool:
    return any(
        (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        or (step.opname in ("STORE_SUBSCR", "STORE_SLICE") and not _text(before))
        for before, step in itertools.pairwise(steps)
    )


def _calls(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, int, str, bool]]:
    """Of each: its name, its count of arguments, the last as text, and whether it is discarded."""
    names: dict[object, str] = {}
    last = ""
    for step, following in itertools.pairwise(steps):
        start = step.positions and step.positions[::2]  # A call starts where its callee does.
        if step.opname in _NAMING:
            names[start] = step.argval
        if step.opname in ("CALL", "CALL_KW"):
            yield names.get(start, ""), step.argval, last, following.opname == "POP_TOP"
        if step.opname not in ("KW_NAMES", "PRECALL") and following.opname != "CALL_KW":
            last = _text(step).upper()


def _text(step: dis.Instruction) -> str:
    return step.argval if step.opname == "LOAD_CONST" and type(step.argval) is str else ""
