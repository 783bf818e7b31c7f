"""A call of a sparse op: features of (rows, channels), and the table between their sites."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.planning import sparse
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.schedules.sparse import stem
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import FACTORS_OF, RESULT_OF, Geometry
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors
from convgen.runtime.calls.call import Call, Layout
from convgen.runtime.sparse import casting, torch_passes
from convgen.runtime.sparse.table import Table
from convgen.runtime.torch_backend.pointwise import TorchEpilogue


class SparseCall(Call):
    """There is one for each use, since the table changes. Those of one tier share a `memo`."""

    def __init__(
        self,
        spec: Spec,
        package: Path | None,
        sizes: Geometry,
        table: Table,
        like: Tensor,
        memo: dict[object, Any],
        tuned_rows: int,
        weight_strides: tuple[int, ...] = (),
        casts: bool = False,
    ) -> None:
        """`sizes` is the dense op's on the sparse tensor's shape. `weight_strides` are those of a dense weight.

        If it `casts`, the weight and its gradient are float32 beside 16-bit features.
        """
        super().__init__(spec, package, like.dtype, like.device)
        self.table, self.memo, self._sizes, self.tuned_rows = table, memo, sizes, tuned_rows
        self.weight_strides, self.casts = weight_strides, casts
        self.won_a_pass = True  # PyTorch has no such operator, so helpers never run beside one
        self._narrow: tuple[Tensor, Tensor] | None = None  # a weight, and its copy

    @cached_property
    def geometry(self) -> Geometry:  # type: ignore[override]
        return sparse.flattened(self._sizes, self.table.x_rows, self.table.y_rows, self.table.taps)

    @property
    def torch_has_it(self) -> bool:
        return False

    def readable(self, tensors: Tensors) -> Tensors:
        dense = {name: one.contiguous() if one.ndim == 2 else one for name, one in super().readable(tensors).items()}
        return self.with_narrow_weight(dense)

    def with_narrow_weight(self, tensors: Tensors) -> Tensors:
        """The backward pass takes the copy that the forward pass made."""
        weight = tensors.get("weight")
        if weight is None or weight.dtype == self.dtype:
            return tensors
        if self._narrow is None or self._narrow[0].data_ptr() != weight.data_ptr():
            self._narrow = weight, casting.narrowed(weight, self.dtype)
        return tensors | {"weight": self._narrow[1]}

    def tables(self, pass_name: str, plan: Plan | None = None) -> Tensors:
        found = self.reading(pass_name, plan)(self.table)
        may_be_stem = plan is None and not self.spec.pool and stem.suits(self.geometry.groups, self.geometry.x[1])
        return found | self.table.whole() if may_be_stem else found

    def reading(self, pass_name: str, plan: Plan | None) -> Callable[[Table], Tensors]:
        """Gives the form of a table that the plan reads."""
        backwards, pool = pass_name == "grad_input", self.spec.pool
        if plan and "found_ptr" in plan.main.arguments:
            return Table.whole
        if pass_name == "grad_weight":
            return Table.pairs
        if pool and isinstance(pool.divisor, str):
            return lambda table: table.tiles(backwards) | {"present": table.present()}
        return methodcaller("tiles", backwards)

    def layouts(self, pass_name: str, dtype: torch.dtype, with_extra: bool, epilogue: Epilogue) -> list[Layout]:
        name = RESULT_OF[pass_name]
        shape = self.geometry.shape_of(name)
        strides = self.weight_strides if name == "weight" else dense_strides(shape)
        extra = ("extra", shape, strides, torch.int32 if self.spec.pool else dtype)
        wide = dtype if dtype.itemsize > 4 else torch.float32
        moments = [(one, shape[1:], (1,), wide) for one in ("mean", "variance")] if epilogue.moments else []
        own = wide if self.casts and name == "weight" else dtype
        return [*[(name, shape, strides, own), extra][: 1 + with_extra], *moments]

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> Problem:
        sizes, taps = self.geometry, self.table.taps
        # Where results must repeat, a plan cannot depend on which of the counts that share it came first.
        if is_rounded := torch_internals.is_deterministic():
            sizes = sparse.flattened(self._sizes, sparse.capacity(sizes.x[0]), sparse.capacity(sizes.y[0]), taps)
        problem = sparse.problem(sizes, taps, self.spec.pool, pass_name, dtype, tf32, self.weight_strides)
        if self.casts and pass_name == "grad_weight":
            problem = problem.replacing(weight=replace(problem.result, dtype="float32"))
        return replace(problem, input_rows=self.tuned_rows, is_rounded=is_rounded)

    @cached_property
    def traced_spec(self) -> Spec | None:
        spec, weight, rows = self.spec, self.geometry.weight, self.geometry.input_shape[0]
        if self.table.taps != spec.window.taps or not rows:
            return None
        layouts = {
            View.of("", weight, sparse.weight_strides(weight, layout, spec.transposed), ""): layout
            for layout in (("taps_first", "channels_last", None) if weight else ())
        }
        strides = casting.narrow_strides(weight, self.weight_strides) if self.casts else self.weight_strides
        return replace(
            spec,
            in_channels=self._sizes.input_shape[1],
            out_channels=self.geometry.result_shape[1] if weight else None,
            dtype=DTYPE_NAMES[self.dtype],
            dtypes=self.dtypes,
            weight_layout=layouts.get(View.of("", weight, strides, "")),
            shapes=(self._sizes.input_shape,),
            rows=rows,
        )

    def on_torch(
        self,
        pass_name: str,
        tensors: Tensors,
        epilogue: Epilogue,
        with_extra: bool,
        prologue: Prologue | None = None,  # noqa: ARG002 - no sparse op has one
    ) -> tuple[Tensor, ...]:
        table, backwards, groups = self.table, pass_name == "grad_input", self.geometry.groups
        source = tensors[FACTORS_OF[pass_name][0]]
        if pool := self.spec.pool:
            return torch_passes.pooled(table, pool, source, backwards, tensors.get("choices"))[: 1 + with_extra]
        if pass_name == "grad_weight":
            gradient = torch_passes.weight_gradient(table, source, tensors["y"], groups)
            return (gradient if self.casts else gradient.to(source.dtype),)
        total = torch_passes.product(table, source, tensors["weight"].to(source.dtype), groups, backwards)
        return tuple(_finisher(epilogue)(total, tensors, with_extra, source.dtype))

    def chosen_values(self, x: Tensor, choices: Tensor) -> Tensor:
        return torch_passes.chosen_values(x, choices, 0.0)

    def as_sums(self, pooled: Tensor) -> Tensor:
        return pooled

    def scaled_norm(self, x: Tensor) -> Tensor:
        return torch_passes.norm(self.table, x, self.spec.p)


_finisher = lru_cache(maxsize=1024)(TorchEpilogue)
