"""From groups of operations to stages: what each uploads, reads, downloads, keeps and drops.

A value goes up in the first GPU stage that reads it, and stays until the last one has. It comes
down in the stage that makes it, if the host needs it. So it crosses at most once each way. An
evicted value does not stay: it comes down if it must, and goes up for each stage that reads it.
The naive plan evicts everything, which gives its round trips. The caller's own device arrays, and
results that are to stay on the device, are never evicted.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from residency.core.costs import Side
from residency.core.crossings import Crossing, Direction
from residency.ir.nodes import Graph, Operation, Value, ValueId, distinct
from residency.planner.chunks import along, fitted, on_cpu, preferred_chunks
from residency.planner.estimates import forecast
from residency.planner.grouping import Group
from residency.planner.levels import reaches_far
from residency.planner.peaks import Usage, usage_of
from residency.planner.request import Request
from residency.planner.schedule import Access, Stage, Tiling, Transfer, Wired
from residency.planner.tiles import Grid
from residency.planner.transfers import counted
from residency.planner.wiring import instructions, is_plain, shared_values, wire, with_views

RESULT_REASON = "result of the pipeline"
_WHOLE = (Tiling(),)


@dataclass(frozen=True, slots=True)
class Shortfall:
    """A stage that lacks room, and the values that could make way."""

    nbytes: int
    evictable: tuple[Value, ...]


def insert_transfers(
    graph: Graph, groups: Sequence[Group], request: Request, evicted: Collection[ValueId]
) -> tuple[tuple[Stage, ...], list[Shortfall]]:
    inserter = _TransferInserter(graph, groups, request, evicted)
    inserter.fetch_device_inputs()
    for position, group in enumerate(groups):
        inserter.add(position, group)
    inserter.deliver_to_device()
    return tuple(inserter.stages), inserter.shortfalls


def upload_reason(step: str) -> str:
    return f"input of {step}"


def evictable(stage: Stage, stored: Iterable[Value]) -> list[Value]:
    """The values that take room on the device during a stage, which it does not need whole."""
    whole = {a.value.id for i in stage.instructions for a in i.inputs if a.axis is None}
    uploaded = [up.access.value for up in stage.uploads if up.access.axis is None]
    kept = [access.value for access in stage.keeps if access.axis is not None]
    return [value for value in distinct([*stored, *uploaded, *kept]) if value.id not in whole]


class _TransferInserter:
    def __init__(
        self, graph: Graph, groups: Sequence[Group], request: Request, evicted: Collection[ValueId]
    ) -> None:
        self.stages: list[Stage] = []
        self.shortfalls: list[Shortfall] = []
        self._request, self._evicted = request, evicted
        self._result_reason = "graph break" if graph.ends_at_break else RESULT_REASON
        self._naive = request.strategy == "naive"
        self._scratch = dict(request.scratch)
        self._granule = request.machine.gpu.granule if request.machine.gpu else 1
        self._on_host = {value.id for value in graph.on_host}
        self._results = {value.id: value for value in graph.results}
        self._staying = self._results if graph.delivery == "gpu" else {}
        self._borrowed, self._kept = graph.borrowed, {value.id for value in graph.kept}
        self._callers = with_views(graph.borrowed - self._on_host, graph)
        self._step_of = {op.id: step.name for step in graph.steps for op in step.operations}
        self._shared = shared_values(graph, groups)
        #: For each side and value, the last group that reads it there and the first step.
        self._last_group: dict[tuple[Side, ValueId], int] = {}
        self._first_step: dict[tuple[Side, ValueId], str] = {}
        for position, group in enumerate(groups):
            own = group.ids
            for op in group.operations:
                for value in (value for value in op.inputs if value.id[0] not in own):
                    self._last_group[group.side, value.id] = position
                    self._first_step.setdefault((group.side, value.id), self._step_of[op.id])
        self._on_device = {value.id: value for value in graph.on_device}
        self._made_in: dict[ValueId, int] = {}
        self._last_gpu_stage: list[int] = []
        self._last_ordered_stage: list[int] = []

    def fetch_device_inputs(self) -> None:
        """A first stage that downloads what starts on the device alone and the host needs."""
        stored = list(self._on_device.values())
        absent = [Access(value) for value in stored if value.id not in self._on_host]
        downloads = self._downloads(absent, -1)
        drops = self._spent(self._held(), -1)
        if downloads or drops:
            reads = tuple(download.access for download in downloads)
            stage = Stage("gpu", (), (), _WHOLE, (), reads, downloads, (), drops, ())
            self._append(stage, [access.value for access in reads])

    def deliver_to_device(self) -> None:
        """A last stage that uploads the results that are wanted there and are not there yet."""
        if absent := [value for value in self._staying.values() if value.id not in self._on_device]:
            uploads = tuple(_transfer(Access(value), "up", RESULT_REASON) for value in absent)
            after = {self._made_in[value.id] for value in absent if value.id in self._made_in}
            waits = tuple(sorted(after.union(self._last_gpu_stage)))
            stage = Stage("gpu", (), (), _WHOLE, uploads, (), (), (), (), waits)
            peak = usage_of(stage, self._held(), {}, self._granule).stored
            self._append(_completed(stage, peak_bytes=peak), ())

    def add(self, position: int, group: Group) -> None:
        drafts: dict[tuple[int, ...], Stage] = {}

        def draft(grid: Grid, depth: int) -> Stage:
            if (cuts := tuple([id(rules) for rules, _ in grid])) not in drafts:
                drafts[cuts] = self._draft(position, group, grid)
            stage, tilings = drafts[cuts], _tilings(grid)
            is_alike = (stage.tilings, stage.depth) == (tilings, depth)
            return stage if is_alike else replace(stage, tilings=tilings, depth=depth)

        def usage(grid: Grid) -> Usage:
            return usage_of(draft(grid, 1), self._held(), self._scratch, self._granule)

        preferred = preferred_chunks(group, self._request, draft)
        if group.side == "cpu":
            stage = on_cpu(group, self._request, preferred, draft)
        else:
            fit = fitted(group, self._request, preferred, usage)
            stage = _completed(draft(fit.grid, 1), depth=fit.depth, peak_bytes=fit.needed)
            if fit.lacking:
                most_cut = draft(along(group, Tiling.even(group.length, 1)), 1)
                values = [v for v in evictable(most_cut, self._held()) if v.id not in self._staying]
                self.shortfalls.append(Shortfall(fit.lacking, tuple(values)))
        self._append(stage, [value for op in group.operations for value in op.outputs])

    def _draft(self, position: int, group: Group, grid: Grid) -> Stage:
        """The stage, but for what follows from the size of its chunks."""
        wired = wire(group, [rules for rules, _ in grid])
        # A value that is recomputed here has been handed on by the stage that first made it.
        own = group.ids
        made = [
            access
            for each in wired
            for access in each.outputs
            if (key := access.value.id) not in self._made_in and key[0] not in group.replicated
        ]
        needed = {a.key: a for _, _, inputs, _ in wired for a in inputs if a.value.id[0] not in own}
        values = distinct(access.value for access in needed.values())
        after = {self._made_in[value.id] for value in values if value.id in self._made_in}
        if any(op.traits.ordered for op in group.operations):
            after.update(self._last_ordered_stage)
        uploads: tuple[Transfer, ...] = ()
        downloads: tuple[Transfer, ...] = ()
        streamed: list[Access] = []
        drops: tuple[Value, ...] = ()
        if group.side == "cpu":
            keeps = [a for a in made if self._wanted(a.value, position, "cpu", "gpu")]
        else:
            after.update(self._last_gpu_stage)
            if absent := [a for a in needed.values() if a.value.id not in self._on_device]:
                uploads = self._uploads(wired, absent, position)
            streamed = [up.access for up in uploads if up.access.axis is not None]
            downloads = self._downloads(made, position, group.operations)
            keeps = [a for a in (*streamed, *made) if self._stays(a.value, position)]
            passing = {access.value.id for access in streamed}
            drops = self._spent([value for value in values if value.id not in passing], position)
        outliving = {access.key for access in keeps} | {down.access.key for down in downloads}
        may_fuse = any(x.operation.traits.terms or x.operation.traits.inline for x in wired)
        fuse = may_fuse and self._request.fuse and group.side == "gpu"
        return Stage(
            side=group.side,
            steps=tuple(dict.fromkeys(self._step_of[op.id] for op in group.operations)),
            instructions=instructions(wired, outliving, self._shared, self._callers, fuse=fuse),
            tilings=_tilings(grid),
            uploads=uploads,
            reads=tuple([access for access in needed.values() if access not in streamed]),
            downloads=downloads,
            keeps=tuple(keeps),
            drops=drops,
            after=tuple(sorted(after)),
            plain=is_plain(wired),
        )

    def _append(self, stage: Stage, made: Iterable[Value]) -> None:
        position, machine = len(self.stages), self._request.machine
        for value in made:
            self._made_in.setdefault(value.id, position)
        if any(op.traits.ordered for op in stage.operations):
            self._last_ordered_stage = [position]
        if stage.side == "gpu":
            self._last_gpu_stage = [position]
            stage = counted(stage, machine.piece_bytes)
            stored = [up.access for up in stage.uploads if up.access.axis is None]
            self._on_device.update({a.value.id: a.value for a in (*stored, *stage.keeps)})
            for value in stage.drops:
                del self._on_device[value.id]
        self.stages.append(_completed(stage, forecast=forecast(stage, machine)))

    def _held(self) -> list[Value]:
        """The stored values whose memory is the run's."""
        return [value for value in self._on_device.values() if value.id not in self._borrowed]

    def _read_later(self, value: Value, position: int, side: Side) -> bool:
        is_kept = side == "gpu" and value.id in self._kept
        return is_kept or self._last_group.get((side, value.id), -1) > position

    def _wanted(self, value: Value, position: int, *sides: Side) -> bool:
        return value.id in self._results or any(self._read_later(value, position, s) for s in sides)

    def _may_stay(self, value: Value) -> bool:
        return value.id in self._borrowed or not (self._naive or value.id in self._evicted)

    def _stays(self, value: Value, position: int) -> bool:
        read_later = self._may_stay(value) and self._read_later(value, position, "gpu")
        return read_later or value.id in self._staying

    def _spent(self, values: Iterable[Value], position: int) -> tuple[Value, ...]:
        return tuple([value for value in values if not self._stays(value, position)])

    def _uploads(
        self, wired: Sequence[Wired], needed: Sequence[Access], position: int
    ) -> tuple[Transfer, ...]:
        reader = {a.value.id: op.id for op, _, inputs, _ in reversed(wired) for a in inputs}
        ways = Counter(access.value.id for access in needed)
        whole = {access.value.id for access in needed if access.axis is None}
        # Each chunk would have to hold both its own share and the far part that it reads.
        far = (
            a.value for x in wired if any(r and reaches_far(r) for r in x.rules) for a in x.inputs
        )
        whole.update(value.id for value in far if self._stays(value, position))
        uploads: dict[Access, Transfer] = {}
        for access in needed:
            value = access.value
            # A value that is read along two different axes goes up whole, and is cut there.
            as_one = value.id in whole or (ways[value.id] > 1 and self._may_stay(value))
            moved = Access(value) if as_one else access
            reason = upload_reason(self._step_of[reader[value.id]])
            uploads.setdefault(moved, _transfer(moved, "up", reason))
        return tuple(uploads.values())

    def _downloads(
        self, made: Iterable[Access], position: int, operations: Sequence[Operation] = ()
    ) -> tuple[Transfer, ...]:
        kernels = {op.id for op in operations if op.traits.is_kernel and not op.is_inlined}
        downloads = []
        for access in made:
            value = access.value
            on_gpu_later = self._read_later(value, position, "gpu")
            if value.id in self._results and value.id not in self._staying:
                reason = self._result_reason
            elif self._read_later(value, position, "cpu"):
                reason = f"input of {self._first_step['cpu', value.id]}, on the CPU"
            elif value.id in self._staying or value.id in self._borrowed:
                continue
            elif self._naive and (value.id[0] in kernels or on_gpu_later):
                reason = "the naive plan downloads each step's outputs"
            elif on_gpu_later and value.id in self._evicted:
                reason = "spilled: there is no room to keep it on the device"
            else:
                continue
            downloads.append(_transfer(access, "down", reason))
        return tuple(downloads)


def _completed(draft: Stage, **fields: object) -> Stage:
    """Filled in where it is, since a copy would work out its cached properties again."""
    vars(draft).update(fields)
    return draft


def _tilings(grid: Grid) -> tuple[Tiling, ...]:
    return tuple([tiling for _, tiling in grid]) or _WHOLE


def _transfer(access: Access, way: Direction, reason: str) -> Transfer:
    """A transfer that has yet to be counted."""
    return Transfer(access, Crossing(access.value.name, way, reason, 0, 0), 0)
