"""Getting each value to the slabs that read it.

A value lies in blocks that do not overlap. A slab takes the one or two that it mostly covers as
they are, and its halo as small copies from its neighbours. To change the axis is left to Dask's
`rechunk`.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from residency.core.pieces import chunk_of, wrapped
from residency.core.spec import Spec, resized
from residency.distributed.blocks import (
    Block,
    Distribution,
    Key,
    checked,
    concatenated,
    part,
    picked,
)
from residency.distributed.graphs import TaskGraph
from residency.io.suitability import is_dask
from residency.ir.nodes import Value, ValueId
from residency.planner.schedule import Access
from residency.planner.windows import ALL

Shares = Sequence[tuple[range, str | None]]
"""Ranges that cover an axis, each with the worker that will want it."""
Sent = dict[tuple[ValueId, int | None, range], Block]


class HaloExchange:
    def __init__(
        self,
        graph: TaskGraph,
        inputs: Mapping[ValueId, Any],
        distributions: Mapping[ValueId, Distribution],
        sent: Sent,
        promised: Mapping[ValueId, Spec] | None = None,
    ) -> None:
        """`sent` has the inputs' blocks that workers hold, and gains those that are to be sent.

        A value that one task makes whole is held to its spec in `promised`.
        """
        self.distributions = dict(distributions)
        self._graph, self._inputs, self._sent, self._promised = graph, inputs, sent, promised or {}
        self._blocks: dict[ValueId, dict[int | None, list[Block]]] = {}
        self._staying: dict[Key, Counter[str | None]] = {}
        """For a rechunked block, the share of it that each worker had before."""

    def as_it_lies(self, value: Value) -> tuple[int | None, list[Block]]:
        """The axis and the blocks of an exported value."""
        if value.id not in self._blocks:
            axis, outcomes, entry = self.distributions[value.id]
            name = self._graph.name(f"slab of {value.name}")
            spec = self._promised.get(value.id) if axis is None else None
            blocks = []
            for at, outcome in enumerate(outcomes):
                key = self._graph.add(
                    (name, at), outcome.owner, picked, outcome, entry, value.name, spec
                )
                blocks.append(outcome._replace(key=key))
            self._blocks[value.id] = {axis: blocks}
        return next(iter(self._blocks[value.id].items()))

    def blocks(self, value: Value, axis: int | None, shares: Shares) -> list[Block]:
        """A value's blocks along an axis. They have these shares if they must be made."""
        if value.id in self.distributions:
            self.as_it_lies(value)
        known = self._blocks.setdefault(value.id, {})
        if axis in known:
            return known[axis]
        if not known or is_dask(self._inputs.get(value.id)):
            known[axis] = self._from_input(value, axis, shares)
        elif axis is None:
            known[None] = [self._whole(value, *next(iter(known.items())), shares[0][1])]
        elif None in known:
            known[axis] = [known[None][0]._replace(span=range(value.spec.shape[axis]))]
        else:
            known[axis] = self.rechunked(value, *next(iter(known.items())), axis, shares)
        return known[axis]

    def window(
        self, access: Access, wanted: range, shares: Shares, task: Key, worker: str | None
    ) -> list[tuple[Block, range | None]]:
        """The blocks for a task to read, each with the part of it that is meant."""
        value, axis = access.value, access.axis
        blocks, found = self.blocks(value, axis, shares), list[tuple[Block, range | None]]()
        if axis is None:
            found.append((blocks[0], None))
        for lap in () if axis is None else wrapped(wanted, value.spec.shape[axis]):
            first = bisect.bisect(blocks, lap.start, key=lambda block: block.span.stop)
            for block in itertools.takewhile(lambda b: b.span.start < lap.stop, blocks[first:]):  # noqa: B023
                start, span = block.span.start, block.span
                inside = range(max(lap.start - start, 0), min(lap.stop, span.stop) - start)
                if 2 * len(inside) > len(span) or (worker and block.owner == worker):
                    found.append((block, inside))
                else:
                    key = (self._graph.name(f"part of {value.name}"),)
                    self._graph.add(key, block.owner, part, block, axis, inside)
                    found.append((Block(key, inside, block.owner), None))
        for block, _ in found:
            self.fetches(task, worker, block, access.spec((block.span,)).nbytes)
        return found

    def fetches(self, task: Key, worker: str | None, block: Block, nbytes: int) -> None:
        staying = self._staying.get(block.key, Counter({block.owner: 1}))
        if block.owner is not None or block.key in self._staying:
            self._graph.arrives(
                task, block.key, nbytes - nbytes * staying[worker] // staying.total()
            )

    def rechunked(
        self, value: Value, old: int | None, blocks: Sequence[Block], axis: int, shares: Shares
    ) -> list[Block]:
        spec, graph = value.spec, self._graph
        lengths = chunks_of(spec, old, [len(block.span) for block in blocks])
        before = graph.as_array(f"slab of {value.name}", spec, old, blocks, lengths)
        after = before.rechunk(chunks_of(spec, axis, [len(span) for span, _ in shares]))
        keys = graph.adopt(after, graph.adopt(before))
        staying: Counter[str | None] = Counter()
        for block in blocks:
            staying[block.owner] += len(block.span)
        self._staying |= dict.fromkeys(keys, staying)
        return [Block(key, span, None) for key, (span, _) in zip(keys, shares, strict=True)]

    def _whole(
        self, value: Value, axis: int | None, blocks: list[Block], worker: str | None
    ) -> Block:
        key = (self._graph.name(f"all of {value.name}"),)
        self._graph.add(key, worker, concatenated, axis, *blocks)
        for block in blocks:
            self.fetches(key, worker, block, resized(value.spec, axis, len(block.span)).nbytes)
        return Block(key, ALL, worker)

    def _from_input(self, value: Value, axis: int | None, shares: Shares) -> list[Block]:
        array, graph, name = self._inputs[value.id], self._graph, self._graph.name(value.name)
        shares = [(ALL, shares[0][1])] if axis is None else shares
        if is_dask(array) and not array.size:
            array = np.empty(array.shape, array.dtype)
        if is_dask(array):
            lengths = chunks_of(value.spec, axis, [len(span) for span, _ in shares])
            keys = graph.adopt(array.rechunk(lengths))
            for at, (key, (span, _)) in enumerate(zip(keys, shares, strict=True)):
                spec = resized(value.spec, axis, len(span))
                graph.add((name, at), None, checked, Block(key, span, None), value.name, spec)
            return [Block((name, at), span, None) for at, (span, _) in enumerate(shares)]
        for at, (span, worker) in enumerate(shares):
            if (value.id, axis, span) not in self._sent:
                self._sent[value.id, axis, span] = Block((name, at), span, worker)
                graph.add_unsent((name, at), worker, chunk_of(array, axis, span))
        return [self._sent[value.id, axis, span] for span, _ in shares]


def chunks_of(
    spec: Spec, axis: int | None, lengths: Sequence[float]
) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(lengths) if at == axis else (n,) for at, n in enumerate(spec.shape))
