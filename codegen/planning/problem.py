"""What a plan has to compute: one pass, on tensors whose shapes and strides are known."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import RESULT_OF, Geometry
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.window import Window


@dataclass(frozen=True)
class Task:
    """The part of a problem that kernels' source depends on, and so all that a package is built from."""

    pass_name: str
    window: Window
    epilogue: Epilogue
    # (groups, in / groups, out / groups) where they are known. It only rules schedules out.
    channels: tuple[int | None, int | None, int | None] = (None, None, None)
    prefix: bool = False
    pool: Pool | None = None  # None for a convolution
    sparse: bool = False

    @property
    def family(self) -> str:
        return "sparse " * self.sparse + ("pool" if self.pool else "convolution")


@dataclass(frozen=True, kw_only=True)
class Problem(ABC):
    """A pass of an op whose window slides over x to give y."""

    pass_name: str
    window: Window
    pads: tuple[Pair, ...]
    x: View
    y: View
    tf32: bool = False
    epilogue: Epilogue = field(default_factory=Epilogue)
    with_extra: bool = False
    sparse: ClassVar[bool] = False

    @property
    @abstractmethod
    def task(self) -> Task: ...

    @property
    @abstractmethod
    def extra(self) -> View | None:
        """A second result, with `with_extra`."""

    @property
    @abstractmethod
    def views(self) -> tuple[View, ...]:
        """All operands and results."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    def transposed(self) -> bool:
        return self.pass_name == "grad_input"

    @property
    def source(self) -> View:
        """The activations that the window slides over."""
        return self.y if self.transposed else self.x

    @property
    def result(self) -> View:
        view: View = getattr(self, RESULT_OF[self.pass_name])
        return view

    @property
    def dtype(self) -> str:
        return self.x.dtype

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.dtype)

    def replacing(self, **changes: Any) -> Self:
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem):
    """A pass of y = conv(x, weight). It computes one of the three tensors from the other two."""

    groups: int
    weight: View
    operands: tuple[View, ...] = field(default=(), repr=False)  # the epilogue's, in its order
    # Cells before x's on the first axis. The window and pads are then those of the two joined.
    prefix: View | None = field(default=None, repr=False)  # the repr is the key of cache entries in format 1

    @classmethod
    def dense(cls, geometry: Geometry, pass_name: str, dtype: str, channels_last: bool, tf32: bool) -> Self:
        """With no epilogue, and all three tensors dense in one layout."""
        x, weight, y = (
            View.dense(name, geometry.shape_of(name), dtype, channels_last) for name in ("x", "weight", "y")
        )
        sizes: dict[str, Any] = {"window": geometry.window, "pads": geometry.pads, "groups": geometry.groups}
        return cls(pass_name=pass_name, x=x, weight=weight, y=y, tf32=tf32 and dtype == "float32", **sizes)

    @cached_property
    def task(self) -> Task:
        channels = (self.groups, self.in_per_group, self.out_per_group)
        return Task(self.pass_name, self.window, self.epilogue, channels, self.prefix is not None, sparse=self.sparse)

    @property
    def extra(self) -> View | None:
        """The value that the epilogue's derivative needs. Or, with the weight's gradient, the bias's."""
        if self.with_extra and self.pass_name == "grad_weight":
            return View.dense("extra", self.y.shape[1:2], self.dtype)
        return self.result.renamed("extra") if self.with_extra else None

    @property
    def views(self) -> tuple[View, ...]:
        return (self.x, self.weight, self.y, *self.operands, *(view for view in (self.prefix, self.extra) if view))

    @cached_property
    def named_operands(self) -> dict[str, View]:
        return {one.name: view for one, view in zip(self.epilogue.operands, self.operands, strict=True)}

    @property
    def like_result(self) -> dict[str, View]:
        """The operands that have the result's shape. Whatever restates its axes must restate theirs."""
        return {name: view for name, view in self.named_operands.items() if len(view.shape) > 1}

    @property
    def residual(self) -> View | None:
        """For the schedule in the manual of 0.1.0."""
        return self.named_operands.get("residual")

    def replacing(self, **changes: Any) -> Self:
        """An operand is replaced by its name, like a field."""
        names = [one.name for one in changes.get("epilogue", self.epilogue).operands]
        operands = tuple(changes.pop(name) if name in changes else self.named_operands[name] for name in names)
        return replace(self, operands=operands, **changes)

    @property
    def in_per_group(self) -> int:
        return self.weight.shape[1]

    @property
    def out_per_group(self) -> int:
        return self.weight.shape[0] // self.groups

    @property
    def flops(self) -> int:
        return 2 * self.y.shape[0] * math.prod(self.y.shape[2:]) * math.prod(self.weight.shape)

    @property
    def matrix_unit(self) -> str:
        """Which arithmetic `tl.dot` gets, by `Target.peak`'s names."""
        return "tensor" if self.x.itemsize == 2 else "tf32" if self.tf32 else self.dtype

    def with_prefix(self, cells: int) -> Self:
        """With x's first `cells` as a dense tensor of their own. The input gradient is one tensor for both."""
        if not cells or self.transposed:
            return self
        (batch, channels, joined, *rest), last = self.x.shape, self.x.channels_last
        prefix, x = (
            View.dense(name, (batch, channels, size, *rest), self.dtype, last)
            for name, size in (("prefix", cells), ("x", joined - cells))
        )
        return replace(self, x=x, prefix=prefix)

    def with_epilogue(self, epilogue: Epilogue, shapes: Iterable[tuple[int, ...]], training: bool) -> Self:
        """With operands of those shapes, each dense and in the result's layout."""
        result, operands = self.result, []
        for one, shape in zip(epilogue.operands, shapes, strict=True):
            view = View.dense(one.name, shape, self.dtype, len(shape) > 1 and result.channels_last)
            if one.per_channel:
                operands.append(View.of(one.name, result.shape[1:2], (int(math.prod(shape) > 1),), self.dtype))
            else:
                operands.append(
                    result.renamed(one.name) if shape == result.shape else replace(view, shape=result.shape)
                )
        return replace(self, epilogue=epilogue, operands=tuple(operands), with_extra=training and epilogue.has_extra)


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    pool: Pool
    choices: View | None = None  # read by a max's or min's gradient, and by both passes of max_unpool

    @classmethod
    def dense(cls, geometry: Geometry, pool: Pool, pass_name: str, dtype: str, channels_last: bool) -> Self:
        x, y = (View.dense(name, geometry.shape_of(name), dtype, channels_last) for name in ("x", "y"))
        choices = None
        if pool.kind == "unpool" or (pool.selects and pass_name == "grad_input"):
            like = x if pool.kind == "unpool" else y
            choices = replace(like, buffer="choices", dtype=pool.choice_dtype(geometry.window))
        return cls(
            pass_name=pass_name, window=geometry.window, pads=geometry.pads, x=x, y=y, pool=pool, choices=choices
        )

    @property
    def task(self) -> Task:
        return Task(self.pass_name, self.window, self.epilogue, pool=self.pool, sparse=self.sparse)

    @property
    def extra(self) -> View | None:
        """The cells that a max or min chose."""
        return replace(self.y, buffer="extra", dtype=self.pool.choice_dtype(self.window)) if self.with_extra else None

    @property
    def views(self) -> tuple[View, ...]:
        return (self.x, self.y, *(view for view in (self.choices, self.extra) if view))

    @property
    def flops(self) -> int:
        """One operation per cell of each window."""
        return max(math.prod(self.y.shape) * self.window.taps, math.prod(self.x.shape) * self.pool.adaptive)


def sum_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"
