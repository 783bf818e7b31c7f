"""Layers that give or take a list of sparse tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError, blame
from convgen.compat.spconv.pytorch import functional
from convgen.compat.spconv.pytorch.core import SparseConvTensor
from convgen.compat.spconv.pytorch.modules import SparseModule


class ConcatTable(SparseModule):
    """Gives each member's result for the same input."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [member(input) for member in self._modules.values() if member is not None]


class JoinTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        joined = torch.cat(_row_by_row("JoinTable", input, channels=False), 1)
        return input[0].replace_feature(joined)


class AddTable(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        first, *others = _row_by_row("AddTable", input, channels=True)
        return input[0].replace_feature(sum(others, start=first))


class AddTableMisaligned(SparseModule):
    def forward(self, input: list[SparseConvTensor]) -> SparseConvTensor:
        return functional.sparse_add(*input)


def _row_by_row(name: str, tensors: list[SparseConvTensor], channels: bool) -> list[Tensor]:
    with blame(name):
        functional.check_alike(tensors, channels)
        if len(set(counts := [len(one.features) for one in tensors])) > 1:
            raise SpecError(f"the tensors have {counts} rows. Give them the same sites.")
    return [one.features for one in tensors]
