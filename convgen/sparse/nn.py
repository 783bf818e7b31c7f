"""Layers on sparse tensors. Convolutions have the parameters and `state_dict` of their dense twins in `convgen.nn`.

Each windowed layer takes `sites` as "window" or "input" when it is made, or as a sparse tensor when it is called.
"""

from typing import Any, ClassVar

from torch import Tensor, nn

import convgen.nn as dense
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec
from convgen.runtime.sparse.tensor import SparseTensor
from convgen.sparse import functions, global_pools


def _rule(sites: Any) -> str:
    if isinstance(sites, SparseTensor):
        raise SpecError("sites is a SparseTensor, which a layer takes when it is called. Write layer(x, sites=other).")
    return values.word("sites", sites, ("window", "input"))


class Conv(dense.Conv):
    def __init__(self, *arguments: Any, dims: int, sites: str = "window", **options: Any) -> None:
        super().__init__(*arguments, dims=dims, **_check_fused(options))
        self.sites = _rule(sites)
        if self.padding_mode != "zeros":
            raise SpecError(f'padding_mode = {self.padding_mode!r} needs a dense tensor. Use "zeros".')

    def forward(self, input: SparseTensor, sites: SparseTensor | None = None, operands: Any = None) -> Any:  # type: ignore[override]
        return functions.conv(input, self.weight, self.bias, **_keys(self, operands), sites=sites or self.sites)


class ConvTranspose(dense.ConvTranspose):
    def __init__(self, *arguments: Any, dims: int, sites: str = "window", **options: Any) -> None:
        super().__init__(*arguments, dims=dims, **_check_fused(options))
        self.sites = _rule(sites)

    def forward(  # type: ignore[override]
        self, input: SparseTensor, sites: SparseTensor | None = None, output_size: Any = None, operands: Any = None
    ) -> Any:
        keys: dict[str, Any] = _keys(self, operands) | {
            "output_padding": self.output_padding,
            "output_size": output_size,
        }
        return functions.conv_transpose(input, self.weight, self.bias, **keys, sites=sites or self.sites)


def _keys(layer: Conv | ConvTranspose, operands: Any) -> dict[str, Any]:
    keys = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation, "groups": layer.groups}
    return keys | dict(layer._fused) | {"operands": layer._operands(operands) or None}


def _check_fused(options: dict[str, Any]) -> dict[str, Any]:
    if dense_only := sorted(options.keys() & {"prologue", "upsample", "out_dtype"}):
        raise SpecError(f"{dense_only[0]} needs a dense tensor. Remove it.")
    return options


class _Pool(nn.Module):
    """It takes the keywords of its function. With `dims`, they are checked at once."""

    op: ClassVar[str]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        *,
        dims: int | None = None,
        sites: str = "window",
        **options: Any,
    ) -> None:
        super().__init__()
        self.options = {"kernel_size": kernel_size, "stride": stride, "padding": padding, **options}
        self.dims, self.sites = dims, _rule(sites)
        if dims is not None:
            Spec(f"sparse_{self.op}", dims=dims, **self.options)

    def forward(self, input: SparseTensor, sites: SparseTensor | None = None) -> Any:
        return getattr(functions, self.op)(input, **self.options, sites=sites or self.sites)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())


class MaxPool(_Pool):
    op = "max_pool"


class MinPool(_Pool):
    op = "min_pool"


class AvgPool(_Pool):
    op = "avg_pool"


class SumPool(_Pool):
    op = "sum_pool"


class LPPool(_Pool):
    op = "lp_pool"


class GlobalMaxPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return global_pools.global_max_pool(input)


class GlobalAvgPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return global_pools.global_avg_pool(input)


class GlobalSumPool(nn.Module):
    def forward(self, input: SparseTensor) -> Tensor:
        return global_pools.global_sum_pool(input)


class _OnFeatures(nn.Module):
    def forward(self, input: SparseTensor) -> SparseTensor:
        return input.replace_features(super().forward(input.features))


class OnFeatures(_OnFeatures, nn.Sequential):
    """Any of PyTorch's layers for (rows, channels), such as `nn.LayerNorm`, applied to the sites' features."""


class BatchNorm(_OnFeatures, nn.BatchNorm1d):  # type: ignore[misc]
    """Its statistics are over all sites."""


class Linear(_OnFeatures, nn.Linear):  # type: ignore[misc]
    pass


class Dropout(_OnFeatures, nn.Dropout):  # type: ignore[misc]
    pass


class ReLU(_OnFeatures, nn.ReLU):  # type: ignore[misc]
    pass


class ELU(_OnFeatures, nn.ELU):  # type: ignore[misc]
    pass


class GELU(_OnFeatures, nn.GELU):  # type: ignore[misc]
    pass


class LeakyReLU(_OnFeatures, nn.LeakyReLU):  # type: ignore[misc]
    pass


class SiLU(_OnFeatures, nn.SiLU):  # type: ignore[misc]
    pass
