"""As much of `cumm.tensorview` as programs need to pass points to a voxeliser, and to read its results."""

from typing import Any

import numpy

from convgen.codegen.errors import SpecError


class Tensor:
    def __init__(self, array: Any) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    def dim(self, axis: int) -> int:
        return self.shape[axis]

    def cpu(self) -> "Tensor":
        return self

    def numpy_view(self) -> Any:
        return self._array

    def numpy(self) -> Any:
        """A copy."""
        return self._array.copy()


def from_numpy(array: Any) -> Tensor:
    if not isinstance(array, numpy.ndarray):
        raise SpecError(f"from_numpy: the array is a {type(array).__name__}. Pass a NumPy array.")
    return Tensor(array)
