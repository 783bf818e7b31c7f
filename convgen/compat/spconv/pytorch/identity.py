"""A layer that does nothing. It is no `SparseModule`, so a `SparseSequential` hands it the features."""

from typing import Any

from torch import nn


class Identity(nn.Module):
    def forward(self, input: Any) -> Any:
        return input
