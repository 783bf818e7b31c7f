"""A set of sites as MinkowskiEngine sees it, and the table that its rules put between two of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from convgen.codegen.specs.window import Axis
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.runtime.sparse import table
from convgen.runtime.sparse.box import Box
from convgen.runtime.sparse.sites import Sites
from convgen.runtime.sparse.table import Table

Stride = tuple[int, ...]


@dataclass(frozen=True)
class Map:
    """Sites count in units of their tensor stride, where MinkowskiEngine's coordinates are absolute."""

    sites: Sites
    shape: tuple[int, ...] | None = None  # the batch's and the spatial sizes, where a dense tensor told them
    padded: bool = False  # an op with `padding=` lies behind it, so `dense()` keeps the shape
    off_grid: bool = False  # some coordinates are no multiples of the tensor stride, so its sites are absolute too

    def units(self, stride: Stride) -> Stride:
        return (1,) * len(stride) if self.off_grid else stride

    def absolute(self, stride: Stride) -> Sites:
        """Its sites in cells of 1, in the same order."""
        sites, units = self.sites, (1, *self.units(stride))
        if set(units) == {1}:
            return sites
        box = Box(scaled(sites.box.low, units), scaled(sites.box.high, units))
        return sites.derived(
            ("absolute", units), lambda: Sites(sites.cells * sites.cells.new_tensor(units)[:, None], box, sites.order)
        )

    def rows_of(self, cells: Tensor, stride: Stride) -> Tensor:
        """The row at each of these cells of the stride's grid, or -1."""
        return self.sites.rows_of(cells * cells.new_tensor((1, *stride)) if self.off_grid else cells)


def between(
    fine: tuple[Map, Stride], coarse: tuple[Map, Stride], kernel: KernelGenerator, axes: tuple[Axis, ...], pools: bool
) -> Table:
    """The window slides over the `fine` sites, which a transposed layer has as its result. Each has its stride."""
    (x, unit), (y, coarse_unit) = fine, coarse
    if not (x.off_grid or y.off_grid) and coarse_unit == scaled(unit, tuple(axis.stride for axis in axes)):
        return table.between(x.sites, y.sites, axes, kernel.taps)
    if pools and kernel.kernel_size == kernel.kernel_stride and unit != coarse_unit:
        return x.sites.shared_with(y.sites, ("cells", unit, coarse_unit), lambda: _by_cell(fine, coarse))
    return table.between(x.absolute(unit), y.absolute(coarse_unit), in_cells(axes, unit), kernel.taps)


def in_cells(axes: tuple[Axis, ...], unit: Stride, stride: Stride | None = None) -> tuple[Axis, ...]:
    """The window between absolute sites, whose taps are counted in `unit`. With a `stride`, y's are in that."""
    steps = zip(axes, unit, stride or (1,) * len(axes), strict=True)
    return tuple(
        Axis(axis.size, step, axis.dilation * cells if axis.size > 1 else 1, (axis.before or 0) * cells)
        for axis, cells, step in steps
    )


def parents(fine: tuple[Map, Stride], coarse: tuple[Map, Stride]) -> Tensor:
    """For each fine row, the coarse row whose cell holds it, or -1."""
    coords = fine[0].absolute(fine[1]).coords()
    units = coords.new_tensor((1, *coarse[1]))
    return coarse[0].rows_of(torch.where(units > 0, coords // units.clamp(min=1), 0), coarse[1])


def _by_cell(fine: tuple[Map, Stride], coarse: tuple[Map, Stride]) -> Table:
    """A pool's window is a whole coarse cell, which may be huge. So a site's tap is its place among that cell's."""
    x, y, rows = fine[0].sites, coarse[0].sites, parents(fine, coarse)
    rows = rows if x.order is None else rows[x.order]
    sites = (rows >= 0).nonzero()[:, 0]
    cells, order = (rows[sites] if y.places is None else y.places[rows[sites]]).sort(stable=True)
    taps = torch.arange(len(cells), device=cells.device) - torch.searchsorted(cells, cells)
    count = 1 << int(taps.max()).bit_length() if len(taps) else 1  # rounded, so that few binaries serve
    found = torch.full((count, len(y)), -1, dtype=torch.int32, device=x.device)
    found[taps, cells] = sites[order].int()
    return Table(found, len(x), x.order, y.order, lie_apart=True)


def scaled(stride: Stride, steps: Stride) -> Stride:
    return tuple(unit * step for unit, step in zip(stride, steps, strict=True))
