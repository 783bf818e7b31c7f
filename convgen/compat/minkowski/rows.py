"""What MinkowskiEngine's sparse tensors and tensor fields share: rows of features, each with a coordinate."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.compat.minkowski.coordinates import CoordinateManager
from convgen.compat.minkowski.enums import SparseTensorQuantizationMode as Mode
from convgen.runtime.base.tensors import widened
from convgen.sparse.global_pools import reduce_rows

_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "avg", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


def _arithmetic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Any]:
    return lambda self, other: self.combined(other, function)


class Rows(ABC):
    _F: Tensor
    _manager: CoordinateManager
    quantization_mode: Mode

    @property
    @abstractmethod
    def C(self) -> Tensor:
        """(rows, 1 + D), with the batch index first."""

    @abstractmethod
    def is_aligned_with(self, other: Any) -> bool:
        """Whether its rows have the same coordinates, by their keys."""

    def with_features(self, features: Tensor) -> Self:
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), _F=features)
        vars(twin).pop("_C", None)  # each tensor has its own, which its user may change
        return twin

    @property
    def F(self) -> Tensor:
        return self._F

    @property
    def coordinate_manager(self) -> CoordinateManager:
        return self._manager

    features = property(lambda self: self._F)
    coordinates = property(lambda self: self.C)
    D = dimension = property(lambda self: self._manager.D)
    shape = property(lambda self: self._F.shape)
    dtype = property(lambda self: self._F.dtype)
    device = property(lambda self: self._F.device)
    requires_grad = property(lambda self: self._F.requires_grad)

    def size(self, *axis: int) -> Any:
        return self._F.size(*axis)

    def get_device(self) -> int:
        return self._F.get_device()

    def __len__(self) -> int:
        return len(self._F)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self._F.requires_grad_(requires_grad)
        return self

    def detach(self) -> Self:
        return self.with_features(self._F.detach())

    def float(self) -> Self:
        self._F = self._F.float()
        return self

    def double(self) -> Self:
        self._F = self._F.double()
        return self

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each sample, in their order. A sample with no site has an empty entry."""
        batch = self.C[:, 0].long()
        counts = batch.bincount(minlength=self._manager.samples()).tolist()
        return list(batch.argsort(stable=True).split(counts)) if counts else []

    _batchwise_row_indices = property(lambda self: self.decomposition_permutations)  # programs use this name too

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows, 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.C[:, 0] == batch_index, 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.C[:, 0] == batch_index]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def combined(self, other: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Any:
        if isinstance(other, Rows) and not self.is_aligned_with(other):
            raise SpecError("the operands have different coordinates or managers. Use tensors with the same key.")
        return self.with_features(function(self._F, other.F if isinstance(other, Rows) else other))

    __add__, __sub__, __mul__ = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    __truediv__, __pow__ = map(_arithmetic, (operator.truediv, operator.pow))
    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Self:
        return self.with_features(-self._F)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n  coordinates={self.C}\n  features={self._F}\n  spatial dimension={self.D})"


def merged(features: Tensor, firsts: Tensor, inverse: Tensor, mode: Any) -> Tensor:
    """One row for each site, from all the rows that fall on it."""
    if mode is Mode.SPLAT_LINEAR_INTERPOLATION:
        raise SpecError(f"quantization_mode = {mode} makes new sites. Call a TensorField's splat() instead.")
    if not isinstance(mode, Mode):
        raise SpecError(f"quantization_mode = {mode} is not supported. Use another SparseTensorQuantizationMode.")
    if len(firsts) == len(features):
        return features
    if mode is Mode.NO_QUANTIZATION:
        raise SpecError("some coordinates repeat, which NO_QUANTIZATION does not allow. Use another quantization_mode.")
    return (
        features[firsts]
        if mode is Mode.RANDOM_SUBSAMPLE
        else reduce_rows(_REDUCTIONS[mode], features, inverse, len(firsts))
    )


def rows_or_zeros(features: Tensor, rows: Tensor) -> Tensor:
    """Zeros for the row -1."""
    # The gradient of a row that is taken many times is a long sum.
    wide = widened(features) if features.requires_grad else features
    return torch.cat([wide, wide.new_zeros(1, wide.shape[1])])[rows].to(features.dtype)


def _aligned(name: str, tensors: tuple[Any, ...]) -> list[Rows]:
    listed = list(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else list(tensors)
    if not listed or not all(isinstance(one, Rows) and listed[0].is_aligned_with(one) for one in listed):
        raise SpecError(f"{name} needs tensors with the same coordinate_map_key and manager. Check their strides.")
    return listed


def cat(*tensors: Any) -> Any:
    """Along the channels, of tensors with the same key."""
    listed = _aligned("cat", tensors)
    return listed[0].with_features(torch.cat([one.F for one in listed], 1))


def _across(name: str, reduce: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def function(*tensors: Any) -> Any:
        listed = _aligned(name, tensors)
        return listed[0].with_features(reduce(torch.stack([one.F for one in listed])))

    return function


ACROSS_TENSORS = {
    "sum": _across("sum", lambda stack: stack.sum(0)),
    "mean": _across("mean", lambda stack: stack.mean(0)),
    "var": _across("var", lambda stack: stack.var(0, correction=0)),
}
