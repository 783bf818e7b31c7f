"""MinkowskiEngine's layers that treat each site by itself. The names of their parts are keys of its checkpoints."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError
from convgen.compat.minkowski.rows import Rows
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.compat.minkowski.windowed import MinkowskiModuleBase
from convgen.runtime.sparse.sites import Sites


class MinkowskiNetwork(nn.Module):
    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*arguments, **keys)

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.module(input.F))


_WRAPPED = """
AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU
RReLU ReLU ReLU6 SELU SiLU Sigmoid Softmax Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold
"""
NONLINEARITIES: dict[str, type[MinkowskiNonlinearityBase]] = {
    f"Minkowski{name}": type(f"Minkowski{name}", (MinkowskiNonlinearityBase,), {"MODULE": getattr(nn, name)})
    for name in _WRAPPED.split()
}
globals().update(NONLINEARITIES)  # where pickle looks for them


class MinkowskiLinear(MinkowskiModuleBase):
    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.linear(input.F))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """sin(features @ kernel + bias) * coef"""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel, self.bias, self.coef = (nn.Parameter(torch.rand(rows, out_channel)) for rows in (in_channel, 1, 1))

    def forward(self, input: Rows) -> Rows:
        if input.shape[1] != self.in_channel:
            raise SpecError(f"MinkowskiSinusoidal: the input has {input.shape[1]} channels. Give it {self.in_channel}.")
        return input.with_features(torch.addmm(self.bias, input.F, self.kernel).sin() * self.coef)


class MinkowskiBatchNorm(MinkowskiModuleBase):
    NORM: ClassVar[type[nn.Module]] = nn.BatchNorm1d

    def __init__(self, num_features: int, *arguments: Any, **keys: Any) -> None:
        """With the arguments of `nn.BatchNorm1d`."""
        super().__init__()
        self.bn = self.NORM(num_features, *arguments, **keys)

    def forward(self, input: Rows) -> Rows:
        return input.with_features(self.bn(input.F))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    NORM = nn.SyncBatchNorm

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """The module, with every `MinkowskiBatchNorm` replaced by one of these that has its parameters."""
        if isinstance(module, MinkowskiBatchNorm):
            converted = cls(1)
            converted.bn = nn.SyncBatchNorm.convert_sync_batchnorm(module.bn, process_group)
            converted.training = module.training
            return converted
        for name, child in module.named_children():
            module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return module


class MinkowskiPruning(MinkowskiModuleBase):
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        """Keeps the rows where `mask` is true."""
        if not isinstance(mask, Tensor) or mask.dtype not in (torch.bool, torch.uint8) or mask.numel() != len(input):
            raise SpecError(f"MinkowskiPruning: the mask does not suit {len(input)} rows. Pass one boolean for each.")
        rows, source = mask.flatten().nonzero()[:, 0].to(input.device), input.map
        pruned = replace(source, sites=Sites.of(source.sites.coords()[rows]))
        return input.on(input.coordinate_manager.register(pruned, tuple(input.tensor_stride), "pruned"), input.F[rows])


class MinkowskiUnion(MinkowskiModuleBase):
    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        """The sum of tensors with one manager and tensor stride, on all of their sites."""
        if len(inputs) < 2 or not all(isinstance(one, SparseTensor) for one in inputs):
            raise SpecError("MinkowskiUnion needs two sparse tensors or more. Pass each as an argument.")
        total: SparseTensor = sum(inputs[1:], start=inputs[0])
        return total


class MinkowskiInterpolation(MinkowskiModuleBase):
    return_kernel_map = return_weights = False  # for those from a pickle of 0.1.0

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Tensor) -> Any:
        """The features at those points, and as asked for, the rows of sites and of points, and their weights."""
        features = input.features_at_coordinates(tfield)
        if not (self.return_kernel_map or self.return_weights):
            return features
        *rows, weights = input.coordinate_manager.interpolation_map_weight(input.coordinate_map_key, tfield)
        return features, *[tuple(rows)] * self.return_kernel_map, *[weights] * self.return_weights
