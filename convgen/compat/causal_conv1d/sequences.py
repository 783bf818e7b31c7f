"""What the package computes, on (batch, channels, tokens). Nothing here reads a value on the host."""

import torch
from torch import Tensor

from convgen.compat.causal_conv1d import checks
from convgen.convolutions import conv
from convgen.runtime.base.tensors import in_layout, widened, without_autocast
from convgen.runtime.pytorch import guarded


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None, silu: bool
) -> Tensor:
    checks.layer(x, weight, bias)
    checks.tensor("seq_idx", ids, (x.shape[0], x.shape[2]), checks.INTEGERS, x)
    checks.tensor("initial_states", initial, (*x.shape[:2], weight.shape[1] - 1), (x.dtype,), x)
    if ids is not None and guarded.in_stream:
        raise RuntimeError("seq_idx cannot go with a convgen.Stream. Pass initial_states, outside the stream.")
    if not (x.shape[2] or guarded.in_stream):
        return x.clone()
    if ids is None:
        result = _convolved(x, weight[:, None], bias, initial if weight.shape[1] > 1 else None, "causal", silu)
    else:
        # Each token's window becomes an axis, so that its taps can be left out one by one.
        width = weight.shape[1]
        counts = (_with_past_ids(ids, width - 1).unfold(1, width, 1) == ids[:, :, None]) & (ids >= 0)[:, :, None]
        windows = torch.where(counts[:, None], _with_past(x, initial, width - 1).unfold(2, width, 1), 0)
        result = _convolved(windows, weight[:, None, None], bias, None, "valid", silu)[..., 0]
        result = torch.where(ids[:, None] >= 0, result, 0)
    return lying_like(x, result)


def lying_like(x: Tensor, result: Tensor) -> Tensor:
    """Callers count on the order of its axes in memory."""
    return in_layout(result, x.stride(1) == 1 and x.stride(2) > 1)


def final_states(x: Tensor, ids: Tensor | None, initial: Tensor | None, kept: int, out: Tensor | None) -> Tensor:
    """The `initial` that continues each row's last sequence."""
    checks.tensor("final_states_out", out, (*x.shape[:2], kept), (x.dtype,), x)
    states = _last(_with_past(_last(x, kept), initial, kept), kept)
    if ids is not None and x.shape[2]:
        own = (_last(_with_past_ids(ids, kept), kept) == ids[:, -1:]) & (ids[:, -1:] >= 0)
        states = torch.where(own[:, None], states, 0)
    return states.mT.clone(memory_format=torch.contiguous_format).mT if out is None else out.copy_(states)


@torch.no_grad()
def step(
    x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, seen: Tensor | None, slots: Tensor | None
) -> Tensor:
    """`seen` makes each state a ring. A slot outside the pool gives zeros, and changes nothing."""
    checks.layer(x, weight, bias)
    (batch, channels, tokens), kept = x.shape, weight.shape[1] - 1
    checks.tensor("conv_state", pool, (batch if slots is None else "slots", channels, "state_len"), (x.dtype,), x)
    checks.tensor("cache_seqlens", seen, (batch,), checks.INTEGERS, x)
    checks.tensor("conv_state_indices", slots, (batch,), checks.INTEGERS, x)
    if (length := pool.shape[2]) < kept:
        raise RuntimeError(f"conv_state has {length} columns, too few for a width of {kept + 1}. Use {kept} or more.")
    if not (batch and len(pool)):
        return torch.zeros_like(x)
    places = None if slots is None else slots.long().clamp(0, len(pool) - 1)
    state = pool if places is None else pool[places]

    if seen is None or not length:
        past, later = _last(state, kept), _last(torch.cat([state, _last(x, length)], 2), length)
    else:
        columns = (seen.long()[:, None] + torch.arange(-kept, tokens, device=x.device)) % length
        columns = columns[:, None].expand(-1, channels, -1)
        past = state.gather(2, columns[..., :kept])
        later = state.scatter(2, _last(columns[..., kept:], length), _last(x, length))
    result = forward(x, weight, bias, None, past, silu)

    if places is None or slots is None:
        pool.copy_(later)
        return result
    # A row without a slot writes what another one writes, so that their order cannot matter.
    has_slot = places.eq(slots)
    rows = torch.where(has_slot, torch.arange(batch, device=x.device), has_slot.int().argmax())
    pool[places[rows]] = torch.where(has_slot[:, None, None], later, state)[rows]
    return torch.where(has_slot[:, None, None], result, 0)


def _convolved(x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None, padding: str, silu: bool) -> Tensor:
    """Rounded once, to x's type."""
    dtype = x.dtype
    if weight.dtype != dtype:
        wider = torch.float64 if torch.float64 in (dtype, weight.dtype) else torch.float32
        x, weight = widened(x, wider), widened(weight, wider)
        bias, past = (None if one is None else widened(one, wider) for one in (bias, past))
    with without_autocast(x.device):
        activation = "silu" if silu else None
        result: Tensor = conv(x, weight, bias, groups="depthwise", padding=padding, prefix=past, activation=activation)
    return result.to(dtype)


def _with_past(x: Tensor, initial: Tensor | None, kept: int) -> Tensor:
    return torch.cat([x.new_zeros(*x.shape[:2], kept) if initial is None else initial, x], 2)


def _with_past_ids(ids: Tensor, kept: int) -> Tensor:
    """The states belong to the sequence of a row's first token."""
    return torch.cat([ids[:, :1].expand(-1, kept), ids], 1)


def _last(tensor: Tensor, count: int) -> Tensor:
    return tensor[..., -count:] if count else tensor[..., :0]
