"""PyTorch's own pooling operators, where they have convgen's rules, and the ways around their faults."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.pooling import Pool
from convgen.runtime.base.tensors import is_known, remainder
from convgen.runtime.torch_backend import inductor
from convgen.runtime.torch_backend.choices import window_starts
from convgen.runtime.torch_backend.precision import NATIVE_DIMS, uses_atomics

# On a GPU, avg_pool2d's channels-last backward kernel ignored the padding until a fix in July 2026 (pytorch#188344).
# The bound is the first release that is sure to have it.
_MISPLACES_PADDING = ("cuda",) if torch.__version__ < "2.15" else ()


class NativePools:
    def __init__(self, geometry: Geometry, pool: Pool, ceil_mode: bool, place: torch.device) -> None:
        self.geometry, self.pool, self.axes = geometry, pool, geometry.window.axes
        self._ceil_mode, dims = ceil_mode, len(self.axes)
        sizes = list(zip(self.axes, geometry.pads, geometry.x[2:], strict=True))
        known = all(map(is_known, geometry.pads))
        plain = known and all(before == after and 0 <= before <= axis.size // 2 for axis, (before, after), _ in sizes)
        if pool.selects:
            # With a dilation, a window can miss every real cell, and PyTorch then leaks a gradient.
            agrees = all(axis.dilation == 1 or (pad == (0, 0) and size >= axis.extent) for axis, pad, size in sizes)
        else:
            agrees = all(axis.dilation == 1 and (dims < 3 or size >= axis.size) for axis, _, size in sizes)
            agrees &= dims > 1 or not self._override  # the 1-D operator takes no divisor
        possible = (
            dims <= NATIVE_DIMS and pool.kind != "unpool" and not (is_known(geometry.x[:1]) and geometry.x[0] == 0)
        )
        self._agrees = possible and plain and agrees
        # With a real cell in every window, a max can run on a padded copy.
        self.can_pad = possible and not pool.adaptive
        self.can_pad &= all(
            axis.dilation == 1 and (not is_known(pad) or 0 <= min(pad) <= max(pad) < axis.size)
            for axis, pad, _ in sizes
        )
        padded = not known or any(map(any, geometry.pads))
        self._needs_contiguous = place.type in _MISPLACES_PADDING and dims < 3 and padded and not pool.selects
        self._counts_padding = padded and pool.divisor != "real"
        self._uses_atomics = uses_atomics(geometry, pool)
        # Whether Inductor can be given the operator, for more than a max's values. Its adaptive max loses NaN and
        # misreads indices, and the gradient of its average counts ceil mode's overhang along with the padding.
        if pool.selects:
            is_lone = is_known(geometry.y) and math.prod(geometry.y) == 1  # which it never unrolls
            self.compiles = not (pool.adaptive or is_lone) and geometry.window.taps <= inductor.UNROLLED_TAPS
        else:
            self.compiles = not (self._counts_padding and pool.divisor == "padded")

    @property
    def applies(self) -> bool:
        """Whether PyTorch's operator runs. Its 3-D and adaptive gradients cannot be deterministic."""
        return self._agrees and not (self._uses_atomics and torch.are_deterministic_algorithms_enabled())

    @property
    def has_onnx_form(self) -> bool:
        """For a mean. The exporter drops a divisor without a word, and lacks the adaptive pool of three axes.

        It also keeps the adaptive windows of the sizes that it traced.
        """
        sizes, outputs = self.geometry.x[2:], self.geometry.y[2:]
        is_fixed = is_known(outputs) and (is_known(sizes) or math.prod(outputs) == 1)
        return not self._override and (not self.pool.adaptive or (len(sizes) <= 2 and is_fixed))

    def average(self, x: Tensor) -> Tensor:
        y: Tensor = self._operator("avg", x.contiguous() if self._needs_contiguous else x)
        return y

    def max(self, x: Tensor, with_indices: bool) -> tuple[Tensor, ...]:
        if not with_indices:
            return (self._operator("max", x),)
        y, indices = self._operator("max", x, return_indices=True)
        return y, self._inside_windows(indices) if self.pool.returns_indices else indices

    def argmax(self, x: Tensor) -> Tensor:
        """By the operator if it applies, and else on a padded copy."""
        if self.applies:
            return self._inside_windows(self._operator("max", x, return_indices=True)[1])
        _, found, sizes = self.max_of_padded(x)
        indices = torch.zeros_like(found)
        for dim, (before, _) in enumerate(self.geometry.pads):
            cells = remainder(found // math.prod(sizes[dim + 1 :]), sizes[dim]) - before
            # Where all is -inf, padding may have won.
            indices = indices * self.geometry.x[dim + 2] + cells.maximum(
                window_starts(self.geometry, dim, x).clamp(min=0)
            )
        return indices

    def compiled_argmax(self, x: Tensor) -> Tensor:
        """Inductor picks the first NaN of a window, so a second max looks for the last. The two share one loop."""
        places = torch.arange(math.prod(x.shape[2:]), dtype=torch.float32, device=x.device).reshape(x.shape[2:])
        peaks = self.max(x, False)[0] if self.applies else self.max_of_padded(x)[0]
        return self.argmax(places.where(x.isnan(), -1)).where(peaks.isnan(), self.argmax(x))

    def max_of_padded(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """The result, its indices in the padded input, and that input's spatial sizes."""
        kernel, stride, befores, _ = self._window()
        sizes = tuple((count - 1) * a.stride + a.size for a, count in zip(self.axes, self.geometry.y[2:], strict=True))
        pads = [(before, size - before - own) for before, size, own in zip(befores, sizes, x.shape[2:], strict=True)]
        x = F.pad(x, [cells for pad in reversed(pads) for cells in pad], value=-math.inf)
        y, indices = _max_pool(x, (kernel, stride), return_indices=True)
        return y, indices, sizes

    def grad_input(self, y: Tensor, indices: Tensor | None) -> Tensor:
        """Through the operators that PyTorch's autograd calls, so that it races with its own kernel."""
        kernel, stride, padding, dilation = self._window()
        shape, y = self.geometry.x, y.contiguous() if self._needs_contiguous else y
        if len(kernel) == 1:
            kernel, stride, padding, dilation = [1, *kernel], [1, *stride], [0, *padding], [1, *dilation]
            shape, y = (*shape[:2], 1, shape[2]), y.unsqueeze(2)
        last = y.ndim > 2 and y.stride(1) == 1 and y.shape[1] > 1
        like = y.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if last else y.new_empty(shape)
        grad: Tensor
        if self.pool.adaptive and indices is not None:
            operator = getattr(torch.ops.aten, f"adaptive_max_pool{len(kernel)}d_backward")
            grad = operator(y, like, indices.reshape(y.shape).contiguous())
        elif self.pool.adaptive and all(size == 1 for size in y.shape[2:]):
            grad = (y / math.prod(shape[2:])).expand(shape)
        elif self.pool.adaptive:
            grad = getattr(torch.ops.aten, f"_adaptive_avg_pool{len(kernel)}d_backward")(y, like)
        elif indices is None:
            operator = getattr(torch.ops.aten, f"avg_pool{len(kernel)}d_backward")
            grad = operator(y, like, kernel, stride, padding, self._ceil_mode, self._counts_padding, self._override)
        else:
            operator = getattr(torch.ops.aten, f"max_pool{len(kernel)}d_with_indices_backward")
            grad = operator(y, like, kernel, stride, padding, dilation, self._ceil_mode, indices.reshape(y.shape))
        return grad.reshape(self.geometry.x)

    @property
    def _override(self) -> int | None:
        divisor = self.pool.divisor
        is_usual = divisor == self.geometry.window.taps and not self._ceil_mode  # an overhang is not counted
        return divisor if isinstance(divisor, int) and not is_usual else None

    def _window(self) -> list[list[int]]:
        """Kernel, stride, padding and dilation, as PyTorch's operators take them."""
        rows = [(a.size, a.stride, pad[0], a.dilation) for a, pad in zip(self.axes, self.geometry.pads, strict=True)]
        return [list(column) for column in zip(*rows, strict=True)]

    def _operator(self, kind: str, x: Tensor, **options: Any) -> Any:
        name, (kernel, stride, padding, dilation) = f"{kind}_pool{len(self.axes)}d", self._window()
        if self.pool.adaptive:
            return getattr(F, f"adaptive_{name}")(x, self.geometry.y[2:], **options)
        if kind == "max":
            return _max_pool(x, (kernel, stride, padding, dilation), ceil_mode=self._ceil_mode, **options)
        divisor = [self._override] if self._override else []
        return getattr(F, name)(x, kernel, stride, padding, self._ceil_mode, self._counts_padding, *divisor)

    def _inside_windows(self, indices: Tensor) -> Tensor:
        """To a window of only -inf, PyTorch's channels-last kernel on a GPU gives index 0, and Inductor padding's."""
        if self.pool.adaptive:
            return indices
        first = indices.new_zeros(())
        for dim, size in enumerate(self.geometry.x[2:]):
            first = first * size + window_starts(self.geometry, dim, indices).clamp(min=0)
        return indices.maximum(first)


def _max_pool(x: Tensor, window: Sequence[Sequence[int]], **options: Any) -> Any:
    """`window` is the operator's leading arguments. The 1-D operator would fix a symbolic length."""
    if x.ndim > 3 or is_known(x.shape):
        return getattr(F, f"max_pool{x.ndim - 2}d")(x, *window, **options)
    planar = ([unit, *one] for unit, one in zip((1, 1, 0, 1), window, strict=False))
    found = _max_pool(x.unsqueeze(2), list(planar), **options)
    return tuple(one.squeeze(2) for one in found) if isinstance(found, tuple) else found.squeeze(2)
