"""The package's functions. Callers pass arguments by position and by name, and some read the signatures."""

from typing import Any

from torch import Tensor

from convgen.compat.causal_conv1d import checks, sequences
from convgen.runtime.base import scopes


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """A causal depthwise convolution of x (batch, channels, tokens) with weight (channels, width).

    Args:
        seq_idx: (batch, tokens). A tap counts only between tokens of one id. A negative id is padding, and gives 0.
        initial_states: (batch, channels, width - 1), in place of the zeros before the start.
        return_final_states: Also returns the states that continue each row, in `final_states_out` if that is given.
        activation: None, or "silu" or "swish".
    """
    final, out = bool(return_final_states), final_states_out if return_final_states else None
    return sequences.forward(x, weight, bias, seq_idx, initial_states, checks.is_silu(activation), final, out)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """A decoding step on x (batch, channels) or (batch, channels, tokens), with no gradient.

    Args:
        conv_state: (batch, channels, width - 1 or more), the latest tokens. It is changed in place.
        cache_seqlens: (batch,). The state is then a ring, and this is each row's place in it.
        conv_state_indices: (batch,). The state is then a pool, and this is each row's slot. One outside it gives 0.
    """
    is_one, silu = x.ndim == 2, checks.is_silu(activation)
    tokens = x.unsqueeze(2) if is_one else x
    result = sequences.step(tokens, conv_state, weight, bias, silu, cache_seqlens, conv_state_indices)
    return result.squeeze(2) if is_one else result


class CausalConv1dFn:
    apply = staticmethod(causal_conv1d_fn)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` on PyTorch's operators."""
    with scopes.backend("torch"):
        return causal_conv1d_fn(
            x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation
        )


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` on PyTorch's operators."""
    with scopes.backend("torch"):
        return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens)
