"""The passes of a short causal depthwise layer. It has two: its "grad_input" gives every gradient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from convgen.codegen.planning.problem import ConvProblem, Task
from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.sequences import TENSORS
from convgen.codegen.specs.window import Window


@dataclass(frozen=True, kw_only=True)
class SequenceProblem(ConvProblem):
    """x has no prefix in it. The extra is the next prefix, or in the backward pass the prefix's gradient."""

    sequence_ids: View | None = None
    state: View | None = None
    state_slots: View | None = None
    state_positions: View | None = None
    input: View | None = None  # the op's, which the backward pass reads again
    extra_grad: View | None = None  # the next prefix's
    given_extra: View | None = None  # where the caller has the memory for it

    @classmethod
    def dense(cls, geometry: Geometry, pass_name: str, dtype: str, channels_last: bool, tf32: bool) -> Self:  # noqa: ARG003
        x, y = (View.dense(name, geometry.y, dtype, channels_last) for name in "xy")
        window = causal(geometry.window)
        sizes: dict[str, Any] = {"window": window, "pads": ((window.axes[0].before, 0),), "groups": geometry.groups}
        return cls(pass_name=pass_name, x=x, weight=View.dense("weight", geometry.weight, dtype), y=y, **sizes)

    @cached_property
    def task(self) -> Task:
        has = tuple(name for name in TENSORS if getattr(self, name))
        return sequence_task(self.pass_name, self.window, self.epilogue, bool(self.prefix), has)

    @property
    def kept(self) -> int:
        """The tokens before its own that a result needs."""
        return self.window.axes[0].extent - 1

    @property
    def extra(self) -> View | None:
        if not self.with_extra:
            return None
        cells = self.prefix.shape[2] if self.prefix and self.transposed else self.kept
        return self.given_extra or View.dense("extra", (*self.y.shape[:2], cells), self.dtype, channels_last=True)

    @property
    def totals(self) -> tuple[View, ...]:
        """The gradients of the weight and of the bias, end to end."""
        count = self.groups * (self.window.taps + self.epilogue.bias)
        return (View.dense("sums", (count,), self.weight.dtype),) * self.transposed

    @property
    def updated(self) -> tuple[View, ...]:
        return (self.state,) if self.state else ()

    @property
    def views(self) -> tuple[View, ...]:
        own = (*(getattr(self, name) for name in TENSORS), self.input, self.extra_grad)
        return (*super().views, *filter(None, own))

    @property
    def sum_dtype(self) -> str:
        return "float64" if "float64" in (self.dtype, self.weight.dtype) else "float32"

    @property
    def flops(self) -> int:
        return super().flops * (2 if self.transposed else 1)

    def fusing(
        self, epilogue: Epilogue, prologue: Prologue | None, prologue_of: str, views: Mapping[str, View]
    ) -> Self:
        """A result that is among the `views` keeps its strides."""
        named = {"given_extra" if name == "extra" else name: view for name, view in views.items()}
        return self.replacing(**named, epilogue=epilogue, prologue=prologue, prologue_of=prologue_of)


def causal(window: Window) -> Window:
    """With all of its padding, however much of that a prefix replaces."""
    (axis,) = window.axes
    return replace(window, axes=(replace(axis, before=axis.extent - 1),))


def sequence_task(pass_name: str, window: Window, epilogue: Epilogue, prefix: bool, tensors: tuple[str, ...]) -> Task:
    return Task(pass_name, causal(window), epilogue, prefix=prefix, sequence=("x", *tensors))
