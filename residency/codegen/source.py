"""The CUDA statements that compute a scalar graph at an index, with no expression written twice."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from residency.codegen.nvrtc import BLOCK
from residency.codegen.scalar_graph import INDEX, Evaluator, Index, Kind, Node, ScalarGraph, Step
from residency.codegen.templates import PRELUDE, computed_as, expression

_SHORT_LOOP = 64
#: Left to itself, or with more blocks, the compiler saves registers by having few loads in flight.
_BOUNDS = f"__launch_bounds__({BLOCK}, 2)"
_NAME = re.compile(r"\bv\d+")
#: The widest load. The compiler joins a row's neighbouring loads if it knows the row to be aligned.
VECTOR = 16
_ON_POSITIONS = {
    "multiply": "{0} * {1}",
    "floor_divide": "ix(ux({0}) / ux({1}))",
    "remainder": "ix(ux({0}) % ux({1}))",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
}


class Layout(NamedTuple):
    """All that a kernel's source has to know of its arrays' shapes."""

    covers: tuple[tuple[bool, ...], ...]
    """For each array, whether it runs along each of its axes, and is not broadcast."""
    rank: int
    cuts: tuple[tuple[int, ...], ...]
    """For each array and then the result, the axes of which it may be only a part. Or empty."""
    long: bool
    """Whether positions need 64 bits."""
    aligned: tuple[int, ...] = ()
    """The arrays whose rows are short, and each start on a multiple of `VECTOR` bytes."""


class Sum(NamedTuple):
    """A position. Its constant is kept apart, so that a neighbour's is seen to be the same."""

    variable: str = ""
    constant: int = 0

    def __str__(self) -> str:
        if self.variable and self.constant:
            return f"({self.variable} + {self.constant})"
        return self.variable or f"ix({self.constant})"


class SourceWriter(Evaluator):
    def __init__(self, graph: ScalarGraph, layout: Layout) -> None:
        super().__init__(graph)
        self.lines: list[str] = []
        self.reduced: dict[Node, str] = {}
        """The variable for each reduction along the rows, which its kernel works out first."""
        self._layout, self._numbers = layout, itertools.count()
        self._names: dict[tuple[str, str], str] = {}
        self._tables: dict[tuple[float, ...], str] = {}

    def kernel(self, name: str, more: list[str], body: str, heading: str = "") -> str:
        """Its arguments are the arrays, the scalars, the layout's integers, and then `more`."""
        graph, layout = self.graph, self._layout
        arrays, scalars = (enumerate(graph.kinds_of(leaf)) for leaf in ("array", "scalar"))
        parameters = [
            *(f"const {kind}* __restrict__ x{at}" for at, kind in arrays),
            *(f"{'i8' if kind == INDEX else computed_as(kind)} s{at}" for at, kind in scalars),
            *(f"i8 n{axis}" for axis in range(layout.rank)),
            *(f"i8 t{at}_{a}" for at, each in enumerate(layout.covers) for a in strided(each)),
            *(f"i8 o{at}_{axis}" for at, axes in enumerate(layout.cuts) for axis in axes),
            *["i4* fault"] * ("checked" in graph.operations),
            *more,
        ]
        tables = (
            f"__device__ const f8 {table}[] = {{{', '.join(map(repr, numbers))}}};"
            for numbers, table in self._tables.items()
        )
        size = 8 if layout.long else 4
        return (
            f"{PRELUDE}typedef i{size} ix; typedef u{size} ux;\n{''.join(tables)}{heading}\n"
            f'extern "C" __global__ {_BOUNDS} void {name}({", ".join(parameters)}) {{\n'
            f"const i8 thread = i8(blockIdx.x) * blockDim.x + threadIdx.x;\n{body}\n}}\n"
        )

    def split(self, flat: str, lengths: list[str]) -> list[Sum]:
        """The positions in a block of these lengths, from one in C order."""
        found = []
        for length in lengths[:0:-1]:
            found.append(self.position(f"ix(ux({flat}) % ux({length}))"))
            flat = self.named(INDEX, f"ix(ux({flat}) / ux({length}))")
        return [self.position(f"ix({flat})"), *reversed(found)][: len(lengths)]

    def in_whole(self, index: list[Sum]) -> Index:
        """From an index into the result's part."""
        if not (cuts := self._layout.cuts):
            return tuple(index)
        starts = {axis: self.position(f"ix(o{len(cuts) - 1}_{axis})") for axis in cuts[-1]}
        return tuple(self._add(p, starts[at]) if at in starts else p for at, p in enumerate(index))

    def named(self, kind: str, text: str) -> str:
        if (name := self._names.get((kind, text))) is None:
            name = self._names[kind, text] = self.new_name()
            self.lines.append(f"const {kind} {name} = {text};")
        return name

    def position(self, text: str) -> Sum:
        return Sum(self.named(INDEX, text))

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    @contextlib.contextmanager
    def loop(self, start: str, stop: str, step: int) -> Iterator[Sum]:
        """Gives the counter. What is named inside is not known after it."""
        outer, counter = (self._names, self.known), self.new_name()
        self._names, self.known = dict(self._names), {}
        first = len(self.lines)
        self.lines.append(
            f"for (ix {counter} = {start}; {counter} < {stop}; {counter} += {step}) {{"
        )
        yield Sum(counter)
        self.lines.insert(
            first, f"#pragma unroll {4 if len(self.lines) - first < _SHORT_LOOP else 1}"
        )
        self.lines.append("}")
        self._names, self.known = outer

    def hoist(self, first: int, counter: Sum) -> tuple[int, int]:
        """Move what no turn changes before the loop at this line, which has no other inside it.

        Gives how many lines are left in it, and how many values those read from outside.
        """
        _, opening, *body = self.lines[first:]
        varying, hoisted, left = {counter.variable}, list[str](), list[str]()
        for line in body:
            names = _NAME.findall(line)
            if not line.startswith("const "):
                left.append(line)
            elif varying.isdisjoint(names):
                hoisted.append(line)
            else:
                varying.add(names[0])
                left.append(line)
        self.lines[first:] = [*hoisted, "#pragma unroll 4", opening, *left]
        return len(left), len(set(_NAME.findall("".join(left))) - varying)

    def key(self, *values: Any) -> Hashable:
        return values

    def repeat(self, step: Step, starts: list[Any], turns: range) -> list[Any]:
        totals = [self.new_name() for _ in starts]
        self.lines += map("auto {} = {};".format, totals, starts)
        with self.loop(str(turns.start), str(turns.stop), 1) as turn:
            results = [self.named("auto", f"({each})") for each in step(turn, totals)]
            self.lines += map("{} = {};".format, totals, results)
        return totals

    def both(self, one: Any, other: Any) -> str:
        return self.named("b1", f"{one} && {other}")

    def apply(self, node: Node, given: list[Any], index: Index, guard: Any) -> Any:
        operation, operands, kind, detail = node
        if operation == "array":
            return self._load(detail, kind, index, guard)
        if operation == "scalar":
            return self.position(f"ix(s{detail})") if kind == INDEX else f"s{detail}"
        if operation == "reduce":
            return self.reduced[node]
        if operation == "table":
            table = self._tables.setdefault(detail, f"table{len(self._tables)}")
            return self.named(kind, f"{table}[{given[0]}]")
        if operation == "unchecked":
            return self.position(f"ix({given[0]})")
        if operation == "checked":
            return self._checked(given[0], self.graph.nodes[operands[0]].kind, given[1], guard)
        if kind == INDEX:
            return Sum("", detail) if operation == "constant" else self._on_positions(node, *given)
        last = self.graph.nodes[operands[-1]]
        return self.named(computed_as(kind), expression(operation, [*map(str, given)], last, kind))

    def _on_positions(self, node: Node, one: Sum, other: Sum) -> Sum:
        if node.operation == "add":
            return self._add(one, other)
        if node.operation == "multiply" and other == Sum("", 1):
            return one
        return self.position(_ON_POSITIONS[node.operation].format(one, other))

    def _add(self, one: Sum, other: Sum) -> Sum:
        variable = one.variable or other.variable
        if one.variable and other.variable:
            variable = self.named(INDEX, f"{one.variable} + {other.variable}")
        return Sum(variable, one.constant + other.constant)

    def _checked(self, chosen: str, kind: Kind, length: Sum, guard: Any) -> Sum:
        wide = "i8" if kind in ("u4", "i8", "u8") else INDEX
        given = self.named(wide, f"{wide}({chosen})")
        wrapped = self.named(wide, f"{given} < 0 ? {given} + {length} : {given}")
        is_bad = self.named("b1", f"{wrapped} < 0 || {wrapped} >= {length}")
        is_fault = is_bad if guard is None else self.both(guard, is_bad)
        self.named("b1", f"{is_fault} && (*fault = 1)")
        return self.position(f"{is_bad} ? 0 : ix({wrapped})")

    def _load(self, place: int, kind: Kind, index: Index, guard: Any) -> str:
        covers, cuts = self._layout.covers[place], self._layout.cuts
        own = {a: index[a - len(covers)] for a, is_covered in enumerate(covers) if is_covered}
        for axis in own.keys() & (cuts[place] if cuts else ()):
            own[axis] = self._add(own[axis], self.position(f"-ix(o{place}_{axis})"))
        last = own[max(own)] if own else Sum()
        rows = " + ".join(f"{own[axis]} * ix(t{place}_{axis})" for axis in strided(covers))
        offset = self._add(self.position(rows) if rows else Sum(), last)
        start = f"x{place} + {offset.variable or 0}"
        if place in self._layout.aligned and covers[-1] and not last.variable:
            start = f"(const {kind}*)__builtin_assume_aligned({start}, {VECTOR})"
        pointer = self.named("auto", start)
        computed = computed_as(kind)
        text = f"{computed}({pointer}[{offset.constant}])"
        return self.named(computed, text if guard is None else f"{guard} ? {text} : {computed}(0)")


def strided(covers: tuple[bool, ...]) -> list[int]:
    """The axes of an array that have a stride among the arguments. That of the last is 1."""
    return list(itertools.compress(itertools.count(), covers))[:-1]
