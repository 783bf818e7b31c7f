"""The float64 reference for ids and carried state. It builds on `reference.py` alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from convgen.tools import reference


def evaluate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    prefix: Tensor | None = None,
    return_prefix: bool = False,
    sequence_ids: Tensor | None = None,
    state: Tensor | None = None,
    state_slots: Tensor | None = None,
    state_positions: Tensor | None = None,
    recompute: bool = False,  # noqa: ARG001 - it changes no value
    activation: Any = None,
    epilogue: str = "y",
    operands: Mapping[str, Tensor] = {},
    **window: Any,
) -> Any:
    """`convgen.conv`, channels first. With a state, it returns that too, as it would be afterwards."""
    (batch, _, length), dilation = x.shape[:3], window.get("dilation", 1)
    spacing = dilation if isinstance(dilation, int) else dilation[0]
    x, kept, ids = x.double(), (weight.shape[2] - 1) * spacing, sequence_ids
    if state is not None:
        slots = list(range(batch)) if state_slots is None else state_slots.tolist()
        prefix, state = _step(x, state.double().clone(), kept, slots, state_positions)
        ids = torch.tensor([[0 if 0 <= slot < len(state) else -1] * length for slot in slots], device=x.device)
    if ids is None:
        total = reference.evaluate("conv", x, weight, prefix=prefix, **window)
    else:
        total = _within_sequences(x, weight, prefix, ids, spacing, window)
    total = total + (0 if bias is None else bias.double().reshape(-1, *[1] * (x.ndim - 2)))
    total = reference.compute(epilogue, total + (0 if residual is None else residual.double()), operands)
    result = total if activation is None else reference.activate(activation, total)
    result = result if ids is None else _where(ids >= 0, result)
    if state is not None:
        return result, state
    if not return_prefix:
        return result
    cells = torch.cat([x.new_zeros(*x.shape[:2], kept, *x.shape[3:]), *([] if prefix is None else [prefix]), x], 2)
    cells = cells[:, :, cells.shape[2] - kept :]
    if ids is not None:
        own = ids[:, [max(token, 0) for token in range(length - kept, length)]]
        cells = _where((own == ids[:, -1:]) & (own >= 0), cells)
    return result, cells


def _within_sequences(
    x: Tensor, weight: Tensor, prefix: Tensor | None, ids: Tensor, spacing: int, window: dict[str, Any]
) -> Tensor:
    """Each tap of the first axis is a convolution of its own, which counts where its two tokens have one id."""
    taps, length, total = weight.shape[2], x.shape[2], x.new_zeros(())
    form = window["padding"] if isinstance(window["padding"], str | int) else window["padding"][0]
    before = reference.padding_of(form, length, (taps - 1) * spacing + 1, 1)[0]
    for tap in range(taps):
        alone = torch.zeros_like(weight)
        entry = taps - 1 - tap if window.get("flip") else tap
        alone[:, :, entry] = weight[:, :, entry]
        met = [min(max(token - before + tap * spacing, 0), length - 1) for token in range(length)]
        total = total + _where(ids[:, met] == ids, reference.evaluate("conv", x, alone, prefix=prefix, **window))
    return total


def _step(x: Tensor, state: Tensor, kept: int, slots: list[int], positions: Tensor | None) -> tuple[Tensor, Tensor]:
    """The cells before each row, and the state once it has taken the tokens one at a time."""
    past, columns = x.new_zeros(*x.shape[:2], kept, *x.shape[3:]), state.shape[2]
    for row, slot in enumerate(slots):
        if not (0 <= slot < len(state) and columns):
            continue
        position = 0 if positions is None else int(positions[row])
        past[row] = state[slot][:, [(position + back) % columns for back in range(-kept, 0)]]
        for token in range(x.shape[2]):
            if positions is None:
                state[slot] = state[slot].roll(-1, 1)
            state[slot, :, -1 if positions is None else (position + token) % columns] = x[row, :, token]
    return past, state


def _where(holds: Tensor, values: Tensor) -> Tensor:
    return torch.where(holds.reshape(len(holds), 1, -1, *[1] * (values.ndim - 3)), values, 0.0)
