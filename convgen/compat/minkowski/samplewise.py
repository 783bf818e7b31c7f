"""MinkowskiEngine's layers that reduce over each sample, or spread over it."""

import operator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError
from convgen.compat.minkowski.enums import PoolingMode
from convgen.compat.minkowski.rows import Rows, rows_or_zeros
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.compat.minkowski.windowed import MinkowskiModuleBase
from convgen.runtime.base.tensors import widened
from convgen.sparse.global_pools import reduce_rows


def _samples(input: Any) -> tuple[Tensor, Tensor]:
    """The batch indices that have any row, in order, and each row's place among them."""
    if not isinstance(input, Rows):
        raise SpecError(f"the input is a {type(input).__name__}. Pass a SparseTensor or a TensorField.")

    def find() -> tuple[Tensor, Tensor]:
        coords = input.map.sites.coords() if isinstance(input, SparseTensor) else input.C
        present, places = coords[:, 0].long().unique(return_inverse=True)
        return present, places

    return input.map.sites.derived("samples", find) if isinstance(input, SparseTensor) else find()


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """One row for each sample that has a site, in batch order, at tensor stride 0."""

    default_mode: ClassVar[PoolingMode] = PoolingMode.GLOBAL_AVG_POOLING_DEFAULT

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = mode or self.default_mode
        if not isinstance(self.pooling_mode, PoolingMode) or not self.pooling_mode.name.startswith("GLOBAL"):
            raise SpecError(f"mode = {mode!r} is not allowed. Use one of PoolingMode's global ones, or leave it out.")

    def forward(self, input: Rows) -> SparseTensor:
        (present, places), manager = _samples(input), input.coordinate_manager
        features = reduce_rows(self.pooling_mode.name.split("_")[1].lower(), input.F, places, len(present))
        key = manager.global_key(present, input.C.shape[1] - 1)
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=manager)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    pass


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    default_mode = PoolingMode.GLOBAL_SUM_POOLING_DEFAULT


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    default_mode = PoolingMode.GLOBAL_MAX_POOLING_DEFAULT


class MinkowskiBroadcast(MinkowskiModuleBase):
    """Gives each site its sample's row of a globally pooled tensor."""

    combine: ClassVar[Any] = staticmethod(lambda _, pooled: pooled)

    def forward(self, input: Rows, input_glob: SparseTensor) -> Rows:
        present, places = _samples(input)
        if not isinstance(input_glob, SparseTensor) or any(input_glob.tensor_stride):
            raise SpecError(f"{type(self).__name__}: the second input is not pooled. Pass a global pool's result.")
        rows = input_glob.rows_at(nn.functional.pad(present[:, None], (0, input_glob.D)))
        if (rows < 0).any():
            raise SpecError(f"{type(self).__name__}: the pooled tensor lacks a sample. Pool one with the same samples.")
        return input.with_features(type(self).combine(input.F, rows_or_zeros(input_glob.F, rows[places])))


class MinkowskiBroadcastAddition(MinkowskiBroadcast):
    combine = staticmethod(operator.add)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcast):
    combine = staticmethod(operator.mul)


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    combine = staticmethod(lambda own, pooled: torch.cat([own, pooled], 1))


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.num_features = num_features
        self.weight, self.bias = nn.Parameter(torch.ones(1, num_features)), nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Rows) -> Rows:
        (present, places), features = _samples(input), widened(input.F)
        if features.shape[1] != self.num_features:
            raise SpecError(
                f"{type(self).__name__}: the input has {features.shape[1]} channels. Give it {self.num_features}."
            )
        centred = features - reduce_rows("avg", features, places, len(present))[places]
        scale = (reduce_rows("avg", centred.square(), places, len(present)) + self.eps).rsqrt()
        return input.with_features((centred * scale[places] * self.weight + self.bias).to(input.dtype))

    def extra_repr(self) -> str:
        return f"nchannels={self.num_features}"


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    eps = 1e-6
