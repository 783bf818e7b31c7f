"""MinkowskiEngine's coordinate manager: site sets by tensor stride and name."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.window import Axis
from convgen.compat.minkowski import maps
from convgen.compat.minkowski.enums import RegionType
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.maps import Map, Stride, scaled
from convgen.runtime.sparse import reach
from convgen.runtime.sparse.sites import Sites, checked_coords


@dataclass(frozen=True)
class CoordinateMapKey:
    tensor_stride: Stride
    string_id: str = ""

    def __post_init__(self) -> None:
        if not values.is_sequence(self.tensor_stride):
            raise SpecError("CoordinateMapKey needs a tensor stride for each axis, as in CoordinateMapKey([2, 2], '').")
        object.__setattr__(self, "tensor_stride", tuple(map(int, self.tensor_stride)))

    def get_tensor_stride(self) -> list[int]:
        return list(self.tensor_stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self.tensor_stride), self.string_id

    def get_coordinate_size(self) -> int:
        return len(self.tensor_stride) + 1

    def is_key_set(self) -> bool:
        return True


class CoordinateManager:
    def __init__(self, D: int = 0, *_: Any, **__: Any) -> None:
        """MinkowskiEngine's further arguments choose among its threads, allocators and hash tables."""
        self.D = D
        self._maps: dict[CoordinateMapKey, Map] = {}
        self.prepared: dict[object, Any] = {}  # by the layers, so that those of one kind share the work

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": {}}

    def __getitem__(self, key: CoordinateMapKey) -> Map:
        if not isinstance(key, CoordinateMapKey) or key not in self._maps:
            raise SpecError(f"{values.show(key)} is not a key of this manager. Pass a tensor's own key and manager.")
        return self._maps[key]

    def __contains__(self, key: CoordinateMapKey) -> bool:
        return key in self._maps

    def register(self, made: Map, stride: Stride, name: str = "") -> CoordinateMapKey:
        """A map has one key. With no name it becomes its stride's default, if there is none.

        Any other gets a name of its own, at every stride: coarser maps go by the name of the one that they come from.
        """
        for key, known in self._maps.items():
            if known == made and key.tensor_stride == stride:
                return key
        key, taken = CoordinateMapKey(stride, name), {key.string_id for key in self._maps}
        if key in self._maps or (name and name in taken):
            key = CoordinateMapKey(stride, f"{name or 'map'}-{len(self._maps)}")
        self._maps[key], self.D = made, len(stride)
        return key

    def insert_and_map(
        self, coordinates: Any, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        """The new key, with the first row of each site and each row's site."""
        whole = floored(coordinates)
        stride = read_stride(tensor_stride, whole.shape[1] - 1)
        if self._maps and len(stride) != self.D:
            raise SpecError(f"the coordinates have {len(stride)} axes, but the manager has {self.D}. Use another one.")
        units = whole.new_tensor((1, *stride)) if max(stride) > 1 else None
        off_grid = units is not None and bool((whole % units).any())
        sites, firsts, inverse = Sites.merging(whole if units is None or off_grid else whole // units)
        made = Map(sites, off_grid=off_grid)
        if len(sites) and sites.box.low[0] < 0:
            raise SpecError(f"batch index {sites.box.low[0]} is negative. Put the batch index first, from 0 on.")
        _check_range(sites, made.units(stride))
        if firsts is None or inverse is None:
            firsts = inverse = torch.arange(len(whole), device=whole.device)
        return self.register(made, stride, string_id), (firsts, inverse)

    def get_coordinates(self, key: Any) -> Tensor:
        """A new tensor."""
        found, stride = self.placed(key)
        _check_range(found.sites, found.units(stride))
        return (found.sites.coords() * found.sites.cells.new_tensor((1, *found.units(stride)))).int()

    def placed(self, key: Any) -> tuple[Map, Stride]:
        """A map with its tensor stride. A stride may stand for the key of its first map."""
        if not isinstance(key, CoordinateMapKey):
            stride = read_stride(key, self.D)
            key = next((one for one in self._maps if one.tensor_stride == stride), CoordinateMapKey(stride))
        return self[key], key.tensor_stride

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """For each tap that joins any: int32 rows of the input, above those of the result.

        A pool as wide as its stride has them all under tap 0.
        """
        with blame("kernel_map"):
            window = (kernel_size, stride, dilation, is_transpose, region_type, region_offset)
            kernel = KernelGenerator(*window, dimension=self.D)
            fine, coarse = [self.placed(in_key), self.placed(out_key)][:: -1 if is_transpose else 1]
            pairs = maps.between(fine, coarse, kernel, kernel.axes(is_pool), is_pool).joined()
        if is_pool and kernel.kernel_size == kernel.kernel_stride:
            pairs = (torch.cat(pairs, 1),)
        return {tap: one.flip(0) if is_transpose else one.clone() for tap, one in enumerate(pairs) if one.numel()}

    get_kernel_map = kernel_map

    def stride_map(self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey) -> tuple[Tensor, Tensor]:
        """Rows of the first, and for each the row of the second whose cell holds it."""
        parents = maps.parents(self.placed(in_key), self.placed(stride_key))
        rows = (parents >= 0).nonzero()[:, 0]
        return rows, parents[rows]

    def origin(self) -> CoordinateMapKey:
        """One site for each sample that any map has."""
        if not self._maps:
            raise SpecError("origin: the manager has no coordinates yet. Make a tensor with it first.")
        return self.global_key(torch.cat([one.sites.cells[0] for one in self._maps.values()]).unique(), self.D)

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        """The batch indices that occur, and the rows of every sample up to the last."""
        samples = self[key].sites.coords()[:, 0]
        counts = samples.bincount(minlength=self.samples()).tolist()
        return self[self.origin()].sites.coords()[:, 0], list(
            samples.argsort(stable=True).split(counts)
        ) if counts else []

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def interpolation_map_weight(self, key: CoordinateMapKey, samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each site at a corner of a point's cell: its row, the point's, and its multilinear weight there."""
        rows, weights = self.corners(key, samples)
        points, corners = (rows >= 0).nonzero().unbind(1)
        return rows[points, corners].int(), points.int(), weights[points, corners].to(as_tensor(samples).dtype)

    def corners(self, key: CoordinateMapKey, points: Any) -> tuple[Tensor, Tensor]:
        """As (points, corners of their cells): the row there or -1, and its weight in float64."""
        found, stride = self.placed(key)
        whole = floored(points).to(found.sites.device)
        if whole.shape[1] != self.D + 1 or 0 in stride:
            raise SpecError(f"interpolation needs points of (rows, {self.D + 1}), and a tensor with a grid.")
        units, steps = whole.new_tensor((1, *stride)), corner_steps(whole)
        low = whole // units
        shares = ((as_tensor(points).to(whole.device).double() - low * units) / units)[:, None, 1:]
        rows = found.rows_of((low[:, None] + steps).flatten(0, 1), stride).view(len(whole), len(steps))
        return rows, torch.where(steps[:, 1:] > 0, shares, 1 - shares).prod(2)

    def samples(self) -> int:
        """The batch size, as far as any map tells."""
        return max(
            (one.shape[0] if one.shape else one.sites.box.high[0] + 1 for one in self._maps.values() if len(one.sites)),
            default=0,
        )

    def size(self, key: CoordinateMapKey) -> int:
        return len(self[key].sites)

    def global_key(self, samples: Tensor, dims: int) -> CoordinateMapKey:
        """One site for each of these batch indices, at tensor stride 0."""
        coords = torch.nn.functional.pad(samples[:, None], (0, dims))
        for key, known in self._maps.items():
            if not any(key.tensor_stride) and torch.equal(known.sites.coords(), coords):
                return key
        return self.register(Map(Sites.of(coords)), (0,) * dims)

    def stride(self, key: CoordinateMapKey, stride: Any, string_id: str = "") -> CoordinateMapKey:
        """The cells of a coarser grid that hold any of the sites, unless that grid has sites of this name already."""
        steps, source = read_stride(stride, len(key.tensor_stride)), self[key]
        coarser = CoordinateMapKey(scaled(key.tensor_stride, steps), string_id or key.string_id)
        if coarser not in self._maps:
            cells = coarser.tensor_stride if source.off_grid else steps
            sites = reach.reached(source.sites, tuple(Axis(size, size) for size in cells), False, None)
            shape = source.shape and tuple(
                -(-size // step) for size, step in zip(source.shape, (1, *steps), strict=True)
            )
            self._maps[coarser] = Map(sites, shape, source.padded)
        return coarser


def _check_range(sites: Sites, stride: Stride) -> None:
    for axis, unit in enumerate((1, *stride)):
        if len(sites) and max(-sites.box.low[axis] * unit - 1, sites.box.high[axis] * unit) > values.MAX_EXTENT:
            low, high = torch.stack(sites.cells[axis].aminmax()).tolist()  # a box may be wider than its sites
            if max(-low * unit - 1, high * unit) > values.MAX_EXTENT:
                raise SpecError("a coordinate lies outside the range of int32. Use larger voxels, or shift the origin.")


def corner_steps(like: Tensor) -> Tensor:
    """From a cell to each of its corners, for coordinates like these. The last axis runs fastest."""
    return like.new_tensor([(0, *corner) for corner in itertools.product((0, 1), repeat=like.shape[1] - 1)])


def read_stride(stride: Any, dims: int) -> Stride:
    return values.per_axis("tensor_stride", stride, dims, values.integer)


def as_tensor(value: Any) -> Any:
    return torch.from_numpy(numpy.array(value, order="C")) if isinstance(value, numpy.ndarray) else value


def floored(coordinates: Any) -> Tensor:
    given = as_tensor(coordinates)
    is_float = isinstance(given, Tensor) and given.is_floating_point()
    return checked_coords(given.floor() if is_float else given, "coordinates").long()
