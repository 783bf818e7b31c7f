"""What a caller has asked for, before any size is checked. Streams and sharded axes run other calls in its place."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from convgen.codegen.specs.epilogue import argument
from convgen.codegen.specs.geometry import Shape
from convgen.codegen.specs.sequences import INDICES
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.conv import torch_epilogue
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.families import make_call
from convgen.runtime.calls.pool import PoolCall

Resolver = Callable[..., "Request"]  # of a call's arguments, and then its tensors' facts
Runner = Callable[[str, Resolver, tuple[Any, ...], Tensors], Any]  # `entry.run`


@dataclass(frozen=True)
class Request:
    spec: Spec
    package: Path | None = None
    channel_axis: int = 1
    channels_last: bool | None = None  # overrides the rule for the result's layout
    output_size: Shape | None = None  # stands in for the spec's, which cannot be symbolic
    credits_repeats: bool = False  # see `PoolCall`

    def call(self, given: dict[str, Facts]) -> DenseCall:
        call = make_call(self.spec, self.package, self.channel_axis, given, self.channels_last, self.output_size)
        if isinstance(call, PoolCall):
            call.credits_repeats = self.credits_repeats
        return call

    def without_prologue(self) -> "Request":
        """For what `through_prologue` gives."""
        spec = self.spec
        operands = tuple(one for one in spec.operands if argument(one[0]) in spec.arguments)
        return replace(self, spec=replace(spec, prologue=None, operands=operands, dtypes=())) if spec.prologue else self

    def resolver(self) -> Resolver:
        """Calls are remembered by their resolver, so keep it."""
        return lambda _: self


def through_prologue(spec: Spec, given: Tensors) -> Tensors:
    """With x as the window sees it, so that its cells can be kept or sent without the operands'."""
    if not spec.prologue:
        return given
    x, unused = given["x"], spec.prologue_arguments.keys() - spec.arguments.keys()
    operands = {
        one.name: (given[name].reshape(-1) if one.per_channel else given[name]).expand(one.shape(x.shape))
        for name, one in spec.prologue_arguments.items()
    }
    rest = {name: one for name, one in given.items() if name not in unused}
    return rest | {"x": torch_epilogue(spec.prologue)(x, operands, False)[0]}


def channels_second(given: Tensors) -> Tensors:
    """From a call with `channel_axis=-1`."""
    return {
        name: one if name in ("weight", "bias", *INDICES) else with_all_axes(one, given["x"].ndim).movedim(-1, 1)
        for name, one in given.items()
    }


def channels_back(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(result.movedim(1, -1) if result.ndim > 2 else result for result in results)


def with_all_axes(operand: Tensor, count: int) -> Tensor:
    return operand[(None,) * (count - operand.ndim)]
