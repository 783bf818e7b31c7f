"""`torch.nn.functional`'s convolutions and pools, with the same signatures, results and memory formats.

Their `padding` also takes every form of `convgen.conv`'s. Integer and complex tensors go to PyTorch's own functions.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen import calling
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.padding import crop
from convgen.codegen.specs.spec import Spec
from convgen.runtime import entry
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.request import Request
from convgen.runtime.pytorch import graphs

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d",
    "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip

Function = Callable[..., Any]


def call_as_torch(op: str, dims: int, tensors: dict[str, Any], **keys: Any) -> Any:
    """`op` by PyTorch's conventions: an optional batch axis, one entry for all axes, and its memory formats."""
    if torch.compiler.is_dynamo_compiling():
        return graphs.add_call("convgen.functional:call_as_torch", op, dims, tensors, **keys)
    x, last = tensors["x"], None
    if not isinstance(x, Tensor) or x.ndim not in (dims + 1, dims + 2):
        given = f"has shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise SpecError(
            f"{op}{dims}d: the input {given}. Give a tensor with a channel axis and {dims} spatial "
            f"{'axis' if dims == 1 else 'axes'}, and a batch axis in front if you like."
        )
    batched = x.ndim == dims + 2
    if not batched:
        tensors = {name: value if name in ("weight", "bias") else _batched(value) for name, value in tensors.items()}
    if "weight" not in tensors:
        last = batched and _pools_channels_last(op, x, keys.get("return_indices", False))
        if _autocast_widens(op, dims, x, keys.get("return_indices", False)):
            tensors = tensors | {"x": tensors["x"].float()}
    result = entry.run(op, _resolve, (op, dims, last, keys), tensors)
    if batched:
        return result
    return (
        tuple(part.squeeze(0) if part.ndim > 1 else part for part in result)
        if isinstance(result, tuple)
        else result.squeeze(0)
    )


def _resolve(op: str, dims: int, last: bool | None, keys: dict[str, Any], given: dict[str, Facts]) -> Request:
    keys = dict(keys)
    for key in ("kernel_size", "stride", "padding", "dilation", "output_padding"):
        if values.is_sequence(keys.get(key)) and len(keys[key]) < 2:
            keys[key] = list(keys[key]) * dims or None  # an empty stride is the kernel's size
    if last is None:  # in 1-D, PyTorch convolves a contiguous copy
        last = any(_seems_channels_last(*given[name][:2]) for name in ("x", "weight"))
    return replace(calling.resolve(op, 1, last, keys, given), credits_repeats=True)


def _batched(value: Any) -> Any:
    return value.unsqueeze(0) if isinstance(value, Tensor) else value


def _pools_channels_last(op: str, x: Tensor, with_indices: bool) -> bool:
    if x.layout != torch.strided or x.is_nested:
        return False
    if x.ndim == 3:  # through a 2-D view, but for the CPU's own max pool in inference
        own = op == "max_pool" and x.is_cpu and not (with_indices or (x.requires_grad and torch.is_grad_enabled()))
        (batch, channels, cells), (sample, channel, cell) = x.shape, x.stride()
        view = (batch, channels, 1, cells), (sample, channel, cells * cell, cell)
        return not own and op != "max_unpool" and _seems_channels_last(*view)
    return (x.ndim != 5 or op in ("max_pool", "min_pool")) and _seems_channels_last(x.shape, x.stride())


def _autocast_widens(op: str, dims: int, x: Tensor, with_indices: bool) -> bool:
    """The pools that PyTorch's autocast runs in float32 on a CPU."""
    listed = op == "max_unpool" or (dims == 3 and not (op == "max_pool" and with_indices))
    return listed and x.is_cpu and x.itemsize == 2 and torch.is_autocast_enabled("cpu")


def _seems_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """PyTorch's test: strides grow from the channels, through the spatial axes from the last, to the batch."""
    if len(shape) < 4 or strides[1] == 0:
        return False
    least = 0
    for axis in (1, *reversed(range(2, len(shape))), 0):
        is_empty = isinstance(shape[axis], int) and shape[axis] == 0  # a symbol may have no value to ask for
        if is_empty or strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def _is_pytorchs(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and not tensor.is_floating_point()


def _for_each_rank(name: str, make: Callable[[int, Function], Function]) -> list[Function]:
    """The 1-D, 2-D and 3-D functions, each made from its rank and its twin in PyTorch."""
    functions = [make(dims, getattr(F, f"{name}{dims}d")) for dims in (1, 2, 3)]
    for dims, function in enumerate(functions, start=1):
        function.__name__ = function.__qualname__ = f"{name}{dims}d"
        function.__doc__ = f"As `torch.nn.functional.{name}{dims}d`."
    return functions


def _conv(dims: int, twin: Function) -> Function:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        if _is_pytorchs(input):
            return twin(input, weight, bias, stride, padding, dilation, groups)
        tensors = calling.conv_tensors(input, weight, bias)
        return call_as_torch("conv", dims, tensors, stride=stride, padding=padding, dilation=dilation, groups=groups)

    return function


def _conv_transpose(dims: int, twin: Function) -> Function:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        if _is_pytorchs(input):
            return twin(input, weight, bias, stride, padding, output_padding, groups, dilation)
        keys = {"stride": stride, "padding": padding, "output_padding": output_padding, "dilation": dilation}
        return call_as_torch("conv_transpose", dims, calling.conv_tensors(input, weight, bias), groups=groups, **keys)

    return function


def _max_pool(dims: int, twin: Function) -> Function:
    def function(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        keys = {"stride": stride, "padding": padding, "dilation": dilation}
        keys |= {"ceil_mode": bool(ceil_mode), "return_indices": bool(return_indices)}
        if _is_pytorchs(input):
            return twin(input, kernel_size, **keys)
        return call_as_torch("max_pool", dims, {"x": input}, kernel_size=kernel_size, **keys)

    return function


def _avg_pool(dims: int, twin: Function) -> Function:
    def function(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        keys = {
            "stride": stride,
            "padding": padding,
            "ceil_mode": bool(ceil_mode),
            "count_include_pad": bool(count_include_pad),
        }
        keys |= {} if divisor_override is None else {"divisor_override": divisor_override}
        if _is_pytorchs(input):
            return twin(input, kernel_size, **keys | {"stride": kernel_size if stride is None else stride})
        return call_as_torch("avg_pool", dims, {"x": input}, kernel_size=kernel_size, **keys)

    return function


def _lp_pool(dims: int, twin: Function) -> Function:
    def function(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Any:
        if _is_pytorchs(input):
            return twin(input, norm_type, kernel_size, stride, ceil_mode)
        keys = {"kernel_size": kernel_size, "stride": stride, "ceil_mode": bool(ceil_mode)}
        if norm_type in (math.inf, -math.inf):
            return call_as_torch("max_pool" if norm_type > 0 else "min_pool", dims, {"x": input.abs()}, **keys)
        return call_as_torch("lp_pool", dims, {"x": input}, p=norm_type, **keys)

    return function


def _adaptive_avg_pool(dims: int, twin: Function) -> Function:
    def function(input: Tensor, output_size: Any) -> Any:
        if _is_pytorchs(input) or _asks_for_nothing(output_size):
            return twin(input, output_size)
        return call_as_torch("adaptive_avg_pool", dims, {"x": input}, output_size=output_size)

    return function


def _adaptive_max_pool(dims: int, twin: Function) -> Function:
    def function(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        if _is_pytorchs(input) or _asks_for_nothing(output_size):
            return twin(input, output_size, return_indices=return_indices)
        keys = {"output_size": output_size, "return_indices": bool(return_indices)}
        return call_as_torch("adaptive_max_pool", dims, {"x": input}, **keys)

    return function


def _asks_for_nothing(output_size: Any) -> bool:
    """PyTorch allows an empty result here, and there is nothing to compute."""
    return 0 in (output_size if values.is_sequence(output_size) else [output_size])


def _max_unpool(dims: int, twin: Function) -> Function:
    def function(
        input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
    ) -> Any:
        if _is_pytorchs(input):
            return twin(input, indices, kernel_size, stride, padding, output_size)
        if torch.compiler.is_dynamo_compiling():
            given = (input, indices, kernel_size, stride, padding, output_size)
            return graphs.add_call(f"convgen.functional:max_unpool{dims}d", *given)
        sizes = None
        if isinstance(input, Tensor) and input.ndim > dims:
            with blame(f"max_unpool{dims}d"):
                sizes = _unpooled_sizes(input.shape[-dims:], kernel_size, stride, padding, output_size)
        return call_as_torch("max_unpool", dims, {"x": input, "indices": indices}, output_size=sizes)

    return function


def _size(key: str, value: Any) -> Any:
    return value if isinstance(value, torch.SymInt) else values.integer(key, value)


def _unpooled_sizes(sizes: tuple[int, ...], kernel_size: Any, stride: Any, padding: Any, output_size: Any) -> list[int]:
    """What a transposed convolution with that window gives, or `output_size` if it is within a stride of that."""
    dims = len(sizes)
    keys = {"kernel_size": kernel_size, "stride": kernel_size if stride is None else stride, "padding": padding}
    spec = Spec("max_pool", dims=dims, **keys)
    usual = []
    for size, kernel, step, pad in zip(sizes, spec.kernel_size, spec.stride, spec.padding, strict=True):
        usual.append((size - 1) * step + kernel - sum(crop(pad, kernel, step)))
    if output_size is None:
        return usual
    whole = values.is_sequence(output_size) and len(output_size) in (dims + 1, dims + 2)
    wanted = values.per_axis("output_size", output_size[-dims:] if whole else output_size, dims, _size)
    if any(
        size >= own + step or size <= own - step for size, own, step in zip(wanted, usual, spec.stride, strict=True)
    ):
        raise SpecError(
            f"output_size = {wanted} cannot have been pooled to {tuple(sizes)}. Stay within a stride of {usual}."
        )
    return list(wanted)


conv1d, conv2d, conv3d = _for_each_rank("conv", _conv)
conv_transpose1d, conv_transpose2d, conv_transpose3d = _for_each_rank("conv_transpose", _conv_transpose)
max_pool1d, max_pool2d, max_pool3d = _for_each_rank("max_pool", _max_pool)
avg_pool1d, avg_pool2d, avg_pool3d = _for_each_rank("avg_pool", _avg_pool)
lp_pool1d, lp_pool2d, lp_pool3d = _for_each_rank("lp_pool", _lp_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _for_each_rank("adaptive_avg_pool", _adaptive_avg_pool)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _for_each_rank("adaptive_max_pool", _adaptive_max_pool)
max_unpool1d, max_unpool2d, max_unpool3d = _for_each_rank("max_unpool", _max_unpool)
