"""MinkowskiEngine's kernels as windows: where their taps lie, and in which order."""

import itertools
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.window import Axis
from convgen.compat.minkowski.enums import RegionType
from convgen.runtime.sparse import reach
from convgen.runtime.sparse.sites import Sites


class KernelGenerator:
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Any = None,
        dimension: Any = -1,
    ) -> None:
        dims = values.integer("dimension", dimension, most=values.MAX_DIMS)
        spec = Spec("sparse_conv", dims=dims, kernel_size=kernel_size, stride=stride, dilation=dilation)
        self.kernel_size, self.kernel_stride, self.kernel_dilation = map(
            list, (spec.kernel_size, spec.stride, spec.dilation)
        )
        self.is_transpose, self.expand_coordinates, self.dimension = is_transpose, expand_coordinates, dims
        self.region_type, self.region_offsets, self.axis_types = region_type, region_offsets, axis_types
        if region_type not in (RegionType.HYPER_CUBE, RegionType.HYPER_CROSS):
            raise SpecError(f"region_type = {region_type} is not supported. Use RegionType.HYPER_CUBE or HYPER_CROSS.")
        if region_type is RegionType.HYPER_CROSS and any(size % 2 == 0 for size in self.kernel_size):
            raise SpecError(f"a cross of kernel_size = {self.kernel_size} has no centre. Use odd sizes.")
        self.kernel_volume = len(self.taps)

    @cached_property
    def taps(self) -> tuple[int, ...]:
        """In the order of the `kernel` parameter, each as its number in a window whose last axis runs fastest."""
        steps = [math.prod(self.kernel_size[axis + 1 :]) for axis in range(self.dimension)]
        if self.region_type is RegionType.HYPER_CUBE:  # the first axis runs fastest
            offsets = [range(0, size * step, step) for size, step in zip(self.kernel_size, steps, strict=True)]
            return tuple(map(sum, itertools.product(*offsets[::-1])))
        centre = math.prod(self.kernel_size) // 2
        arms = (
            (away * step for away in (*range(1, size // 2 + 1), *range(-(size // 2), 0)))
            for size, step in zip(self.kernel_size, steps, strict=True)
        )
        return (centre, *(centre + offset for arm in arms for offset in arm))

    def axes(self, pools: bool) -> tuple[Axis, ...]:
        """An odd window is centred on its site. An even one starts there, as does a pool as wide as its stride."""
        if pools and self.kernel_size == self.kernel_stride:
            return tuple(Axis(size, size) for size in self.kernel_size)
        sizes = zip(self.kernel_size, self.kernel_stride, self.kernel_dilation, strict=True)
        return tuple(
            Axis(size, step, apart if size > 1 else 1, size // 2 * apart * (size % 2)) for size, step, apart in sizes
        )

    def reached(self, sites: Sites, axes: tuple[Axis, ...], transposed: bool, shape: tuple[int, ...] | None) -> Sites:
        """As `reach.reached`, for this region's taps."""
        if self.region_type is RegionType.HYPER_CUBE:
            return reach.reached(sites, axes, transposed, shape)
        centres = [replace(axis, size=1, before=(axis.before or 0) - axis.extent // 2) for axis in axes]
        arms = [(*centres[:index], axis, *centres[index + 1 :]) for index, axis in enumerate(axes)]
        return sites.derived(
            ("cross", axes, transposed, shape),
            lambda: reach.union([reach.reached(sites, arm, transposed, shape) for arm in arms]),
        )
