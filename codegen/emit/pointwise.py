"""Activations and their derivatives. Comparisons let NaN pass through, which tl.maximum would drop."""

from dataclasses import dataclass

from convgen.codegen.specs.epilogue import Activation


@dataclass(frozen=True)
class _Function:
    forward: str  # replaces {z}
    backward: str  # replaces `grad`, given `saved`: the input if the activation needs that, and else the result
    backward_from_input: str | None = None  # where its number decides which of the two is saved


_FUNCTIONS = {
    "relu": _Function("{z} = tl.where({z} < 0, 0.0, {z})", "grad = tl.where(saved <= 0, 0.0, grad)"),
    "relu6": _Function(
        "{z} = tl.where({z} < 0, 0.0, tl.where({z} > 6, 6.0, {z}))",
        "grad = tl.where((saved <= 0) | (saved >= 6), 0.0, grad)",
    ),
    "leaky_relu": _Function(
        "{z} = tl.where({z} < 0, {z} * {number}, {z})", "grad = tl.where(saved > 0, grad, grad * {number})"
    ),
    "elu": _Function(
        "# Near zero, exp(z) - 1 cancels its digits away, and the series keeps them.\n"
        "series = {z} * (1 + {z} * (1 / 2 + {z} * (1 / 6 + {z} * (1 / 24 + {z} * (1 / 120 + {z} / 720)))))\n"
        "negative = tl.where({z} > -1 / 128, series, tl.exp({z}) - 1)\n"
        "{z} = tl.where({z} < 0, negative{times_number}, {z})",
        "grad = tl.where(saved > 0, grad, grad * (saved + {number}))",
        "grad = tl.where(saved > 0, grad, grad * tl.exp(saved) * {number})",
    ),
    "gelu": _Function(
        "{z} *= 0.5 + 0.5 * tl.erf({z} * 0.7071067811865476)",
        "density = 0.3989422804014327 * tl.exp(-0.5 * saved * saved)\n"
        "grad *= 0.5 + 0.5 * tl.erf(saved * 0.7071067811865476) + saved * density",
    ),
    "gelu_tanh": _Function(
        "{z} *= tl.sigmoid({z} * (1.5957691216057308 + 0.07135481627260025 * {z} * {z}))",
        "gate = tl.sigmoid(saved * (1.5957691216057308 + 0.07135481627260025 * saved * saved))\n"
        "grad *= gate + saved * gate * (1 - gate) * (1.5957691216057308 + 0.21406444881780073 * saved * saved)",
    ),
    "silu": _Function("{z} *= tl.sigmoid({z})", "gate = tl.sigmoid(saved)\ngrad *= gate * (1 + saved * (1 - gate))"),
    "hardswish": _Function(
        "{z} *= tl.minimum(tl.maximum({z} + 3, 0.0), 6.0) * (1 / 6)",
        "grad = tl.where(saved <= -3, 0.0, tl.where(saved >= 3, grad, grad * (saved * (1 / 3) + 0.5)))",
    ),
    "sigmoid": _Function("{z} = tl.sigmoid({z})", "grad *= saved * (1 - saved)"),
    "tanh": _Function(
        "# Near zero, the sigmoid form cancels its digits away, and the series keeps them.\n"
        "square = {z} * {z}\n"
        "series = {z} * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))\n"
        "{z} = tl.where(square < 1 / 4096, series, 2 * tl.sigmoid(2 * {z}) - 1)",
        "grad *= 1 - saved * saved",
    ),
}


def forward(activation: Activation, z: str) -> str:
    """Replaces `z` by activation(z)."""
    number = _literal(activation.parameter)
    times_number = "" if activation.parameter == 1 else f" * {number}"
    return _FUNCTIONS[activation.name].forward.format(z=z, number=number, times_number=times_number)


def backward(activation: Activation) -> str:
    """Takes `grad` back through the activation."""
    function = _FUNCTIONS[activation.name]
    from_input = function.backward_from_input if activation.needs_input else None
    return (from_input or function.backward).format(number=_literal(activation.parameter))


def _literal(number: float | None) -> str:
    """As the formatter spells it."""
    return str(number).replace("e+", "e")
