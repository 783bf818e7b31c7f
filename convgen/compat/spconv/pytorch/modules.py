"""spconv's containers, and its layers that treat each site by itself."""

from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from convgen.codegen.errors import SpecError
from convgen.compat.spconv.pytorch.core import SparseConvTensor
from convgen.runtime.sparse.norm import are_plain


class SparseModule(nn.Module):
    """It marks a layer as taking sparse tensors."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name, self._sparse_unique_name = name, ""


class _OnFeatures(nn.Module):
    def forward(self, input: Any) -> Any:
        is_sparse = isinstance(input, SparseConvTensor)
        return input.replace_feature(super().forward(input.features)) if is_sparse else super().forward(input)


class SparseBatchNorm(_OnFeatures, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_OnFeatures, nn.SyncBatchNorm):
    pass


class SparseReLU(_OnFeatures, nn.ReLU):
    pass


class SparseIdentity(_OnFeatures, nn.Identity):
    pass


def is_spconv_module(module: Any) -> bool:
    return isinstance(module, SparseModule | SparseBatchNorm | SparseReLU)


def is_sparse_conv(module: Any) -> bool:
    return isinstance(module, SparseModule) and hasattr(module, "with_norm")


def assign_name_for_sparse_modules(module: nn.Module) -> None:
    for name, part in module.named_modules():
        if isinstance(part, SparseModule):
            part._sparse_unique_name = name


class SparseSequential(SparseModule):
    """Members that take sparse tensors get the tensor, and any others its features.

    A convolution takes in the batch norm after it, and a ReLU after that.
    """

    def __init__(self, *members: Any, **named: nn.Module) -> None:
        super().__init__()
        is_named = len(members) == 1 and isinstance(members[0], OrderedDict)
        for name, member in (*(members[0].items() if is_named else enumerate(members)), *named.items()):
            self.add(member, str(name))

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, idx: int) -> Any:
        return list(self._modules.values())[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        name = str(len(self)) if name is None else name
        if name in self._modules:
            raise SpecError(f"SparseSequential has a member named {name!r} already. Use another name.")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        waiting: list[Any] = list(self._modules.values())[::-1]
        while waiting:
            member = waiting.pop()
            if not isinstance(input, SparseConvTensor):
                input = member(input)
            elif not is_spconv_module(member):
                input = input.replace_feature(member(input.features)) if len(input.features) else input
            elif waiting and is_sparse_conv(member) and member.can_take_in(waiting[-1]):
                norm = waiting.pop()
                relu = bool(waiting) and are_plain((waiting[-1], (nn.ReLU, SparseReLU))) and bool(waiting.pop())
                input = member.with_norm(input, norm, relu)
            else:
                input = member(input)
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x
