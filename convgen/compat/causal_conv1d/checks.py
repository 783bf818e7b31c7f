"""The original's errors, with their types: it raises RuntimeError for a tensor that does not fit."""

from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int32, torch.int64)


def is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation = {activation!r} is not known. Use None, 'silu' or 'swish'.")
    return activation is not None


def sequence(x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, initial: Tensor | None) -> None:
    layer(x, weight, bias)
    tensor("seq_idx", ids, (x.shape[0], x.shape[2]), INTEGERS, x)
    tensor("initial_states", initial, (*x.shape[:2], weight.shape[1] - 1), (x.dtype,), x)


def step(
    x: Tensor, pool: Tensor, weight: Tensor, bias: Tensor | None, seen: Tensor | None, slots: Tensor | None
) -> None:
    layer(x, weight, bias)
    (batch, channels, _), kept = x.shape, weight.shape[1] - 1
    tensor("conv_state", pool, (batch if slots is None else "slots", channels, "state_len"), (x.dtype,), x)
    tensor("cache_seqlens", seen, (batch,), INTEGERS, x)
    tensor("conv_state_indices", slots, (batch,), INTEGERS, x)
    if (length := pool.shape[2]) < kept:
        raise RuntimeError(f"conv_state has {length} columns, too few for a width of {kept + 1}. Use {kept} or more.")


def layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    tensor("x", x, ("batch", "channels", "tokens"), _FLOATS, x)
    tensor("weight", weight, (x.shape[1], "width"), _FLOATS, x)
    tensor("bias", bias, (x.shape[1],), (weight.dtype,), x)
    if not weight.shape[1]:
        raise RuntimeError("weight has no tap. Use a width of 1 or more.")


def tensor(name: str, given: Tensor | None, shape: tuple[Any, ...], dtypes: tuple[torch.dtype, ...], x: Tensor) -> None:
    """A word in `shape` stands for any size."""
    if given is None:
        return
    sizes = zip(given.shape, shape, strict=False)
    if given.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in sizes):
        raise RuntimeError(f"{name} has shape {tuple(given.shape)}. Use ({', '.join(map(str, shape))}).")
    if given.dtype not in dtypes:
        raise RuntimeError(f"{name} has dtype {given.dtype}. Use {' or '.join(map(str, dtypes))}.")
    if given.device != x.device:
        raise RuntimeError(f"{name} is on {given.device}, but x is on {x.device}. Move them to one device.")
