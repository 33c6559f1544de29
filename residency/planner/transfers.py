"""The bytes and copies that a stage's uploads and downloads will take."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from residency.core.pieces import count_pieces
from residency.planner.schedule import Access, Stage, Transfer
from residency.planner.windows import arrivals

_Moves = Counter[tuple[int, ...]]
"""How many chunks move ranges of these lengths."""


def counted(stage: Stage, piece_bytes: int, *, exactly: bool = False) -> Stage:
    """The stage with each transfer's figures filled in.

    With halos and strides, exact figures take a pass over every chunk. Rough ones serve to choose
    between plans.
    """
    if not (transfers := (*stage.uploads, *stage.downloads)):
        return stage
    chunks, ragged = stage.chunks, stage.ragged
    moves: dict[Access, _Moves] = {transfer.access: Counter() for transfer in transfers}
    chunked = [access for access in moves if access.axis is not None]
    if stage.plain:
        for access in set(chunked) - ragged:
            moves[access][len(chunks[0]),] += len(chunks) - 1
            moves[access][len(chunks[len(chunks) - 1]),] += 1
    elif chunked and exactly:
        leaving = [down.access for down in stage.downloads if down.access not in ragged]
        for layout, arriving in arrivals(stage):
            for access, arrival in arriving.items():
                moves[access][tuple(map(len, arrival.fresh))] += 1
            for access in leaving:
                moves[access][len(layout.owned(access)),] += 1
    for access in moves:
        if access.axis is None:
            moves[access] = Counter({(0,): 1})
        elif access in ragged or not (stage.plain or exactly):
            guess = -(-access.value.spec.shape[access.axis] // len(chunks))
            moves[access][guess,] = len(chunks)
    uploads, downloads = (
        tuple(_counted(transfer, moves[transfer.access], piece_bytes) for transfer in each)
        for each in (stage.uploads, stage.downloads)
    )
    return replace(stage, uploads=uploads, downloads=downloads)


def _counted(
    transfer: Transfer, moves: Mapping[tuple[int, ...], int], piece_bytes: int
) -> Transfer:
    nbytes = copies = largest = 0
    for lengths, times in moves.items():
        specs = [transfer.access.spec(length) for length in lengths]
        moved = sum(spec.nbytes for spec in specs)
        nbytes += times * moved
        copies += times * sum(count_pieces(spec, piece_bytes) for spec in specs)
        largest = max(largest, moved)
    return Transfer(
        transfer.access, replace(transfer.crossing, nbytes=nbytes, copies=copies), largest
    )
