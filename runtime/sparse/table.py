"""A neighbour table, in the forms that kernels and PyTorch's operators read. Each form is made on first use."""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.schedules.sparse.building import RANK_BITS
from convgen.codegen.specs.window import Axis
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.sparse import forms, search
from convgen.runtime.sparse.sites import Sites, made_once

_UNSORTED_ROWS, _UNSORTED_TAPS = 1024, 8  # up to these, a sort takes longer than it saves
_BLOCK_ENTRIES = {True: 2**13, False: 2**19}  # on a CPU, a block's gathered rows should stay in the cache


class Block(NamedTuple):
    """Rows of a result that have similar taps."""

    targets: Tensor  # the rows
    taps: Tensor  # that any of them has
    sources: Tensor  # (rows, taps): the sorted sites to read, counted from 1, or 0 for none


def between(x: Sites, y: Sites, axes: tuple[Axis, ...], taps: search.Taps = None) -> "Table":
    """For y = conv(x), made once. `taps` picks and orders the window's taps, which otherwise run last axis fastest."""

    def make() -> Table:
        found, ranks = search.neighbours(x, y, axes, taps)
        mirrors = x is y and search.is_centred(axes) and _are_symmetric(taps, math.prod(axis.size for axis in axes))
        lie_apart = all(axis.extent <= axis.stride for axis in axes)
        return Table(found, len(x), x.order, y.order, ranks, mirrors, lie_apart)

    return x.shared_with(y, (axes, taps), make)


@lru_cache(maxsize=256)
def _are_symmetric(taps: search.Taps, window: int) -> bool:
    return taps is None or all(one + other == window - 1 for one, other in zip(taps, taps[::-1], strict=True))


class Table:
    def __init__(
        self,
        found: Tensor,
        x_rows: int,
        x_order: Tensor | None,
        y_order: Tensor | None,
        ranks: Tensor | None = None,
        mirrors: bool = False,
        lie_apart: bool = False,
    ) -> None:
        """`found` and `ranks` are as `search.neighbours` gives them. The orders lead from sorted sites to rows.

        It `mirrors` if reversing its taps reverses it. Its windows `lie_apart` if no site of x is in two of them.
        """
        self._found, self.x_order, self.y_order = found, x_order, y_order
        (self.taps, self.y_rows), self.x_rows = found.shape, x_rows
        self._ranks, self._mirrors, self._lie_apart = ranks, mirrors, lie_apart
        self._forms: dict[Hashable, Any] = {}

    def tiles(self, backwards: bool) -> Tensors:
        """For kernels that write rows of y, or `backwards` of x."""
        return self._forms.get(backwards) or made_once(self._forms, backwards, lambda: self._tiles(backwards))

    def pairs(self) -> Tensors:
        """For weight gradients."""
        return made_once(self._forms, "pairs", lambda: forms.pairs(self._found, self.x_order, self.y_order))

    def whole(self) -> Tensors:
        """For kernels that visit every tap: the table as it was found, with both orders."""

        def make() -> Tensors:
            orders = {"x_order": (self.x_order, self.x_rows), "y_order": (self.y_order, self.y_rows)}
            return {"found": self._found} | {
                name: torch.arange(rows, device=self._found.device) if order is None else order
                for name, (order, rows) in orders.items()
            }

        return made_once(self._forms, "whole", make)

    def blocks(self, backwards: bool) -> list[Block]:
        """`tiles` for PyTorch's operators. It waits for the device."""
        return made_once(self._forms, ("blocks", backwards), lambda: _blocks(*self._side(backwards)[::2]))

    def joined(self) -> tuple[Tensor, ...]:
        """`pairs` for PyTorch's operators: per tap, the rows of x above those of y. It waits for the device."""
        return made_once(self._forms, "joined", self._joined)

    def present(self) -> Tensor:
        """How many neighbours each row of y has."""
        return made_once(
            self._forms, "present", lambda: _in_rows((self._found >= 0).sum(0, dtype=torch.int32), self.y_order)
        )

    def windows(self) -> Tensor:
        """As (taps, rows of x): the row of y whose window has it at that tap, or -1."""
        found = _rows(search.reverse(self._found, self.x_rows), self.y_order)
        return found if self.x_order is None else torch.empty_like(found).index_copy_(1, self.x_order, found)

    def reversed(self) -> "Table":
        """With x and y exchanged."""
        return made_once(
            self._forms, "reversed", lambda: Table(self._side(True)[0], self.y_rows, self.y_order, self.x_order)
        )

    def _side(self, backwards: bool) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The table with a column for each site of the result, and the orders of the source and the result."""
        if backwards:
            return search.reverse(self._found, self.x_rows), self.y_order, self.x_order
        return self._found, self.x_order, self.y_order

    def _tiles(self, backwards: bool) -> Tensors:
        found, ranks, orders = self._found, self._ranks, (self.x_order, self.y_order)
        if backwards and self._mirrors:
            own = self.tiles(False)
            return own | {"taps": own["mirrored"]}
        if backwards:
            (found, ranks), orders = forms.reverse(found, self.x_rows, self._lie_apart), orders[::-1]
        # Sites with the same taps go together, so that a tile can skip the others.
        if found.shape[1] <= _UNSORTED_ROWS or (self.taps <= _UNSORTED_TAPS and not backwards):
            return forms.tiles(found, None, *orders)
        return forms.tiles(found, (forms.ranks(found) if ranks is None else ranks).argsort(stable=True), *orders)

    def _joined(self) -> tuple[Tensor, ...]:
        taps, sites = (self._found >= 0).nonzero().unbind(1)
        pairs = torch.stack([_rows(self._found[taps, sites], self.x_order), _rows(sites.int(), self.y_order)])
        return tuple(pairs.split(taps.bincount(minlength=self.taps).tolist(), 1))


def _in_rows(values: Tensor, order: Tensor | None) -> Tensor:
    """From sorted sites to the features' order."""
    return values if order is None else torch.empty_like(values).index_copy(0, order, values)


def _rows(sites: Tensor, order: Tensor | None) -> Tensor:
    """Sorted sites as rows of features. -1 stays."""
    if order is None:
        return sites
    return F.pad(order.int(), (1, 0), value=-1).index_select(0, (sites + 1).flatten()).view(sites.shape)


def _masks(found: Tensor) -> tuple[Tensor, int]:
    """A bit for each tap that a column has, and how many neighbouring taps share a bit if there are too many."""
    shared = -(-len(found) // RANK_BITS)
    values = 1 << torch.arange(-(-len(found) // shared), dtype=torch.int32, device=found.device)[:, None]
    masks = []
    for part in found.split(search.at_once(found, len(found)), 1):
        bits = part >= 0
        if shared > 1:
            bits = F.pad(bits, (0, 0, 0, -len(found) % shared)).unflatten(0, (len(values), shared)).any(1)
        masks.append(bits.int().mul_(values).sum(0, dtype=torch.int32))
    return torch.cat(masks), shared


def _by_taps(masks: Tensor) -> Tensor:
    """The columns in the order of a Gray code, in which neighbours differ in fewer taps than in that of the masks."""
    ranks = masks.clone()
    for shift in (1, 2, 4, 8, 16):
        ranks ^= ranks >> shift
    return ranks.argsort(stable=True)


def _blocks(found: Tensor, own_order: Tensor | None) -> list[Block]:
    (taps, count), (masks, shared), device = found.shape, _masks(found), found.device
    size, sites = 1 << max(_BLOCK_ENTRIES[found.is_cpu] // taps, 16).bit_length() - 1, _by_taps(masks)
    either = F.pad(masks[sites], (0, -count % size if count else size)).view(-1, size)
    while either.shape[1] > 1:
        either = torch.bitwise_or(*either.chunk(2, 1))
    block, used = (either >> torch.arange(taps, device=device) // shared & 1).nonzero().unbind(1)
    counts, entries = block.bincount(minlength=len(either)).tolist(), found.reshape(-1)
    targets, firsts = sites if own_order is None else own_order[sites], used * count
    if len(entries) < 2**31:  # narrow indices are faster
        sites, firsts = sites.int(), firsts.int()
    return [
        Block(own, listed, entries.index_select(0, (part + starts).view(-1)).add_(1).view(len(own), len(listed)))
        for own, part, listed, starts in zip(
            targets.split(size), sites[:, None].split(size), used.split(counts), firsts.split(counts), strict=True
        )
    ]
