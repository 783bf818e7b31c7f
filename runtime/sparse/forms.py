"""A table in the forms that the passes' kernels read. Generated kernels make them, and none waits for the device."""

from typing import Any

import torch
from torch import Tensor

from convgen.codegen.planning.sparse import TILE
from convgen.codegen.schedules.sparse import building
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.sparse.launching import launch


def ranks(found: Tensor) -> Tensor:
    """Numbers that sort a table's sites by which taps they have."""
    result = found.new_empty(found.shape[1])
    launch(building.ranks, (len(found),), found=found.T, ranks=result)
    return result


def reverse(found: Tensor, x_rows: int, lie_apart: bool) -> tuple[Tensor, Tensor | None]:
    """The table from x's side. Where the windows `lie_apart`, also its ranks."""
    taps = len(found)
    both = found.new_full((taps + lie_apart, x_rows), -1)
    launch(building.reverse, (taps,), found=found.T, reversed=both, x_rows=x_rows, lie_apart=int(lie_apart))
    return (both[:taps], both[taps]) if lie_apart else (both, None)


def tiles(found: Tensor, by_taps: Tensor | None, source_order: Tensor | None, own_order: Tensor | None) -> Tensors:
    """Per tile of sites: `targets`, its rows, and `counts` and `taps`, the taps that any of them has.

    For each of those taps, `neighbours` has the rows to read, and `mirrored` the opposite tap. An absent row is -1.
    """
    taps, count = len(found), -(-found.shape[1] // TILE)
    shapes = {"targets": (TILE,), "neighbours": (taps, TILE), "taps": (taps,), "mirrored": (taps,), "counts": ()}
    result = {name: found.new_empty((count, *shape)) for name, shape in shapes.items()}
    orders = _optional(found, by_taps=by_taps, x_order=source_order, y_order=own_order)
    launch(building.tiles, (taps,), found=found.T, **orders, **result)
    return result


def pairs(found: Tensor, x_order: Tensor | None, y_order: Tensor | None) -> Tensors:
    """Per tap, the first `counts` of `pairs` are the rows of x and of y that it joins."""
    taps, rows = found.shape
    result = {"pairs": found.new_empty(taps, 2, rows), "counts": found.new_empty(taps)}
    launch(building.pairs, (taps,), found=found.T, **_optional(found, x_order=x_order, y_order=y_order), **result)
    return result


def _optional(like: Tensor, **orders: Tensor | None) -> dict[str, Any]:
    """With a flag for each, so that one binary serves sorted sites and shuffled ones."""
    unread = like.new_empty(1, dtype=torch.int64)
    flags = {f"has_{name}": int(order is not None) for name, order in orders.items()}
    return {name: unread if order is None else order for name, order in orders.items()} | flags
