"""What a plan has to compute: one pass, on tensors whose shapes and strides are known."""

import math
from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

from convgen.codegen.planning.view import ITEMSIZES, View
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import RESULT_OF, Geometry
from convgen.codegen.specs.padding import Pair
from convgen.codegen.specs.pooling import Pool
from convgen.codegen.specs.prologue import Prologue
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
    prologue: Prologue | None = None  # of the tensor that the window slides over
    prologue_of_y: bool = False  # or, in the weight gradient of a transposed op, of the other one
    sequence: tuple[str, ...] = ()  # for the sequence kernels: "x", and the tensors of that family that a call has

    @property
    def fuses(self) -> set[str]:
        """What it has besides an expression after the sum. A schedule must take on each of these."""
        has = {"prologue": self.prologue, "upsample": self.window.upsamples, "totals": self.epilogue.planes}
        return {name for name, does in has.items() if does}

    @property
    def tiles_by_sample(self) -> bool:
        """Whether a tile of the result must lie within one sample."""
        operands = self.prologue.operands if self.prologue else ()
        return self.epilogue.tallies_samples or any(one.per == "sample" for one in operands)

    @property
    def tells_samples_apart(self) -> bool:
        """If it does, the batch cannot be restated as positions, even where the strides would allow it."""
        return self.tiles_by_sample or any(one.per == "sample" for one in self.epilogue.operands)

    @property
    def family(self) -> str:
        if self.sequence:
            return "sequence"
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
    extra_dtype: str | None = field(default=None, repr=False)  # where it may differ from the result's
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
        """Of the factors. The result may have another."""
        return self.source.dtype

    @property
    def itemsize(self) -> int:
        return self.source.itemsize

    @property
    def totals(self) -> tuple[View, ...]:
        """Further results, which add up the first: its moments, or the epilogue's sums."""
        (batch, channels, *_), epilogue = self.result.shape, self.epilogue
        samples = (batch,) * epilogue.tallies_samples
        if epilogue.moments:
            return tuple(View.dense(name, (*samples, channels), self.sum_dtype) for name in ("mean", "variance"))
        return (View.dense("sums", (*samples, epilogue.planes, channels), self.sum_dtype),) * bool(epilogue.planes)

    @property
    def updated(self) -> tuple[View, ...]:
        """Results that it reads first, and changes in place."""
        return ()

    @property
    def results(self) -> tuple[View, ...]:
        return (self.result, *filter(None, [self.extra]), *self.totals, *self.updated)

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.dtype)

    def replacing(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def giving(self, epilogue: Epilogue, with_extra: bool) -> Self:
        """With the `results` of that epilogue. It does not have the operands yet."""
        result = {RESULT_OF[self.pass_name]: replace(self.result, dtype=epilogue.stored_dtype or self.result.dtype)}
        widest = epilogue.stored_dtype and max(self.dtype, epilogue.stored_dtype, key=ITEMSIZES.__getitem__)
        return replace(self, epilogue=epilogue, with_extra=with_extra, extra_dtype=widest, **result)  # type: ignore[arg-type]


class _TakesSlots(ABCMeta):
    """Takes `bias` and `residual` as if they were fields. Schedules written for 0.1.0 pass them to `replace`."""

    def __call__(cls, *, bias: View | None = None, residual: View | None = None, **fields: Any) -> Any:
        if slots := {name: view for name, view in (("bias", bias), ("residual", residual)) if view}:
            names = [one.name for one in fields["epilogue"].operands]
            named = dict(zip(names, fields.get("operands", ()), strict=False)) | slots
            fields["operands"] = tuple(named[name] for name in names)
        return super().__call__(**fields)


@dataclass(frozen=True, kw_only=True)
class ConvProblem(Problem, metaclass=_TakesSlots):
    """A pass of y = conv(x, weight). It computes one of the three tensors from the other two."""

    groups: int
    weight: View
    operands: tuple[View, ...] = field(default=(), repr=False)  # the epilogue's, in its order
    # Cells before x's on the first axis. The window and pads are then those of the two joined.
    prefix: View | None = field(default=None, repr=False)  # the repr is the key of cache entries in format 1
    prologue: Prologue | None = field(default=None, repr=False)
    prologue_of: str = field(default="x", repr=False)  # "x" or "y"
    prologue_operands: tuple[View, ...] = field(default=(), repr=False)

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
        of_y = bool(self.prologue) and self.pass_name == "grad_weight" and self.prologue_of == "y"
        given = (self.pass_name, self.window, self.epilogue, channels, self.prefix is not None)
        return Task(*given, sparse=self.sparse, prologue=self.prologue, prologue_of_y=of_y)

    @property
    def extra(self) -> View | None:
        """The value that the epilogue's derivative needs. Or, with the weight's gradient, the bias's."""
        if self.with_extra and self.pass_name == "grad_weight":
            return View.dense("extra", self.y.shape[1:2], self.dtype)
        return (
            replace(self.result, buffer="extra", dtype=self.extra_dtype or self.result.dtype)
            if self.with_extra
            else None
        )

    @property
    def views(self) -> tuple[View, ...]:
        return (
            self.x,
            self.weight,
            self.y,
            *self.named_operands.values(),
            *(view for view in (self.prefix, self.extra) if view),
        )

    @cached_property
    def named_operands(self) -> dict[str, View]:
        """The epilogue's and the prologue's."""
        return _named(self.epilogue, self.operands) | _named(self.prologue, self.prologue_operands)

    @property
    def like_result(self) -> dict[str, View]:
        """The operands that have the result's shape. Whatever restates its axes must restate theirs."""
        return {name: view for name, view in _named(self.epilogue, self.operands).items() if len(view.shape) > 1}

    @property
    def like_input(self) -> dict[str, View]:
        """The same for the prologue's, and the tensor that it takes."""
        named = _named(self.prologue, self.prologue_operands)
        return {name: view for name, view in named.items() if len(view.shape) > 1}

    @property
    def bias(self) -> View | None:
        return self.named_operands.get("bias")

    @property
    def residual(self) -> View | None:
        return self.named_operands.get("residual")

    def replacing(self, **changes: Any) -> Self:
        """An operand is replaced by its name, like a field."""
        for key, kept in (("epilogue", "operands"), ("prologue", "prologue_operands")):
            expression = changes.get(key, getattr(self, key))
            names = [one.name for one in expression.operands] if expression else []
            changes[kept] = tuple(changes.pop(name) if name in changes else self.named_operands[name] for name in names)
        return replace(self, **changes)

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
        return {1: "8-bit", 2: "tensor"}.get(self.itemsize, "tf32" if self.tf32 else self.dtype)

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

    def fusing(
        self, epilogue: Epilogue, prologue: Prologue | None, prologue_of: str, views: Mapping[str, View]
    ) -> Self:
        """With `views` in the place of its own. Among them are the operands, which it broadcasts."""
        typed, changes = self.giving(epilogue, self.with_extra), dict[str, Any](views)
        for expression, tensor in ((epilogue, RESULT_OF[self.pass_name]), (prologue, prologue_of)):
            whole = views.get(tensor) or getattr(self, tensor)
            for one in expression.operands if expression else ():
                if not one.per_channel:
                    changes[one.name] = replace(views[one.name], shape=whole.shape)
        changes |= {RESULT_OF[self.pass_name]: typed.result, "extra_dtype": typed.extra_dtype}
        return self.replacing(
            **changes, epilogue=epilogue, prologue=prologue, prologue_of=prologue_of if prologue else "x"
        )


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


def _named(expression: Epilogue | None, views: Iterable[View]) -> dict[str, View]:
    return {one.name: view for one, view in zip(expression.operands if expression else (), views, strict=True)}


def sum_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"
