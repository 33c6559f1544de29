"""Which of a GPU stage's operations share a launch.

Going backward, an operation joins the bundle that reads it, unless that would repeat too much of
its work. A view, or light work on small arrays, joins every bundle that reads it. Elementwise work
whose result is stored anyway joins the first bundle that reads it, or else the one that follows it.
A bundle runs in the place of its last member, so every other reader comes later still. With halos,
a bundle has one result, since it has one window.

A long chain is cut going forward, so that a loop's turns give equal kernels. A result that only
reductions read is deferred: each of them computes it as it goes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from residency.codegen.lowering import MOST_ARRAYS, MOST_TERMS
from residency.core.records import record
from residency.ir.nodes import SplitRule, Traits
from residency.planner.replication import SPREAD, from_little
from residency.planner.schedule import Access, Key, Wired

#: Of the stage's own intermediates. They all stay alive until the bundle runs.
_MOST_HELD = 4
#: The terms that a thread evaluates for one output, with all that is unrolled or read again.
_MOST_EVALUATED = 16 * MOST_TERMS
#: How often each element may be computed, if it is light work, and otherwise.
_LIGHT, _REPEATS_IF_LIGHT, _REPEATS = 16, 2.1, 1.1
#: Work on small arrays is stored if a thread reads so many of its elements, as a reduction does.
_MANY_TAPS = 16
#: At so many places a concatenation may be read, since each tests all of its parts.
_MOST_JOINED_READS = 9

_Reads = dict[object, int]
"""The ways by which a bundle gets to a value, and at how many places each reads it."""
_IN_PLACE: _Reads = {(): 1}


@record()
class Launch:
    """One operation as it is, or a bundle of members as one operation."""

    wired: Wired
    members: tuple[Wired, ...] = ()
    deferred: bool = False


@dataclass(slots=True)
class _Bundle:
    last: int
    is_open: bool
    members: list[Wired] = field(default_factory=list)
    """The last first."""
    inputs: dict[Key, Access] = field(default_factory=dict)
    outputs: list[Access] = field(default_factory=list)
    reads: dict[Key, _Reads] = field(default_factory=dict)
    terms: int = 0
    evaluated: int = 0

    def add(self, each: Wired, reads: _Reads) -> None:
        self.members.append(each)
        self.terms += _terms(each)
        self.evaluated += 0 if _is_view(each) else _terms(each) * sum(reads.values())
        self.inputs = _inputs_with(self, each)
        inline = each.operation.traits.inline
        for access, taps in zip(
            each.inputs, inline.taps if inline else (0,) * MOST_ARRAYS, strict=False
        ):
            own: _Reads = (
                {(way, each.operation.id): n * taps for way, n in reads.items()} if taps else reads
            )
            known = self.reads.get(access.key, own)
            self.reads[access.key] = own if known is own else known | own

    @property
    def is_fused(self) -> bool:
        """A lone view or copy is CuPy's, and a lone reduction of rows has a kernel of its own."""
        traits = self.members[0].operation.traits
        is_worth = (
            len(self.members) > 1 or traits.terms or (traits.inline and traits.inline.terms > 1)
        )
        return self.is_open and bool(is_worth)


def launches(wired: Sequence[Wired], outliving: Collection[Key], *, plain: bool) -> list[Launch]:
    bundler = _Bundler(wired, outliving, plain)
    for position, each in reversed(list(enumerate(wired))):
        bundler.place(position, each)
    return [
        Launch(_as_one(bundle), tuple(reversed(bundle.members)), bundler.is_deferred(bundle))
        if bundle.is_fused
        else Launch(bundle.members[0])
        for _, bundle in sorted(bundler.bundles.items())
    ]


class _Bundler:
    def __init__(self, wired: Sequence[Wired], outliving: Collection[Key], plain: bool) -> None:
        self.bundles: dict[int, _Bundle] = {}
        self.readers: dict[Key, set[int]] = {}
        self._outliving, self._plain = outliving, plain
        self._following: _Bundle | None = None
        self._little = from_little(each.operation for each in wired)
        is_small = (x for x in wired if not (_is_view(x) or x.operation.id in self._little))
        self._large = {access.key for each in is_small for access in each.outputs}
        self._ends = _ends_of_chains(wired, self._little)
        self._of_rows = set[Key]()
        """The reductions along rows, and the elementwise work on them alone."""
        for each in wired:
            keys = (access.key for access in each.inputs)
            follows = each.operation.traits.terms and not self._of_rows.isdisjoint(keys)
            if _is_along_rows(each) or (follows and _shape(each)[-1] == 1):
                self._of_rows.add(each.outputs[0].key)

    def place(self, position: int, each: Wired) -> None:
        keys = [access.key for access in each.outputs]
        read_by = sorted({last for key in keys for last in self.readers.get(key, ())})
        joined = self._to_join(each, [self.bundles[last] for last in read_by])
        if not joined:
            inline = each.operation.traits.inline
            is_open = _terms(each) > 0 and not (
                inline and (inline.is_along_rows or inline.is_free_alone)
            )
            joined = [self.bundles.setdefault(position, _Bundle(position, is_open))]
        lasts = {bundle.last for bundle in joined}
        for bundle in joined:
            bundle.add(each, _reads_of(bundle, each))
            bundle.outputs[:0] = [
                access
                for access in each.outputs
                if access.key in self._outliving or not self.readers.get(access.key, {-1}) <= lasts
            ]
        for access in each.inputs:
            self.readers.setdefault(access.key, set()).update(lasts)
        self._following = joined[0]

    def is_deferred(self, bundle: _Bundle) -> bool:
        key = bundle.outputs[0].key
        read_by = [self.bundles[last] for last in self.readers.get(key, ())]
        folded = all(not b.is_fused and b.members[0].operation.traits.folds for b in read_by)
        few = len(read_by) == 1 or (self._plain and len(read_by) > 1)
        is_stored = len(bundle.outputs) > 1 or key in self._outliving
        return folded and few and not (is_stored or any(map(_is_along_rows, bundle.members)))

    def _to_join(self, each: Wired, readers: list[_Bundle]) -> list[_Bundle]:
        if not _terms(each) or each.operation.id in self._ends:
            return []
        is_kept = any(access.key in self._outliving for access in each.outputs)
        if (
            readers
            and not is_kept
            and all(self._may_inline(each, b, len(readers)) for b in readers)
        ):
            return readers
        bundle = readers[0] if readers else self._following
        if not (
            bundle and self._plain and each.operation.traits.terms and self._has_room(bundle, each)
        ):
            return []
        last = bundle.members[0]
        is_alike = (_shape(each), each.outputs[0].axes) == (_shape(last), last.outputs[0].axes)
        if not is_alike or self.is_deferred(bundle):  # With a second result, both would be stored.
            return []
        return [bundle] * (_reads_of(bundle, each) == _IN_PLACE)

    def _may_inline(self, each: Wired, bundle: _Bundle, bundles: int) -> bool:
        """Whether the bundle can compute it where it reads it, so that it is never stored."""
        if not self._has_room(bundle, each):
            return False
        reads, output, shape = _reads_of(bundle, each), each.outputs[0], _shape(bundle.members[0])
        places, size = sum(reads.values()), bundle.members[0].outputs[0].value.spec.size
        if _is_view(each):
            return len(each.inputs) < 2 or places <= _MOST_JOINED_READS
        if output.key in self._of_rows:
            rows = each.inputs[0].value.spec.shape if _is_along_rows(each) else shape
            is_aligned = rows == shape and _shape(each) == (*shape[:-1], 1)
            if bundles == 1 and reads == _IN_PLACE and is_aligned:
                return True
        if each.operation.id in self._little and output.value.spec.size * SPREAD <= size:
            return not each.operation.traits.terms or max(reads.values()) < _MANY_TAPS
        is_light = _terms(each) <= _LIGHT and len(each.outputs) == 1
        most = (_REPEATS_IF_LIGHT if is_light else _REPEATS) * output.value.spec.size
        return bundles == 1 and not _is_along_rows(each) and 0 < places * size <= most

    def _has_room(self, bundle: _Bundle, each: Wired) -> bool:
        evaluated = bundle.evaluated + _terms(each) * sum(_reads_of(bundle, each).values())
        is_short = (
            len(bundle.members) < 2 or bundle.terms + min(_terms(each), _LIGHT) <= 1.5 * MOST_TERMS
        )
        if not (bundle.is_open and is_short) or (
            evaluated > _MOST_EVALUATED and not _is_view(each)
        ):
            return False
        inputs = _inputs_with(bundle, each)
        arrays = len(inputs) + len(bundle.outputs) + len(each.outputs)
        one_way = len({value for value, _ in inputs}) == len(inputs)
        return one_way and arrays <= MOST_ARRAYS and len(self._large & inputs.keys()) <= _MOST_HELD


def _ends_of_chains(wired: Sequence[Wired], little: Collection[int]) -> set[int]:
    """The operations at which the work that leads to them has grown too long for one kernel."""
    shifted = dict[Key, int]()
    for op, _, inputs, _ in wired:
        for access, taps in zip(
            inputs, op.traits.inline.taps if op.traits.inline else (), strict=False
        ):
            shifted[access.key] = shifted.get(access.key, 0) + taps
    behind, ends = dict[Key, int](), set[int]()
    for each in filter(_terms, wired):
        total = _terms(each) + sum(behind.pop(access.key, 0) for access in each.inputs)
        key, number = each.outputs[0].key, each.operation.id
        if total > MOST_TERMS and not (_is_view(each) or number in little):
            ends.add(number)
        elif shifted.get(key, 0) < 3 or _is_view(each):  # Otherwise it is stored anyway.
            behind[key] = total
    return ends


def _terms(each: Wired) -> int:
    """0 if it cannot be fused."""
    traits = each.operation.traits
    if traits.inline is None or not each.is_placed:
        return traits.terms
    return traits.inline.terms + 2 * len(each.inputs) + 2


def _is_view(each: Wired) -> bool:
    inline = each.operation.traits.inline
    return inline is not None and not inline.terms


def _is_along_rows(each: Wired) -> bool:
    inline = each.operation.traits.inline
    return inline is not None and inline.is_along_rows


def _shape(each: Wired) -> tuple[int, ...]:
    return each.outputs[0].value.spec.shape


def _reads_of(bundle: _Bundle, each: Wired) -> _Reads:
    found = [bundle.reads[access.key] for access in each.outputs if access.key in bundle.reads]
    return found[0] if len(found) == 1 else {k: n for r in found for k, n in r.items()} or _IN_PLACE


def _inputs_with(bundle: _Bundle, each: Wired) -> dict[Key, Access]:
    own = {access.key for access in each.outputs}
    others = {key: access for key, access in bundle.inputs.items() if key not in own}
    return {access.key: access for access in each.inputs} | others


def _as_one(bundle: _Bundle) -> Wired:
    """It makes just what is asked of it."""
    last, inputs, outputs = bundle.members[0], tuple(bundle.inputs.values()), tuple(bundle.outputs)

    def axes(accesses: Sequence[Access], dim: int) -> tuple[int | None, ...]:
        return tuple(access.along(dim) for access in accesses)

    rules = tuple(
        own and SplitRule(own.span, axes(inputs, dim), axes(outputs, dim), own.span)
        for dim, own in enumerate(last.rules)
    )
    operation = replace(
        last.operation,
        inputs=tuple(access.value for access in inputs),
        outputs=tuple(access.value for access in outputs),
        traits=Traits(False, tuple(filter(None, rules)), terms=bundle.terms, allocates=True),
    )
    return Wired(operation, rules, inputs, outputs)
