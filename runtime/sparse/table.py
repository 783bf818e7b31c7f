"""A neighbour table, in the forms that kernels and PyTorch's operators read. Each form is made on first use."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.planning.sparse import TILE
from convgen.codegen.specs.window import Axis
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.sparse import search
from convgen.runtime.sparse.sites import Sites, made_once

_MASK_BITS = 31
_BLOCK_ENTRIES = {True: 2**13, False: 2**19}  # on a CPU, a block's gathered rows should stay in the cache


class Block(NamedTuple):
    """Rows of a result that have similar taps."""

    targets: Tensor  # the rows
    taps: Tensor  # that any of them has
    sources: Tensor  # (rows, taps): the sorted sites to read, counted from 1, or 0 for none


def between(x: Sites, y: Sites, axes: tuple[Axis, ...], taps: tuple[int, ...] | range | None = None) -> "Table":
    """For y = conv(x), made once. `taps` picks and orders the window's taps, which otherwise run last axis fastest."""

    def make() -> Table:
        found = search.neighbours(x, y, axes)
        return Table(
            found if taps is None else found.index_select(0, _on_device(taps, found.device)), len(x), x.order, y.order
        )

    return x.shared_with(y, (axes, taps), make)


@lru_cache(maxsize=256)
def _on_device(taps: tuple[int, ...] | range, device: torch.device) -> Tensor:
    """Copying them there waits for the device, so it is done once."""
    return torch.tensor(taps, device=device)


class Table:
    def __init__(self, found: Tensor, x_rows: int, x_order: Tensor | None, y_order: Tensor | None) -> None:
        """`found` is as `search.neighbours` gives it. The orders lead from sorted sites to rows of features."""
        self._found, self.x_order, self.y_order = found, x_order, y_order
        (self.taps, self.y_rows), self.x_rows = found.shape, x_rows
        self._forms: dict[Hashable, Any] = {}

    def tiles(self, backwards: bool) -> Tensors:
        """For kernels that write rows of y, or `backwards` of x, which are sorted by which taps they have.

        Per tile: `targets`, its rows; `counts` and `taps`, the taps that any of them has; and for each of those,
        `neighbours`, the rows to read. An absent row is -1.
        """
        return made_once(self._forms, ("tiles", backwards), lambda: _tiles(*self._side(backwards)))

    def pairs(self) -> Tensors:
        """For weight gradients. Per tap, the first `counts` of `pairs` are the rows of x and of y that it joins."""
        return made_once(self._forms, "pairs", self._pairs)

    def blocks(self, backwards: bool) -> list[Block]:
        """The same idea for PyTorch's operators. It waits for the device."""
        return made_once(self._forms, ("blocks", backwards), lambda: _blocks(*self._side(backwards)[::2]))

    def joined(self) -> tuple[Tensor, ...]:
        """`pairs` for PyTorch's operators: per tap, the rows of x above those of y. It waits for the device."""
        return made_once(self._forms, "joined", self._joined)

    def present(self) -> Tensor:
        """How many neighbours each row of y has."""
        return made_once(
            self._forms, "present", lambda: _in_rows((self._found >= 0).sum(0, dtype=torch.int32), self.y_order)
        )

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

    def _pairs(self) -> Tensors:
        exists, sites = self._found >= 0, torch.arange(self.y_rows, device=self._found.device)
        counted = exists.cumsum(1)
        # Those that exist move to the front, and the rest to the back.
        places = torch.where(exists, counted - 1, counted + (self.y_rows - 1 - sites))
        pairs = self._found.new_empty(self.taps, 2, self.y_rows)
        pairs[:, 0].scatter_(1, places, _rows(self._found, self.x_order))
        pairs[:, 1].scatter_(1, places, _rows(sites.int(), self.y_order).expand_as(places))
        return {"pairs": pairs, "counts": counted[:, -1].to(torch.int32, copy=True)}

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
    shared = -(-len(found) // _MASK_BITS)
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


def _tiles(found: Tensor, source_order: Tensor | None, own_order: Tensor | None) -> Tensors:
    taps, sites, spare = len(found), _by_taps(_masks(found)[0]), (0, -found.shape[1] % TILE)
    tiled = (
        F.pad(_rows(found.index_select(1, sites), source_order), spare, value=-1).view(taps, -1, TILE).transpose(0, 1)
    )
    unused = tiled.amax(2) < 0
    listed = unused.to(torch.uint8, memory_format=torch.contiguous_format).argsort(dim=1, stable=True)
    return {
        "targets": F.pad(_rows(sites.int(), own_order), spare, value=-1).view(-1, TILE),
        "neighbours": tiled.gather(1, listed[:, :, None].expand(-1, -1, TILE)).contiguous(),
        "taps": listed.int().contiguous(),
        "counts": taps - unused.sum(1, dtype=torch.int32),
    }
