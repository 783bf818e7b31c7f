"""From points to voxels, and back."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.runtime.sparse.sites import Sites


class PointToVoxel:
    """Sizes and ranges come in x, y, z order. Cells, and the attributes here, are in z, y, x order."""

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        # In float32, as spconv has them: a point on a border then falls on the same side.
        sizes, ends = (numpy.array(one, numpy.float32).reshape(-1) for one in (vsize_xyz, coors_range_xyz))
        self.ndim, self.device = len(sizes), torch.device(device)
        with blame("PointToVoxel"):
            if not self.ndim or len(ends) != 2 * self.ndim or not (sizes > 0).all() or not numpy.isfinite(ends).all():
                raise SpecError("it needs a positive size for each axis, and as the range all lows and then all highs.")
            self.num_point_features = values.integer("num_point_features", num_point_features, least=self.ndim)
            self.max_num_voxels = values.integer("max_num_voxels", max_num_voxels)
            self.max_num_points_per_voxel = values.integer("max_num_points_per_voxel", max_num_points_per_voxel)
            lows, highs = ends.reshape(2, -1)[:, ::-1]
            self.vsize, self.coors_range = sizes[::-1].tolist(), [*lows.tolist(), *highs.tolist()]
            self.grid_size = [math.floor(float(cells) + 0.5) for cells in (highs - lows) / sizes[::-1]]
            if not all(0 < cells <= values.MAX_EXTENT for cells in self.grid_size):
                raise SpecError(f"the grid would be {self.grid_size[::-1]}. Put all lows first, and then all highs.")

    def __call__(self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False) -> tuple[Tensor, ...]:
        """The voxels as (voxels, points, features), their cells, and their counts of points."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self,
        pc: Tensor,
        clear_voxels: bool = True,  # noqa: ARG002 - each call has new ones
        empty_mean: bool = False,
    ) -> tuple[Tensor, ...]:
        """Also each point's voxel, or -1. With `empty_mean`, a voxel's spare places hold its points' mean."""
        points, most = self._checked(pc), self.max_num_points_per_voxel
        lows, sizes, grid = map(points.new_tensor, (self.coors_range[: self.ndim], self.vsize, self.grid_size))
        scaled = ((points[:, : self.ndim].flip(1) - lows) / sizes).floor()
        inside = ((scaled >= 0) & (scaled < grid)).all(1).nonzero()[:, 0]
        cells = scaled[inside].int()
        _, firsts, voxel = Sites.merging(cells)
        if firsts is None or voxel is None:
            firsts = voxel = torch.arange(len(cells), device=points.device)
        count = min(len(firsts), self.max_num_voxels)
        ids = inside.new_full((len(points),), -1).index_copy_(0, inside, voxel.masked_fill(voxel >= count, -1))

        # A point's place in its voxel is how far behind the voxel's first a stable sort leaves it.
        voxel, order = voxel.sort(stable=True)
        counts = voxel.bincount(minlength=len(firsts))
        place = torch.arange(len(voxel), device=points.device) - (counts.cumsum(0) - counts)[voxel]
        stored = ((voxel < count) & (place < most)).nonzero()[:, 0]
        voxels, counts = points.new_zeros(count, most, points.shape[1]), counts[:count].clamp(max=most)
        voxels[voxel[stored], place[stored]] = points[inside[order[stored]]]
        if empty_mean:
            is_spare = torch.arange(most, device=points.device) >= counts[:, None]
            voxels = torch.where(is_spare[..., None], voxels.sum(1, keepdim=True) / counts[:, None, None], voxels)
        return voxels, cells[firsts[:count]], counts.int(), ids

    def _checked(self, pc: Any) -> Tensor:
        if not isinstance(pc, Tensor) or pc.ndim != 2 or pc.shape[1] != self.num_point_features:
            found = f"have shape {tuple(pc.shape)}" if isinstance(pc, Tensor) else f"are a {type(pc).__name__}"
            raise SpecError(f"PointToVoxel: the points {found}. Pass a tensor of (points, {self.num_point_features}).")
        if pc.device.type != self.device.type:
            raise SpecError(f"PointToVoxel: the points are on {pc.device}. Move them to {self.device}, its device.")
        return pc.detach().float()


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """For each point its voxel's row, or `invalid_value` if it has none."""
    spare = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, spare])[pc_voxel_id.to(seg_res_features.device)]
