"""MinkowskiEngine's pools over a window."""

from typing import Any

import torch

from convgen.codegen.errors import blame
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.compat.minkowski.windowed import Windowed
from convgen.runtime.base.untraced import untraced

_FLT_MAX = torch.finfo(torch.float32).max


class _Pools(Windowed):
    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
        *,
        padding: Any = None,
        expand_coordinates: bool = False,
    ) -> None:
        super().__init__(
            kernel_generator, padding, expand_coordinates, kernel_size, stride, dilation, dimension=dimension
        )

    @untraced
    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        op = self._op()
        with blame(type(self).__name__):
            key, sizes, found = self._prepare(op, input, coordinates, None)
        (features,) = op.run(sizes, found.reversed() if self.is_transpose else found, {"x": input.F})
        if self.op == "max_pool" and (coordinates is not None or not self._fills_every_window()):
            features = features.masked_fill(
                found.present()[:, None] == 0, -min(_FLT_MAX, torch.finfo(features.dtype).max)
            )
        return input.on(key, features)

    def _fills_every_window(self) -> bool:
        return self.padding is not None or (
            max(self.kernel_generator.kernel_stride) == 1 and not self.expand_coordinates
        )


class MinkowskiMaxPooling(_Pools):
    op = "max_pool"


class MinkowskiAvgPooling(_Pools):
    op = "avg_pool"


class MinkowskiSumPooling(_Pools):
    op = "sum_pool"


class MinkowskiPoolingTranspose(_Pools):
    """Each site gets the sum of the coarse ones whose windows hold it."""

    op, is_transpose = "sum_pool", True

    def __init__(
        self,
        kernel_size: Any,
        stride: Any,
        dilation: Any = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            kernel_size, stride, dilation, kernel_generator, dimension, expand_coordinates=expand_coordinates
        )
