"""A call of a sparse op: features of (rows, channels), and the table between their sites."""

from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.planning import sparse
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import FACTORS_OF, RESULT_OF, Geometry
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors
from convgen.runtime.calls.call import Call, Layout
from convgen.runtime.sparse import torch_passes
from convgen.runtime.sparse.table import Table
from convgen.runtime.torch_backend.pointwise import TorchEpilogue


class SparseCall(Call):
    """There is one for each use, since the table changes. Those whose rows have the same capacity share a `memo`."""

    def __init__(
        self,
        spec: Spec,
        package: Path | None,
        sizes: Geometry,
        table: Table,
        like: Tensor,
        memo: dict[object, Any],
        weight_strides: tuple[int, ...] = (),
    ) -> None:
        """`sizes` is the dense op's on the sparse tensor's shape. `weight_strides` are those of a dense weight."""
        super().__init__(spec, package, like.dtype, like.device)
        self.geometry = sparse.flattened(sizes, table.x_rows, table.y_rows, table.taps)
        self.table, self.memo, self._shape, self._weight_strides = table, memo, sizes.input_shape, weight_strides
        self.won_a_pass = True  # PyTorch has no such operator, so helpers never run beside one

    @property
    def torch_has_it(self) -> bool:
        return False

    def readable(self, tensors: Tensors) -> Tensors:
        return {name: one.contiguous() if one.ndim == 2 else one for name, one in super().readable(tensors).items()}

    def tables(self, pass_name: str, plan: Any = None) -> Tensors:  # noqa: ARG002
        if pass_name == "grad_weight":
            return self.table.pairs()
        tiles, pool = self.table.tiles(pass_name == "grad_input"), self.spec.pool
        return tiles | {"present": self.table.present()} if pool and isinstance(pool.divisor, str) else tiles

    def layouts(self, pass_name: str, dtype: torch.dtype, with_extra: bool, epilogue: Epilogue) -> list[Layout]:
        name = RESULT_OF[pass_name]
        shape = self.geometry.shape_of(name)
        strides = self._weight_strides if name == "weight" else dense_strides(shape)
        extra = ("extra", shape, strides, torch.int32 if self.spec.pool else dtype)
        wide = dtype if dtype.itemsize > 4 else torch.float32
        moments = [(one, shape[1:], (1,), wide) for one in ("mean", "variance")] if epilogue.moments else []
        return [*[(name, shape, strides, dtype), extra][: 1 + with_extra], *moments]

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> Problem:
        return sparse.problem(
            self.geometry, self.table.taps, self.spec.pool, pass_name, dtype, tf32, self._weight_strides
        )

    @cached_property
    def traced_spec(self) -> Spec | None:
        spec, weight, rows = self.spec, self.geometry.weight, self.geometry.input_shape[0]
        if self.table.taps != spec.window.taps or not rows:
            return None
        layouts = {
            View.of("", weight, sparse.weight_strides(weight, layout, spec.transposed), ""): layout
            for layout in (("taps_first", "channels_last", None) if weight else ())
        }
        return replace(
            spec,
            in_channels=self._shape[1],
            out_channels=self.geometry.result_shape[1] if weight else None,
            dtype=DTYPE_NAMES[self.dtype],
            weight_layout=layouts.get(View.of("", weight, self._weight_strides, "")),
            shapes=(self._shape,),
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
            return (torch_passes.weight_gradient(table, source, tensors["y"], groups).to(source.dtype),)
        total = torch_passes.product(table, source, tensors["weight"], groups, backwards)
        return tuple(_finisher(epilogue)(total, tensors, with_extra, source.dtype))

    def chosen_values(self, x: Tensor, choices: Tensor) -> Tensor:
        return torch_passes.chosen_values(x, choices, 0.0)

    def as_sums(self, pooled: Tensor) -> Tensor:
        return pooled

    def scaled_norm(self, x: Tensor) -> Tensor:
        return torch_passes.norm(self.table, x, self.spec.p)


_finisher = lru_cache(maxsize=1024)(TorchEpilogue)
