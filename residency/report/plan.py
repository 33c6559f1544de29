"""A plan: what runs where, and each crossing with its reason, beside the naive plan."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from residency.core.breaks import Break
from residency.core.costs import Side
from residency.core.crossings import Crossings
from residency.core.units import format_bytes, format_seconds
from residency.core.words import abridged, printable
from residency.ir.nodes import Graph, Operation, Step, Value
from residency.planner.request import Request
from residency.planner.schedule import Bound, Schedule, Stage
from residency.planner.strategies import naive_plan
from residency.planner.windows import redundancy
from residency.report.folding import (
    break_lines,
    crossing_rows,
    folded_names,
    folded_stages,
    unnumbered,
)
from residency.report.pictures.dag import PlacementView, graphs
from residency.report.pictures.page import Displayable
from residency.report.pictures.parts import (
    Part,
    by_strategy,
    crossing_table,
    facts,
    prose,
    tabled,
    titled,
)
from residency.report.text import paragraph, sections, table

_MOST_STAGES = _MOST_CROSSINGS = 16
_MOST_REMARKS = 8
_NOTABLE_REDUNDANCY = 1.15
#: About what a warm call takes before its first stage.
_CALL_SECONDS, _OPERATION_SECONDS = 60e-6, 15e-6


class Title(NamedTuple):
    """A call's name and arrays. It becomes text only if it is shown."""

    name: str
    arrays: Sequence[Value]

    def __str__(self) -> str:
        return printable(f"{self.name}({abridged([f'{v.name} {v.spec}' for v in self.arrays])})")


class Plan(Displayable):
    """How a pipeline would run on given shapes and dtypes. Print it to see every decision."""

    def __init__(
        self, call: Title | str, graph: Graph, request: Request, schedule: Schedule
    ) -> None:
        self._call, self._graph, self._request, self._schedule = call, graph, request, schedule
        self._beside = ""
        self._breaks: tuple[Break, ...] = ()
        self._has_run = False

    @property
    def strategy(self) -> str:
        return self._request.strategy

    @property
    def crossings(self) -> Crossings:
        """The crossings that a run is predicted to make."""
        return self._schedule.crossings

    @property
    def naive_crossings(self) -> Crossings:
        """Those of one round trip per step. Empty for a plan on the CPU, which claims no saving."""
        if not self._schedule.uses_gpu:
            return Crossings()
        return self._naive.crossings

    @property
    def breaks(self) -> tuple[Break, ...]:
        """The graph breaks. A plan that has not run ends at the first."""
        return self._breaks

    @functools.cached_property
    def _naive(self) -> Schedule:
        return naive_plan(self._graph, self._request.machine)

    @property
    def _operations(self) -> Iterator[Operation]:
        return self._graph.operations

    @property
    def placement(self) -> dict[str, Side]:
        """Each step's name, and the side that it runs on."""
        return {placed.step: placed.side for placed in self._schedule.placement}

    @property
    def peak_device_bytes(self) -> int:
        """An estimate, with the scratch of the kernels that could be measured."""
        return self._schedule.peak_device_bytes

    @property
    def seconds(self) -> float:
        """The predicted time of a warm call."""
        return self._schedule.seconds + self._tracing

    @property
    def bound(self) -> Bound:
        """What sets the pace for most of that time: link, host memory, compute or launches."""
        shares: dict[Bound, float] = {}
        for forecast in (stage.forecast for stage in self._schedule.stages):
            shares[forecast.bound] = shares.get(forecast.bound, 0.0) + forecast.seconds
        return max(shares, key=shares.__getitem__, default="launches")

    @property
    def most_gain(self) -> float:
        """The predicted speed-up if the kernels took no time."""
        return self.seconds / (self._tracing + sum(s.forecast.least for s in self._schedule.stages))

    @property
    def _tracing(self) -> float:
        return _CALL_SECONDS + _OPERATION_SECONDS * sum(1 for _ in self._operations)

    def __repr__(self) -> str:
        guessed = self._guessed_crossings()
        return sections(
            heading(self),
            beside_naive(self, "planned", self.crossings, guessed),
            self._stages(),
            crossing_list(self.crossings, guessed),
            *map(paragraph, (*break_lines(self.breaks), *self._remarks())),
        )

    def _title(self) -> tuple[str, str]:
        return str(self._call), f"A plan: {placed_on(self)}"

    def _parts(self) -> list[Part]:
        figures = self._figures(self.crossings) | {"predicted time": format_seconds(self.seconds)}
        return [
            facts(figures),
            self._against_naive("planned", self.crossings, self.seconds, "predicted time"),
            self._graphs("planned", self.crossings),
            *self._details(self.crossings),
        ]

    def _figures(self, crossings: Crossings) -> dict[str, str]:
        naive = self.naive_crossings
        if not self._schedule.uses_gpu:
            return {"crossings: every step is on the CPU": str(crossings.count)}
        return {
            f"crossings, against {naive.count} naive": str(crossings.count),
            f"over the link, against {format_bytes(naive.nbytes)}": format_bytes(crossings.nbytes),
        }

    def _against_naive(self, label: str, crossings: Crossings, seconds: float, time: str) -> Part:
        if not self._schedule.uses_gpu:
            return titled("")
        naive = self._naive
        figures = {"naive": (naive.crossings, naive.seconds + self._tracing)}
        figures[f"{self.strategy}, {label}"] = crossings, seconds
        return titled("By strategy", by_strategy(figures, time))

    def _graphs(self, label: str, crossings: Crossings) -> Part:
        placings = [
            PlacementView(f"{self.strategy}, {label}: {crossings}", self.placement, crossings)
        ]
        if self._schedule.uses_gpu:
            naive = self._naive
            sides = {placed.step: placed.side for placed in naive.placement}
            placings.insert(0, PlacementView(f"naive: {naive.crossings}", sides, naive.crossings))
        return titled("Graph", graphs(self._graph, placings))

    def _details(self, crossings: Crossings) -> list[Part]:
        return [
            titled("Graph breaks", prose(break_lines(self.breaks))),
            titled("Crossings", crossing_table(crossings)),
            titled("Plan", tabled(self._numbered_rows()), prose(self._remarks())),
        ]

    def _stages(self) -> str:
        head, *rows = self._numbered_rows()
        if len(rows) > _MOST_STAGES:
            rows[_MOST_STAGES - 2 : -1] = [["", "", f"{len(rows) - _MOST_STAGES + 1} more", ""]]
        return table([head, *rows], wrap=2) if rows else ""

    def _named(self, steps: Sequence[str], operations: Iterable[Operation]) -> str:
        """A step is named after its last operation. If that is not here, variables stand for it."""
        own, named = {op.id for op in operations}, list[str]()
        for name in steps:
            if (step := self._steps.get(name)) is None or step.operations[-1].id in own:
                named.append(name)
                continue
            here = (op.name for op in step.operations if op.id in own and not op.is_inlined)
            named += dict.fromkeys(filter(str.isidentifier, here)) or [f"part of {name}"]
        return abridged(folded_names(named))

    @functools.cached_property
    def _steps(self) -> dict[str, Step]:
        return {step.name: step for step in self._graph.steps}

    @functools.cached_property
    def _guessed(self) -> set[int]:
        """The operations whose results' sizes will be known only in a run."""
        unsure: set[int] = set()
        for op in self._operations if not self._has_run else ():
            is_sized_by_data = op.traits.dynamic or (op.traits.guessed and not op.traits.is_kernel)
            is_kept = op.traits.folds and not op.outputs[0].spec.shape
            if is_sized_by_data or (not is_kept and any(v.id[0] in unsure for v in op.inputs)):
                unsure.add(op.id)
        return unsure

    def _guessed_crossings(self) -> set[int]:
        """By `id`, since a guess may equal a known crossing in name and size."""
        stages = (*self._schedule.stages, *self._naive.stages) if self._schedule.uses_gpu else ()
        transfers = (each for stage in stages for each in (*stage.uploads, *stage.downloads))
        return {id(x.crossing) for x in transfers if x.access.value.id[0] in self._guessed}

    def _numbered_rows(self) -> list[list[str]]:
        head, *rows = self._rows()
        return [head, *folded_stages(rows)]

    def _rows(self) -> list[list[str]]:
        rows = [["stage", "side", "steps", "chunks"]]
        for stage in self._schedule.stages:
            steps = self._named(stage.steps, stage.operations) or "(copies only)"
            rows.append([stage.side, steps, _chunks(stage)])
        return rows

    def _kept(self) -> str:
        stages = (stage for stage in self._schedule.stages if stage.side == "gpu")
        kept = (access.value for stage in stages for access in stage.keeps)
        sizes = (
            (v.name, "?" if v.id[0] in self._guessed else format_bytes(v.spec.nbytes)) for v in kept
        )
        sized = abridged(
            list(dict.fromkeys(f"{unnumbered(name)} ({size})" for name, size in sizes))
        )
        return sized and f"Kept on the device for a later stage: {sized}."

    def _remarks(self) -> list[str]:
        schedule, machine = self._schedule, self._request.machine
        # A loop's turns differ only in their numbers and estimates.
        alike = {re.sub(r"#\d+| \(estimated.*", "", each): each for each in schedule.remarks}
        remarks = [*filter(None, [self._kept()]), *list(alike.values())[:_MOST_REMARKS]]
        if (more := len(alike) - _MOST_REMARKS) > 0:
            remarks.append(f"There is no room to keep {more} more.")
        why: dict[tuple[Side, str], list[str]] = {}
        for placed in schedule.placement:
            why.setdefault((placed.side, placed.reason), []).append(placed.step)
        for (side, reason), steps in why.items():
            named = (
                "every step" if len(why) == 1 and len(steps) > 1 else abridged(folded_names(steps))
            )
            remarks.append(f"On the {side.upper()}: {named}, because {reason}.")
        if self.breaks and not self._has_run:
            remarks.insert(0, "A plan reads no data, so it ends at its first graph break.")
        if guessed := [
            op.name for op in self._operations if op.traits.guessed and op.traits.is_kernel
        ]:
            remarks.append(
                "Taken to return an array like the first argument: "
                f"{abridged(folded_names(guessed))}. If one returns anything else, the rest is "
                "planned again."
            )
        if ragged := list(dict.fromkeys(op.name for op in self._operations if _is_ragged(op))):
            remarks.append(
                f"Known only at run time: the length of {abridged(ragged)}. The sizes that follow "
                "from it are left out here, and the rest is planned again."
            )
        remarks += _paging(schedule)
        if schedule.uses_gpu:
            peak, limit = format_bytes(self.peak_device_bytes), self._request.memory_limit
            within = "" if limit is None else f", of a memory_limit of {format_bytes(limit)}"
            remarks.append(f"Estimated peak on the device: {peak}{within}.")
        if schedule.stages:
            remarks.append(self._prediction())
        if machine.missing and self.strategy != "cpu":
            remarks.append(machine.missing)
        return remarks

    def _prediction(self) -> str:
        machine = self._request.machine
        basis = "estimated from sizes"
        if machine.modelled:
            basis = "modelled"
        elif machine.costs.timings.corrections:
            basis = "from earlier runs"
        elif machine.costs.timings.figures:
            basis = "from timed samples" + " and calibration" * machine.costs.calibrated
        if self._guessed:
            return f"Predicted time: {format_seconds(self.seconds)} ({basis}, with guessed sizes)."
        bound = "the link" if self.bound == "link" else self.bound
        return (
            f"Predicted time: {format_seconds(self.seconds)} ({basis}), bound by {bound}. "
            f"Faster kernels could gain at most {self.most_gain:.1f}×."
        )


def heading(plan: Plan) -> str:
    return f"{plan._call}\n{placed_on(plan)}"


def placed_on(plan: Plan) -> str:
    gpu = plan._request.machine.gpu
    place = gpu.name if gpu and plan._schedule.uses_gpu else "the CPU"
    return f'strategy "{plan.strategy}", on {place}{plan._beside}'


def beside_naive(
    plan: Plan, label: str, crossings: Crossings, guessed: Collection[int] = ()
) -> str:
    if not plan._schedule.uses_gpu:
        return "  Nothing crosses: every step is on the CPU."
    both = (plan.naive_crossings, crossings)
    rows = [
        ["", "naive", label],
        ["crossings", *(str(each.count) for each in both)],
        ["bytes", *(_known_bytes(each, guessed) for each in both)],
    ]
    return table(rows, right=(1, 2))


def _known_bytes(crossings: Crossings, guessed: Collection[int]) -> str:
    known = [each.nbytes for each in crossings if id(each) not in guessed]
    return format_bytes(sum(known)) + " + ?" * (len(known) < crossings.count)


def crossing_list(crossings: Crossings, guessed: Collection[int] = ()) -> str:
    if len(rows := crossing_rows(crossings, guessed)) > _MOST_CROSSINGS:
        rows[_MOST_CROSSINGS - 2 : -1] = [["", f"{len(rows) - _MOST_CROSSINGS + 1} more", "", ""]]
    return table(rows, right=(2,), wrap=3) if rows else ""


def _chunks(stage: Stage) -> str:
    read = [a for each in stage.instructions for a in each.inputs if a.axis is not None]
    chunked = read or [access for access in stage.outliving if access.axis is not None]
    fused = ", fused" * any(len(i.members) > 1 or i.deferred for i in stage.instructions)
    if not chunked:
        return f"whole{fused}"
    axes = max(chunked, key=lambda access: (access.value.spec.ndim, len(access.axes))).axes
    sides = sorted((x, len(t)) for x, t in zip(axes, stage.tilings, strict=False) if x is not None)
    text = f"{stage.count} × axis {axes[0]}"
    if stage.tilings[1:]:
        counts, numbers = (
            " × ".join(str(n) for _, n in sides),
            ", ".join(str(x) for x, _ in sides),
        )
        text = f"{counts} on axes {numbers}"
    parts = (part for instruction in stage.instructions for part in instruction.parts)
    if any(rule and rule.index_map.halo for part in parts for rule in part.rules):
        work = max(redundancy(stage))
        text += ", halos" + f" ({work:.1f}× the work)" * (work >= _NOTABLE_REDUNDANCY)
    text += ", carried" * any(instruction.scans for instruction in stage.instructions)
    return text + ", merged" * any(instruction.merges for instruction in stage.instructions) + fused


def _paging(schedule: Schedule) -> list[str]:
    pagings = [stage.paging for stage in schedule.stages if stage.paging]
    alike: dict[str, list[str]] = {}
    for hint in (hint for paging in pagings for hint in (*paging.before, *paging.after)):
        told = (
            [*hint.advice, f"prefetched to the {hint.prefetch.upper()}"]
            if hint.prefetch
            else list(hint.advice)
        )
        alike.setdefault(f"{' and '.join(told)}, because {hint.reason}", []).append(hint.value.name)
    how = "with these hints" if alike else "whose pages move on demand"
    first = f"It runs on managed memory, {how}. The predicted time is that of explicit copies."
    return [first, *(f"{abridged(names)}: {why}." for why, names in alike.items())] * bool(pagings)


def _is_ragged(operation: Operation) -> bool:
    traits = operation.traits
    is_joined = traits.dynamic and all(rule.combine == "join" for rule in traits.rules)
    return is_joined or (traits.unsure and not traits.is_kernel)
