"""Layers on sparse tensors. Convolutions have the parameters and `state_dict` of their dense twins in `convgen.nn`.

Each windowed layer takes `sites` as "window" or "input" when it is made, or as a sparse tensor when it is called.
"""

from functools import partial
from typing import Any, ClassVar, cast

from torch import Tensor, nn

import convgen.nn as dense
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec
from convgen.runtime.sparse.norm import are_plain, normalising
from convgen.runtime.sparse.tensor import SparseTensor, features_on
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
        return _convolve(self, "conv", input, sites, operands, ())


class ConvTranspose(dense.ConvTranspose):
    def __init__(self, *arguments: Any, dims: int, sites: str = "window", **options: Any) -> None:
        super().__init__(*arguments, dims=dims, **_check_fused(options))
        self.sites = _rule(sites)

    def forward(  # type: ignore[override]
        self, input: SparseTensor, sites: SparseTensor | None = None, output_size: Any = None, operands: Any = None
    ) -> Any:
        return _convolve(self, "conv_transpose", input, sites, operands, (self.output_padding, output_size))


def _convolve(layer: Any, op: str, x: Any, sites: Any, operands: Any, more: tuple[Any, ...], around: Any = None) -> Any:
    keys: tuple[Any, ...] = (layer.stride, layer.padding, layer.dilation, layer.groups, False, None, None, None, *more)
    if layer._fused or layer._own_operands or operands is not None:
        fused, operands = dict(layer._fused), layer._operands(operands) or None
        keys = (*keys[:6], fused.get("epilogue"), fused.get("moments"), *more)
    return functions.convolve(op, x, layer.weight, layer.bias, None, sites or layer.sites, keys, operands, around)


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


class ConvNorm(nn.Module):
    """relu(norm(conv(x)) + residual), in fewer passes over the features than those layers make one by one."""

    def __init__(self, conv: Conv | ConvTranspose, norm: nn.Module | None = None, relu: bool = True) -> None:
        """The norm defaults to a new `BatchNorm` for the convolution's channels. It may also be one of PyTorch's."""
        super().__init__()
        if not isinstance(conv, Conv | ConvTranspose):
            raise SpecError(f"ConvNorm: conv is a {type(conv).__name__}. Pass a sparse.nn.Conv or ConvTranspose.")
        own = BatchNorm(conv.out_channels, device=conv.weight.device, dtype=conv.weight.dtype) if norm is None else norm
        self.conv, self.norm, self.relu = conv, own, relu

    def forward(
        self, input: SparseTensor, sites: SparseTensor | None = None, residual: SparseTensor | None = None
    ) -> SparseTensor:
        """A residual has the result's sites."""
        conv, norm = self.conv, cast(nn.BatchNorm1d, self.norm)
        if conv._fused or not are_plain((conv, (Conv, ConvTranspose)), (norm, (BatchNorm, nn.BatchNorm1d))):
            total: SparseTensor = conv(input, sites)
            takes_rows = isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm) and not isinstance(norm, _OnFeatures)
            total = total.replace_features(norm(total.features)) if takes_rows else norm(total)
            total = total if residual is None else total + residual
            return total.replace_features(total.features.relu()) if self.relu else total
        if not isinstance(residual, SparseTensor | None):
            raise SpecError(f"ConvNorm: residual is a {type(residual).__name__}. Pass a SparseTensor.")
        skip = None if residual is None else residual.features
        op, more = ("conv", ()) if isinstance(conv, Conv) else ("conv_transpose", (conv.output_padding, None))
        result: SparseTensor = _convolve(
            conv, op, input, sites, None, more, partial(normalising, norm=norm, skip=skip, relu=self.relu)
        )
        if residual is not None:
            with blame("ConvNorm"):
                features_on(result.sites, residual, "residual")
        return result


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
