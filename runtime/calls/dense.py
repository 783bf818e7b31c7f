"""A call on dense tensors, checked and resolved, with the layouts of its results."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from convgen.codegen.errors import blame
from convgen.codegen.planning.view import dense_strides, is_channels_last
from convgen.codegen.specs import geometry, tensor_types
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.ops import LAYOUTS
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import DTYPE_NAMES, TORCH_DTYPES, Tensors, in_layout
from convgen.runtime.calls.call import Call, Layout
from convgen.runtime.calls.checks import Facts, check_types


class DenseCall(Call):
    keeps_layout = True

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
        shape, strides, dtype, place = given["x"]
        super().__init__(spec, package, dtype, place)
        self.channel_axis = channel_axis
        sizes, steps = self._channels_second(shape), self._channels_second(strides)
        with blame(spec.subject):
            check_types(spec, given)
            weight = tuple(given["weight"][0]) if "weight" in given else None
            self.geometry = geometry.resolve(spec, sizes, weight, channel_axis, output_size)
            self._prepare(given)
        self.dtypes = tensor_types.differing(spec, {name: DTYPE_NAMES[facts[2]] for name, facts in given.items()})
        # Results and gradients lie as the input does. With one channel, only the axis can tell.
        self.input_last = is_channels_last(sizes, steps) or bool(channel_axis == -1 and sizes[1] == 1)
        self.channels_last = self.input_last if channels_last is None else channels_last

    @abstractmethod
    def _prepare(self, given: dict[str, Facts]) -> None:
        """Checks the tensors other than x, and sets up the rest."""

    @abstractmethod
    def takes(self, pass_name: str, epilogue: Epilogue, prologue: Prologue | None, tensors: Tensors) -> bool:
        """Whether these are all that the pass needs, with the shapes, dtypes and device that it expects."""

    def check_values(self, tensors: Tensors) -> None:
        """Refuses what no shape can tell."""

    def layouts(self, pass_name: str, dtype: torch.dtype, with_extra: bool, epilogue: Epilogue) -> list[Layout]:
        key = ("layouts", pass_name, with_extra, dtype, epilogue)
        if (wanted := self.memo.get(key)) is None:
            problem = self.dense_problem(pass_name, DTYPE_NAMES[dtype], False).giving(epilogue, with_extra)
            last = self.is_channels_last(geometry.RESULT_OF[pass_name])
            # Axes of one cell get PyTorch's usual strides.
            self.memo[key] = wanted = [
                (
                    view.buffer,
                    view.shape,
                    dense_strides(view.shape, last and len(view.shape) > 1 and view not in problem.totals),
                    TORCH_DTYPES[view.dtype],
                )
                for view in problem.results
            ]
        return list(wanted)

    def laid_out(self, result: Tensor) -> Tensor:
        return in_layout(result, self.channels_last) if self.keeps_layout else result

    def is_channels_last(self, tensor: str) -> bool:  # noqa: ARG002 - a convolution's weight has its own layout
        return self.channels_last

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
            dtypes=self.dtypes,
            layout=LAYOUTS[last],
            weight_layout=weight_layout,
            shapes=(shape,),
        )

    def _channels_second(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        if self.channel_axis == 1 or len(numbers) < 2:
            return tuple(numbers)
        return (numbers[0], numbers[-1], *numbers[1:-1])
