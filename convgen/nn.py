"""Layers with PyTorch's parameters, initialisation and `state_dict`, and convgen's padding forms.

Those of 1 to 3 axes are subclasses of their twins in `torch.nn`. `Conv`, `ConvTranspose`, `MaxPool` and `AvgPool` take
any rank as `dims=`. Convolutions also take `prologue`, `epilogue`, `operands`, `upsample`, `moments` and `out_dtype`.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from convgen import layer_bases
from convgen.codegen.errors import blame
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec


def _plain(spec: Spec) -> tuple[int, ...] | None:
    """The spec's padding as PyTorch stores it, if it can."""
    plain = all(isinstance(pad, tuple) and pad[0] == pad[1] >= 0 for pad in spec.padding)
    return tuple(pad[0] for pad in spec.padding) if plain else None


def _checked(op: str, dims: int, **keys: Any) -> Spec:
    """A layer's arguments are refused when it is made, not at its first call."""
    with blame(op):
        dims = values.integer("dims", dims, most=values.MAX_DIMS)
    return Spec(op, dims=dims, **{key: values.repeated(value, dims) for key, value in keys.items()})


class _Conv(layer_bases.Convolution):
    """Padding that PyTorch's constructor would refuse is set after it."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        **fused: Any,
    ) -> None:
        keys = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        spec = _checked("conv", self.dims, padding_mode=padding_mode, **keys, **sizes)
        mode = spec.padding_mode[0] if len(set(spec.padding_mode)) == 1 else spec.padding_mode
        is_their_word = isinstance(padding, str) and padding in ("same", "valid") and max(spec.stride) == 1
        pytorchs = _plain(spec) or (padding if is_their_word else None)
        super().__init__(
            in_channels,
            out_channels,
            spec.kernel_size,
            stride=spec.stride,
            padding=pytorchs or 0,
            dilation=spec.dilation,
            groups=in_channels if spec.groups == "depthwise" else spec.groups,
            bias=bias,
            padding_mode=mode if isinstance(mode, str) else "zeros",
            device=device,
            dtype=dtype,
        )
        self.padding, self.padding_mode = pytorchs or (padding if isinstance(padding, str) else spec.padding), mode
        self._fuse(spec, fused)


class _ConvTranspose(layer_bases.TransposedConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        **fused: Any,
    ) -> None:
        keys = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        sizes = {"in_channels": in_channels, "out_channels": out_channels, "groups": groups}
        spec = _checked(
            "conv_transpose", self.dims, output_padding=output_padding, padding_mode=padding_mode, **keys, **sizes
        )
        super().__init__(
            in_channels,
            out_channels,
            spec.kernel_size,
            stride=spec.stride,
            padding=_plain(spec) or 0,
            output_padding=spec.output_padding,
            dilation=spec.dilation,
            groups=in_channels if spec.groups == "depthwise" else spec.groups,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.padding = _plain(spec) or (padding if isinstance(padding, str) else spec.padding)
        self._fuse(spec, fused)


class _AnyRank(nn.Module):
    """In the place of a twin in `torch.nn`: the same attributes, parameters and initialisation."""

    transposed: ClassVar[bool]
    _SHOWN = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups")

    def __init__(self, in_channels: int, out_channels: int, kernel_size: tuple[int, ...], **options: Any) -> None:
        super().__init__()
        place, bias = {key: options.pop(key) for key in ("device", "dtype")}, options.pop("bias")
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel_size
        for name, value in options.items():
            setattr(self, name, value)
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.register_parameter(
            "weight", nn.Parameter(torch.empty(first, second // options["groups"], *kernel_size, **place))
        )
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels, **place)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        weight, bias = self.get_parameter("weight"), self.bias
        nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
        if isinstance(bias, Tensor):
            bound = 1 / math.sqrt(math.prod(weight.shape[1:]))
            nn.init.uniform_(bias, -bound, bound)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN) + f", bias={self.bias is not None}"


class Conv(_Conv, _AnyRank):
    """As `Conv2d`, over `dims` spatial axes."""

    transposed = False

    def __init__(self, *arguments: Any, dims: int, **options: Any) -> None:
        self.dims = dims
        super().__init__(*arguments, **options)


class ConvTranspose(_ConvTranspose, _AnyRank):
    """As `ConvTranspose2d`, over `dims` spatial axes."""

    transposed = True

    def __init__(self, *arguments: Any, dims: int, **options: Any) -> None:
        self.dims = dims
        super().__init__(*arguments, **options)


class _PoolOfAnyRank(layer_bases.Pool):
    op: ClassVar[str]

    def __init__(self, dims: int, **keys: Any) -> None:
        super().__init__()
        _checked(self.op, dims, **keys)
        self.dims, self._keys = dims, tuple(keys)
        for name, value in keys.items():
            setattr(self, name, value)

    def _call(self) -> tuple[str, dict[str, Any]]:
        return self.op, {name: getattr(self, name) for name in self._keys}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in (*self._keys, "dims"))


class MaxPool(_PoolOfAnyRank):
    """As `MaxPool2d`, over `dims` spatial axes."""

    op = "max_pool"

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        dims: int,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        super().__init__(dims, **window, return_indices=return_indices, ceil_mode=ceil_mode)


class AvgPool(_PoolOfAnyRank):
    """As `AvgPool2d`, over `dims` spatial axes."""

    op = "avg_pool"

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
        *,
        dims: int,
        dilation: Any = 1,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
        divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(dims, **window, ceil_mode=ceil_mode, **divisor)


class _MaxPool(layer_bases.TwinPool):
    function, arguments = "max_pool", ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


class _AvgPool(layer_bases.TwinPool):
    function = "avg_pool"
    arguments = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")


class _LPPool(layer_bases.TwinPool):
    function, arguments = "lp_pool", ("norm_type", "kernel_size", "stride", "ceil_mode")


class _AdaptiveAvgPool(layer_bases.TwinPool):
    function, arguments = "adaptive_avg_pool", ("output_size",)


class _AdaptiveMaxPool(layer_bases.TwinPool):
    function, arguments = "adaptive_max_pool", ("output_size", "return_indices")


class _MaxUnpool(layer_bases.TwinUnpool):
    function, arguments = "max_unpool", ("kernel_size", "stride", "padding")


class Conv1d(_Conv, nn.Conv1d):
    dims = 1


class Conv2d(_Conv, nn.Conv2d):
    dims = 2


class Conv3d(_Conv, nn.Conv3d):
    dims = 3


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    dims = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    dims = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    dims = 3


class MaxPool1d(_MaxPool, nn.MaxPool1d):
    dims = 1


class MaxPool2d(_MaxPool, nn.MaxPool2d):
    dims = 2


class MaxPool3d(_MaxPool, nn.MaxPool3d):
    dims = 3


class AvgPool1d(_AvgPool, nn.AvgPool1d):
    dims = 1


class AvgPool2d(_AvgPool, nn.AvgPool2d):
    dims = 2


class AvgPool3d(_AvgPool, nn.AvgPool3d):
    dims = 3


class LPPool1d(_LPPool, nn.LPPool1d):
    dims = 1


class LPPool2d(_LPPool, nn.LPPool2d):
    dims = 2


class LPPool3d(_LPPool, nn.LPPool3d):
    dims = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool, nn.AdaptiveAvgPool1d):
    dims = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, nn.AdaptiveAvgPool2d):
    dims = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, nn.AdaptiveAvgPool3d):
    dims = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool, nn.AdaptiveMaxPool1d):
    dims = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, nn.AdaptiveMaxPool2d):
    dims = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, nn.AdaptiveMaxPool3d):
    dims = 3


class MaxUnpool1d(_MaxUnpool, nn.MaxUnpool1d):
    dims = 1


class MaxUnpool2d(_MaxUnpool, nn.MaxUnpool2d):
    dims = 2


class MaxUnpool3d(_MaxUnpool, nn.MaxUnpool3d):
    dims = 3
