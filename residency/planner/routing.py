"""From groups of operations to stages: what each uploads, reads, downloads, keeps and drops.

A value goes up in the first GPU stage that reads it, and stays until the last one has. It comes
down in the stage that makes it, if the host needs it. So it crosses at most once each way. With
`resident` off, nothing stays on the device, which gives the naive plan's round trips.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from residency.core.costs import Machine, Side
from residency.core.crossings import Crossing, Direction
from residency.core.pieces import count_pieces
from residency.graph.nodes import Graph, Operation, Value, ValueId, distinct
from residency.planner.chunks import choose_chunks
from residency.planner.grouping import Group
from residency.planner.schedule import Access, Chunking, Instruction, Key, Stage, Transfer

_Wired = tuple[Operation, tuple[Access, ...], tuple[Access, ...]]
"""An operation with its inputs and outputs."""


def route(
    graph: Graph,
    groups: Sequence[Group],
    machine: Machine,
    chunk_bytes: int | None,
    *,
    resident: bool,
) -> tuple[Stage, ...]:
    router = _Router(graph, groups, machine.piece_bytes, resident)
    router.fetch_device_inputs()
    for position, group in enumerate(groups):
        router.add(position, group, choose_chunks(group, machine, chunk_bytes))
    return tuple(router.stages)


class _Router:
    def __init__(self, graph: Graph, groups: Sequence[Group], piece_bytes: int, resident: bool):
        self.stages: list[Stage] = []
        self._piece_bytes = piece_bytes
        self._resident = resident
        self._host_inputs = {value.id for value in graph.on_host}
        self._results = {value.id for value in graph.results}
        self._step_of = {op.id: step.name for step in graph.steps for op in step.operations}
        self._shared = _shared_values(graph)
        #: For each side and value, the last group that reads it there and the first step.
        self._last_group: dict[tuple[Side, ValueId], int] = {}
        self._first_step: dict[tuple[Side, ValueId], str] = {}
        for position, group in enumerate(groups):
            for op in group.operations:
                for value in op.inputs:
                    self._last_group[group.side, value.id] = position
                    self._first_step.setdefault((group.side, value.id), self._step_of[op.id])
        self._on_device = {value.id: value for value in graph.on_device}
        self._made_in: dict[ValueId, int] = {}
        self._last_gpu_stage: list[int] = []

    def fetch_device_inputs(self) -> None:
        """A first stage that downloads what starts on the device alone and the host needs."""
        stored = [Access(value, None) for value in self._on_device.values()]
        absent = [access for access in stored if access.value.id not in self._host_inputs]
        downloads = self._downloads(absent, -1, Chunking())
        drops = self._drops(self._on_device.values(), -1)
        if downloads or drops:
            reads = tuple(download.access for download in downloads)
            stage = Stage("gpu", (), (), Chunking(), (), reads, downloads, (), drops, ())
            self._append(stage, [access.value for access in reads])

    def add(self, position: int, group: Group, chunks: Chunking) -> None:
        wired = _wire(group, chunks)
        made = [access for _, _, outputs in wired for access in outputs]
        own = {op.id for op in group.operations}
        needed = {a.key: a for _, inputs, _ in wired for a in inputs if a.value.id[0] not in own}
        values = distinct(access.value for access in needed.values())
        after = {self._made_in[value.id] for value in values if value.id in self._made_in}
        uploads: tuple[Transfer, ...] = ()
        downloads: tuple[Transfer, ...] = ()
        streamed: dict[Key, Access] = {}
        drops: tuple[Value, ...] = ()
        if group.side == "cpu":
            keeps = [a for a in made if self._wanted(a.value, position, "cpu", "gpu")]
        else:
            after.update(self._last_gpu_stage)
            uploads = self._uploads(wired, list(needed.values()), chunks)
            streamed = {up.access.key: up.access for up in uploads if up.access.axis is not None}
            downloads = self._downloads(made, position, chunks, group.operations)
            keeps = [a for a in (*streamed.values(), *made) if self._stays(a.value, position)]
            stored = [up.access for up in uploads if up.access.axis is None] + keeps
            self._on_device.update({access.value.id: access.value for access in stored})
            drops = self._drops(values, position)
        outliving = {access.key for access in (*keeps, *(down.access for down in downloads))}
        stage = Stage(
            side=group.side,
            steps=tuple(dict.fromkeys(self._step_of[op.id] for op in group.operations)),
            instructions=self._instructions(wired, outliving),
            chunks=chunks,
            uploads=uploads,
            reads=tuple(access for key, access in needed.items() if key not in streamed),
            downloads=downloads,
            keeps=tuple(keeps),
            drops=drops,
            after=tuple(sorted(after)),
        )
        self._append(stage, [access.value for access in made])

    def _append(self, stage: Stage, made: Iterable[Value]) -> None:
        self._made_in.update({value.id: len(self.stages) for value in made})
        if stage.side == "gpu":
            self._last_gpu_stage = [len(self.stages)]
        self.stages.append(stage)

    def _read_later(self, value: Value, position: int, side: Side) -> bool:
        return self._last_group.get((side, value.id), -1) > position

    def _wanted(self, value: Value, position: int, *sides: Side) -> bool:
        return value.id in self._results or any(self._read_later(value, position, s) for s in sides)

    def _stays(self, value: Value, position: int) -> bool:
        return self._resident and self._read_later(value, position, "gpu")

    def _drops(self, values: Iterable[Value], position: int) -> tuple[Value, ...]:
        spent = [v for v in values if v.id in self._on_device and not self._stays(v, position)]
        return tuple(self._on_device.pop(value.id) for value in spent)

    def _uploads(
        self, wired: Sequence[_Wired], needed: Sequence[Access], chunks: Chunking
    ) -> tuple[Transfer, ...]:
        reader = {a.value.id: op.id for op, inputs, _ in reversed(wired) for a in inputs}
        ways = Counter(access.value.id for access in needed)
        uploads = {}
        for access in needed:
            value = access.value
            if value.id not in self._on_device:
                # A value that is read along two different axes goes up whole, and is cut there.
                moved = access if ways[value.id] == 1 else Access(value, None)
                reason = f"input of {self._step_of[reader[value.id]]}"
                uploads[value.id] = self._transfer(moved, "up", reason, chunks)
        return tuple(uploads.values())

    def _downloads(
        self,
        made: Iterable[Access],
        position: int,
        chunks: Chunking,
        operations: Sequence[Operation] = (),
    ) -> tuple[Transfer, ...]:
        kernels = {op.id for op in operations if op.traits.is_kernel}
        downloads = []
        for access in made:
            value = access.value
            if value.id in self._results:
                reason = "result of the pipeline"
            elif self._read_later(value, position, "cpu"):
                reason = f"input of {self._first_step['cpu', value.id]}, on the CPU"
            elif not self._resident and (
                value.id[0] in kernels or self._read_later(value, position, "gpu")
            ):
                reason = "the naive plan downloads each step's outputs"
            else:
                continue
            downloads.append(self._transfer(access, "down", reason, chunks))
        return tuple(downloads)

    def _transfer(self, access: Access, way: Direction, reason: str, chunks: Chunking) -> Transfer:
        count = 1 if access.axis is None else len(chunks)
        first, last = (access.spec(len(chunks[index])) for index in (0, count - 1))
        copies = (count - 1) * count_pieces(first, self._piece_bytes)
        copies += count_pieces(last, self._piece_bytes)
        value = access.value
        return Transfer(access, Crossing(value.name, way, reason, value.spec.nbytes, copies))

    def _instructions(
        self, wired: Sequence[_Wired], outliving: set[Key]
    ) -> tuple[Instruction, ...]:
        seen = set(outliving)
        instructions = []
        for op, inputs, outputs in reversed(wired):
            frees = {access.key: access for access in (*inputs, *outputs) if access.key not in seen}
            seen.update(frees)
            chunked = any(access.axis is not None for access in inputs)
            at_risk = tuple(
                op.traits.may_write and (a.value.id in self._shared or (chunked and a.axis is None))
                for a in inputs
            )
            instructions.append(Instruction(op, inputs, outputs, at_risk, tuple(frees.values())))
        return tuple(reversed(instructions))


def _shared_values(graph: Graph) -> set[ValueId]:
    """The values whose memory more than one reader may see. A kernel's result may be a view."""
    reads = Counter(value.id for op in graph.operations for value in op.inputs)
    shared = {key for key, count in reads.items() if count > 1} | {v.id for v in graph.results}
    shared.update(value.id for value in graph.on_device)
    for op in graph.operations:
        sees_shared = not op.traits.may_write and any(value.id in shared for value in op.inputs)
        if op.traits.is_kernel and (sees_shared or len(op.outputs) > 1):
            shared.update(value.id for value in op.outputs)
    return shared


def _wire(group: Group, chunks: Chunking) -> list[_Wired]:
    wired = []
    for index, op in enumerate(group.operations):
        cut = group.cuts[index] if len(chunks) > 1 else None
        inputs = map(Access, op.inputs, cut.inputs if cut else [None] * len(op.inputs))
        outputs = map(Access, op.outputs, cut.outputs if cut else [None] * len(op.outputs))
        wired.append((op, tuple(inputs), tuple(outputs)))
    return wired
