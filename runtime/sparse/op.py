"""A sparse spec as a function: from a sparse tensor to the result's sites, their table and a call."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning import sparse
from convgen.codegen.specs import geometry, tensor_types
from convgen.codegen.specs.geometry import Geometry, Shape
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.window import Axis
from convgen.runtime import tracing
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.memo import Memo
from convgen.runtime.base.tensors import DTYPE_NAMES, Tensors, have_memory, widened, without_autocast
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Pass
from convgen.runtime.calls.checks import check_operands, check_types, facts
from convgen.runtime.passes import conv, pool
from convgen.runtime.passes.dispatch import record_on_torch
from convgen.runtime.sparse import casting, reach, repeats, table
from convgen.runtime.sparse.box import Box
from convgen.runtime.sparse.call import SparseCall
from convgen.runtime.sparse.sites import Sites
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tensor import SparseTensor, check_sparse, check_within, features_on
from convgen.runtime.sparse.tiers import Tier, Tiers

Prepared = tuple[Geometry, Shape, Sites, Table]  # the dense op's sizes, the result's spatial shape and sites, the table
Runner = Callable[[Geometry, Table, Tensors], tuple[Tensor, ...]]

_MOST_FEATURES = 3 * 2**29  # that a plan with 32-bit indices surely reaches


class SparseOp:
    def __init__(self, spec: Spec, package: Path | None = None) -> None:
        self.spec, self.package = spec.of_kernels, package
        self._by_sample, self._transposed, self._subject = spec.moments == "instance", spec.transposed, spec.subject
        self._convolves, self._may_be_sparse = not spec.pool, [name for name in spec.arguments if name != "bias"]
        self._tiers: Memo[object, Tiers] = Memo(256)
        self._sizes: Memo[object, Geometry] = Memo(256)
        self._variants: dict[object, SparseOp] = {}

    @untraced
    def __call__(self, x: SparseTensor, given: dict[str, Any], wanted: SparseTensor | None = None) -> Any:
        """`given` has the weight and the epilogue's operands, and `wanted` the result's sites."""
        return self.apply(x, given, wanted)

    def apply(
        self, x: SparseTensor, given: dict[str, Any], wanted: SparseTensor | None, run: Runner | None = None
    ) -> Any:
        """For callers that are `untraced` already. They may have their own function in the place of `run`."""
        tensors = {"x": x.features if isinstance(x, SparseTensor) else x, **given}
        try:
            weight = None
            if not isinstance(x, SparseTensor):
                check_sparse(x)
            if self._convolves:
                whole = given.get("weight")
                if not isinstance(whole, Tensor) or whole.layout is not torch.strided or whole.is_nested:
                    facts("weight", whole)
                weight = tensors["weight"].shape
            sizes, shape, sites, found = self.prepare(x, weight, wanted)
            if weight:
                tensors["weight"] = tensors["weight"].flatten(2)
            for name in self._may_be_sparse:
                if isinstance(given.get(name), SparseTensor):
                    tensors[name] = features_on(sites, given[name], name)
                if tensors.get(name) is x.features:  # a repeat's guard takes no tensor twice
                    tensors[name] = x.features[:]
        except SpecError as error:  # `blame` would be a twentieth of a warm call
            raise SpecError(f"{self._subject}: {error}") from None
        results = (run or self._run)(sizes, found, tensors)
        batch = max(x.batch_size, wanted.batch_size) if wanted else x.batch_size
        result = SparseTensor.on(results[0], sites, shape, batch)
        if self.spec.return_indices:
            return result, _flat_indices(x, results[1])
        moments = sample_moments(result) if self._by_sample else results[1:]
        return (result, *moments) if moments else result

    def prepare(self, x: SparseTensor, weight: Shape | None, wanted: SparseTensor | None) -> Prepared:
        """Worked out once for these sites."""
        key: tuple[object, ...] = (self, weight, x.features.shape[1], x.spatial_shape, x.batch_size)
        own, known = x.sites, x.sites.known
        if isinstance(wanted, SparseTensor):
            own, known = wanted.sites, x.sites.known_with(wanted.sites)
            key += (wanted.spatial_shape, wanted.batch_size)
        elif wanted is not None:
            known = {}
        if (earlier := known.get(key)) is None:
            sizes, shape, sites, found = self._prepare(x, weight and tuple(weight), wanted)
            known[key] = earlier = sizes, shape, None if sites is own else sites, found  # or they would hold themselves
        return earlier[0], earlier[1], own if earlier[2] is None else earlier[2], earlier[3]

    def _prepare(self, x: SparseTensor, weight: Shape | None, wanted: SparseTensor | None) -> Prepared:
        spec, (sizes, shape) = self.spec, self._result_sizes(x, weight, wanted)
        axes, sites = placed_axes(sizes), x.sites if wanted is None else wanted.sites
        if spec.sites == "window":
            sites = reach.reached(x.sites, axes, spec.transposed, shape)
        ends = (sites, x.sites) if spec.transposed else (x.sites, sites)
        taps = range(spec.window.taps)[::-1] if spec.window.flip else None
        return sizes, shape, sites, table.between(*ends, axes, taps)

    def variant(self, key: object, changes: Callable[[], dict[str, Any]]) -> "SparseOp":
        """With those changes to its spec, made once for each key."""
        known = self._variants.get(key)
        return known or self._variants.setdefault(key, SparseOp(replace(self.spec, **changes()), self.package))

    def sizes(self, shape: Shape, weight: Shape | None, output_size: Shape | None = None) -> Geometry:
        """The dense op's."""
        key = (shape, weight, output_size)
        return self._sizes.get(key) or self._sizes.keep(key, geometry.resolve(self.spec, shape, weight, 1, output_size))

    def _run(self, sizes: Geometry, found: Table, tensors: Tensors) -> tuple[Tensor, ...]:
        """On features, with a weight whose taps are on one axis, in the table's order."""
        casts = False
        if torch_internals.is_any_autocast_enabled():
            tensors, casts = casting.under_own_autocast(tensors)
        try:
            backend = scopes.backend_of_call()
        except SpecError as error:
            raise SpecError(f"{self._subject}: {error}") from None
        tier = self._tier(sizes, found)
        for repeat in tier.repeats if tier and not tracing.active else ():
            if repeat.serves(found, tensors, backend, casts):
                return (
                    repeat.directly(found, tensors) if repeat.is_direct else self._again(repeat, sizes, found, tensors)
                )
        return self._decide(sizes, found, tensors, backend, casts)

    run = untraced(_run)

    def _again(self, repeat: repeats.Repeat, sizes: Geometry, found: Table, tensors: Tensors) -> tuple[Tensor, ...]:
        shared = (repeat.memo, repeat.tuned_rows, repeat.weight_strides, repeat.casts)
        call = SparseCall(self.spec, self.package, sizes, found, tensors["x"], *shared)
        return repeat.through_autograd(call, tensors)

    def _decide(self, sizes: Geometry, found: Table, tensors: Tensors, backend: str, casts: bool) -> tuple[Tensor, ...]:
        """Runs a call that is no repeat, and keeps it if the next one can run as it did."""
        spec = self.spec
        with blame(spec.subject):
            self._check(sizes, found, tensors, casts)
        like = widened(tensors["x"][:0]) if spec.dense_op == "lp_pool" else tensors["x"]
        call = self.call(sizes, found, like, tensors.get("weight"), casts)
        call.dtypes = tensor_types.differing(spec, {name: DTYPE_NAMES[one.dtype] for name, one in tensors.items()})
        one = self._own_pass(call, backend, tensors)
        with without_autocast(call.place):
            results = (pool.run if spec.pool else conv.run)(call, tensors, one)
        if tracing.active:
            if one is None and found.x_rows and found.y_rows:
                record_on_torch(call, tensors, results[0])
        elif one and (tier := self._tier(sizes, found)):
            repeats.keep(tier, call, one, tensors)
        return results

    def call(
        self, sizes: Geometry, found: Table, like: Tensor, weight: Tensor | None, casts: bool = False
    ) -> SparseCall:
        # The weight's gradient lies as the weight does, so that autograd keeps it without a copy.
        strides = () if weight is None else _dense_like(weight.shape, weight.stride())
        tier = self._tier(sizes, found) or self._own_tier(sizes, found)
        memo = tier.memos.setdefault((like.device, like.dtype, strides, casts), {})
        return SparseCall(self.spec, self.package, sizes, found, like, memo, tier.rows, strides, casts)

    def _tier(self, sizes: Geometry, found: Table) -> Tier | None:
        """None where there is nothing to launch, where indices may need 64 bits, or where history must not count."""
        x_rows, y_rows, key = found.x_rows, found.y_rows, (sizes.x[1], sizes.y[1], found.taps)
        if not (x_rows and y_rows) or x_rows * (key[0] + 1) + y_rows * (key[1] + 1) > _MOST_FEATURES:
            return None
        if torch_internals.is_deterministic():
            return None
        tiers = self._tiers.get(key) or self._tiers.keep(key, Tiers())
        return tiers.serving(y_rows if self._transposed else x_rows)

    def _own_tier(self, sizes: Geometry, found: Table) -> Tier:
        """One that only counts of the same capacity share."""
        key = (sizes.x[1], sizes.y[1], found.taps, sparse.capacity(found.x_rows), sparse.capacity(found.y_rows))
        tiers = self._tiers.get(key) or self._tiers.keep(key, Tiers())
        return tiers.serving(found.y_rows if self._transposed else found.x_rows)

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
        may_fit = wanted and spec.transposed and not spec.output_size
        sizes = self._fitted(x.shape, weight, wanted.spatial_shape) if may_fit else self.sizes(x.shape, weight)
        if spec.sites == "input":
            geometry.check_same_shape(sizes)
        if wanted:
            with blame(f"sites does not fit the result, {sizes.result_shape}"):
                check_within(wanted.sites, (wanted.batch_size, *sizes.result_shape[2:]))
        return sizes, sizes.result_shape[2:]

    def _fitted(self, shape: Shape, weight: Shape | None, wanted: Shape) -> Geometry:
        """With that result if it can be had, as in a U-Net, where an odd size was rounded on the way down."""
        with suppress(SpecError):  # the usual result may be empty
            if (usual := self.sizes(shape, weight)).result_shape[2:] == wanted:
                return usual
        with suppress(SpecError):
            return self.sizes(shape, weight, wanted)
        return self.sizes(shape, weight)

    def _check(self, sizes: Geometry, found: Table, tensors: Tensors, casts: bool) -> None:
        described = {name: facts(name, tensor) for name, tensor in tensors.items()}
        for name in described.keys() & casting.STAY_WIDE if casts else ():
            shape, strides, dtype, place = described[name]
            described[name] = shape, strides, tensors["x"].dtype if dtype == torch.float32 else dtype, place
        check_types(self.spec, described)
        rows = (found.y_rows, found.x_rows) if sizes.transposed else (found.x_rows, found.y_rows)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        for name, own in {"x": (rows[0], sizes.input_shape[1]), "weight": (*sizes.weight[:2], found.taps)}.items():
            if shapes.get(name, own) != own:
                raise SpecError(f"{name} has shape {shapes[name]}, unlike the result. Use {own}.")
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
