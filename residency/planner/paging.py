"""The strategy "unified": the resident plan on managed memory, with hints from the graph.

The graph tells who reads each value and who writes it, which the driver can only guess.
"""

from collections import Counter
from dataclasses import replace

from residency.core.copies import TINY_BYTES, Advice
from residency.ir.nodes import Value
from residency.planner.schedule import Hint, Paging, Stage, Transfer


def paged(stage: Stage, *, prefetch: bool) -> Stage:
    if stage.side == "cpu":
        return stage
    uploads, downloads = (tuple(map(_at_once, each)) for each in (stage.uploads, stage.downloads))
    paging = _hints(stage) if prefetch else Paging()
    return replace(stage, uploads=uploads, downloads=downloads, paging=paging)


def _at_once(transfer: Transfer) -> Transfer:
    return replace(transfer, crossing=replace(transfer.crossing, copies=1))


def _hints(stage: Stage) -> Paging:
    reads = Counter(access.value for each in stage.instructions for access in each.inputs)
    kept, leaving = [a.value for a in stage.keeps], [d.access.value for d in stage.downloads]

    def arriving(value: Value) -> Hint:
        if value.spec.nbytes < TINY_BYTES and reads[value] == 1 and value in stage.drops:
            advice: tuple[Advice, ...] = ("preferred on the CPU", "accessed by the GPU")
            return Hint(value, advice, None, "it is small, and is read once")
        return Hint(value, ("read-mostly",), "gpu", "the GPU only reads it")

    def made(value: Value) -> Hint:
        if value not in leaving:
            return Hint(value, ("preferred on the GPU",), None, "only the GPU reads it")
        if value in kept:
            return Hint(value, ("read-mostly",), "cpu", "both sides read it")
        return Hint(value, (), "cpu", "only the host reads it")

    before = tuple(arriving(up.access.value) for up in stage.uploads)
    return Paging(before, tuple(made(a.value) for a in stage.outliving), prefetches_new=True)
