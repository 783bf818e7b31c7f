"""Both passes of every pool on PyTorch's own operators, at any rank. The forward pass is differentiable by PyTorch."""

import math

import torch
from torch import Tensor

from convgen.codegen.geometry import Geometry
from convgen.codegen.pooling import Pool
from convgen.runtime.choices import as_indices, gather, scatter
from convgen.runtime.tensors import widened
from convgen.runtime.torch_backend import axis_pools
from convgen.runtime.torch_backend.native_pools import NativePools


class TorchPools:
    """PyTorch's operator where it has the same rules, and else one axis after another."""

    def __init__(
        self, geometry: Geometry, pool: Pool, ceil_mode: bool, dtype: torch.dtype, place: torch.device
    ) -> None:
        self.geometry, self.pool = geometry, pool
        self.native = NativePools(geometry, pool, ceil_mode, dtype, place)

    def forward(self, x: Tensor, choices: Tensor | None, with_indices: bool) -> tuple[Tensor, ...]:
        """The result and, if asked, the flat indices of the chosen cells."""
        native, is_max = self.native, self.pool.kind == "max"
        if choices is not None:
            return (scatter(x, choices, self.geometry.y),)
        if not self.pool.selects:
            return (native.average(x) if native.applies else axis_pools.summed(self.geometry, self.pool, x),)
        if is_max and native.applies:
            return native.max(x, with_indices)
        if is_max and native.can_pad and not with_indices and not x.requires_grad:
            return (native.max_of_padded(x)[0],)
        with torch.no_grad():
            ranked = x if is_max else -x
            by_operator = native.applies or native.can_pad
            indices = native.argmax(ranked) if by_operator else axis_pools.argmax(self.geometry, self.pool, ranked)
        y = gather(x, indices, -math.inf if is_max else math.inf)
        return (y, indices) if with_indices else (y,)

    def grad_input(self, y: Tensor, choices: Tensor | None) -> Tensor:
        if self.pool.kind == "unpool" and choices is not None:
            return gather(y, choices, 0.0)
        indices = None if choices is None else as_indices(self.geometry, choices)
        if self.native.applies:
            return self.native.grad_input(y, indices)
        if indices is None:
            return axis_pools.spread(self.geometry, self.pool, y)
        cells, wide = math.prod(self.geometry.x[2:]), widened(y).flatten(2)
        total = wide.new_zeros(*y.shape[:2], cells + 1).scatter_add(2, indices.flatten(2) % (cells + 1), wide)
        return total[..., :cells].reshape(self.geometry.x).to(y.dtype)
