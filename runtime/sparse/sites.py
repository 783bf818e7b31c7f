"""A set of sites, which owns everything that is derived from it, so that all of that is freed with its tensors."""

import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.schedules.sparse import building
from convgen.codegen.specs import values
from convgen.runtime.base.tensors import DTYPE_NAMES
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse import launching
from convgen.runtime.sparse.box import Box

T = TypeVar("T")


class Sites:
    """Distinct cells, sorted. `order` gives each one's row in the features, and is None if those are sorted too."""

    def __init__(self, cells: Tensor, box: Box, order: Tensor | None = None) -> None:
        """`cells` is int64 of (1 + dims, rows), and lies within `box`. With one axis, it has their keys in that box."""
        self.count, self.dims, self.device = cells.shape[-1], len(box.low) - 1, cells.device
        if self.count > values.MAX_ROWS:
            raise SpecError(f"{self.count} sites are too many. Use at most {values.MAX_ROWS}.")
        vars(self)["keys" if cells.ndim == 1 else "cells"] = cells
        self.box, self.order = box, order
        self.known: dict[Hashable, Any] = {}  # what has been derived from them
        self._shared: weakref.WeakKeyDictionary[Sites, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

    @cached_property
    def cells(self) -> Tensor:
        return kept(self.box.cells, self.keys)

    @cached_property
    def keys(self) -> Tensor:
        return kept(self.box.keys, self.cells)

    @classmethod
    def of(cls, coords: Tensor) -> "Sites":
        """From checked coordinates, one row per site."""
        sites, firsts, inverse = cls.merging(coords)
        if firsts is not None and inverse is not None:
            row = int((firsts[inverse] != torch.arange(len(coords), device=coords.device)).nonzero()[0])
            raise SpecError(
                f"coords has {coords[row].tolist()} twice, in rows {int(firsts[inverse[row]])} and {row}. "
                "Merge the rows of each site first, as by their sum or mean."
            )
        return sites

    @classmethod
    @untraced
    def merging(cls, coords: Tensor) -> "tuple[Sites, Tensor | None, Tensor | None]":
        """The distinct rows, in order of first appearance. If any repeats: the first of each, and each row's site."""
        if not len(coords):
            return cls(coords.long().T, Box((0,) * coords.shape[1], (0,) * coords.shape[1])), None, None
        sort = _sorted_by_kernels if launching.kernels_serve(coords) else _sorted
        box, keys, order, repeats, is_shuffled = sort(coords)
        if not repeats:
            return cls(keys, box, order if is_shuffled else None), None, None
        distinct = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)  # each key's place among those that differ
        starts = torch.searchsorted(distinct, torch.arange(len(keys) - repeats, device=keys.device))
        firsts, appearance = order[starts].sort()
        rows = inverted(appearance)
        inverse = torch.empty_like(order).scatter_(0, order, rows[distinct])
        return cls(keys[starts], box, rows), firsts, inverse

    def __len__(self) -> int:
        return self.count

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites, (self.cells, self.box, self.order)

    @cached_property
    def places(self) -> Tensor | None:
        """The inverse of `order`."""
        return None if self.order is None else kept(inverted, self.order)

    def coords(self) -> Tensor:
        """A new tensor of (rows, 1 + dims), in the features' order."""
        return (
            self.cells.T.clone(memory_format=torch.contiguous_format)
            if self.places is None
            else self.cells.T[self.places]
        )

    def to(self, device: torch.device) -> "Sites":
        if device == self.device:
            return self
        return Sites(self.cells.to(device), self.box, None if self.order is None else self.order.to(device))

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """Made once for these sites."""
        return made_once(self.known, key, make)

    def shared_with(self, other: "Sites", key: Hashable, make: Callable[[], T]) -> T:
        """Made once for the two, and kept while both live. It must refer to neither."""
        return made_once(self.known_with(other), key, make)

    def known_with(self, other: "Sites") -> dict[Hashable, Any]:
        return self._shared.get(other) or self._shared.setdefault(other, {})

    def rows_of(self, coords: Tensor) -> Tensor:
        """The features' row for each of these coordinates, or -1."""
        if not len(self):
            return coords.new_full((len(coords),), -1, dtype=torch.int64)
        cells = coords.long().T
        low, high = (cells.new_tensor(ends)[:, None] for ends in (self.box.low, self.box.high))
        keys, wanted = self.keys, self.box.keys(cells)
        places = torch.searchsorted(keys, wanted).clamp(max=len(self) - 1)
        found = (keys[places] == wanted) & ((cells >= low) & (cells <= high)).all(0)
        return torch.where(found, places if self.order is None else self.order[places], -1)


def made_once(known: dict[Hashable, Any], key: Hashable, make: Callable[[], T]) -> T:
    """Threads that race all get the first one made."""
    made: T = known[key] if key in known else known.setdefault(key, kept(make))
    return made


def kept(make: Callable[..., T], *arguments: Any) -> T:
    """What is made in inference mode could not be saved for a later backward pass."""
    with torch.inference_mode(False), torch.no_grad():
        return make(*arguments)


def inverted(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(
        0, permutation, torch.arange(len(permutation), device=permutation.device)
    )


def _sorted(coords: Tensor) -> tuple[Box, Tensor, Tensor, int, bool]:
    """Their box, their sorted keys and the row of each, how many repeat an earlier one, and whether any has moved."""
    cells = coords.T.to(torch.int64, memory_format=torch.contiguous_format)
    box = Box(*map(tuple, torch.stack([cells.amin(1), cells.amax(1)]).tolist()))
    unsorted = box.keys(cells)
    keys, order = unsorted.sort(stable=True)
    repeats, moved = torch.stack([(keys[1:] == keys[:-1]).sum(), (keys != unsorted).sum()]).tolist()
    return box, keys, order, repeats, bool(moved)


def _sorted_by_kernels(coords: Tensor) -> tuple[Box, Tensor, Tensor, int, bool]:
    """The same, with one wait for the device."""
    coords = launching.prepared(coords if coords.dtype == torch.int32 else coords.long())
    (rows, axes), (low, high) = coords.shape, coords.aminmax(dim=0)
    keys, kind = coords.new_empty(rows, dtype=torch.int64), (axes, DTYPE_NAMES[coords.dtype])
    launching.launch(building.keys, kind, coords=coords, low=low, high=high, keys=keys)
    keys, order = keys.sort(stable=True)
    facts = keys.new_empty(2 * (axes - -rows // building.SURVEYED))
    launching.launch(building.survey, kind, keys=keys, order=order, low=low, high=high, facts=facts)
    told = facts.tolist()
    box = Box(tuple(told[:axes]), tuple(told[axes : 2 * axes]))
    box.check()  # or the keys have wrapped
    found = box, keys, order, sum(told[2 * axes :: 2]), any(told[2 * axes + 1 :: 2])
    return launching.vouched(kind, coords.device, found, lambda: _sorted(coords))


def checked_coords(coords: Any, name: str = "coords") -> Tensor:
    """Whole numbers, as (rows, 1 + dims)."""
    if not isinstance(coords, Tensor) or coords.ndim != 2 or not 1 <= coords.shape[1] - 1 <= values.MAX_DIMS:
        found = f"has shape {tuple(coords.shape)}" if isinstance(coords, Tensor) else f"is a {type(coords).__name__}"
        raise SpecError(
            f"{name} {found}. Pass a row per site: its batch index, then 1 to {values.MAX_DIMS} coordinates."
        )
    if coords.dtype == torch.bool or coords.is_complex():
        raise SpecError(f"{name} has dtype {coords.dtype}. Use an integer dtype.")
    if not coords.is_floating_point():
        return coords
    wrong = (coords != coords.floor()) | (coords.abs() > 2**62) | coords.isinf()
    if wrong.any():
        row = int(wrong.any(1).nonzero()[0])
        raise SpecError(f"{name} has {coords[row].tolist()} in row {row}, which are not whole numbers. Quantise first.")
    return coords.detach().long()
