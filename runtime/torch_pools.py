"""Both passes of every pool on PyTorch's own operators, at any rank. The forward pass is differentiable by PyTorch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.geometry import Geometry
from convgen.codegen.pooling import NO_TAP, Pool
from convgen.runtime.tensors import is_known, widened

# On a GPU, avg_pool2d's channels-last backward kernel ignored the padding until a fix in July 2026 (pytorch#188344).
# The bound is the first release that is sure to have it.
_MISPLACES_PADDING = ("cuda",) if torch.__version__ < "2.15" else ()


class TorchPools:
    """PyTorch's operator where it has the same rules, and else one axis after another, through a table of cells."""

    def __init__(
        self, geometry: Geometry, pool: Pool, ceil_mode: bool, dtype: torch.dtype, place: torch.device
    ) -> None:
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
        # On a CPU in 3-D, the average refuses 16-bit types, and the max sends a window of -inf to the first plane.
        agrees &= not (dims == 3 and dtype.itemsize == 2 and place.type == "cpu")
        possible = dims <= 3 and pool.kind != "unpool" and not (is_known(geometry.x[:1]) and geometry.x[0] == 0)
        self._agrees = possible and plain and agrees
        # With a real cell in every window, a max can run on a padded copy.
        self._can_pad = possible and not pool.adaptive
        self._can_pad &= all(
            axis.dilation == 1 and (not is_known(pad) or 0 <= min(pad) <= max(pad) < axis.size)
            for axis, pad, _ in sizes
        )
        padded = not known or any(map(any, geometry.pads))
        self._needs_contiguous = place.type in _MISPLACES_PADDING and dims < 3 and padded and not pool.selects

    @property
    def native(self) -> bool:
        """Whether PyTorch's operator runs. Its 3-D and adaptive gradients cannot be deterministic."""
        uses_atomics = len(self.axes) == 3 or self.pool.adaptive
        return self._agrees and not (uses_atomics and torch.are_deterministic_algorithms_enabled())

    def forward(self, x: Tensor, choices: Tensor | None, with_indices: bool) -> tuple[Tensor, ...]:
        """The result and, if asked, the flat indices of the chosen cells."""
        if choices is not None:
            return (_unpool(x, choices, self.geometry.y),)
        if not self.pool.selects:
            x = x.contiguous() if self._needs_contiguous else x
            return (self._native("avg", x) if self.native else self._sum(x),)
        if self.native and self.pool.kind == "max":
            if not with_indices:
                return (self._native("max", x),)
            y, indices = self._native("max", x, return_indices=True)
            return y, self._inside_windows(indices) if self.pool.returns_indices else indices
        if self._can_pad and self.pool.kind == "max" and not with_indices and not x.requires_grad:
            return (self._max_of_padded(x)[0],)
        with torch.no_grad():
            indices = self._argmax(x if self.pool.kind == "max" else -x)
        y = gather(x, indices, -math.inf if self.pool.kind == "max" else math.inf)
        return (y, indices) if with_indices else (y,)

    def grad_input(self, y: Tensor, choices: Tensor | None) -> Tensor:
        if choices is None:
            return self._native_grad(y, None) if self.native else self._spread(y)
        if self.pool.kind == "unpool":
            return gather(y, choices, 0.0)
        indices = self.as_indices(choices)
        if self.native:
            return self._native_grad(y, indices)
        cells, wide = math.prod(self.geometry.x[2:]), widened(y).flatten(2)
        total = wide.new_zeros(*y.shape[:2], cells + 1).scatter_add(2, indices.flatten(2) % (cells + 1), wide)
        return total[..., :cells].reshape(self.geometry.x).to(y.dtype)

    def as_indices(self, choices: Tensor) -> Tensor:
        """Flat indices, from either form of choices."""
        if choices.dtype == torch.int64:
            return choices
        indices, later = torch.zeros_like(choices, dtype=torch.int64), self.geometry.window.taps
        for dim, axis in enumerate(self.axes):
            later //= axis.size
            cells = self._starts(dim, choices) + choices.long() // later % axis.size * axis.dilation
            indices = indices * self.geometry.x[dim + 2] + cells
        return indices.masked_fill(choices == NO_TAP, -1)

    def as_taps(self, indices: Tensor) -> Tensor:
        taps = torch.zeros_like(indices)
        for dim, axis in enumerate(self.axes):
            cells = indices // math.prod(self.geometry.x[dim + 3 :]) % self.geometry.x[dim + 2]
            taps = taps * axis.size + (cells - self._starts(dim, indices)) // axis.dilation
        return taps.masked_fill(indices < 0, NO_TAP).to(torch.uint8)

    @property
    def _override(self) -> int | None:
        divisor = self.pool.divisor
        return divisor if isinstance(divisor, int) and divisor != self.geometry.window.taps else None

    def _window(self) -> list[list[int]]:
        """Kernel, stride, padding and dilation, as PyTorch's operators take them."""
        rows = [(a.size, a.stride, pad[0], a.dilation) for a, pad in zip(self.axes, self.geometry.pads, strict=True)]
        return [list(column) for column in zip(*rows, strict=True)]

    def _native(self, kind: str, x: Tensor, **options: Any) -> Any:
        name, (kernel, stride, padding, dilation) = f"{kind}_pool{len(self.axes)}d", self._window()
        if self.pool.adaptive:
            return getattr(F, f"adaptive_{name}")(x, self.geometry.y[2:], **options)
        if kind == "max":
            return getattr(F, name)(x, kernel, stride, padding, dilation, self._ceil_mode, **options)
        divisor = [self._override] if self._override else []
        return getattr(F, name)(x, kernel, stride, padding, self._ceil_mode, self.pool.divisor != "real", *divisor)

    def _native_grad(self, y: Tensor, indices: Tensor | None) -> Tensor:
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
            grad = operator(
                y, like, kernel, stride, padding, self._ceil_mode, self.pool.divisor != "real", self._override
            )
        else:
            operator = getattr(torch.ops.aten, f"max_pool{len(kernel)}d_with_indices_backward")
            grad = operator(y, like, kernel, stride, padding, dilation, self._ceil_mode, indices.reshape(y.shape))
        return grad.reshape(self.geometry.x)

    def _starts(self, dim: int, like: Tensor) -> Tensor:
        """Each window's first cell on one axis, shaped to broadcast against the result."""
        outputs = torch.arange(self.geometry.y[dim + 2], device=like.device)
        starts = outputs * self.axes[dim].stride - self.geometry.pads[dim][0]
        return starts.reshape(-1, *[1] * (len(self.axes) - 1 - dim))

    def _table(self, dim: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Per output and tap on one axis, the cell, or the axis's size for none; and per output, what counts."""
        size, outputs, axis = self.geometry.x[dim + 2], self.geometry.y[dim + 2], self.axes[dim]
        after = self.geometry.pads[dim][1]
        if self.pool.adaptive:
            output = torch.arange(outputs, device=like.device)[:, None]
            cells = output * size // outputs + torch.arange(-(-size // outputs) + 1, device=like.device)
            real = cells * outputs < (output + 1) * size
        else:
            cells = self._starts(dim, like).reshape(-1, 1) + torch.arange(axis.size, device=like.device) * axis.dilation
            real = (cells >= 0) & (cells < size + min(after, 0))
        counted = cells < size + after if self.pool.divisor == "padded" else real
        return cells.masked_fill(~real, size), counted.sum(1).clamp(min=1)

    def _sum(self, x: Tensor) -> Tensor:
        total = widened(x)
        for dim in range(len(self.axes)):
            cells, count = self._table(dim, x)
            total = _windows(total, dim + 2, cells, 0).sum(-1)
            total = (total / count if isinstance(self.pool.divisor, str) else total).movedim(-1, dim + 2)
        return (total if isinstance(self.pool.divisor, str) else total / self.pool.divisor).to(x.dtype)

    def _spread(self, y: Tensor) -> Tensor:
        grad = widened(y) if isinstance(self.pool.divisor, str) else widened(y) / self.pool.divisor
        for dim, size in enumerate(self.geometry.x[2:]):
            cells, count = self._table(dim, y)
            shares = grad.movedim(dim + 2, -1) / (count if isinstance(self.pool.divisor, str) else 1)
            shares = shares[..., None].expand(*shares.shape, cells.shape[1]).flatten(-2)
            grad = shares.new_zeros(*shares.shape[:-1], size + 1).index_add(-1, cells.flatten(), shares)
            grad = grad[..., :size].movedim(-1, dim + 2)
        return grad.to(y.dtype)

    def _argmax(self, x: Tensor) -> Tensor:
        if self.native:
            return self._inside_windows(self._native("max", x, return_indices=True)[1])
        if not self._can_pad:
            return self._argmax_by_axis(x)
        _, found, sizes = self._max_of_padded(x)
        indices = torch.zeros_like(found)
        for dim, (before, _) in enumerate(self.geometry.pads):
            cells = found // math.prod(sizes[dim + 1 :]) % sizes[dim] - before
            # Where all is -inf, padding may have won.
            indices = indices * self.geometry.x[dim + 2] + cells.maximum(self._starts(dim, x).clamp(min=0))
        return indices

    def _max_of_padded(self, x: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """The result, its indices in the padded input, and that input's spatial sizes."""
        kernel, stride, befores, _ = self._window()
        sizes = tuple((count - 1) * a.stride + a.size for a, count in zip(self.axes, self.geometry.y[2:], strict=True))
        pads = [(before, size - before - own) for before, size, own in zip(befores, sizes, x.shape[2:], strict=True)]
        x = F.pad(x, [cells for pad in reversed(pads) for cells in pad], value=-math.inf)
        y, indices = getattr(F, f"max_pool{len(kernel)}d")(x, kernel, stride, return_indices=True)
        return y, indices, sizes

    def _inside_windows(self, indices: Tensor) -> Tensor:
        """On a GPU, PyTorch's channels-last kernel gives index 0 to a window of only -inf."""
        if self.pool.adaptive:
            return indices
        first = indices.new_zeros(())
        for dim, size in enumerate(self.geometry.x[2:]):
            first = first * size + self._starts(dim, indices).clamp(min=0)
        return indices.maximum(first)

    def _argmax_by_axis(self, best: Tensor) -> Tensor:
        """From the last axis to the first, which keeps the first of equals and the last NaN in flat order."""
        index = torch.arange(math.prod(best.shape[2:]), device=best.device).reshape(best.shape[2:]).expand(best.shape)
        for dim in reversed(range(len(self.axes))):
            cells, _ = self._table(dim, best)
            best, index = _windows(best, dim + 2, cells, -math.inf), _windows(index, dim + 2, cells, -1)
            ties = ((best == best.amax(-1, keepdim=True)) & (index >= 0)).byte().argmax(-1, keepdim=True)
            nans = best.isnan() * torch.arange(1, cells.shape[1] + 1, device=best.device)
            tap = torch.where(nans.amax(-1, keepdim=True) > 0, nans.argmax(-1, keepdim=True), ties)
            best, index = (values.gather(-1, tap).squeeze(-1).movedim(-1, dim + 2) for values in (best, index))
        return index


def gather(x: Tensor, indices: Tensor, missing: float) -> Tensor:
    """The cells at flat `indices`, and `missing` for -1."""
    picked = _flat(x).gather(2, _flat(indices).clamp(min=0)).reshape(indices.shape)
    return picked.masked_fill(indices < 0, missing)


def _windows(x: Tensor, dim: int, cells: Tensor, missing: float) -> Tensor:
    """With `dim` moved to the end, and split there into outputs and taps."""
    extended = F.pad(x.movedim(dim, -1), (0, 1), value=missing)
    return torch.unflatten(extended.index_select(-1, cells.flatten()), -1, cells.shape)


def _unpool(x: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As in PyTorch, every element gets the gradient of its cell, even one that a repeated index overwrote."""
    # A cell in front takes -1, and scatter refuses any other index out of range.
    flat = x.new_zeros(*shape[:2], 1 + math.prod(shape[2:])).scatter(2, _flat(indices) + 1, _flat(x))
    return flat[..., 1:].reshape(shape).clone()


def _flat(tensor: Tensor) -> Tensor:
    """`flatten(2)`, which batched gradients have no rule for."""
    return tensor.reshape(*tensor.shape[:2], math.prod(tensor.shape[2:]))
