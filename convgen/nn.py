"""Layers with PyTorch's parameters, initialisation and `state_dict`, and convgen's padding forms.

Those of 1 to 3 axes are subclasses of their twins in `torch.nn`. `Conv`, `ConvTranspose`, `MaxPool` and `AvgPool` take
any rank as `dims=`.
"""

import math
from collections.abc import Callable
from itertools import cycle
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, fx, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.overrides import has_torch_function_variadic

from convgen import calling, layer_calls, rerouting
from convgen.codegen.errors import blame
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec
from convgen.layer_calls import layer, layer_with_indices
from convgen.runtime.base import scopes, subclasses, torch_internals
from convgen.runtime.base.torch_internals import CONV_FORWARD

fx.wrap("layer")
fx.wrap("layer_with_indices")


def _plain(spec: Spec) -> tuple[int, ...] | None:
    """The spec's padding as PyTorch stores it, if it can."""
    plain = all(isinstance(pad, tuple) and pad[0] == pad[1] >= 0 for pad in spec.padding)
    return tuple(pad[0] for pad in spec.padding) if plain else None


def _checked(op: str, dims: int, **keys: Any) -> Spec:
    """A layer's arguments are refused when it is made, not at its first call."""
    with blame(op):
        dims = values.integer("dims", dims, most=values.MAX_DIMS)
    single: dict[str, Any] = {
        key: list(value) * dims for key, value in keys.items() if values.is_sequence(value) and len(value) == 1
    }
    return Spec(op, dims=dims, **keys | single)


def _renamed(function: Any, name: str) -> FunctionType:
    """TorchScript knows a method by the function's own name."""
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


class _Layer(nn.Module):
    """TorchScript reads the properties here once, as constants, and compiles only the branches that they choose.

    `__prepare_scriptable__` would be simpler, but what it returns takes the layer's place in the user's own model.
    """

    dims: int
    _twins_method: Callable[..., Tensor]
    _TWINS_METHOD: ClassVar[str] = "forward"
    _CONSTANTS: ClassVar[tuple[str, ...]] = ("_scripts_as_twin", "_gives_indices", "_text")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("__constants__", "__jit_unused_properties__"):
            owners = [cls] if name in vars(cls) else cls.__bases__
            names = [one for owner in owners for one in getattr(owner, name, ())]
            setattr(cls, name, list(dict.fromkeys([*names, *cls._CONSTANTS])))
        if cls.__module__ == __name__ and (twin := getattr(nn, cls.__name__, None)):
            cls._twins_method = _renamed(getattr(twin, cls._TWINS_METHOD), "_twins_method")

    def _call(self) -> tuple[str, dict[str, Any]]:
        """The name and the keys for `layer_calls.run`."""
        raise NotImplementedError

    def _twin_can_run(self) -> bool:
        """Whether there is a twin in `torch.nn` that knows these arguments."""
        return False

    def _run(self, given: tuple[Any, ...], tensors: dict[str, Any], **more: Any) -> Any:
        """`given` is what the twin's method would take."""
        if has_torch_function_variadic(*tensors.values()):
            kinds = [type(one) for one in tensors.values()]
            if any(issubclass(kind, fx.Proxy) for kind in kinds):
                x, second, bias, *_ = (*tensors.values(), None, None)
                if self._gives_indices:
                    return layer_with_indices(self._text, x)
                return layer(self._text, x, second, bias, more.get("output_size"))
            # A subclass with a function of its own expects the very call that PyTorch's layer makes.
            if subclasses.must_see_call(kinds) and self._twin_can_run():
                with rerouting.Rerouting():
                    return self._twins_method(*given)
        name, keys = self._call()
        return layer_calls.run(name, self.dims, tensors, keys | more if more else keys)

    @property
    def _scripts_as_twin(self) -> bool:
        """Such a script runs without convgen, and without Python."""
        return self._twin_can_run() and scopes.current_backend() != "triton"

    @property
    def _gives_indices(self) -> bool:
        return bool(getattr(self, "return_indices", False))

    @property
    def _text(self) -> str:
        name, keys = self._call()
        return layer_calls.text(name, self.dims, keys)


class _Convolves(_Layer):
    """What all convolution layers share. Padding that PyTorch's constructors would refuse is set after them."""

    # TorchScript has no type for an attribute that is a tuple of any length.
    _CONSTANTS: ClassVar[tuple[str, ...]] = (*_Layer._CONSTANTS, "kernel_size", "stride", "dilation")

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    groups: int
    padding_mode: Any
    weight: Tensor
    bias: Tensor | None

    def _call(self) -> tuple[str, dict[str, Any]]:
        keys = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        op, own = ("conv_transpose", "output_padding") if self.transposed else ("conv", "padding_mode")
        keys[own] = getattr(self, own)
        return op, keys

    def _twin_can_run(self) -> bool:
        if isinstance(self, _AnyRank) or not isinstance(self.padding_mode, str):
            return False
        if isinstance(self.padding, str):
            return self.padding in ("same", "valid") and max(self.stride) == 1 and not self.transposed
        if not all(isinstance(pad, int) for pad in self.padding):
            return False
        # Under a padding mode, the twin misses a change to `padding`.
        return self.padding_mode == "zeros" or torch_internals.mode_padding(self) == [(n, n) for n in self.padding]

    def _is_the_twins(self, input: Any) -> bool:
        """Integer and complex input goes to the twin. A tracer does not know the input's dtype, but the weight's."""
        like = input if isinstance(input, Tensor) else next(self.parameters(), None)
        return like is not None and not like.is_floating_point() and self._twin_can_run()

    @property
    def _scripts_as_twin(self) -> bool:
        # PyTorch's 16-bit convolutions on a CPU have faults that convgen goes round.
        is_unsafe = any(one.is_cpu and one.itemsize == 2 for one in self.parameters())
        return self._is_the_twins(None) or (super()._scripts_as_twin and not is_unsafe)


class _Conv(_Convolves):
    _TWINS_METHOD = CONV_FORWARD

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

    forward = torch_internals.conv_forward

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            if self._is_the_twins(input):
                return self._twins_method(input, weight, bias)
            result: Tensor = self._run((input, weight, bias), calling.operands(input, weight, bias))
        elif self._scripts_as_twin:
            result = self._twins_method(input, weight, bias)
        else:
            result = layer(self._text, input, weight, bias, None)
        return result


# Subclasses call or override the twin's method to change the weight, and the twin's own would lose the padding.
setattr(_Conv, CONV_FORWARD, _renamed(_Conv._convolve, CONV_FORWARD))


class _ConvTranspose(_Convolves):
    _CONSTANTS = (*_Convolves._CONSTANTS, "output_padding")
    output_padding: tuple[int, ...]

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

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        """`output_size` is the spatial sizes, or the whole shape."""
        if not is_scripting():
            if self._is_the_twins(input):
                return self._twins_method(input, output_size)
            tensors = calling.operands(input, self.weight, self.bias)
            result: Tensor = self._run((input, output_size), tensors, output_size=output_size)
        elif self._scripts_as_twin:
            result = self._twins_method(input, output_size)
        else:
            result = layer(self._text, input, self.weight, self.bias, output_size)
        return result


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


class _Pool(_Layer):
    # TorchScript must infer the result's type, which depends on `return_indices`.
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        if not is_scripting():
            return self._run((input,), {"x": input})
        elif self._scripts_as_twin:
            return self._twins_method(input)
        elif self._gives_indices:
            return layer_with_indices(self._text, input)
        else:
            return layer(self._text, input, None, None, None)


class _PoolOfAnyRank(_Pool):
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


class _Pools(_Pool):
    """A twin's pool through `convgen.functional`. The twin's constructor stores the arguments that are named here."""

    function: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]

    def _call(self) -> tuple[str, dict[str, Any]]:
        stored = {name: value for name in self.arguments if (value := getattr(self, name, ...)) is not ...}
        return f"{self.function}{self.dims}d", stored

    def _twin_can_run(self) -> bool:
        """In a script, that is: there it takes no None among sizes."""
        keys = {
            key: one if isinstance(one, list | tuple) else [one] * self.dims for key, one in self._call()[1].items()
        }
        pads = keys.get("padding", [])
        if not all(isinstance(size, int) for size in (*pads, *keys.get("output_size", ()))):
            return False
        sizes = zip(cycle(pads), cycle(keys.get("kernel_size", ())), range(self.dims))
        return all(0 <= 2 * pad <= kernel for pad, kernel, _ in sizes)

    @property
    def _scripts_as_twin(self) -> bool:
        """PyTorch's powers overflow, and its 3-D average refuses an input that only the padding makes large enough."""
        name, keys = self._call()
        is_unsafe = self.function == "lp_pool" or (name == "avg_pool3d" and keys["padding"] not in (0, (0, 0, 0)))
        return super()._scripts_as_twin and not is_unsafe


class _MaxPool(_Pools):
    function, arguments = "max_pool", ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


class _AvgPool(_Pools):
    function = "avg_pool"
    arguments = ("kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override")


class _LPPool(_Pools):
    function, arguments = "lp_pool", ("norm_type", "kernel_size", "stride", "ceil_mode")


class _AdaptiveAvgPool(_Pools):
    function, arguments = "adaptive_avg_pool", ("output_size",)


class _AdaptiveMaxPool(_Pools):
    function, arguments = "adaptive_max_pool", ("output_size", "return_indices")


class _MaxUnpool(_Pools):
    function, arguments = "max_unpool", ("kernel_size", "stride", "padding")

    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:  # type: ignore[override]
        if not is_scripting():
            tensors = {"x": input, "indices": indices}
            result: Tensor = self._run((input, indices, output_size), tensors, output_size=output_size)
        elif self._scripts_as_twin:
            result = self._twins_method(input, indices, output_size)
        else:
            result = layer(self._text, input, indices, None, output_size)
        return result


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
