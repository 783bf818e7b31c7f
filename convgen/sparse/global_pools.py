"""Pools over all of a sample's sites. They have no window and no table, and run on PyTorch's reductions."""

import math
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime import tracing
from convgen.runtime.base.tensors import widened
from convgen.runtime.sparse.tensor import SparseTensor
from convgen.runtime.sparse.torch_passes import chosen_values


def global_max_pool(x: SparseTensor) -> Tensor:
    """As (batch_size, channels). A sample with no site gives -inf."""
    return _pool("max", x)


def global_avg_pool(x: SparseTensor) -> Tensor:
    """As (batch_size, channels). A sample with no site gives 0."""
    return _pool("avg", x)


def global_sum_pool(x: SparseTensor) -> Tensor:
    """As (batch_size, channels)."""
    return _pool("sum", x)


def _pool(kind: str, x: Any) -> Tensor:
    if not isinstance(x, SparseTensor) or not x.features.is_floating_point():
        raise SpecError(
            f"global_{kind}_pool: x is {x!r:.80}. Pass a convgen.sparse.SparseTensor of floating-point features."
        )
    reason = "a global pool is one of PyTorch's reductions"
    tracing.record(tracing.Record.on_torch(f"sparse_global_{kind}_pool", "forward", None, reason))
    rows = x.features if x.sites.order is None else x.features.index_select(0, x.sites.order.clone())
    return reduce_rows(kind, rows, x.sites.cells[0].clone(), x.batch_size)  # they may be from inference mode


def reduce_rows(kind: str, features: Tensor, groups: Tensor, count: int) -> Tensor:
    """The "max", "sum" or "avg" of the rows of each of `count` groups. The last NaN wins a max, or else the first."""
    if kind != "max":
        total = widened(features).new_zeros(count, features.shape[1]).index_add(0, groups, widened(features))
        sizes = total.new_zeros(count).index_add_(0, groups, total.new_ones(len(groups))).clamp(min=1)
        return (total / sizes[:, None] if kind == "avg" else total).to(features.dtype)
    values = features.detach() if features.is_floating_point() else features.double()
    rows = torch.arange(len(features), device=features.device)[:, None]
    spread, shape = groups[:, None].expand_as(values), (count, values.shape[1])
    best = values.new_full(shape, -math.inf).scatter_reduce(0, spread, values, "amax")
    # One number ranks all claims: a later NaN over an earlier one, and those over the earlier of equals.
    claims = torch.where(values.isnan(), rows + 1, torch.where(values == best[groups], -rows, -len(rows)))
    top = claims.new_full(shape, -len(rows)).scatter_reduce(0, spread, claims, "amax")
    winners = torch.where(top > 0, top - 1, torch.where(top > -len(rows), -top, -1))
    return chosen_values(features, winners, -math.inf if features.is_floating_point() else 0)
