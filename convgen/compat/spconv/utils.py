"""spconv's voxelisers for NumPy arrays. Programs take it for 1.x if it has a `VoxelGenerator`."""

from typing import Any, ClassVar

import numpy
import torch

from convgen.codegen.errors import SpecError
from convgen.compat.spconv import tensorview
from convgen.compat.spconv.pytorch.utils import PointToVoxel


class _Point2Voxel:
    dims: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Any,
        coors_range_xyz: Any,
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        limits = (num_point_features, max_num_voxels, max_num_points_per_voxel)
        self._voxeliser = PointToVoxel(vsize_xyz, coors_range_xyz, *limits)
        self.grid_size = self._voxeliser.grid_size
        if self._voxeliser.ndim != self.dims:
            raise SpecError(f"{type(self).__name__}: vsize_xyz has {self._voxeliser.ndim} sizes. Give {self.dims}.")

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        """The voxels, their cells and their counts of points."""
        return self._run(points, clear_voxels, empty_mean=False)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> tuple[tensorview.Tensor, ...]:
        return self._run(points, clear_voxels, empty_mean=True)

    def _run(self, points: Any, clear_voxels: bool, empty_mean: bool) -> tuple[tensorview.Tensor, ...]:
        array = points.numpy() if hasattr(points, "numpy") else numpy.array(points)  # also of the real cumm's
        results = self._voxeliser(torch.from_numpy(array), clear_voxels, empty_mean)
        return tuple(tensorview.from_numpy(one.numpy()) for one in results)


class Point2VoxelCPU1d(_Point2Voxel):
    dims = 1


class Point2VoxelCPU2d(_Point2Voxel):
    dims = 2


class Point2VoxelCPU3d(_Point2Voxel):
    dims = 3


class Point2VoxelCPU4d(_Point2Voxel):
    dims = 4
