"""MinkowskiEngine's coordinate manager: site sets by tensor stride and name."""

from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.window import Axis
from convgen.runtime.sparse import reach
from convgen.runtime.sparse.sites import Sites, checked_coords

Stride = tuple[int, ...]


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


@dataclass(frozen=True)
class Map:
    """Sites count in units of their tensor stride, where MinkowskiEngine's coordinates are absolute."""

    sites: Sites
    shape: tuple[int, ...] | None = None  # the batch's and the spatial sizes, where a dense tensor told them
    padded: bool = False  # an op with `padding=` lies behind it, so `dense()` keeps the shape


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
        sites, firsts, inverse = Sites.merging(in_units(whole, stride))
        if len(sites) and sites.box.low[0] < 0:
            raise SpecError(f"batch index {sites.box.low[0]} is negative. Put the batch index first, from 0 on.")
        _check_range(sites, stride)
        if firsts is None or inverse is None:
            firsts = inverse = torch.arange(len(whole), device=whole.device)
        return self.register(Map(sites), stride, string_id), (firsts, inverse)

    def get_coordinates(self, key: CoordinateMapKey) -> Tensor:
        """A new tensor."""
        sites = self[key].sites
        _check_range(sites, key.tensor_stride)
        return (sites.coords() * sites.cells.new_tensor((1, *key.tensor_stride))).int()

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
            sites = reach.reached(source.sites, tuple(Axis(step, step) for step in steps), False, None)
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


def scaled(stride: Stride, steps: Stride) -> Stride:
    return tuple(unit * step for unit, step in zip(stride, steps, strict=True))


def read_stride(stride: Any, dims: int) -> Stride:
    return values.per_axis("tensor_stride", stride, dims, values.integer)


def as_tensor(value: Any) -> Any:
    return torch.from_numpy(numpy.array(value, order="C")) if isinstance(value, numpy.ndarray) else value


def floored(coordinates: Any) -> Tensor:
    given = as_tensor(coordinates)
    is_float = isinstance(given, Tensor) and given.is_floating_point()
    return checked_coords(given.floor() if is_float else given, "coordinates").long()


def in_units(coordinates: Tensor, stride: Stride) -> Tensor:
    if max(stride) <= 1:
        return coordinates
    units = coordinates.new_tensor((1, *stride))
    if (coordinates % units).any():
        raise SpecError(
            f"coordinates are not all multiples of the tensor stride, {list(stride)}. Round them down to it."
        )
    return coordinates // units
