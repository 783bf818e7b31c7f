"""A call of a sparse op: features of (rows, channels), and the table between their sites."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.planning import sparse
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.geometry import OPERANDS_OF, RESULT_OF, Geometry
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors
from convgen.runtime.call import Call, Job, Pass
from convgen.runtime.passes import conv_autograd, pool_autograd, routing
from convgen.runtime.sparse import torch_passes
from convgen.runtime.sparse.table import Table
from convgen.runtime.torch_backend.convs import activate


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
        return {
            name: one if name in ("weight", "bias") else one.contiguous()
            for name, one in super().readable(tensors).items()
        }

    def tables(self, pass_name: str) -> Tensors:
        if pass_name == "grad_weight":
            return self.table.pairs()
        tiles, pool = self.table.tiles(pass_name == "grad_input"), self.spec.pool
        return tiles | {"present": self.table.present()} if pool and isinstance(pool.divisor, str) else tiles

    def results(self, pass_name: str, like: Tensor, with_extra: bool) -> Tensors:
        name = RESULT_OF[pass_name]
        shape = self.geometry.shape_of(name)
        results = {
            name: like.new_empty_strided(shape, self._weight_strides) if name == "weight" else like.new_empty(shape)
        }
        if with_extra:
            results["extra"] = like.new_empty(shape, dtype=torch.int32 if self.spec.pool else None)
        return results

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


class SparseConvCall(SparseCall):
    function = conv_autograd.Convolution

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        pass_name = self.geometry.swap("forward")
        if self.geometry.transposed:
            tensors = {"y" if name == "x" else name: tensor for name, tensor in tensors.items()}
        if job is None:
            return self.on_torch(pass_name, tensors, self.spec.epilogue, False)
        return routing.run(Pass(job, pass_name, self.spec.epilogue), tensors)[:1]

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:
        first, second = (tensors[name] for name in OPERANDS_OF[pass_name])
        if pass_name == "grad_weight":
            return (torch_passes.weight_gradient(self.table, first, second, self.geometry.groups).to(first.dtype),)
        total = torch_passes.product(self.table, first, second, self.geometry.groups, pass_name == "grad_input")
        for name in ("bias", "residual"):
            total = total + tensors[name] if name in tensors else total
        result = activate(epilogue.activation, total) if epilogue.activation else total
        return (result.to(first.dtype), total.to(first.dtype))[: 1 + with_extra]


class SparsePoolCall(SparseCall):
    function = pool_autograd.Pooling

    def run(self, tensors: Tensors, job: Job | None) -> tuple[Tensor, ...]:
        """With `return_indices`, the second result is the chosen rows."""
        if job is None:
            return self.on_torch("forward", tensors, Epilogue(), self.spec.return_indices)
        result, chosen = routing.run(Pass(job, "forward", with_extra=self.spec.return_indices), tensors)
        return (result, chosen) if self.spec.return_indices and chosen is not None else (result,)

    def on_torch(self, pass_name: str, tensors: Tensors, epilogue: Epilogue, with_extra: bool) -> tuple[Tensor, ...]:  # noqa: ARG002
        pool, source = self.spec.pool, tensors["x" if pass_name == "forward" else "y"]
        assert pool is not None
        if not pool.selects:
            return (torch_passes.summed(self.table, source, pool.divisor, pass_name == "grad_input").to(source.dtype),)
        if pass_name == "grad_input":
            return (torch_passes.routed(self.table, source, tensors["choices"]).to(source.dtype),)
        choices = torch_passes.choose(self.table, source, pool.kind)
        return (torch_passes.chosen_values(source, choices, torch_passes.empty_window(pool.kind)), choices)[
            : 1 + with_extra
        ]

    def chosen_values(self, x: Tensor, choices: Tensor) -> Tensor:
        return torch_passes.chosen_values(x, choices, 0.0)
