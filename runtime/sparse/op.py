"""A sparse spec as a function: from a sparse tensor to the result's sites, their table and a call."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning import sparse
from convgen.codegen.specs import geometry
from convgen.codegen.specs.geometry import Geometry, Shape
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.window import Axis
from convgen.runtime import tracing
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.memo import Memo
from convgen.runtime.base.tensors import Tensors, have_memory, under_autocast, widened, without_autocast
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Pass
from convgen.runtime.calls.checks import check_operands, check_types, facts
from convgen.runtime.passes import conv, pool
from convgen.runtime.passes.dispatch import record_on_torch
from convgen.runtime.sparse import reach, table
from convgen.runtime.sparse.box import Box
from convgen.runtime.sparse.call import SparseCall
from convgen.runtime.sparse.sites import Sites
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tensor import SparseTensor, check_sparse, check_within, features_on


class SparseOp:
    def __init__(self, spec: Spec, package: Path | None = None) -> None:
        self.spec, self.package = spec.of_kernels, package
        self._by_sample = spec.moments == "instance"
        self._memos: Memo[object, dict[object, Any]] = Memo(256)
        self._sizes: Memo[object, Geometry] = Memo(256)

    @untraced
    def __call__(self, x: SparseTensor, given: dict[str, Any], wanted: SparseTensor | None = None) -> Any:
        """`given` has the weight and the epilogue's operands, and `wanted` the result's sites."""
        spec = self.spec
        with blame(spec.subject):
            check_sparse(x)
            weight = tuple(facts("weight", given.get("weight"))[0]) if not spec.pool else None
            sizes, shape, sites, found = self.prepare(x, weight, wanted)
            tensors = {"x": x.features} | given | ({"weight": given["weight"].flatten(2)} if weight else {})
            for name in spec.arguments:
                if isinstance(given.get(name), SparseTensor):
                    tensors[name] = features_on(sites, given[name], name)
        features, *others = self.run(sizes, found, tensors)
        result = SparseTensor.on(features, sites, shape, max(x.batch_size, wanted.batch_size if wanted else 0))
        if spec.return_indices:
            return result, _flat_indices(x, others[0])
        moments = sample_moments(result) if self._by_sample else others
        return (result, *moments) if moments else result

    def prepare(
        self, x: SparseTensor, weight: Shape | None, wanted: SparseTensor | None
    ) -> tuple[Geometry, Shape, Sites, Table]:
        """The dense op's sizes, the result's spatial shape and sites, and the table."""
        spec, (sizes, shape) = self.spec, self._result_sizes(x, weight, wanted)
        axes, sites = placed_axes(sizes), x.sites if wanted is None else wanted.sites
        if spec.sites == "window":
            sites = reach.reached(x.sites, axes, spec.transposed, shape)
        ends = (sites, x.sites) if spec.transposed else (x.sites, sites)
        taps = range(spec.window.taps)[::-1] if spec.window.flip else None
        return sizes, shape, sites, table.between(*ends, axes, taps)

    def sizes(self, shape: Shape, weight: Shape | None, output_size: Shape | None = None) -> Geometry:
        """The dense op's."""
        key = (shape, weight, output_size)
        return self._sizes.get(key) or self._sizes.keep(key, geometry.resolve(self.spec, shape, weight, 1, output_size))

    @untraced
    def run(self, sizes: Geometry, found: Table, tensors: Tensors) -> tuple[Tensor, ...]:
        """On features, with a weight whose taps are on one axis, in the table's order."""
        spec = self.spec
        if torch_internals.is_any_autocast_enabled():
            tensors = under_autocast(tensors)
        with blame(spec.subject):
            self._check(sizes, found, tensors)
            backend = scopes.backend_of_call()
        like = widened(tensors["x"][:0]) if spec.dense_op == "lp_pool" else tensors["x"]
        call = self.call(sizes, found, like, tensors.get("weight"))
        one = self._own_pass(call, backend, tensors)
        with without_autocast(call.place):
            results = (pool.run if spec.pool else conv.run)(call, tensors, one)
        if one is None and tracing.active and found.x_rows and found.y_rows:
            record_on_torch(call, tensors, results[0])
        return results

    def call(self, sizes: Geometry, found: Table, like: Tensor, weight: Tensor | None) -> SparseCall:
        # The weight's gradient lies as the weight does, so that autograd keeps it without a copy.
        strides = () if weight is None else _dense_like(weight.shape, weight.stride())
        rows = (sparse.capacity(found.x_rows), sparse.capacity(found.y_rows))
        key = (like.device, like.dtype, sizes.x[1], sizes.y[1], strides, found.taps, rows)
        if (memo := self._memos.get(key)) is None:
            memo = self._memos.keep(key, {})
        return SparseCall(self.spec, self.package, sizes, found, like, memo, strides)

    def _own_pass(self, call: SparseCall, backend: str, tensors: Tensors) -> Pass | None:
        """None where PyTorch must differentiate its own operators."""
        backend = "torch" if backend == "auto" and not call.can_race else backend
        if backend == "triton":
            call.check_kernels_run()
        elif torch_internals.is_transforming() or not have_memory(tensors.values()):
            return None
        is_empty = not (call.table.x_rows and call.table.y_rows)
        return None if is_empty else call.own_pass(backend)

    def _result_sizes(self, x: SparseTensor, weight: Shape | None, wanted: Any) -> tuple[Geometry, Shape]:
        spec = self.spec
        if (spec.sites == "given") != isinstance(wanted, SparseTensor):
            raise SpecError(f'sites is a {type(wanted).__name__}. Use "window", "input" or a SparseTensor.')
        if wanted and (wanted.sites.dims, wanted.device) != (x.sites.dims, x.device):
            raise SpecError(f"sites is {wanted}, but x is {x}. Use sites with the same axes, on the same device.")
        if 0 in x.spatial_shape:  # it has no site, and nothing told its sizes
            room = 2 * max(axis.extent + abs(axis.before or 0) + abs(axis.after or 0) for axis in spec.window.axes)
            sizes = geometry.resolve(
                replace(spec, output_size=None), (*x.shape[:2], *(size or room for size in x.spatial_shape)), weight
            )
            shape = tuple(own and size for own, size in zip(x.spatial_shape, sizes.result_shape[2:], strict=True))
            return sizes, wanted.spatial_shape if wanted else shape
        sizes = self.sizes(x.shape, weight)
        if spec.sites == "input":
            geometry.check_same_shape(sizes)
        if wanted and spec.transposed and not spec.output_size and wanted.spatial_shape != sizes.result_shape[2:]:
            # As in a U-Net, where an odd size was rounded on the way down.
            with suppress(SpecError):
                sizes = self.sizes(x.shape, weight, wanted.spatial_shape)
        if wanted:
            with blame(f"sites does not fit the result, {sizes.result_shape}"):
                check_within(wanted.sites, (wanted.batch_size, *sizes.result_shape[2:]))
        return sizes, sizes.result_shape[2:]

    def _check(self, sizes: Geometry, found: Table, tensors: Tensors) -> None:
        check_types(self.spec, {name: facts(name, tensor) for name, tensor in tensors.items()})
        rows = (found.y_rows, found.x_rows) if sizes.transposed else (found.x_rows, found.y_rows)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for name, shape in {"x": (rows[0], sizes.input_shape[1]), "weight": (*sizes.weight[:2], found.taps)}.items():
            if shapes.get(name, shape) != shape:
                raise SpecError(f"{name} has shape {shapes[name]}, unlike the result. Use {shape}.")
        check_operands(self.spec, shapes, (rows[0], sizes.input_shape[1]), (rows[1], sizes.result_shape[1]), last=False)


def sample_moments(x: SparseTensor) -> tuple[Tensor, Tensor]:
    """A sample's rows lie in any tile, so PyTorch adds them up. A sample with no site gives 0."""
    order, samples = x.sites.order, x.sites.cells[0].clone()  # they may be from inference mode
    rows = widened(x.features if order is None else x.features.index_select(0, order.clone()))
    counts = torch.bincount(samples, minlength=x.batch_size).clamp(min=1)[:, None]

    def mean_of(values: Tensor) -> Tensor:
        return values.new_zeros(x.batch_size, values.shape[1]).index_put((samples,), values, accumulate=True) / counts

    rough = mean_of(rows.detach()).nan_to_num(0, 0, 0)  # a long sum far from zero loses digits, which a second restores
    mean = rough + mean_of(rows - rough[samples])
    return mean, mean_of((rows - mean[samples]).square())


def placed_axes(sizes: Geometry) -> tuple[Axis, ...]:
    """All that a table depends on."""
    axes = zip(sizes.window.axes, sizes.pads, strict=True)
    return tuple(Axis(axis.size, axis.stride, axis.dilation, before) for axis, (before, _) in axes)


@lru_cache(maxsize=1024)
def _dense_like(shape: Shape, strides: Shape) -> Shape:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def _flat_indices(x: SparseTensor, rows: Tensor) -> Tensor:
    """As the dense op gives them: flat over the spatial axes, or -1."""
    box = Box((0,) * len(x.spatial_shape), tuple(size - 1 for size in x.spatial_shape))
    flat = box.keys(x.sites.coords().T[1:])
    return torch.cat([flat, flat.new_full((1,), -1)])[rows.long()]
