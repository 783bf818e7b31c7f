"""A call, checked and resolved: all that the passes of one op on one input have in common."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen import geometry
from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.spec import Spec
from convgen.codegen.values import either
from convgen.codegen.view import is_channels_last
from convgen.runtime import torch_backend
from convgen.runtime.tensors import DTYPE_NAMES, Tensors, in_layout

# A tensor's shape, strides, dtype and device: what a call's checks and plans depend on.
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def facts(name: str, tensor: Any) -> Facts:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SpecError(f"{name} is not a dense tensor. Convert it first, as with to_dense().")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Call:
    def __init__(self, spec: Spec, package: Path | None, channel_axis: int, given: dict[str, Facts]) -> None:
        """`given` describes x, weight, and any bias and residual, as the caller has them."""
        self.spec, self.package, self.channel_axis = spec, package, channel_axis
        (shape, strides, self.dtype, self.place), (weight_shape, weight_strides, _, _) = given["x"], given["weight"]
        sizes, steps = self._channels_second(shape), self._channels_second(strides)
        with blame(spec.subject):
            self._check_types(given)
            self.geometry = geometry.resolve(spec, sizes, tuple(weight_shape), channel_axis)
            self._check_epilogue(given)

        self.pass_name = self.geometry.swap("forward")
        # Results and gradients lie as the tensors that they belong to. With one channel, only the axis can tell.
        self.channels_last = is_channels_last(sizes, steps) or (channel_axis == -1 and sizes[1] == 1)
        self.weight_channels_last = is_channels_last(weight_shape, weight_strides)
        self.torch_passes = torch_backend.TorchPasses(self.geometry)
        self.choices: dict[object, Any] = {}  # the dispatcher's, by what else a plan depends on

    @cached_property
    def traced_spec(self) -> Spec:
        shape = self.geometry.input_shape
        return replace(
            self.spec,
            in_channels=shape[1],
            out_channels=self.geometry.result_shape[1],
            dtype=DTYPE_NAMES[self.dtype],
            layout="channels_last" if self.channels_last else "channels_first",
            shapes=(shape,),
        )

    def is_channels_last(self, tensor: str) -> bool:
        return self.weight_channels_last if tensor == "weight" else self.channels_last

    def on_torch(
        self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool = False
    ) -> tuple[Tensor, ...]:
        """One pass on PyTorch's operators: its result and, if asked, `Problem.extra`."""
        passes = self.torch_passes
        if pass_name == "grad_weight":
            weight = in_layout(passes.grad_weight(tensors["x"], tensors["y"]), self.weight_channels_last)
            y = tensors["y"]
            return (weight, y.sum([0, *range(2, y.ndim)])) if with_extra else (weight,)
        if pass_name == "forward":
            total = passes.forward(tensors["x"], tensors["weight"], tensors.get("bias"))
        else:
            total = passes.grad_input(tensors["y"], tensors["weight"], tensors.get("bias"))
        if epilogue.residual:
            total = total + tensors["residual"]
        total = in_layout(total, self.channels_last)
        result = torch_backend.activate(epilogue.activation, total) if epilogue.activation else total
        return (result, total) if with_extra else (result,)

    def _channels_second(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        if self.channel_axis == 1 or len(numbers) < 2:
            return tuple(numbers)
        return (numbers[0], numbers[-1], *numbers[1:-1])

    def _check_types(self, given: dict[str, Facts]) -> None:
        if self.dtype not in DTYPE_NAMES:
            raise SpecError(f"x has dtype {self.dtype}. Use {either(DTYPE_NAMES.values())}.")
        if self.spec.dtype not in (None, DTYPE_NAMES[self.dtype]):
            raise SpecError(f'x has dtype {self.dtype}, but the spec has dtype = "{self.spec.dtype}". Make them agree.')
        for name, (_, _, dtype, place) in given.items():
            if dtype != self.dtype:
                raise SpecError(f"{name} has dtype {dtype}, but x has {self.dtype}. Cast one, or use torch.autocast.")
            if place != self.place:
                raise SpecError(f"{name} is on {place}, but x is on {self.place}. Move them to one device.")

    def _check_epilogue(self, given: dict[str, Facts]) -> None:
        result = self.geometry.result_shape
        shown = result if self.channel_axis == 1 else (result[0], *result[2:], result[1])
        for name, declared, shape in (("bias", self.spec.bias, result[1:2]), ("residual", self.spec.residual, shown)):
            if declared and name not in given:
                raise SpecError(f"{name} is None, but the spec has {name} = true. Pass a tensor of shape {shape}.")
            if declared and given[name][0] != shape:
                raise SpecError(f"{name} has shape {tuple(given[name][0])}, but the result is {shown}. Use {shape}.")
