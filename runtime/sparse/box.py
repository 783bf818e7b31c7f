"""Coordinates as flat int64 keys, which sort and search many times faster than rows of numbers."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.schedules.sparse import building

NO_KEY = 2**63 - 1  # above every key


@dataclass(frozen=True)
class Box:
    """The cells from `low` to `high`, both included, with the batch as the first axis. It lives on the host.

    Keys number its cells in lexicographic order, so sites that are sorted in one box are sorted in any.
    """

    low: tuple[int, ...]
    high: tuple[int, ...]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(max(high - low + 1, 0) for low, high in zip(self.low, self.high, strict=True))

    @cached_property
    def strides(self) -> tuple[int, ...]:
        self.check()
        return tuple(math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.low)))

    def check(self) -> None:
        if math.prod(self.sizes) >= 2**62:
            raise SpecError(
                f"the sites and their windows span {' x '.join(map(str, self.sizes))} cells, batch first, which 64-bit "
                "keys cannot number. Use larger voxels, or move far-off parts closer or into samples of their own."
            )

    def described(self, name: str) -> dict[str, int]:
        """To a kernel that calls it by that name."""
        return dict(zip(building.box_names(name, len(self.low) - 1), (*self.low, *self.sizes), strict=True))

    def union(self, other: "Box") -> "Box":
        return Box(tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high)))

    def keys(self, cells: Tensor, scale: tuple[int, ...] | None = None) -> Tensor:
        """Of `cells * scale`, where `cells` is (axes, rows)."""
        scale = scale or (1,) * len(self.low)
        # Sums may wrap on the way, as int64 does, and still end on the true key.
        start = -sum(low * stride for low, stride in zip(self.low, self.strides, strict=True))
        keys = torch.full_like(cells[0], _wrapped(start))
        for axis, (factor, stride) in enumerate(zip(scale, self.strides, strict=True)):
            keys.add_(cells[axis], alpha=_wrapped(factor * stride))
        return keys

    def rekeyed(self, keys: Tensor, old: "Box", scale: tuple[int, ...], shift: tuple[int, ...]) -> Tensor:
        """Those of `cells * scale + shift`, from the cells' keys in the `old` box, without ever holding the cells."""
        weights = [factor * stride for factor, stride in zip(scale, self.strides, strict=True)]
        corner = zip(old.low, scale, shift, self.low, self.strides, strict=True)
        start = sum((first * factor + by - low) * stride for first, factor, by, low, stride in corner)
        # An axis's cell is its quotient less the quotient before times its size, so the sum is one of quotients.
        result = keys.mul(_wrapped(weights[-1])).add_(_wrapped(start))
        for axis in range(len(weights) - 1):
            if weight := weights[axis] - weights[axis + 1] * old.sizes[axis + 1]:
                result.add_(keys // old.strides[axis], alpha=_wrapped(weight))
        return result

    def cells(self, keys: Tensor) -> Tensor:
        """The inverse of `keys`."""
        columns = []
        for size in self.sizes[:0:-1]:
            outer = keys // size
            columns.append(keys.sub(outer, alpha=size))
            keys = outer
        return torch.stack([column + low for column, low in zip([keys, *columns[::-1]], self.low, strict=True)])


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
