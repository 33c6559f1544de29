"""The bytes and copies that a stage's uploads and downloads will take."""

from collections import Counter
from dataclasses import replace

from residency.core.pieces import count_pieces
from residency.core.spec import Spec
from residency.planner.schedule import Access, Stage, Transfer
from residency.planner.windows import ChunkWindows, arrivals, middle_of

_Moves = Counter[tuple[tuple[int, ...], ...]]
"""How many chunks move boxes of these shapes."""


def counted(stage: Stage, piece_bytes: int, *, exactly: bool = False) -> Stage:
    """The stage with each transfer's figures filled in.

    With halos, strides and cached parts, exact figures take a pass over every chunk. Rough ones
    serve to choose between plans.
    """
    if not (transfers := (*stage.uploads, *stage.downloads)):
        return stage
    chunks, ragged = stage.chunks, stage.ragged
    moves: dict[Access, _Moves] = {transfer.access: Counter() for transfer in transfers}
    placed = [access for access in moves if access.axes and access not in ragged]
    if placed and exactly:
        leaving = [down.access for down in stage.downloads if down.access in placed]
        for layout, arriving in arrivals(stage):
            for access, arrival in arriving.items():
                moves[access][tuple(access.shape(part.source) for part in arrival.fresh)] += 1
            for access in leaving:
                owned = layout.owned(access)
                moves[access][access.shape(owned),] += all(owned)
    elif stage.plain:
        for access in placed:
            moves[access][access.shape((chunks[0],)),] += len(chunks) - 1
            moves[access][access.shape((chunks[len(chunks) - 1],)),] += 1
    for access in moves:
        if not access.axes:
            moves[access][access.value.spec.shape,] = 1
        elif access in ragged or not (stage.plain or exactly):
            sides = zip(access.axes, stage.tilings, strict=False)
            box = tuple(range(-(-access.value.spec.shape[x or 0] // len(t))) for x, t in sides)
            if stage.tilings[1:] and access not in stage.outliving:
                box = (box[0], *ChunkWindows(stage, middle_of(stage)).held(access)[1:])
            moves[access][access.shape(box),] = stage.count
    uploads, downloads = (
        tuple(_counted(transfer, moves[transfer.access], piece_bytes) for transfer in each)
        for each in (stage.uploads, stage.downloads)
    )
    return replace(stage, uploads=uploads, downloads=downloads)


def _counted(transfer: Transfer, moves: _Moves, piece_bytes: int) -> Transfer:
    nbytes = copies = largest = 0
    for shapes, times in (+moves).items():
        specs = [Spec(shape, transfer.access.value.spec.dtype) for shape in shapes]
        moved = sum(spec.nbytes for spec in specs)
        nbytes += times * moved
        copies += times * sum(count_pieces(spec, piece_bytes) for spec in specs)
        largest = max(largest, moved)
    return Transfer(
        transfer.access, replace(transfer.crossing, nbytes=nbytes, copies=copies), largest
    )
