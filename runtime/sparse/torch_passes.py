"""The sparse passes on PyTorch's operators, a block of rows at a time. Each is differentiable by PyTorch.

Each row of a result is written once, which is faster on a CPU than adding tap after tap, and deterministic on a GPU.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.specs.pooling import Pool
from convgen.runtime.base.tensors import may_need_grad, widened
from convgen.runtime.sparse.table import Block, Table
from convgen.runtime.torch_backend import norms


def product(table: Table, source: Tensor, weight: Tensor, groups: int, backwards: bool) -> Tensor:
    """The forward pass, or `backwards` the input gradient, in the type of the sums."""
    order = (3, 0, 1, 2) if backwards else (3, 0, 2, 1)
    matrices: Tensor = widened(weight).unflatten(0, (groups, -1)).permute(order).contiguous()  # (tap, group, from, to)

    _, _, inputs, outputs = matrices.shape

    def multiply(block: Block, rows: Tensor) -> Tensor:
        own, (count, taps) = matrices.index_select(0, block.taps), block.sources.shape
        if groups == 1:
            return rows.view(count, taps * inputs).mm(own.view(taps * inputs, outputs))
        if inputs == 1:
            return (rows[..., None] * own[:, :, 0]).sum(1).reshape(count, groups * outputs)
        return torch.einsum("rtgi,tgio->rgo", rows.view(count, taps, groups, inputs), own).reshape(
            count, groups * outputs
        )

    return _by_blocks(table, source, backwards, multiply)


def weight_gradient(table: Table, x: Tensor, y: Tensor, groups: int) -> Tensor:
    """Over the pairs that each tap joins. In a block, the zero for an absent site would meet any NaN of y."""
    x, y = widened(x).unflatten(1, (groups, -1)), widened(y).unflatten(1, (groups, -1))

    def of_tap(pairs: Tensor) -> Tensor:
        rows, grads = x.index_select(0, pairs[0]), y.index_select(0, pairs[1])
        return (grads * rows).sum(0)[..., None] if x.shape[2] == 1 else grads.permute(1, 2, 0) @ rows.transpose(0, 1)

    return torch.stack([of_tap(pairs) for pairs in table.joined()], -1).flatten(0, 1)


def pooled(table: Table, pool: Pool, source: Tensor, backwards: bool, choices: Tensor | None) -> tuple[Tensor, ...]:
    """A pool, with the rows that a max or min chose. Or `backwards` its gradient."""
    if not pool.selects:
        return (_summed(table, source, pool.divisor, backwards).to(source.dtype),)
    if choices is not None:
        return (_routed(table, source, choices).to(source.dtype),)
    chosen = _choose(table, source, pool.kind)
    return chosen_values(source, chosen, -math.inf if pool.kind == "max" else math.inf), chosen


def _summed(table: Table, source: Tensor, divisor: int | str, backwards: bool) -> Tensor:
    """A sum or mean pool, or `backwards` its gradient."""
    share = table.present().clamp(min=1)[:, None] if isinstance(divisor, str) else divisor
    total = _by_blocks(table, widened(source) / share if backwards else source, backwards, lambda _, rows: rows.sum(1))
    return total if backwards else total / share


def norm(table: Table, x: Tensor, power: float) -> Tensor:
    """An Lp pool, with a scale for each window."""

    def reduce(block: Block, rows: Tensor) -> Tensor:
        # With one more tap, which has no site, there is always a scale.
        is_absent = F.pad(block.sources, (1, 0))[:, :, None] == 0
        rows = F.pad(rows, (0, 0, 1, 0)).masked_fill(is_absent, norms.absent(power))
        peaks = norms.peaks(rows, 1, power)
        return norms.unscaled(norms.raised(rows / norms.scale(peaks), power).sum(1), peaks[:, 0], power)

    return _by_blocks(table, norms.precise(x), False, reduce)


def _choose(table: Table, x: Tensor, kind: str) -> Tensor:
    """The row of x that wins each window of a max or min pool, or -1."""

    def winners(block: Block, rows: Tensor) -> Tensor:
        # With one more tap, which has no site, there is always a winner.
        sources = F.pad(block.sources, (1, 0))[:, :, None]
        rows = F.pad(rows, (0, 0, 1, 0)).masked_fill(sources == 0, -math.inf)
        taps = torch.arange(rows.shape[1], device=rows.device)[:, None]
        last_nan = (rows.isnan() * taps).amax(1, keepdim=True)
        first_best = ((rows == rows.amax(1, keepdim=True)) & (sources > 0)).byte().argmax(1, keepdim=True)
        return row_of[sources.expand_as(rows).gather(1, torch.where(last_nan > 0, last_nan, first_best))[:, 0]]

    row_of = _by_site(torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None], table.x_order, -1)[:, 0]
    return _by_blocks(table, x.detach() if kind == "max" else -x.detach(), False, winners)


def chosen_values(x: Tensor, choices: Tensor, missing: float) -> Tensor:
    # The gradient of a row that many windows chose is a long sum.
    rows = widened(x) if x.is_floating_point() and may_need_grad(x) else x
    return torch.cat([rows.new_full((1, x.shape[1]), missing), rows]).gather(0, choices.long() + 1).to(x.dtype)


def _routed(table: Table, y: Tensor, choices: Tensor) -> Tensor:
    """A max or min pool's gradient."""
    choices = _by_site(choices, table.y_order, -1)

    def collect(block: Block, rows: Tensor) -> Tensor:
        return rows.where(_gathered(choices, block) == block.targets[:, None, None], 0).sum(1)

    return _by_blocks(table, y, True, collect)


def _by_blocks(table: Table, source: Tensor, backwards: bool, reduce: Callable[[Block, Tensor], Tensor]) -> Tensor:
    """`reduce` gets each block's rows of `source` as (rows, taps, channels), with zeros where a tap meets none."""
    source, result = _by_site(source, table.y_order if backwards else table.x_order, 0), None
    for block in table.blocks(backwards):  # there is always one
        part = reduce(block, _gathered(source, block))
        if result is None:
            result = part.new_empty(table.x_rows if backwards else table.y_rows, part.shape[1])
        result.index_copy_(0, block.targets, part)
    assert result is not None
    return result


def _by_site(rows: Tensor, order: Tensor | None, absent: int) -> Tensor:
    """Widened and sorted, so that neighbours lie close together, behind a row that stands for no site."""
    rows = widened(rows) if rows.is_floating_point() else rows
    if order is None:
        return F.pad(rows, (0, 0, 1, 0), value=absent)
    result = rows.index_select(0, F.pad(order, (1, 0)))
    result[0] = absent
    return result


def _gathered(rows: Tensor, block: Block) -> Tensor:
    return torch.embedding(rows, block.sources)
