"""Between dense tensors and MinkowskiEngine's."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from convgen import sparse
from convgen.codegen.errors import SpecError
from convgen.compat.minkowski.maps import Map
from convgen.compat.minkowski.rows import ACROSS_TENSORS, Rows, cat
from convgen.compat.minkowski.sharing import manager_for_a_new_tensor
from convgen.compat.minkowski.sitewise import MinkowskiLinear
from convgen.compat.minkowski.tensor import SparseTensor, TensorField
from convgen.compat.minkowski.windowed import MinkowskiModuleBase

__all__ = [
    "MinkowskiLinear",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "cat",
    "dense_coordinates",
    "mean",
    "to_sparse",
    "to_sparse_all",
    "var",
]

_sum, mean, var = (ACROSS_TENSORS[name] for name in ("sum", "mean", "var"))


def to_sparse(
    x: Tensor,
    format: str | None = None,
    device: Any = None,
    *,
    coordinates: Any = None,  # noqa: ARG001 - MinkowskiEngine ignores it too
) -> SparseTensor:
    """Every site that has a channel other than zero. `format` names the axes, as in "BCXX" (the default) or "BXXC"."""
    if format is not None:
        if not isinstance(format, str) or sorted(format) != sorted("BC".ljust(x.ndim, "X")) or format[0] != "B":
            raise SpecError(
                f'to_sparse: format = {format!r} does not suit {x.ndim} axes. Write "B", then one "C" among "X"s.'
            )
        x = x.movedim(format.index("C"), 1)
    return _from_native(sparse.from_dense(x if device is None else x.to(device)))


def to_sparse_all(dense_tensor: Tensor, coordinates: Tensor | None = None) -> SparseTensor:
    """Every site, zeros too."""
    shape = dense_tensor.shape
    coordinates = dense_coordinates(shape) if coordinates is None else coordinates
    return _from_native(
        sparse.SparseTensor(dense_tensor.movedim(1, -1).flatten(0, -2), coordinates, shape[2:], shape[0])
    )


def dense_coordinates(shape: Any) -> Tensor:
    """Those of every site of (batch, channels, *spatial)."""
    return torch.ones(shape[0], *shape[2:], dtype=torch.bool).nonzero().int()


def _from_native(x: sparse.SparseTensor) -> SparseTensor:
    manager = manager_for_a_new_tensor()
    key = manager.register(Map(x.sites, (x.batch_size, *x.spatial_shape)), (1,) * x.sites.dims)
    return SparseTensor(x.features, coordinate_map_key=key, coordinate_manager=manager)


class MinkowskiToSparseTensor(MinkowskiModuleBase):
    """Like MinkowskiEngine's, it keeps sites of zeros, whatever `remove_zeros` says. `to_sparse` drops them."""

    def __init__(self, remove_zeros: bool = True, coordinates: Tensor | None = None) -> None:
        super().__init__()
        self.remove_zeros, self.coordinates = remove_zeros, coordinates

    def forward(self, input: Tensor | TensorField) -> SparseTensor:
        return input.sparse() if isinstance(input, TensorField) else to_sparse_all(input, self.coordinates)


class MinkowskiToDenseTensor(MinkowskiModuleBase):
    def __init__(self, shape: Any = None) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, input: SparseTensor) -> Tensor:
        return input.dense(self.shape)[0]


class MinkowskiToFeature(MinkowskiModuleBase):
    def forward(self, x: Rows) -> Tensor:
        return x.F


class _Stack(nn.Sequential):
    """Gives each member the same input, and joins their results, which must have the same sites."""

    join: ClassVar[Any]

    def forward(self, x: Rows) -> Any:
        return type(self).join([member(x) for member in self])


class MinkowskiStackCat(_Stack):
    join = staticmethod(cat)


class MinkowskiStackSum(_Stack):
    join = staticmethod(_sum)


class MinkowskiStackMean(_Stack):
    join = staticmethod(mean)


class MinkowskiStackVar(_Stack):
    join = staticmethod(var)
