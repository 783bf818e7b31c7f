"""MinkowskiEngine's quantisation, collation and initialisation."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.compat.minkowski.coordinates import CoordinateManager, as_tensor
from convgen.runtime.sparse.sites import Sites

_FNV_START, _FNV_PRIME = 0xCBF29CE484222325, 0x100000001B3


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keeps the first point of each voxel. A voxel whose points disagree gets `ignore_label`.

    Returns, of these, what was given or asked for: coordinates, features, labels, the kept rows, each point's voxel.
    """
    with blame("sparse_quantize"):
        points = _matrix(coordinates)
        _check_rows(len(points), features=features, labels=labels)
        if quantization_size is not None:
            size: Any = (
                quantization_size
                if numpy.isscalar(quantization_size)
                else torch.as_tensor(quantization_size, dtype=_float_type(points), device=points.device)
            )
            if numpy.shape(size) not in ((), points.shape[1:]) or not (torch.as_tensor(size) > 0).all():
                raise SpecError(
                    f"quantization_size = {values.show(quantization_size)} is not allowed. "
                    "Use one positive size, or one for each axis."
                )
            points = points.to(_float_type(points)) / size
        cells = _whole(points).to(device)
        _, firsts, inverse = Sites.merging(cells)
    if firsts is None or inverse is None:
        firsts, inverse = (torch.arange(len(cells), device=cells.device) for _ in range(2))
    results: list[Any] = [] if return_maps_only else [cells[firsts]]
    if features is not None and not return_maps_only:
        results.append(features[firsts.to(features.device) if isinstance(features, Tensor) else firsts.cpu().numpy()])
    if labels is not None and not return_maps_only:
        given = as_tensor(labels).to(cells.device)
        given = given.int() if given.itemsize < 4 else given  # `ignore_label` must fit
        given = given[:, 0] if given.shape[1:] == (1,) else given  # programs pass a column, and expect a flat result
        disputed = inverse[(given != given[firsts][inverse]).reshape(len(given), -1).any(1)] if len(given) else inverse
        results.append(given[firsts].index_fill(0, disputed, ignore_label))
    results += [firsts] * (return_index or return_maps_only) + [inverse] * return_inverse
    # As in MinkowskiEngine, arrays come back as arrays only where there are labels.
    if labels is not None and isinstance(coordinates, numpy.ndarray):
        results = [one.cpu().numpy() if isinstance(one, Tensor) else one for one in results]
    return tuple(results) if len(results) > 1 else results[0]


def quantize(coords: Any) -> tuple[Any, Any]:
    """The first row of each distinct coordinate, and each row's place among those."""
    maps = sparse_quantize(coords, return_maps_only=True, return_inverse=True)
    return (maps[0].numpy(), maps[1].numpy()) if isinstance(coords, numpy.ndarray) else maps


def quantize_label(coords: Any, labels: Any, ignore_label: int) -> tuple[Any, Any, Any]:
    """As `quantize`, and then each distinct coordinate's label."""
    _, merged, firsts, inverse = sparse_quantize(coords, None, labels, ignore_label, True, True)
    return firsts, inverse, merged


def fnv_hash_vec(arr: Any) -> Any:
    """A 64-bit FNV hash of each row of whole numbers."""
    hashes = numpy.full(len(arr), _FNV_START, numpy.uint64)
    for column in _matrix(arr).numpy().astype(numpy.int64).view(numpy.uint64).T:
        hashes = hashes * numpy.uint64(_FNV_PRIME) ^ column
    return hashes


def ravel_hash_vec(arr: Any) -> Any:
    """Each row's number among the cells of the rows' box, with the last axis fastest."""
    cells = _matrix(arr).numpy()
    cells = (cells - cells.min(0)).astype(numpy.int64)
    return numpy.ravel_multi_index(tuple(cells.T), cells.max(0) + 1).astype(numpy.uint64)


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """The first row of each distinct coordinate, and each row's place among those."""
    return CoordinateManager().insert_and_map(coordinates, tensor_stride)[1]


def batched_coordinates(coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> Tensor:
    """The samples' coordinates in one tensor, each behind its batch index. For an integer dtype they are floored."""
    with blame("batched_coordinates"):
        samples = [_matrix(one) for one in coords]
        if len({one.shape[1] for one in samples}) != 1:
            raise SpecError("the samples differ in their number of axes, or there is none. Pass a list of (points, D).")
        parts = (one.to(dtype) if dtype.is_floating_point else _whole(one) for one in samples)
        batch = torch.cat([torch.nn.functional.pad(one, (1, 0), value=index) for index, one in enumerate(parts)])
        if not dtype.is_floating_point and not torch.equal(batch.to(dtype).int(), batch):
            raise SpecError(f"a coordinate or a batch index does not fit dtype = {dtype}. Use torch.int32.")
        return batch.to(device or "cpu", dtype)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Any = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """The batch's coordinates, features and, if given, labels."""
    with blame("sparse_collate"):
        _check_rows(len(coords), feats=feats, labels=labels)
        for points, features in zip(coords, feats, strict=True):
            _check_rows(len(points), feats=features)
    batch = (batched_coordinates(coords, dtype, device), torch.cat([as_tensor(one) for one in feats]))
    if labels is None:
        return batch
    listed = [as_tensor(one) for one in labels]
    return (*batch, torch.cat([torch.atleast_1d(one) for one in listed]) if isinstance(listed[0], Tensor) else listed)


def batch_sparse_collate(data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None) -> tuple[Any, ...]:
    """A DataLoader's `collate_fn`, for samples of (coordinates, features, labels)."""
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """As `batch_sparse_collate`. With a positive limit, it drops the samples from the one that would pass it on."""

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = itertools.accumulate(len(sample[0]) for sample in list_data)
        count = sum(self.limit_numpoints <= 0 or total <= self.limit_numpoints for total in totals)
        if not count:
            raise SpecError(f"SparseCollation: no sample fits limit_numpoints = {self.limit_numpoints}. Raise it.")
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """PyTorch's, for a kernel of (taps, in, out). As in MinkowskiEngine, one of two axes counts as (out, in)."""
    torch.nn.init.kaiming_normal_(tensor.permute(2, 1, 0) if tensor.ndim == 3 else tensor, a, mode, nonlinearity)
    return tensor


def _float_type(points: Tensor) -> torch.dtype:
    """A quotient in 16 bits would land in the wrong voxel."""
    return points.dtype if points.dtype == torch.float32 else torch.float64


def _matrix(coordinates: Any) -> Tensor:
    points = as_tensor(coordinates)
    if not isinstance(points, Tensor) or points.ndim != 2 or not points.shape[1]:
        raise SpecError("coordinates must be a tensor or an array of (points, D).")
    return points


def _whole(points: Tensor) -> Tensor:
    whole = points.floor() if points.is_floating_point() else points
    if not (whole.double().abs() <= values.MAX_EXTENT).all():
        raise SpecError("a coordinate is not a number, or lies outside the range of int32. Use larger voxels.")
    return whole.int()


def _check_rows(count: int, **others: Any) -> None:
    for name, other in others.items():
        if other is not None and len(other) != count:
            raise SpecError(f"{name} has {len(other)} entries, but the coordinates have {count}. Give one for each.")
