"""The states of sequences that lie end to end."""

import torch
from torch import Tensor

from convgen.compat.causal_conv1d import checks


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """From x (tokens, channels) and the sequences' offsets: (sequences, channels, state_len), with no gradient."""
    checks.tensor("x", x, ("tokens", "channels"), (x.dtype,), x)
    checks.tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), checks.INTEGERS, x)
    tokens = cu_seqlens[1:, None].long() + torch.arange(-state_len, 0, device=x.device)
    if not len(x):
        return x.new_zeros(*tokens.shape, x.shape[1]).mT
    exists = tokens >= cu_seqlens[:-1, None]
    return torch.where(exists[..., None], x.detach()[tokens.clamp(min=0)], 0).contiguous().mT


causal_conv1d_varlen_states_ref = causal_conv1d_varlen_states
