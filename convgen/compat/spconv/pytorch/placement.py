"""Between spconv's `indices`, which programs may repeat, replace or edit, and convgen's sites."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime.base import torch_internals
from convgen.runtime.sparse.sites import Sites, kept


class Rows(NamedTuple):
    """Where a tensor's rows lie."""

    sites: Sites
    firsts: Tensor | None = None  # where sites repeat: the first row of each
    inverse: Tensor | None = None  # and each row's site

    @property
    def length(self) -> int:
        return self.sites.count if self.inverse is None else len(self.inverse)

    def spread(self, features: Tensor) -> Tensor:
        """From a row for each site to one for each copy."""
        return features if self.inverse is None else features.index_select(0, self.inverse)


class Placement:
    """A tensor's `indices` and its `Rows`. It starts with one of them, and makes the other when that is asked for."""

    def __init__(self, indices: Tensor | None = None, rows: Rows | None = None) -> None:
        self._indices, self._rows, self._seen = indices, rows, None if indices is None else self._stamp(indices)

    def __getstate__(self) -> dict[str, Any]:
        return {"_indices": self.indices, "_rows": None, "_seen": None}

    def __len__(self) -> int:
        return self.rows().length if self._indices is None else self._indices.shape[0]

    @property
    def indices(self) -> Tensor:
        if self._indices is None:
            self._indices = kept(lambda rows: rows.spread(rows.sites.coords().int()), self._rows)
            self._seen = self._stamp(self._indices)
        return self._indices

    def rows(self) -> Rows:
        """Found again if the indices have changed since."""
        indices = self._indices
        if self._rows is None or not self.has(self._rows):
            check_indices(indices)
            assert indices is not None
            self._rows, self._seen = Rows(*kept(Sites.merging, indices)), self._stamp(indices)
        return self._rows

    def has(self, rows: Rows) -> bool:
        """Whether its indices are known to be those of these rows still."""
        indices, seen = self._indices, self._seen
        return rows is self._rows and (indices is None or (seen is not None and seen == self._stamp(indices)))

    def lasting(self, rows: Rows) -> "Placement":
        """For a result on the same rows. Indices from inference mode do not show a change, so it gets its own."""
        return self if self._indices is None or self._seen is not None else Placement(rows=rows)

    @staticmethod
    def _stamp(indices: Any) -> tuple[object, ...] | None:
        version = torch_internals.version(indices) if isinstance(indices, Tensor) else None
        return None if version is None else (version, indices.shape)


def check_indices(indices: Any) -> None:
    if not isinstance(indices, Tensor) or indices.ndim != 2 or indices.shape[1] < 2:
        found = f"has shape {tuple(indices.shape)}" if isinstance(indices, Tensor) else f"is a {type(indices).__name__}"
        raise SpecError(f"indices {found}. Pass a row for each site: its batch index, then its coordinates.")
    if indices.dtype != torch.int32:
        raise SpecError(f"indices has dtype {indices.dtype}. Use torch.int32, as with indices.int().")
