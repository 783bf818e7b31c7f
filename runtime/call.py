"""A call, checked and resolved: all that the passes of one op on one input have in common."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from convgen.codegen import geometry
from convgen.codegen.epilogue import Epilogue
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.problem import Problem
from convgen.codegen.spec import LAYOUTS, Spec
from convgen.codegen.values import either
from convgen.codegen.view import DTYPES, dense_strides, is_channels_last
from convgen.runtime import device
from convgen.runtime.tensors import DTYPE_NAMES, TORCH_DTYPES, Tensors, in_layout

# A tensor's shape, strides, dtype and device: what a call's checks and plans depend on.
Facts = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def facts(name: str, tensor: Any) -> Facts:
    if not isinstance(tensor, Tensor):
        raise SpecError(f"{name} is a {type(tensor).__name__}. Pass a torch.Tensor.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise SpecError(f"{name} is not a dense tensor. Convert it first, as with to_dense().")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Job(NamedTuple):
    """A call with the settings of its forward pass, which the backward pass's thread would not see."""

    call: "Call"
    backend: str
    tf32: bool


class Pass(NamedTuple):
    job: Job
    name: str  # of the convolution's own pass: a transposed op's forward pass is its "grad_input"
    epilogue: Epilogue = Epilogue()
    with_extra: bool = False  # also gives `Problem.extra`


Results = tuple[Tensor, Tensor | None]  # a pass's result, and its extra


class Call(ABC):
    keeps_layout = True
    # Records a pass for autograd. It takes the pass, what runs it, and then tensors by `operand_names`.
    function: ClassVar[type[torch.autograd.Function]]

    def __init__(
        self,
        spec: Spec,
        package: Path | None,
        channel_axis: int,
        given: dict[str, Facts],
        channels_last: bool | None = None,
        output_size: geometry.Shape | None = None,
    ) -> None:
        """`given` describes the tensors as the caller has them.

        `channels_last` overrides the result's layout, and `output_size` the spec's, which cannot be symbolic.
        """
        self.spec, self.package, self.channel_axis = spec, package, channel_axis
        shape, strides, self.dtype, self.place = given["x"]
        sizes, steps = self._channels_second(shape), self._channels_second(strides)
        with blame(spec.subject):
            self._check_types(given)
            weight = tuple(given["weight"][0]) if "weight" in given else None
            self.geometry = geometry.resolve(spec, sizes, weight, channel_axis, output_size)
            self._prepare(given)
        # Results and gradients lie as the input does. With one channel, only the axis can tell.
        self.input_last = is_channels_last(sizes, steps) or bool(channel_axis == -1 and sizes[1] == 1)
        self.channels_last = self.input_last if channels_last is None else channels_last
        self.on_meta, self.may_use_tf32 = self.place.type == "meta", self.dtype == torch.float32 and not spec.pool
        self.won_a_pass = False  # whether a generated kernel has been chosen for any
        self.lost_passes: set[object] = set()  # those that PyTorch keeps, with the settings under which it does
        self.choices: dict[object, Any] = {}  # the dispatcher's, by what else a plan depends on

    @abstractmethod
    def _prepare(self, given: dict[str, Facts]) -> None:
        """Checks the tensors other than x, and sets up the rest."""

    @abstractmethod
    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        """The op's differentiable results. With no job, straight from PyTorch's operators and autograd."""

    @abstractmethod
    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        """One pass on PyTorch's operators: its result and, if asked, `Problem.extra`."""

    @abstractmethod
    def operand_names(self, pass_name: str) -> tuple[str, ...]:
        """Of every tensor that the pass can take, optional ones too."""

    @abstractmethod
    def takes(self, pass_name: str, tensors: Tensors) -> bool:
        """Whether these are all that the pass needs, with the shapes, dtypes and device that it expects."""

    @abstractmethod
    def saves_extra(self, one: Pass) -> bool:
        """Whether the pass's gradient needs its extra."""

    @abstractmethod
    def with_tangents(self, one: Pass, tensors: Tensors) -> Results:
        """The pass on dual tensors, for forward-mode derivatives."""

    def check_values(self, tensors: Tensors) -> None:  # noqa: B027 - most ops take any values
        """Refuses what no shape can tell."""

    @abstractmethod
    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> Problem:
        """With dense operands, and the result as this call lays it out."""

    @property
    @abstractmethod
    def torch_has_it(self) -> bool:
        """Whether PyTorch has an operator for this, and does not need it pieced together."""

    def results(self, pass_name: str, like: Tensor, with_extra: bool) -> Tensors:
        """Uninitialised, by their buffers' names."""
        key = ("results", pass_name, with_extra, like.dtype)
        if (wanted := self.choices.get(key)) is None:
            problem = replace(self.dense_problem(pass_name, DTYPE_NAMES[like.dtype], False), with_extra=with_extra)
            last = self.is_channels_last(geometry.RESULT_OF[pass_name])
            # Axes of one cell get PyTorch's usual strides.
            self.choices[key] = wanted = [
                (
                    view.buffer,
                    view.shape,
                    dense_strides(view.shape, last and len(view.shape) > 1),
                    TORCH_DTYPES[view.dtype],
                )
                for view in (problem.result, problem.extra)
                if view
            ]
        return {name: like.new_empty_strided(shape, strides, dtype=dtype) for name, shape, strides, dtype in wanted}

    def laid_out(self, result: Tensor) -> Tensor:
        """A result of PyTorch's operators, in the layout that convgen promises."""
        return in_layout(result, self.channels_last) if self.keeps_layout else result

    def is_channels_last(self, tensor: str) -> bool:  # noqa: ARG002 - a convolution's weight has its own layout
        return self.channels_last

    @cached_property
    def can_race(self) -> bool:
        return device.kernels_can_race(self.place)

    @cached_property
    def kernel_device(self) -> device.Device:
        with blame(self.spec.subject):
            return device.device_for(self.place)

    @cached_property
    def traced_spec(self) -> Spec:
        shape, last = self.geometry.input_shape, self.channels_last
        weight_layout = None
        if not self.spec.pool and min(math.prod(self.geometry.weight[2:]), self.geometry.weight[1]) > 1:
            last = self.input_last and last
            weight_layout = LAYOUTS[not last] if self.is_channels_last("weight") != last else None
        return replace(
            self.spec,
            in_channels=shape[1],
            out_channels=None if self.spec.pool else self.geometry.result_shape[1],
            dtype=DTYPE_NAMES[self.dtype],
            layout=LAYOUTS[last],
            weight_layout=weight_layout,
            shapes=(shape,),
        )

    def _channels_second(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        if self.channel_axis == 1 or len(numbers) < 2:
            return tuple(numbers)
        return (numbers[0], numbers[-1], *numbers[1:-1])

    def _check_types(self, given: dict[str, Facts]) -> None:
        if DTYPE_NAMES.get(self.dtype) not in DTYPES:
            raise SpecError(f"x has dtype {self.dtype}. Use {either(DTYPES)}.")
        if self.spec.dtype not in (None, DTYPE_NAMES[self.dtype]):
            raise SpecError(f'x has dtype {self.dtype}, but the spec has dtype = "{self.spec.dtype}". Make them agree.')
        for name, (_, _, dtype, place) in given.items():
            if dtype != self.dtype and name != "indices":
                raise SpecError(f"{name} has dtype {dtype}, but x has {self.dtype}. Cast one, or use torch.autocast.")
            if place != self.place:
                raise SpecError(f"{name} is on {place}, but x is on {self.place}. Move them to one device.")
