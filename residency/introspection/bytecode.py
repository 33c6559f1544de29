"""What a function's code names, assigns and imports, with that of the functions inside it."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import re
import types
from typing import NamedTuple

from residency.introspection.memory_order import order_words

ADDING = {"append", "appendleft", "add", "extend", "put", "write"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF", "STORE_SUBSCR", "STORE_SLICE")
_TWO_COPIES = bytes([dis.opmap["COPY"]] * 2)

Use = tuple[str, ...]
"""How code uses a name: in any way, only to add to it, beside `is`, by one attribute or key."""
ANY: Use = ()
ADDS: Use = ("adds",)
IDENTITY: Use = ("identity",)
#: As in `rng = np.random`, after which any of that module's functions may be called.
RANDOM_MODULE: Use = ("attribute", "random", "itself")
#: Among the `words` of code that has a loop with no iterator.
WHILE = "while"
#: Among those of code that compares identities, other than with None.
IS = "<is>"


class Code(NamedTuple):
    globals: frozenset[tuple[str, Use]]
    cells: frozenset[tuple[str, Use]]
    attributes: frozenset[tuple[str, Use]]
    words: frozenset[str]
    """The names in its strings, which `format` and `attrgetter` may look up."""
    assigned: frozenset[str]
    """Has "" if it assigns to an item."""
    rebound: frozenset[str]
    """The cells that it assigns."""
    imports: frozenset[str]
    effects: frozenset[str]
    """Has "assigns" if it stores in a global, an attribute or an item, with "names" too
    for the first two, and "other" for the rest."""


@functools.lru_cache(maxsize=1024)
def is_in_try(code: types.CodeType, offset: int) -> bool:
    """Whether an except clause may catch what an instruction raises."""
    steps, entries = list(dis.get_instructions(code)), dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        names = [step.opname for step in steps if step.offset >= entry.target]
        clause = itertools.takewhile(lambda name: name != "RERAISE", names)
        if names[1] == "POP_TOP" or (
            names[1] != "WITH_EXCEPT_START" and "CHECK_EXC_MATCH" in clause
        ):
            return True
        offset = (
            entry.target
        )  # It is a with or a finally, whose own code lies in the next block out.
    return False


@functools.lru_cache(maxsize=1024)
def read_code(code: types.CodeType) -> Code:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]

    def uses(*opnames: str) -> set[tuple[str, Use]]:
        loads = (at for at, step in enumerate(steps) if step.opname in opnames)
        return {(steps[at].argval, _use_in(steps, at)) for at in loads}

    strings = [each for each in code.co_consts if isinstance(each, str)]
    spelled = (
        each if " " not in each else " ".join(re.findall(r"\{.*?\}", each)) for each in strings
    )
    stores = [step for step in steps if step.opname in _STORES]
    pairs = itertools.pairwise(steps)
    keys = (
        a.argval for a, b in pairs if type(a.argval) is str and b.opname in ("STORE_SUBSCR", "COPY")
    )
    # A format string can look up attributes that the code does not name.
    has_effects = any(
        step.opname.startswith(("DELETE_", "IMPORT_"))
        or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        or (step.opname in _ATTRIBUTES and step.argval.startswith(("__", "format")))
        # An except clause could take a stand-in's refusal for an error of its own.
        or (step.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START")
        for step, following in itertools.pairwise(steps)
    )
    assigns = any(step.opname != "STORE_DEREF" for step in stores)
    assigns_names = any(step.opname in ("STORE_GLOBAL", "STORE_ATTR") for step in stores)
    turns = {step.offset for step in steps if step.opname == "FOR_ITER"}
    has_while = any(
        "JUMP_BACKWARD" in step.opname and not turns & {step.argval, step.argval + 2}
        for step in steps
    )
    has_is = any(
        b.opname == "IS_OP" and "CONST" not in a.opname for a, b in itertools.pairwise(steps)
    )
    marks = [WHILE] * has_while + [IS] * has_is + [*order_words(steps, code.co_consts)]
    own = Code(
        frozenset(uses("LOAD_GLOBAL")),
        frozenset(uses("LOAD_DEREF")),
        frozenset(uses(*_ATTRIBUTES, "IMPORT_FROM")),
        frozenset(re.findall(r"\w+", " ".join(spelled)) + marks),
        frozenset(keys)
        | frozenset(
            step.argval or ""
            for step in stores
            if step.opname != "STORE_DEREF" or step.argval in code.co_freevars
        ),
        frozenset(step.argval for step in stores if step.opname == "STORE_DEREF"),
        frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME"),
        frozenset(["assigns"] * assigns + ["other"] * has_effects + ["names"] * assigns_names),
    )
    inner = (read_code(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return Code(*(frozenset().union(*column) for column in zip(own, *inner, strict=True)))


def _use_in(steps: list[dis.Instruction], at: int) -> Use:
    """What the next instructions do with the value that this one loads."""
    first, second, third = (steps[at + 1 : at + 4] + steps[-1:] * 2)[:3]
    if steps[at - 1].argrepr in ("NULL + len", "len + NULL") and "CALL" in first.opname:
        return "attribute", "shape"
    if first.opname in _ATTRIBUTES and first.argval in ADDING:
        return ADDS
    if first.opname in _ATTRIBUTES and first.argval == "random":
        return ("attribute", "random") if second.opname in _ATTRIBUTES else RANDOM_MODULE
    is_variable = first.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))
    if first.opname == "IS_OP" or (is_variable and second.opname == "IS_OP"):
        return IDENTITY
    is_subscript = second.opname.endswith("_SUBSCR") or second.argrepr == "[]"
    is_augmented = second.opname == third.opname == "COPY"
    if (
        first.opname == "LOAD_CONST"
        and type(first.argval) is str
        and (is_subscript or is_augmented)
    ):
        return "key", first.argval
    is_get = first.opname in _ATTRIBUTES and first.argval == "get" and second.opname == "LOAD_CONST"
    is_whole_argument = third.opname in ("LOAD_CONST", "PRECALL", "CALL", "LOAD_SMALL_INT")
    if is_get and type(second.argval) is str and is_whole_argument:
        return "key", second.argval
    return ("attribute", first.argval) if first.opname in _ATTRIBUTES else ANY


def all_names(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that it names, in any way."""
    inner = (all_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)


def is_calling(frame: types.FrameType) -> bool:
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def is_augmenting(frame: types.FrameType) -> bool:
    """Whether it is reading the target of an augmented assignment, such as `x[i] += y`."""
    code, at = frame.f_code.co_code, frame.f_lasti
    while not code[at]:  # In code that has run often, it may point into the instruction's cache.
        at -= 2
    return code[at - 4 : at : 2] == _TWO_COPIES


def callee_of(frame: types.FrameType) -> object:
    """What the frame is calling, if that is written as a dotted name."""
    if not (is_calling(frame) and (dotted := _dotted_callee(frame.f_code, frame.f_lasti))):
        return None
    # Before Python 3.13, reading a frame's locals keeps them alive.
    is_global = dotted[0] in frame.f_code.co_names and dotted[0] in frame.f_globals
    found = (frame.f_globals if is_global else frame.f_locals).get(dotted[0])
    for name in dotted[1:]:
        found = inspect.getattr_static(found, name, None)
    return found


@functools.lru_cache(maxsize=256)
def _dotted_callee(code: types.CodeType, call: int) -> list[str]:
    """The names that are loaded from where the call's expression starts."""
    *before, own = (step for step in dis.get_instructions(code) if step.offset <= call)
    start = own.positions and own.positions[::2]
    loads = (x for x in before if x.opname.startswith("LOAD"))
    return [x.argval for x in loads if x.positions and x.positions[::2] == start]
