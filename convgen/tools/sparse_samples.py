"""Sites for a sparse spec, drawn on a surface, and the op as a function of features on them.

PyTorch's operators find these sites and their neighbours, so that a pass is checked and timed on a sound table.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from convgen.codegen.specs.geometry import Shape
from convgen.codegen.step import SparseStep
from convgen.runtime.base import scopes
from convgen.runtime.base.tensors import Tensors, allocate
from convgen.runtime.sparse.call import SparseCall
from convgen.runtime.sparse.op import SparseOp
from convgen.runtime.sparse.tensor import SparseTensor
from convgen.tools import reference_sparse


@lru_cache(maxsize=4)
@scopes.backend("torch")
def surface(shape: Shape, rows: int, place: torch.device) -> SparseTensor:
    """Wavy sheets, with an eighth of their cells missing, in a shuffled order. It has no features yet."""
    batch, _, *sizes = shape
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randperm(min(rows + rows // 7, batch * math.prod(sizes)), generator=generator)[:rows]
    # Cells fill a sheet over the later axes before they start the next, and the first axis gives each its height.
    sample, rest, cells = drawn % batch, drawn // batch, list[torch.Tensor]()
    left = -(-(int(drawn.max()) + 1) // batch)
    for index in range(len(sizes) - 1, 0, -1):
        side = min(max(math.ceil(left ** (1 / index)), -(-left // math.prod(sizes[:index]))), sizes[index])
        cells, rest, left = [rest % side, *cells], rest // side, -(-left // side)
    waves = sum(
        ((2 + 2 * (cell / 5).sin()).long() for cell in cells), start=rest * max(sizes[0] // left, 1) if cells else rest
    )
    coords = torch.stack([sample, waves % sizes[0], *cells], 1)
    return SparseTensor(torch.empty(rows, 0, device=place), coords, sizes, batch)


@scopes.backend("torch")
def _inputs(step: SparseStep, place: torch.device) -> tuple[SparseTensor, SparseTensor | None]:
    """The input, with features that have no values, and the result's sites if the op is given them."""
    x = surface(step.shape, step.rows, place)
    x = x.replace_features(x.features.new_empty(1, 1).expand(step.rows, step.shape[1]))
    if step.spec.sites != "given":
        return x, None
    _, shape, sites, _ = SparseOp(replace(step.spec, sites="window")).prepare(x, step.geometry.weight or None, None)
    return x, SparseTensor.on(x.features.new_empty(len(sites), 0), sites, shape, x.batch_size)


@scopes.backend("torch")
def call(step: SparseStep, place: torch.device) -> SparseCall:
    op, (x, wanted), problem = SparseOp(step.spec), _inputs(step, place), step.problem("forward")
    sizes, _, _, table = op.prepare(x, step.geometry.weight or None, wanted)
    weight = None if step.spec.pool else allocate(problem.weight, torch.device("meta"))  # type: ignore[attr-defined]
    return op.call(sizes, table, allocate(replace(problem.x, shape=(1, 1)), place), weight)


def bound(step: SparseStep, place: torch.device, anew: bool = False) -> Callable[[Tensors], Any]:
    """With `anew`, the current backend finds the sites and their neighbours too."""
    op, (x, wanted) = SparseOp(step.spec), _inputs(step, place)
    if anew:
        x = SparseTensor(x.features, x.sites.coords(), x.spatial_shape, x.batch_size)
    else:
        call(step, place)  # it leaves the table with the sites

    def run(tensors: Tensors) -> Any:
        returned = op(x.replace_features(tensors["x"]), _others(step, tensors), wanted)
        return (returned[0].features, *returned[1:]) if isinstance(returned, tuple) else returned.features

    return run


def expected(step: SparseStep, place: torch.device, tensors: Tensors, options: dict[str, Any]) -> Any:
    """What `bound` should give, by the reference, which also finds the result's sites by itself."""
    x, _ = _inputs(step, place)
    sites = x.coords if step.spec.sites == "input" else None
    keys: dict[str, Any] = _others(step, tensors) | options
    return reference_sparse.evaluate(step.spec.dense_op, x.coords, tensors["x"], step.shape, sites, **keys)[1]


def result_samples(step: SparseStep, place: torch.device) -> torch.Tensor:
    """The sample of each row of the result."""
    x, wanted = _inputs(step, place)
    _, shape, sites, _ = SparseOp(step.spec).prepare(x, step.geometry.weight or None, wanted)
    return SparseTensor.on(x.features.new_empty(len(sites), 0), sites, shape, x.batch_size).coords[:, 0]


def _others(step: SparseStep, tensors: Tensors) -> Tensors:
    """A pass has the weight's taps on one axis, and the op on all of its own."""
    others = {name: tensor for name, tensor in tensors.items() if name != "x"}
    return others if step.spec.pool else others | {"weight": tensors["weight"].unflatten(2, step.spec.kernel_size)}
