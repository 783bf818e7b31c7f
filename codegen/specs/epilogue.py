"""What follows the sum inside a kernel: activation(sum + bias + residual)."""

import math
from dataclasses import dataclass
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "hardswish", "sigmoid", "tanh")
# The activations that take a number, with PyTorch's default for it.
_PARAMETERS = {"leaky_relu": 0.01, "elu": 1.0}


@dataclass(frozen=True)
class Activation:
    name: str
    parameter: float | None = None

    @property
    def needs_input(self) -> bool:
        """Whether the derivative needs the value before the activation. The others get it from the result."""
        if self.parameter is not None:
            return self.parameter < 0  # the result's sign no longer tells the input's
        return self.name in ("gelu", "gelu_tanh", "silu", "hardswish")

    @property
    def plain(self) -> str | list[str | float]:
        """As a spec file writes it."""
        if self.parameter is None or self.parameter == _PARAMETERS[self.name]:
            return self.name
        return [self.name, self.parameter]


@dataclass(frozen=True)
class Epilogue:
    bias: bool = False
    residual: bool = False
    activation: Activation | None = None


def read_activation(value: Any) -> Activation | None:
    if value is None or isinstance(value, Activation):
        return value
    if isinstance(value, str) and value.strip().lower() == "swish":  # the nearest name is another function's
        raise SpecError(f'activation = {values.show(value)} is not known. Use "silu", which is the same function.')
    if not (values.is_sequence(value) and len(value) == 2):
        name = values.word("activation", value, ACTIVATIONS)
        return Activation(name, _PARAMETERS.get(name))
    name, number = values.word("activation", value[0], ACTIVATIONS), value[1]
    if name not in _PARAMETERS:
        raise SpecError(f'activation = {values.show(value)}: {name} takes no number. Write "{name}" alone.')
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e38 or math.isnan(number):
        raise SpecError(f'activation = {values.show(value)} needs a finite number, as in ("{name}", 0.2).')
    return Activation(name, float(number))
