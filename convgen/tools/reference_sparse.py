"""The sparse ops through the dense reference: make the input dense, and read the result at its sites."""

import math
from typing import Any

import torch
from torch import Tensor

from convgen.tools import reference

_WINDOW = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "flip", "output_padding", "output_size")


def evaluate(
    op: str, coords: Tensor, features: Tensor, shape: tuple[int, ...], sites: Tensor | None = None, **options: Any
) -> tuple[Tensor, Any]:
    """The result's coordinates, and its features or (features, indices). `sites` defaults to the window's."""

    def dense(rows: Tensor, absent: float = 0) -> Tensor:
        grid = torch.full((shape[0], *shape[2:], rows.shape[1]), absent, dtype=torch.float64, device=rows.device)
        return grid.index_put(tuple(coords.T), rows.double()).movedim(-1, 1)

    window = {key: options[key] for key in _WINDOW if key in options}
    present = dense(features.new_ones(len(features), 1))
    if "weight" in options:
        counts = reference.evaluate(op, present, present.new_ones(1, 1, *options["weight"].shape[2:]), **window)
    else:
        counts = reference.evaluate("sum_pool", present, **window)
    where = counts[:, 0].nonzero() if sites is None else sites

    def read(result: Tensor) -> Tensor:
        return result.movedim(1, -1)[tuple(where.T)]

    if "weight" in options:
        residual, activation = options.pop("residual", None), options.pop("activation", None)
        epilogue, operands = options.pop("epilogue", "y"), options.pop("operands", {})
        total = read(reference.evaluate(op, dense(features), **options)) + (
            0 if residual is None else residual.double()
        )
        total = reference.compute(epilogue, total, operands)
        return where, total if activation is None else reference.activate(activation, total)
    if op in ("max_pool", "min_pool"):
        absent = -math.inf if op == "max_pool" else math.inf
        values, indices = map(read, reference.evaluate(op, dense(features, absent), **window, return_indices=True))
        return where, (values, indices.masked_fill(read(counts) == 0, -1)) if options.get("return_indices") else values
    if op == "lp_pool":
        return where, read(reference.norm(dense(features), options.get("p", 2), window, present > 0))
    total = read(reference.evaluate("sum_pool", dense(features), **window))
    if op == "avg_pool":
        return where, total / (options.get("divisor_override") or read(counts).clamp(min=1))
    return where, total
