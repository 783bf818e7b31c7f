"""An axis that is split between ranks. Each works out, with no message, what every other one needs of its cells."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgen.codegen.specs import pieces
from convgen.codegen.specs.pieces import Line, Piece
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import joined_along


class _Run(NamedTuple):
    owner: int
    cells: range  # of the owner's shard


def shard(size: int, ranks: int, rank: int) -> range:
    """As DTensor splits an axis. The last shards may be short or empty."""
    each = -(-size // ranks)
    return range(min(rank * each, size), min(rank * each + each, size))


@dataclass(frozen=True)
class Halos:
    pieces: tuple[Piece, ...]  # by rank
    runs: tuple[tuple[_Run, ...], ...]  # that make up each piece's cells

    def extended(self, own: Tensor, axis: int, last: bool, mesh: Any, mesh_axis: int) -> Tensor:
        """This rank's piece, from its shard. All ranks must call it, and all or none must take its gradient."""
        rank = mesh.get_local_rank(mesh_axis)
        sent = [[run.cells for run in runs if run.owner == rank != other] for other, runs in enumerate(self.runs)]
        coming = [
            [len(run.cells) for run in self.runs[rank] if run.owner == other != rank] for other in range(len(self.runs))
        ]
        if not any(run.owner != other for other, runs in enumerate(self.runs) for run in runs):
            parts = [own.narrow(axis, run.cells.start, len(run.cells)) for run in self.runs[rank]]
            return joined_along(parts, axis, last) if len(parts) > 1 else parts[0]
        rows = own.movedim(axis, 0)
        leaving = torch.cat([rows[:0], *(rows[run.start : run.stop] for runs in sent for run in runs)]).contiguous()
        counts = [sum(lengths) for lengths in coming]
        arrived = torch_internals.all_to_all(leaving, counts, [sum(map(len, runs)) for runs in sent], mesh, mesh_axis)
        arrived = arrived.movedim(0, axis)
        waiting = [
            list(one.split(lengths, axis)) if lengths else []
            for one, lengths in zip(arrived.split(counts, axis), coming, strict=True)
        ]
        parts = [
            own.narrow(axis, cells.start, len(cells)) if owner == rank else waiting[owner].pop(0)
            for owner, cells in self.runs[rank]
        ]
        # With no cell from it, this rank would stay out of the exchange's backward pass, and the others would wait.
        return joined_along([*parts, arrived.narrow(axis, 0, 0)], axis, last)


@lru_cache(maxsize=1024)
def plan(line: Line, size: int, each: int, positions: int, ranks: int) -> Halos:
    """For shards of `each` cells. A rank with no position computes the last, so that all take the same steps."""
    mode, (before, after) = line.axis.mode, line.pads
    within = range(size) if mode == "zeros" else range(-max(before, 0), size + max(after, 0))
    own = (shard(positions, ranks, rank) or range(positions - 1, positions) for rank in range(ranks))
    found = tuple(line.piece(one, size, within) for one in own)
    return Halos(found, tuple(_by_owner(pieces.folded(piece.cells, size, mode), each) for piece in found))


def _by_owner(runs: list[range], each: int) -> tuple[_Run, ...]:
    return tuple(
        _Run(owner, range(max(run.start - owner * each, 0), min(run.stop - owner * each, each)))
        for run in runs
        for owner in range(run.start // each, (run.stop - 1) // each + 1)
    )
