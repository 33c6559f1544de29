"""A script's phases as Dask tasks: one for each slab, and a tree of them for each merge."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from residency.core.words import abridged
from residency.graph.nodes import Value
from residency.pipelines.cluster.blocks import Block, Key, Stock
from residency.pipelines.cluster.briefs import Brief
from residency.pipelines.cluster.counts import REPORT
from residency.pipelines.cluster.graphs import TaskGraph
from residency.pipelines.cluster.shelves import shelf_for
from residency.pipelines.cluster.supplies import Shares, Supplies
from residency.pipelines.cluster.tasks import Given, Order, merge, run_slab
from residency.planner.phases import ALL, Phase, Slab, Tap

Pin = Callable[[Phase, int], str | None]
"""The worker for a slab. None leaves it to Dask."""

_MERGED_AT_ONCE = 8


class Reporter(NamedTuple):
    """A task that runs an excerpt."""

    phase: Phase
    slab: int | None
    """None for a merge."""
    outcome: Block
    report: Key


class Layout:
    def __init__(
        self, brief: Brief, graph: TaskGraph, supplies: Supplies, pin: Pin, run: str | None
    ) -> None:
        """`run` names the shelves. Without it, each time that the graph is computed has its own."""
        self.reporters: list[Reporter] = []
        self.shelves: dict[str | None, Block] = {}
        self._script, self._graph, self._supplies = brief.script.open(), graph, supplies
        self._pin, self._run, self._shelf_name = pin, run, f"shelf-{run or brief.shift}"
        self._reports: dict[tuple[int, int], Block] = {}
        self._brief = Block((graph.name(f"script of {self._script.name}"),), ALL, None)
        graph.add_data(self._brief.key, brief)

    def add(self, at: int) -> None:
        phase = self._script.phases[at]
        name = self._graph.name(abridged(phase.steps, 4))
        workers = [self._pin(phase, index) for index in range(phase.slabs)]
        shares = {tap: shares_of(tap, phase.edges, workers) for tap in phase.reads}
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

        for tap, edges in phase.exports.items():
            if edges:
                owned = ((index, phase.owned(tap, index)) for index in outcomes)
                blocks = [outcomes[index]._replace(span=span) for index, span in owned if span]
            else:
                blocks = where_it_ran(tap.value)
            self._supplies.stocks[tap.value.id] = Stock(tap.axis, blocks, (tap.value.id, 0))
        for number, part in enumerate(phase.merging):
            merged = self._merged(at, number, where_it_ran(part.operation.outputs[0]))
            for value in part.operation.outputs:
                self._supplies.stocks[value.id] = Stock(None, [merged], (value.id, 0))

    def _slab(
        self, at: int, key: Key, slab: Slab, shares: dict[Tap, Shares], worker: str | None
    ) -> Block:
        phase, index, blocks = self._script.phases[at], key[1], list[Block]()
        given: list[Given | None] = [None] * len(phase.reads)
        for place, tap in enumerate(phase.reads):
            if tap in slab.reads and tap.value.id not in self._script.sources:
                found = self._supplies.window(tap, slab.reads[tap], shares[tap], key, worker)
                parts = [(len(blocks) + n, inside) for n, (_, inside) in enumerate(found)]
                given[place] = Given(slab.reads[tap], parts)
                blocks += [block for block, _ in found]
        blocks += [
            self._reports[each, index] for each in phase.after if (each, index) in self._reports
        ]
        order = Order(at, index, given)
        self._graph.add(key, worker, run_slab, self._brief, order, self._shelf(worker), *blocks)
        self._reports[at, index] = self._reported(phase, index, outcome := Block(key, ALL, worker))
        return outcome

    def _shelf(self, worker: str | None) -> Block:
        if worker not in self.shelves:
            key = self._graph.add((self._shelf_name, worker or ""), worker, shelf_for, self._run)
            self.shelves[worker] = Block(key, ALL, worker)
        return self.shelves[worker]

    def _reported(self, phase: Phase, slab: int | None, outcome: Block) -> Block:
        key = (f"counts-{outcome.key[0].rpartition('-')[2]}", *outcome.key[1:])
        self._graph.add(key, outcome.owner, operator.getitem, outcome, REPORT)
        self.reporters.append(Reporter(phase, slab, outcome, key))
        return Block(key, ALL, outcome.owner)

    def _merged(self, at: int, number: int, outcomes: Sequence[Block]) -> Block:
        """Neighbours are merged, so the order is that of the slabs wherever they ran."""
        graph, phase = self._graph, self._script.phases[at]
        op = phase.merging[number].operation
        partials = self._script.bodies[op.id].partials
        nbytes = sum(
            spec.nbytes for spec in (partials() if partials else (v.spec for v in op.outputs))
        )
        while True:
            picks, merges = graph.name(f"partial {op.name}"), graph.name(f"merge of {op.name}")
            groups = [
                outcomes[n : n + _MERGED_AT_ONCE] for n in range(0, len(outcomes), _MERGED_AT_ONCE)
            ]
            order, outcomes = Order(at, merges=number, is_last=len(groups) < 2), []
            for n, group in enumerate(groups):
                merged = Block((merges, n), ALL, group[0].owner)
                picked = [each._replace(key=(picks, n, m)) for m, each in enumerate(group)]
                for pick, outcome in zip(picked, group, strict=True):
                    graph.add(pick.key, pick.owner, operator.getitem, outcome, op.id)
                    self._supplies.fetches(merged.key, merged.owner, pick, nbytes)
                graph.add(merged.key, merged.owner, merge, self._brief, order, *picked)
                self._reported(phase, None, merged)
                outcomes.append(merged)
            if order.is_last:
                return outcomes[0]


def shares_of(tap: Tap, edges: Sequence[int], workers: Sequence[str | None]) -> Shares:
    if tap.axis is None:
        return [(ALL, workers[0])]
    own = (edge * tap.value.spec.shape[tap.axis] // edges[-1] for edge in edges)
    spans = itertools.starmap(range, itertools.pairwise(own))
    return [(span, worker) for span, worker in zip(spans, workers, strict=True) if span]
