"""Rows of tokens on PyTorch's operators. Tensors have their channels second, and nothing is read on the host."""

from collections.abc import Iterator
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from convgen.codegen.specs.epilogue import SUM
from convgen.codegen.specs.pointwise import GRAD
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import Tensors, in_layout, widened
from convgen.runtime.torch_backend.pointwise import Program

_program = lru_cache(maxsize=1024)(Program)


class Rows:
    """The first spatial axis of one call, at any rank."""

    def __init__(self, spec: Spec, x: Tensor, prefix: Tensor | None, ids: Tensor | None) -> None:
        self._axis, self._x, self._prefix, self._ids = spec.window.axes[0], x, prefix, ids
        self._before, self._after = spec.margins or (0, 0)

    def taps(self) -> Iterator[Tensor]:
        """For each tap, the cell that each token reads. It is zero where the tap does not count."""
        whole = self._padded(self._x)
        for tap in range(self._axis.size):
            yield self.within(tap, whole.narrow(2, tap * self._axis.dilation, self._x.shape[2]))

    def within(self, tap: int, values: Tensor) -> Tensor:
        if self._ids is None:
            return values
        met = self._padded_ids(self._ids).narrow(1, tap * self._axis.dilation, self._ids.shape[1])
        return only((met == self._ids) & (self._ids >= 0), values)

    def without_padding(self, values: Tensor, instead: int = 0) -> Tensor:
        return values if self._ids is None else torch.where(_spread(self._ids >= 0, values), values, instead)

    def next_prefix(self) -> Tensor:
        cells = self.of_last_sequence(last(self._padded(last(self._x, self._before)), self._before))
        return cells.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)

    def of_last_sequence(self, cells: Tensor) -> Tensor:
        if self._ids is None:
            return cells
        own, ids = self._ids[:, -1:], last(self._padded_ids(self._ids)[:, None], self._before)[:, 0]
        return only((ids == own) & (own >= 0), cells)

    def _padded(self, x: Tensor) -> Tensor:
        known = x if self._prefix is None else torch.cat([self._prefix, x], 2)
        lacking = self._before - (0 if self._prefix is None else self._prefix.shape[2])
        return F.pad(known, [0, 0] * (x.ndim - 3) + [lacking, self._after])

    def _padded_ids(self, ids: Tensor) -> Tensor:
        """A prefix belongs to the sequence of its row's first token."""
        return torch.cat([ids[:, :1].expand(-1, self._before), ids, ids[:, -1:].expand(-1, self._after)], 1)


class State:
    """The `state` among a call's tensors, with its slots and positions. It gives the last `kept` cells as `past`."""

    def __init__(self, tensors: Tensors, kept: int) -> None:
        self._pool, x, slots = tensors["state"], tensors["x"], tensors.get("state_slots")
        self._places = self._has_slot = None
        state, columns = self._pool, self._pool.shape[2]
        if slots is not None:
            self._places = slots.long().clamp(0, state.shape[0] - 1)
            self._has_slot = (slots >= 0) & (slots < state.shape[0])
            state = state[self._places] if state.shape[0] else state.new_zeros(x.shape[0], *state.shape[1:])
        if "state_positions" in tensors and columns:
            steps = torch.arange(-kept, x.shape[2], device=x.device)
            index = (tensors["state_positions"].long()[:, None] % columns + steps) % columns
            index = _spread(index, x).expand(-1, x.shape[1], -1, *x.shape[3:])
            self.past = state.gather(2, index[:, :, :kept])
            later = state.scatter(2, last(index[:, :, kept:], columns), last(x, columns))
        else:
            self.past, later = last(state, kept), last(torch.cat([state, last(x, columns)], 2), columns)
        self._later = (
            later if self._has_slot is None else torch.where(_spread(self._has_slot[:, None], x), later, state)
        )

    def finish(self, result: Tensor) -> Tensor:
        """Brings the state up to date, once nothing reads `past`. A row without a slot gives zeros."""
        if self._places is None or self._has_slot is None:
            self._pool.copy_(self._later)
            return result
        if result.shape[0] and self._pool.shape[0]:  # such a row writes what another does, so order cannot matter
            own = torch.arange(result.shape[0], device=result.device)
            rows = torch.where(self._has_slot, own, self._has_slot.int().argmax())
            self._pool[self._places[rows]] = self._later[rows]
        return only(self._has_slot[:, None], result)


def forward(spec: Spec, tensors: Tensors, with_extra: bool) -> tuple[Tensor, ...]:
    """Of a depthwise layer on one axis, rounded once. Then the next prefix, or the state."""
    x, ids = tensors["x"], tensors.get("sequence_ids")
    state = State(tensors, spec.window.axes[0].extent - 1) if "state" in tensors else None
    prefix = state.past if state else tensors.get("prefix")
    rows, weights = _wide(spec, tensors, x, prefix)
    total = _total(list(rows.taps()), weights, tensors.get("bias"))
    result = rows.without_padding(_program((spec.epilogue.of_total.expression,))({SUM: total}, SUM)[0]).to(x.dtype)
    if state:
        return state.finish(result), tensors["state"]
    return (result, Rows(spec, x, prefix, ids).next_prefix()) if with_extra else (result,)


def backward(spec: Spec, tensors: Tensors, with_extra: bool) -> tuple[Tensor, ...]:
    """The gradients of the input and of the prefix, and then those of the weight and the bias end to end."""
    x, prefix, (axis,) = tensors["input"], tensors.get("prefix"), spec.window.axes
    (rows, weights), kept = _wide(spec, tensors, x, prefix), axis.extent - 1
    taps, grad = list(rows.taps()), tensors["y"].to(weights[0].dtype)
    if spec.activation:
        total = _total(taps, weights, tensors.get("bias"))
        (grad,) = _program((spec.epilogue.slope,))({SUM: total, GRAD: grad}, SUM)
    grad = rows.without_padding(grad)
    shares = [
        F.pad(rows.within(tap, grad * weight), (tap * axis.dilation, kept - tap * axis.dilation))
        for tap, weight in enumerate(weights)
    ]
    if "extra_grad" in tensors:
        shares.append(F.pad(rows.of_last_sequence(tensors["extra_grad"]), (x.shape[2], 0)))
    whole = sum(shares[1:], shares[0]).to(x.dtype)
    of_taps = [rows.within(tap, grad * cells).sum((0, 2)) for tap, cells in enumerate(taps)]
    sums = [torch.stack(of_taps[:: -1 if spec.window.flip else 1], 1).reshape(-1), *[grad.sum((0, 2))] * spec.bias]
    extra = [in_layout(whole[:, :, kept - spec.prefix : kept], True).clone()] if with_extra else []
    return whole[:, :, kept:], *extra, torch.cat(sums).to(tensors["weight"].dtype)


def sum_dtype(tensors: Tensors) -> torch.dtype:
    return torch.float64 if any(one.dtype == torch.float64 for one in tensors.values()) else torch.float32


def _wide(spec: Spec, tensors: Tensors, x: Tensor, prefix: Tensor | None) -> tuple[Rows, list[Tensor]]:
    """With the weight of each tap, in the order of the tokens."""
    dtype = sum_dtype(tensors)
    rows = Rows(
        spec, widened(x, dtype), None if prefix is None else widened(prefix, dtype), tensors.get("sequence_ids")
    )
    return rows, list(widened(tensors["weight"], dtype).unbind(2))[:: -1 if spec.window.flip else 1]


def _total(taps: list[Tensor], weights: list[Tensor], bias: Tensor | None) -> Tensor:
    total = (
        taps[0] * weights[0] if bias is None else torch.addcmul(bias[:, None].to(taps[0].dtype), taps[0], weights[0])
    )
    for cells, weight in zip(taps[1:], weights[1:], strict=True):
        total = torch.addcmul(total, cells, weight)
    return total


def only(where: Tensor, values: Tensor) -> Tensor:
    """Zero at the other tokens. `where` is (batch, tokens)."""
    return torch.where(_spread(where, values), values, 0)


def _spread(per_token: Tensor, like: Tensor) -> Tensor:
    return per_token[(slice(None), None, slice(None), *[None] * (like.ndim - 3))]


def last(tensor: Tensor, count: int) -> Tensor:
    return tensor[:, :, -count:] if count else tensor[:, :, :0]
