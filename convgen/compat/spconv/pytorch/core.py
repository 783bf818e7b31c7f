"""spconv's sparse tensor, and what an `indice_key` records."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.compat.spconv.core import ConvAlgo
from convgen.compat.spconv.pytorch.placement import Placement, Rows, check_indices
from convgen.runtime.sparse.tensor import check_within

__all__ = ["ConvAlgo", "IndiceData", "SparseConvTensor", "expand_nd"]


@dataclass
class IndiceData:
    """A layer's window, with the rows that entered it and those that left. Their tables belong to those rows."""

    ksize: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    is_subm: bool
    transposed: bool
    spatial_shape: list[int]
    out_spatial_shape: list[int]
    source: Placement
    result: Placement
    rows: Rows  # as they were then, whatever has become of the indices
    out_rows: Rows

    @property
    def indices(self) -> Tensor:
        return self.source.indices

    @property
    def out_indices(self) -> Tensor:
        return self.result.indices


class SparseConvTensor:
    """`features` is (rows, channels), and `indices` int32 of (rows, 1 + dims) with the batch index first."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,  # noqa: ARG002 - it chose among spconv's implementations
        enable_timer: bool = False,  # noqa: ARG002 - spconv's own profiler
        force_algo: ConvAlgo | None = None,
    ) -> None:
        """Rows and bounds are checked only when a layer runs, since programs replace the parts one by one."""
        with blame("SparseConvTensor"):
            _check_features(features)
            check_indices(indices)
            self.spatial_shape = _sizes(spatial_shape, indices.shape[1] - 1)
            self.batch_size = values.integer("batch_size", _plain(batch_size), least=0)
        self._features, self.placement = features, Placement(indices)
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.benchmark, self.force_algo = grid, voxel_num, benchmark, force_algo

    @classmethod
    def from_dense(cls, x: Tensor) -> "SparseConvTensor":
        """Every site of (batch, *spatial, channels) that has a channel other than zero."""
        if not isinstance(x, Tensor) or x.ndim < 3:
            raise SpecError("from_dense: x has no spatial axis. Pass a tensor of (batch, *spatial, channels).")
        indices = (x != 0).any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.to(torch.int32).contiguous(), x.shape[1:-1], len(x))

    @property
    def features(self) -> Tensor:
        return self._features

    @features.setter
    def features(self, _: Tensor) -> None:
        raise SpecError("features cannot be assigned. Write x = x.replace_feature(features).")

    @property
    def indices(self) -> Tensor:
        return self.placement.indices

    @indices.setter
    def indices(self, indices: Tensor) -> None:
        self.placement = Placement(indices)

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> "SparseConvTensor":
        """A new tensor with the same `indices` and `indice_dict` objects."""
        if not isinstance(feature, Tensor) or feature.ndim != 2:
            with blame("replace_feature"):
                _check_features(feature)
        twin = object.__new__(type(self))
        twin.__dict__ = {**self.__dict__, "_features": feature, "spatial_shape": [*self.spatial_shape]}
        return twin

    def shadow_copy(self) -> "SparseConvTensor":
        return self.replace_feature(self._features)

    def minus(self) -> "SparseConvTensor":
        return self.replace_feature(-self._features)

    def select_by_index(self, valid_indices: Tensor) -> "SparseConvTensor":  # noqa: ARG002 - as in spconv, it raises
        raise SpecError(
            "select_by_index assigns features. Make a SparseConvTensor of features[rows] and indices[rows]."
        )

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return None if key is None else self.indice_dict.get(key)

    def check_count(self) -> None:
        """For a layer that need not know where the rows lie."""
        if (rows := len(self.placement)) != (own := self._features.shape[0]):
            raise SpecError(f"features has {own} rows, but indices has {rows}. Give one for each.")

    def checked_rows(self) -> Rows:
        """For a layer that is about to run."""
        rows, features = self.placement.rows(), self._features
        self.check_count()
        sites, sizes = rows.sites, (self.batch_size, *self.spatial_shape)
        if sites.device != features.device:
            raise SpecError(f"features are on {features.device}, but indices on {sites.device}. Move them together.")
        if (key := ("within", *sizes)) not in sites.known:
            if sites.dims != len(self.spatial_shape):
                raise SpecError(f"indices has {sites.dims} coordinates, unlike spatial_shape. Make them agree.")
            with blame(f"indices do not fit batch_size = {self.batch_size} and spatial_shape = {self.spatial_shape}"):
                check_within(sites, sizes)
            sites.known[key] = True
        return rows

    def dense(self, channels_first: bool = True) -> Tensor:
        """(batch, channels, *spatial), or with the channels last. Of a site's copies, it shows the first."""
        with blame("dense"):
            rows = self.checked_rows()
        features = self._features if rows.firsts is None else self._features[rows.firsts]
        channels = features.shape[1]
        shape = (channels, *self.spatial_shape) if channels_first else (*self.spatial_shape, channels)
        dense = features.new_zeros(self.batch_size, *shape)
        (dense.movedim(1, -1) if channels_first else dense)[rows.sites.coords().unbind(1)] = features
        return dense

    def __add__(self, other: Any) -> "SparseConvTensor":
        """Row by row."""
        if not isinstance(other, SparseConvTensor | Tensor):
            return NotImplemented
        if isinstance(other, SparseConvTensor) and len(other.features) != len(self._features):
            raise SpecError(
                f"the operands have {len(self._features)} and {len(other.features)} rows. "
                "Add tensors on the same sites, or use functional.sparse_add."
            )
        return self.replace_feature(self._features + (other if isinstance(other, Tensor) else other.features))

    __radd__ = __add__

    def __iadd__(self, other: Any) -> "SparseConvTensor":
        raise SpecError("+= would assign features. Write x = x + other.")

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"


def expand_nd(ndim: int, val: Any, key: str = "val", least: int = 0) -> list[int]:
    """One number for each axis, from a number or from those."""
    return list(values.per_axis(key, _plain(val), ndim, lambda name, one: values.integer(name, one, least=least)))


def _sizes(shape: Any, dims: int) -> list[int]:
    sizes = _plain(shape)
    if not isinstance(sizes, list) or len(sizes) != dims:
        raise SpecError(f"spatial_shape = {values.show(sizes)} does not suit the indices. Give {dims} sizes.")
    whole = [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]
    return expand_nd(dims, whole, "spatial_shape")


def _plain(value: Any) -> Any:
    """Python's own numbers and lists, from those of NumPy and PyTorch."""
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _check_features(features: Any) -> None:
    if not isinstance(features, Tensor) or features.ndim != 2:
        found = f"has shape {tuple(features.shape)}" if isinstance(features, Tensor) else "is no tensor"
        raise SpecError(f"features {found}. Pass a tensor of (rows, channels).")
