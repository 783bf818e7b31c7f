"""MinkowskiEngine's `SparseTensor` and `TensorField`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.compat.minkowski.coordinates import (
    CoordinateManager,
    CoordinateMapKey,
    as_tensor,
    corner_steps,
    floored,
    read_stride,
)
from convgen.compat.minkowski.enums import SparseTensorQuantizationMode as Mode
from convgen.compat.minkowski.maps import Map
from convgen.compat.minkowski.rows import Rows, cat, merged, rows_or_zeros
from convgen.compat.minkowski.sharing import manager_for_a_new_tensor
from convgen.runtime.base.tensors import widened
from convgen.runtime.sparse import reach
from convgen.runtime.sparse.tensor import check_features


class _Apart(SpecError, AssertionError):
    """MinkowskiEngine asserts that two operands share their manager, and programs catch that."""


class SparseTensor(Rows):
    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,  # noqa: ARG002 - it chose among MinkowskiEngine's implementations
        minkowski_algorithm: Any = None,  # noqa: ARG002 - likewise
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        """From coordinates, which are floored and merged, or from a key and its manager."""
        features = features.to(device) if device is not None and isinstance(features, Tensor) else features
        self._manager, self.quantization_mode = coordinate_manager or manager_for_a_new_tensor(), quantization_mode
        with blame("SparseTensor"):
            if (coordinates is None) == (coordinate_map_key is None):
                raise SpecError("it needs coordinates, or a coordinate_map_key with its manager. Give one of the two.")
            if coordinate_map_key is None:
                whole = floored(coordinates)
                check_features(features, len(whole))
                coordinate_map_key, maps = self._manager.insert_and_map(whole.to(features.device), tensor_stride)
                self.unique_index, self.inverse_mapping = maps
                features = merged(features, *maps, quantization_mode)
            check_features(features, self._manager.size(coordinate_map_key))
            if features.device != (place := self._manager[coordinate_map_key].sites.device):
                raise SpecError(f"features are on {features.device}, but the coordinates on {place}. Move them there.")
        self._F, self.coordinate_map_key = features, coordinate_map_key
        if requires_grad is not None and requires_grad != features.requires_grad:
            self._F = (features if features.is_leaf else features.detach()).requires_grad_(requires_grad)

    @property
    def map(self) -> Map:
        return self._manager[self.coordinate_map_key]

    @property
    def C(self) -> Tensor:
        if "_C" not in vars(self):
            self._C = self._manager.get_coordinates(self.coordinate_map_key)
        return self._C

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        return self.coordinate_map_key

    @property
    def tensor_stride(self) -> list[int]:
        return self.coordinate_map_key.get_tensor_stride()

    def is_aligned_with(self, other: Any) -> bool:
        return isinstance(other, SparseTensor) and other.is_at(self._manager, self.coordinate_map_key)

    def is_at(self, manager: CoordinateManager, key: CoordinateMapKey) -> bool:
        return self._manager is manager and self.coordinate_map_key == key

    def on(self, key: CoordinateMapKey, features: Tensor) -> "SparseTensor":
        """Another tensor of this one's manager, from parts that are known to fit."""
        made = SparseTensor.__new__(SparseTensor)
        made._F, made._manager, made.coordinate_map_key = features, self._manager, key
        made.quantization_mode = self.quantization_mode
        return made

    def combined(self, other: Any, function: Callable[[Tensor, Tensor], Tensor]) -> Any:
        """On different sites, over their union: where only this tensor has a site, its features stay as they are."""
        if not isinstance(other, SparseTensor) or self.is_aligned_with(other):
            return super().combined(other, function)
        if other.coordinate_manager is not self._manager or other.tensor_stride != self.tensor_stride:
            raise _Apart(
                "the operands differ in their manager or tensor stride. Give both the same coordinate_manager."
            )
        stride, off_grid = self.coordinate_map_key.tensor_stride, self.map.off_grid or other.map.off_grid
        first, second = (one.map.absolute(stride) if off_grid else one.map.sites for one in (self, other))
        sites = first.shared_with(
            second, "union", lambda: second.shared_with(first, "union", lambda: reach.union([first, second]))
        )
        own, others = (one.rows_of(sites.coords()) for one in (first, second))
        features, shared = rows_or_zeros(self._F, own), (others >= 0).nonzero()[:, 0]
        both = function(features[shared], other.F[others[shared]])
        shapes = [one.shape for one in (self.map, other.map) if one.shape]
        shape, padded = tuple(map(max, zip(*shapes, strict=True))) or None, self.map.padded or other.map.padded
        key = self._manager.register(Map(sites, shape, padded, off_grid), stride, "union")
        return self.on(key, features.to(both.dtype).index_copy(0, shared, both))

    def dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(batch, channels, *spatial), the least coordinate on each axis, and the tensor stride."""
        stride = torch.tensor(self.tensor_stride, dtype=torch.int32)
        cells = self._manager.get_coordinates(self.coordinate_map_key).long()
        units = stride.clamp(min=1).to(cells.device)
        if min_coordinate is None:
            min_coordinate = (cells[:, 1:].amin(0, keepdim=True) if len(self) else cells.new_zeros(1, self.D)).int()
        elif isinstance(min_coordinate, Tensor) and min_coordinate.numel() == self.D:
            min_coordinate = min_coordinate.reshape(1, -1)
            if (min_coordinate.to(units) % units).any():
                raise SpecError(
                    f"dense: min_coordinate is no multiple of the tensor stride, {self.tensor_stride}. Round it down."
                )
            cells[:, 1:] -= min_coordinate.to(cells)
        elif isinstance(min_coordinate, Tensor) or min_coordinate != 0:
            raise SpecError(f"dense: min_coordinate must be 0, or an IntTensor of {self.D} entries.")
        if contract_stride:
            cells[:, 1:] //= units
        if (cells < 0).any():
            raise SpecError(
                "dense: some coordinates are negative, or below min_coordinate. Pass their minimum as that."
            )
        sizes = needed = (cells.amax(0) + 1).tolist() if len(self) else [0] * (self.D + 1)
        if shape is not None:
            sizes = [shape[0], *shape[2:]]
        elif self.map.padded and self.map.shape:
            whole = zip(self.map.shape, (1, *self.tensor_stride), needed, strict=True)
            sizes = [max(size if contract_stride else size * unit, least) for size, unit, least in whole]
        if len(sizes) != len(needed) or any(size < least for size, least in zip(sizes, needed, strict=True)):
            least = (needed[0], self.shape[1], *needed[1:])
            raise SpecError(f"dense: shape {tuple(shape)} does not hold the sites. Use at least {least}.")
        dense = self._F.new_zeros(sizes[0], self.shape[1], *sizes[1:])
        dense.movedim(1, -1)[cells.unbind(1)] = self._F
        return dense, min_coordinate, stride

    def slice(self, field: Any) -> Any:
        """For each of the field's points, the features of the site that it falls on, or zeros."""
        points = _as_field(field)
        if self.is_aligned_with(field):  # its sites need not lie on its grid
            return points.with_features(self._F[getattr(field, "inverse_mapping", slice(None))])
        return points.with_features(rows_or_zeros(self._F, self.rows_at(floored(points.C))))

    def cat_slice(self, field: Any) -> Any:
        points = _as_field(field)
        return cat(self.slice(points), points)

    def interpolate(self, field: "TensorField") -> "TensorField":
        return field.with_features(self.features_at_coordinates(field.C))

    def sparse(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A COO tensor of (batch, *spatial, channels), the coordinates at which it starts, and the tensor stride."""
        stride = torch.tensor(self.tensor_stride, dtype=torch.int32)
        cells = self._manager.get_coordinates(self.coordinate_map_key).long()
        least = cells[:, 1:].amin(0) if min_coords is None else min_coords.to(cells).flatten()
        most = cells[:, 1:].amax(0) if max_coords is None else max_coords.to(cells).flatten()
        units = stride.clamp(min=1).to(cells) if contract_coords else 1
        cells[:, 1:] = (cells[:, 1:] - least) // units
        shape = (self._manager.samples(), *((most - least) // units + 1).tolist(), self.shape[1])
        return torch.sparse_coo_tensor(cells.T, self._F, shape, check_invariants=True), least.int(), stride

    def rows_at(self, coordinates: Tensor) -> Tensor:
        """The row whose cell holds each whole coordinate, or -1."""
        stride = coordinates.new_tensor((1, *self.tensor_stride))
        cells = torch.where(stride > 0, coordinates // stride.clamp(min=1), 0)
        return self.map.rows_of(cells, self.coordinate_map_key.tensor_stride)

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Multilinear interpolation between the corners of each point's cell. An absent corner counts as zero."""
        with blame("features_at_coordinates"):
            rows, weights = self._manager.corners(self.coordinate_map_key, query_coordinates)
        total = self._F.new_zeros(len(rows), self.shape[1])
        for own, shares in zip(rows.T, weights.T.to(self.dtype), strict=True):
            total = total + shares[:, None] * rows_or_zeros(self._F, own)
        return total


class TensorField(Rows):
    """Points at continuous coordinates."""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Any = 1,  # noqa: ARG002 - a field has none
        coordinate_field_map_key: "FieldKey | None" = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,  # noqa: ARG002 - it chose among MinkowskiEngine's implementations
        minkowski_algorithm: Any = None,  # noqa: ARG002 - likewise
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        features = features.to(device) if device is not None and isinstance(features, Tensor) else features
        with blame("TensorField"):
            if (coordinates is None) == (coordinate_field_map_key is None):
                raise SpecError("it needs coordinates, or a coordinate_field_map_key. Give one of the two.")
            points = as_tensor(coordinates) if coordinate_field_map_key is None else coordinate_field_map_key.points
            check_features(features, len(floored(points)))
        self.coordinate_field_map_key = coordinate_field_map_key or FieldKey(points.to(features.device))
        self._manager = coordinate_manager or manager_for_a_new_tensor(points.shape[1] - 1)
        self.quantization_mode = quantization_mode
        self._F = features.requires_grad_() if requires_grad else features

    @property
    def C(self) -> Tensor:
        return self.coordinate_field_map_key.points

    @property
    def coordinate_key(self) -> "FieldKey":
        return self.coordinate_field_map_key

    def is_aligned_with(self, other: Any) -> bool:
        return isinstance(other, TensorField) and other.coordinate_field_map_key is self.coordinate_field_map_key

    def sparse(
        self,
        tensor_stride: Any = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """The points of each cell, merged. With a key, onto its sites: those with no point get zeros."""
        stride = (
            coordinate_map_key.tensor_stride if coordinate_map_key else read_stride(tensor_stride, self.C.shape[1] - 1)
        )
        cells = self.coordinate_field_map_key.cells
        if (self._manager, stride) not in cells:
            whole = floored(self.C)
            units = whole.new_tensor((1, *stride))
            cells[self._manager, stride] = self._manager.insert_and_map(whole // units * units, stride)
        key, maps = cells[self._manager, stride]
        features = merged(self._F, *maps, quantization_mode or self.quantization_mode)
        result = SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)
        if coordinate_map_key in (None, key):
            return result
        assert coordinate_map_key is not None
        rows = result.rows_at(self._manager.get_coordinates(coordinate_map_key).long())
        return result.on(coordinate_map_key, rows_or_zeros(features, rows))

    def splat(self) -> SparseTensor:
        """Shares each point's features among the corners of its cell, by their multilinear weights."""
        whole = floored(self.C)
        corners = (whole[:, None] + corner_steps(whole)).flatten(0, 1)
        key, _ = self._manager.insert_and_map(corners)
        (rows, weights), features = self._manager.corners(key, self.C), widened(self._F)
        total = features.new_zeros(self._manager.size(key), self.shape[1])
        for own, shares in zip(rows.T, weights.T.to(features.dtype), strict=True):
            total = total.index_add(0, own, features * shares[:, None])
        return SparseTensor(total.to(self.dtype), coordinate_map_key=key, coordinate_manager=self._manager)

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        """Each point's row among that key's sites, or -1."""
        whole = floored(self.C)
        found, stride = self._manager.placed(sparse_tensor_map_key)
        return found.rows_of(whole // whole.new_tensor((1, *stride)), stride)


def _as_field(field: Any) -> TensorField:
    """A sparse tensor that was made from coordinates stands for those, repeats included."""
    if isinstance(field, SparseTensor):
        rows = getattr(field, "inverse_mapping", slice(None))
        return TensorField(field.F[rows], field.C[rows], coordinate_manager=field.coordinate_manager)
    if not isinstance(field, TensorField):
        raise SpecError(f"slice: the field is a {type(field).__name__}. Pass a TensorField.")
    return field


class FieldKey:
    """A field's coordinates, and the cells that they fall on at each tensor stride."""

    def __init__(self, points: Tensor) -> None:
        self.points = points if points.is_floating_point() else points.double()
        self.cells: dict[object, tuple[CoordinateMapKey, tuple[Tensor, Tensor]]] = {}
