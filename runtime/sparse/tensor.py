"""Features at some sites of a batch of grids."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.runtime.sparse.sites import Sites, checked_coords

# By the identity of a tensor of coordinates that they came from or went out as. Its values are compared before use.
_known: weakref.WeakValueDictionary[int, Sites] = weakref.WeakValueDictionary()


class SparseTensor:
    """`features` is (rows, channels), and `coords` (rows, 1 + dims) with the batch index first.

    Sizes default to the largest index + 1. Tensors on the same sites share their neighbour tables.
    """

    features: Tensor
    sites: Sites
    spatial_shape: tuple[int, ...]
    batch_size: int

    def __init__(
        self, features: Tensor, coords: Tensor, spatial_shape: Any = None, batch_size: int | None = None
    ) -> None:
        with blame("SparseTensor"):
            whole = checked_coords(coords)
            check_features(features, len(whole))
            whole = whole.to(features.device)
            sites = _known.get(id(coords))
            if sites is None or sites.device != whole.device or not torch.equal(sites.coords(), whole.long()):
                _known[id(coords)] = sites = Sites.of(whole)
            fitting = [high + 1 if len(sites) else 0 for high in sites.box.high]
            if spatial_shape is not None:
                fitting[1:] = values.per_axis("spatial_shape", spatial_shape, sites.dims, _size)
            if batch_size is not None:
                fitting[0] = _size("batch_size", batch_size)
            check_within(sites, fitting)
        self.features, self.sites, self.batch_size, self.spatial_shape = features, sites, fitting[0], tuple(fitting[1:])

    @classmethod
    def on(cls, features: Tensor, sites: Sites, spatial_shape: tuple[int, ...], batch_size: int) -> "SparseTensor":
        """From parts that are known to fit."""
        made = cls.__new__(cls)
        made.features, made.sites, made.spatial_shape, made.batch_size = features, sites, spatial_shape, batch_size
        return made

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseTensor":
        """Every site of (batch, channels, *spatial) that has a channel other than zero, in sorted order."""
        if not isinstance(x, Tensor) or x.layout != torch.strided or not 1 <= x.ndim - 2 <= values.MAX_DIMS:
            found = (
                f"has shape {tuple(x.shape)} and layout {x.layout}"
                if isinstance(x, Tensor)
                else f"is a {type(x).__name__}"
            )
            raise SpecError(f"from_dense: x {found}. Pass a dense tensor of (batch, channels, 1 to 6 spatial axes).")
        coords = (x != 0).any(1).nonzero()
        return cls(x.movedim(1, -1)[coords.unbind(1)], coords, x.shape[2:], len(x))

    @property
    def coords(self) -> Tensor:
        """As int64. It is a copy, so changing it moves nothing."""
        coords = self.sites.coords()
        _known[id(coords)] = self.sites
        return coords

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `dense()`."""
        return (self.batch_size, self.features.shape[1], *self.spatial_shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.features.dtype

    @property
    def device(self) -> torch.device:
        return self.features.device

    def dense(self) -> Tensor:
        """(batch, channels, *spatial), with zeros where there is no site."""
        dense = self.features.new_zeros(self.shape)
        dense.movedim(1, -1)[self.sites.coords().unbind(1)] = self.features
        return dense

    def replace_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same sites."""
        with blame("replace_features"):
            check_features(features, len(self.sites))
        return SparseTensor.on(features, self.sites.to(features.device), self.spatial_shape, self.batch_size)

    def to(self, *arguments: Any, **keys: Any) -> "SparseTensor":
        """As `Tensor.to`, for the features. The sites follow them to another device."""
        return self.replace_features(self.features.to(*arguments, **keys))

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        added = features_on(self.sites, other, "the second operand")
        if added.shape != self.features.shape:
            raise SpecError(f"the operands have {self.shape[1]} and {other.shape[1]} channels. Make them agree.")
        return self.replace_features(self.features + added)

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.shape}, rows={len(self.sites)}, dtype={self.dtype}, device={self.device})"


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Joins the channels of tensors on the same sites, as a U-Net does with its skip connections."""
    with blame("sparse.cat"):
        if not (isinstance(tensors, Sequence) and tensors and isinstance(tensors[0], SparseTensor)):
            raise SpecError(f"tensors = {values.show(tensors)} is not allowed. Pass a list of SparseTensors.")
        parts = [features_on(tensors[0].sites, one, f"tensors[{index}]") for index, one in enumerate(tensors)]
    return tensors[0].replace_features(torch.cat(parts, 1))


def check_sparse(x: Any) -> SparseTensor:
    if not isinstance(x, SparseTensor):
        raise SpecError(f"x is a {type(x).__name__}. Pass a convgen.sparse.SparseTensor, as from_dense makes.")
    return x


def features_on(sites: Sites, other: Any, name: str) -> Tensor:
    """Those of a sparse tensor that must have these very sites, in their order."""
    if not isinstance(other, SparseTensor):
        raise SpecError(f"{name} is a {type(other).__name__}. Pass a SparseTensor.")
    if other.sites is not sites and not torch.equal(other.sites.to(sites.device).coords(), sites.coords()):
        raise SpecError(f"{name} has other sites, or has them in another order. Pass it as sites= to the op before.")
    return other.features


def check_features(features: Any, rows: int) -> None:
    if not isinstance(features, Tensor) or features.ndim != 2 or features.layout != torch.strided:
        found = (
            f"has shape {tuple(features.shape)}" if isinstance(features, Tensor) else f"is a {type(features).__name__}"
        )
        raise SpecError(f"features {found}. Pass a dense tensor of (rows, channels).")
    if len(features) != rows:
        raise SpecError(f"features has {len(features)} rows, but there are {rows} sites. Give one row for each.")


def check_within(sites: Sites, sizes: Any) -> None:
    """`sizes` has the batch's first."""
    for axis, (low, high, size) in enumerate(zip(sites.box.low, sites.box.high, sizes, strict=True)):
        limit = min(size, values.MAX_EXTENT)
        if len(sites) and (low < 0 or high >= limit):
            low, high = torch.stack(sites.cells[axis].aminmax()).tolist()  # a box may be wider than its sites
            if low < 0 or high >= limit:
                what = (
                    f"coordinate {low if low < 0 else high} on spatial axis {axis - 1}"
                    if axis
                    else f"batch index {low if low < 0 else high}"
                )
                remedy = "Shift the coordinates to start at 0" if low < 0 else "Drop such sites, or use a larger size"
                raise SpecError(f"{what} lies outside 0 to {max(limit, 1) - 1}. {remedy}.")


def _size(key: str, value: Any) -> int:
    return values.integer(key, value, least=0)
