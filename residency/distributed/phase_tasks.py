"""A program's phases as Dask tasks: one for each slab, and a tree of them for each merge."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from residency.core.words import abridged
from residency.distributed.blocks import Block, Distribution, Key
from residency.distributed.counts import REPORT
from residency.distributed.graphs import TaskGraph
from residency.distributed.halo_exchange import HaloExchange, Shares
from residency.distributed.slab_cache import cache_for
from residency.distributed.task_context import TaskContext
from residency.distributed.tasks import GivenRange, TaskArgs, merge, run_slab
from residency.ir.nodes import Value
from residency.planner.phases import Phase, Slab
from residency.planner.schedule import Access, Tiling
from residency.planner.windows import ALL

Pin = Callable[[Phase, int], str | None]
"""The worker for a slab. None leaves it to Dask."""

_MERGED_AT_ONCE = 8


class Reporter(NamedTuple):
    """A task that runs a subgraph."""

    phase: Phase
    slab: int | None
    """None for a merge."""
    outcome: Block
    report: Key


class PhaseTasks:
    def __init__(
        self,
        task_context: TaskContext,
        graph: TaskGraph,
        exchange: HaloExchange,
        pin: Pin,
        run: str | None,
    ) -> None:
        """`run` names the caches. Without it, each time that the graph is computed has its own."""
        self.reporters: list[Reporter] = []
        self.caches: dict[str | None, Block] = {}
        self._program, self._graph, self._exchange = task_context.program.open(), graph, exchange
        self._pin, self._run, self._cache_name = pin, run, f"cache-{run or task_context.scope_id}"
        self._reports: dict[tuple[int, int], Block] = {}
        self._task_context = Block((graph.name(f"script of {self._program.name}"),), ALL, None)
        graph.add_data(self._task_context.key, task_context)

    def add(self, at: int) -> None:
        phase = self._program.phases[at]
        name = self._graph.name(abridged(phase.steps, 4))
        workers = [self._pin(phase, index) for index in range(phase.slabs)]
        shares = {access: shares_of(access, phase.tiling, workers) for access in phase.reads}
        slabs = {
            index: Slab(phase, index, phase.keeps.get(index, {})) for index in range(phase.slabs)
        }
        outcomes = {
            index: self._slab(at, (name, index), slab, shares, workers[index])
            for index, slab in slabs.items()
            if slab.tasks or slab.reads
        }

        def where_it_ran(value: Value) -> list[Block]:
            ran = (i for i in outcomes for t in slabs[i].tasks if value in t.part.operation.outputs)
            return [outcomes[index] for index in ran]

        for access, tiling in phase.exports.items():
            if tiling:
                owned = ((index, phase.owned(access, index)) for index in outcomes)
                blocks = [outcomes[index]._replace(span=span) for index, span in owned if span]
            else:
                blocks = where_it_ran(access.value)
            self._exchange.distributions[access.value.id] = Distribution(
                access.axis, blocks, (access.value.id, 0)
            )
        for number, part in enumerate(phase.merging):
            merged = self._merged(at, number, where_it_ran(part.operation.outputs[0]))
            for value in part.operation.outputs:
                self._exchange.distributions[value.id] = Distribution(None, [merged], (value.id, 0))

    def _slab(
        self, at: int, key: Key, slab: Slab, shares: dict[Access, Shares], worker: str | None
    ) -> Block:
        phase, index, blocks = self._program.phases[at], key[1], list[Block]()
        given: list[GivenRange | None] = [None] * len(phase.reads)
        for place, access in enumerate(phase.reads):
            if access in slab.reads and access.value.id not in self._program.sources:
                found = self._exchange.window(
                    access, slab.reads[access], shares[access], key, worker
                )
                parts = [(len(blocks) + n, inside) for n, (_, inside) in enumerate(found)]
                given[place] = GivenRange(slab.reads[access], parts)
                blocks += [block for block, _ in found]
        blocks += [
            self._reports[each, index] for each in phase.after if (each, index) in self._reports
        ]
        order = TaskArgs(at, index, given)
        self._graph.add(
            key, worker, run_slab, self._task_context, order, self._cache(worker), *blocks
        )
        self._reports[at, index] = self._reported(phase, index, outcome := Block(key, ALL, worker))
        return outcome

    def _cache(self, worker: str | None) -> Block:
        if worker not in self.caches:
            key = self._graph.add((self._cache_name, worker or ""), worker, cache_for, self._run)
            self.caches[worker] = Block(key, ALL, worker)
        return self.caches[worker]

    def _reported(self, phase: Phase, slab: int | None, outcome: Block) -> Block:
        key = (f"counts-{outcome.key[0].rpartition('-')[2]}", *outcome.key[1:])
        self._graph.add(key, outcome.owner, operator.getitem, outcome, REPORT)
        self.reporters.append(Reporter(phase, slab, outcome, key))
        return Block(key, ALL, outcome.owner)

    def _merged(self, at: int, number: int, outcomes: Sequence[Block]) -> Block:
        """Neighbours are merged, so the order is that of the slabs wherever they ran."""
        graph, phase = self._graph, self._program.phases[at]
        op = phase.merging[number].operation
        partials = self._program.bodies[op.id].partials
        nbytes = sum(
            spec.nbytes for spec in (partials() if partials else (v.spec for v in op.outputs))
        )
        while True:
            picks, merges = graph.name(f"partial {op.name}"), graph.name(f"merge of {op.name}")
            groups = [
                outcomes[n : n + _MERGED_AT_ONCE] for n in range(0, len(outcomes), _MERGED_AT_ONCE)
            ]
            order, outcomes = TaskArgs(at, merges=number, is_last=len(groups) < 2), []
            for n, group in enumerate(groups):
                merged = Block((merges, n), ALL, group[0].owner)
                picked = [each._replace(key=(picks, n, m)) for m, each in enumerate(group)]
                for pick, outcome in zip(picked, group, strict=True):
                    graph.add(pick.key, pick.owner, operator.getitem, outcome, op.id)
                    self._exchange.fetches(merged.key, merged.owner, pick, nbytes)
                graph.add(merged.key, merged.owner, merge, self._task_context, order, *picked)
                self._reported(phase, None, merged)
                outcomes.append(merged)
            if order.is_last:
                return outcomes[0]


def shares_of(access: Access, tiling: Tiling, workers: Sequence[str | None]) -> Shares:
    if access.axis is None:
        return [(ALL, workers[0])]
    spans = (tiling.share(at, access.value.spec.shape[access.axis]) for at in range(len(tiling)))
    return [(span, worker) for span, worker in zip(spans, workers, strict=True) if span]
