"""Both passes of every pool on PyTorch's own operators, at any rank. The forward pass is differentiable by PyTorch."""

import math

import torch
from torch import Tensor

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import Pool
from convgen.runtime.base import subclasses, torch_internals
from convgen.runtime.base.tensors import may_need_grad, widened
from convgen.runtime.torch_backend import axis_pools, inductor, precision
from convgen.runtime.torch_backend.choices import as_indices, gather, scatter
from convgen.runtime.torch_backend.native_pools import NativePools


class TorchPools:
    """PyTorch's operator where it has the same rules, and else one axis after another."""

    def __init__(
        self, geometry: Geometry, pool: Pool, ceil_mode: bool, dtype: torch.dtype, place: torch.device
    ) -> None:
        self.geometry, self.pool = geometry, pool
        self.native = NativePools(geometry, pool, ceil_mode, place)
        self._wider = precision.of_pool(geometry, pool, dtype, place)

    def forward(self, x: Tensor, choices: Tensor | None, with_indices: bool) -> tuple[Tensor, ...]:
        """The result and, if asked, the flat indices of the chosen cells."""
        if self._wider and x.itemsize < self._wider.itemsize and not subclasses.must_see_call([type(x)]):
            y, *rest = self.forward(x.to(self._wider), choices, with_indices)
            return (y.to(x.dtype), *rest)
        native, is_max = self.native, self.pool.kind == "max"
        if choices is not None:
            return (scatter(x, choices, self.geometry.y),)
        if not self.pool.selects:
            return (native.average(x) if self._is_native(x) else axis_pools.summed(self.geometry, self.pool, x),)
        if is_max and self.pool.adaptive and torch_internals.is_exporting_to_onnx():  # it has no such operator
            values = axis_pools.largest(self.geometry, self.pool, x)
            return (values, axis_pools.argmax(self.geometry, self.pool, x)) if with_indices else (values,)
        if is_max and native.applies and not inductor.may_get(x):
            return native.max(x, with_indices)
        # An exported program is for other runtimes too, which know the operator and want only its values.
        if is_max and not with_indices and (not may_need_grad(x) or torch.compiler.is_exporting()):
            if native.applies:
                return native.max(x, False)
            if native.can_pad and not may_need_grad(x):
                return (native.max_of_padded(x)[0],)
        indices = self._argmax(x.detach() if is_max else -x.detach())
        y = gather(x, indices, -math.inf if is_max else math.inf)
        return (y, indices) if with_indices else (y,)

    def grad_input(self, y: Tensor, choices: Tensor | None) -> Tensor:
        if self._wider and y.itemsize < self._wider.itemsize:
            return self.grad_input(y.to(self._wider), choices).to(y.dtype)
        if self.pool.kind == "unpool" and choices is not None:
            return gather(y, choices, 0.0)
        indices = None if choices is None else as_indices(self.geometry, choices)
        if self._is_native(y):
            return self.native.grad_input(y, indices)
        if indices is None:
            return axis_pools.spread(self.geometry, self.pool, y)
        cells, wide = math.prod(self.geometry.x[2:]), widened(y).flatten(2)
        total = wide.new_zeros(*y.shape[:2], cells + 1).scatter_add(2, indices.flatten(2) % (cells + 1), wide)
        return total[..., :cells].reshape(self.geometry.x).to(y.dtype)

    def _is_native(self, operand: Tensor) -> bool:
        if torch_internals.is_exporting_to_onnx() and not self.native.has_onnx_form:
            return False
        return self.native.applies and (self.native.compiles or not inductor.may_get(operand))

    def _argmax(self, x: Tensor) -> Tensor:
        native, is_compiled = self.native, inductor.may_get(x)
        if not (native.applies or native.can_pad) or (is_compiled and not native.compiles):
            return axis_pools.argmax(self.geometry, self.pool, x)
        return native.compiled_argmax(x) if is_compiled else native.argmax(x)
