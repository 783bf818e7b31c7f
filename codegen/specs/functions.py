"""The pointwise functions. A row is all that convgen knows of one: kernels, PyTorch and derivatives all read it.

A formula is in the arguments `a`, `b` and `c`. Its last line is its value, and earlier lines may name parts.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Function:
    triton: str
    # For each argument, `grad` taken back through the function. It may use `result`. None: no gradient flows.
    # PyTorch runs these formulas too, with `torch` for `tl`, so they use only functions that both have.
    slopes: tuple[str | None, ...]
    torch: str | None = None  # where the first formula does not serve PyTorch. `tensor(b, a)` makes one like a
    is_activation: bool = False  # the `activation` key takes it
    number: float | None = None  # the default of `b`, where that must be a number
    from_result: str | None = None  # a slope that does without the input, while that number is not negative
    tensors: str = "a"  # the arguments that cannot be plain numbers
    is_test: bool = False  # it gives true or false


def _power(exponent: str) -> str:
    """Sets `raised` to a ** exponent. A negative number has only whole powers."""
    return (
        f"exponent, base = {exponent}, tl.abs(a)\n"
        "raised = tl.exp2(exponent * tl.log2(tl.where(base == 0, 1.0, base)))\n"
        'raised = tl.where(base != 0, raised, tl.where(exponent > 0, 0.0, raised * float("inf")))\n'
        "raised = tl.where(exponent == 0, 1.0, tl.where(base == 1, 1.0, raised))\n"
        "alternating = tl.where(tl.floor(exponent / 2) * 2 == exponent, raised, -raised)\n"
        'raised = tl.where(a < 0, tl.where(tl.floor(exponent) == exponent, alternating, float("nan")), raised)\n'
    )


def _as_integer(name: str, low: int, high: int) -> Function:
    return Function(
        f"saturated = tl.where(a != a, 0.0, tl.minimum(tl.maximum(a, {low}.0), {high}.0)).to(tl.float32)\n"
        "# Beside 1.5 * 2**23, float32 has no room for a fraction, so the sum rounds to the nearest even.\n"
        "((saturated + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000).to(tl.float32)",
        (None,),
        f"a.nan_to_num().clamp({low}, {high}).round().to(torch.{name})",
    )


def _as_float8(name: str, fraction: int, bias: int, most: int) -> Function:
    """A kernel gives the number's byte. Not every GPU has the type, and Triton's interpreter rounds to it wrongly."""
    dropped, unit = 23 - fraction, 24 - bias - fraction  # 2 ** unit has the least float8 as its last place
    return Function(
        f"magnitude = tl.minimum(tl.abs(a), {most}.0).to(tl.float32)\n"
        "pattern = magnitude.to(tl.int32, bitcast=True)\n"
        f"pattern += {2 ** (dropped - 1) - 1} + ((pattern >> {dropped}) & 1)  # a tie goes to the even neighbour\n"
        f"pattern = (pattern >> {dropped}) - {(127 - bias) << fraction}\n"
        f"tiny = (magnitude + {2**unit}.0).to(tl.int32, bitcast=True) - {(127 + unit) << 23}\n"
        f"pattern = tl.where(magnitude < 1 / {2 ** (bias - 1)}, tiny, pattern)\n"
        "pattern += tl.where(a.to(tl.float32).to(tl.int32, bitcast=True) < 0, 128, 0)\n"
        "tl.where(a != a, 127, pattern).to(tl.float32)",
        (None,),
        f'a.float().clamp(-{most}, {most}).masked_fill(a != a, float("nan")).to(torch.{name})',
    )


# The 8-bit types of a result, with the type of its memory.
NARROW = {"int8": "int8", "uint8": "uint8", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_FLOORED = "floored = tl.where(a != a, a, tl.where(a >= b, a, b))\n"
_GROWTH = "growth = tl.exp(tl.where(a > 20, 20.0, a))\n"
_MISH = _GROWTH + "gate = growth * (growth + 2)\ngate = gate / (gate + 2)  # tanh(softplus(z))\n"

# Comparisons let NaN pass through, which tl.maximum would drop. Tests of different arguments are nested and not joined
# by `|`, which the interpreter cannot do between a scalar and a tile.
FUNCTIONS = {
    "+": Function("a + b", ("grad", "grad"), tensors=""),
    "-": Function("a - b", ("grad", "-grad"), tensors=""),
    "*": Function("a * b", ("grad * b", "grad * a"), tensors=""),
    "/": Function("a / b", ("grad / b", "-grad * (a / b / b)"), tensors=""),
    "**": Function(
        _power("b") + "raised",
        (
            _power("b - 1") + "tl.where(b == 0, 0.0, grad * b * raised)",
            "grad * result * tl.log(tl.where(b >= 0, tl.where(a == 0, 1.0, a), a))",
        ),
        "a**b",
        tensors="ab",
    ),
    "** 2": Function("a * a", ("grad * (2 * a)",)),  # exact, and far cheaper than the general power
    "** 3": Function("a * a * a", ("grad * (3 * a * a)",)),
    **{sign: Function(f"a {sign} b", (None, None), tensors="", is_test=True) for sign in _COMPARISONS},
    "where": Function("tl.where(a, b, c)", (None, "tl.where(a, grad, 0.0)", "tl.where(a, 0.0, grad)")),
    "minimum": Function(
        "tl.where(a != a, a, tl.where(a < b, a, b))",
        tuple(f"tl.where({loses}, 0.0, tl.where(a == b, grad / 2, grad))" for loses in ("a > b", "a < b")),
        "torch.minimum(a, tensor(b, a))",
    ),
    "maximum": Function(
        "tl.where(a != a, a, tl.where(a > b, a, b))",
        tuple(f"tl.where({loses}, 0.0, tl.where(a == b, grad / 2, grad))" for loses in ("a < b", "a > b")),
        "torch.maximum(a, tensor(b, a))",
    ),
    "clamp": Function(  # PyTorch's versions differ on who gets the gradient of a tie. Here `a` does
        _FLOORED + "tl.where(floored != floored, floored, tl.where(floored <= c, floored, c))",
        (
            "tl.where(a >= b, tl.where(a <= c, grad, 0.0), 0.0)",
            "tl.where(a < b, tl.where(b <= c, grad, 0.0), 0.0)",
            _FLOORED + "tl.where(floored > c, grad, 0.0)",
        ),
    ),
    "round": Function(
        "below = tl.floor(a)  # a tie goes to the even neighbour\n"
        "rounds_up = (a - below > 0.5) | ((a - below == 0.5) & (tl.floor(below / 2) * 2 != below))\n"
        "tl.where(rounds_up, below + 1, below)",
        (None,),
        "torch.round(a)",
    ),
    "as int8": _as_integer("int8", -128, 127),
    "as uint8": _as_integer("uint8", 0, 255),
    "as float8_e4m3fn": _as_float8("float8_e4m3fn", 3, 7, 448),
    "as float8_e5m2": _as_float8("float8_e5m2", 2, 15, 57344),
    "abs": Function("tl.abs(a)", ("tl.where(a > 0, grad, tl.where(a < 0, -grad, 0.0))",)),
    "exp": Function("tl.exp(a)", ("grad * result",)),
    "log": Function("tl.log(a)", ("grad / a",)),
    "sqrt": Function("tl.sqrt(a)", ("grad / (2 * result)",)),
    "rsqrt": Function("tl.rsqrt(a)", ("grad * (-0.5 * result * result * result)",)),
    "sin": Function("tl.sin(a)", ("grad * tl.cos(a)",)),
    "cos": Function("tl.cos(a)", ("-grad * tl.sin(a)",)),
    "erf": Function("tl.erf(a)", ("grad * 1.1283791670955126 * tl.exp(-a * a)",)),
    "softplus": Function(
        _GROWTH + "rounded = (1 + growth) - 1  # the quotient by this undoes the rounding of the sum\n"
        "tl.where(a > 20, a, tl.where(rounded == 0, growth, tl.log(1 + growth) * (growth / rounded)))",
        ("tl.where(a > 20, grad, grad * tl.sigmoid(a))",),
        "F.softplus(a)",
    ),
    "mish": Function(
        _MISH + "a * gate", (_MISH + "grad * (gate + a * (1 - gate * gate) * tl.sigmoid(a))",), "F.mish(a)"
    ),
    "hardsigmoid": Function(
        "tl.where(a < -3, 0.0, tl.where(a > 3, 1.0, (a + 3) / 6))",
        ("tl.where((a > -3) & (a < 3), grad / 6, 0.0)",),
        "F.hardsigmoid(a)",
    ),
    "relu": Function("tl.where(a < 0, 0.0, a)", ("tl.where(result <= 0, 0.0, grad)",), "F.relu(a)", is_activation=True),
    "relu6": Function(
        "tl.where(a < 0, 0.0, tl.where(a > 6, 6.0, a))",
        ("tl.where((result <= 0) | (result >= 6), 0.0, grad)",),
        "F.relu6(a)",
        is_activation=True,
    ),
    "leaky_relu": Function(
        "tl.where(a < 0, a * b, a)",
        ("tl.where(a > 0, grad, grad * b)", None),
        "F.leaky_relu(a, b)",
        is_activation=True,
        number=0.01,
        from_result="tl.where(result > 0, grad, grad * b)",
    ),
    "elu": Function(
        "# Near zero, exp(z) - 1 cancels its digits away, and the series keeps them.\n"
        "series = a * (1 + a * (1 / 2 + a * (1 / 6 + a * (1 / 24 + a * (1 / 120 + a / 720)))))\n"
        "negative = tl.where(a > -1 / 128, series, tl.exp(a) - 1)\n"
        "tl.where(a < 0, negative * b, a)",
        ("tl.where(a > 0, grad, grad * tl.exp(tl.where(a > 0, 0.0, a)) * b)", None),
        "F.elu(a, b)",
        is_activation=True,
        number=1.0,
        from_result="tl.where(result > 0, grad, grad * (result + b))",
    ),
    "gelu": Function(
        "a * (0.5 + 0.5 * tl.erf(a * 0.7071067811865476))",
        (
            "density = 0.3989422804014327 * tl.exp(-0.5 * a * a)\n"
            "grad * (0.5 + 0.5 * tl.erf(a * 0.7071067811865476) + a * density)",
        ),
        "F.gelu(a)",
        is_activation=True,
    ),
    "gelu_tanh": Function(
        "a * tl.sigmoid(a * (1.5957691216057308 + 0.07135481627260025 * a * a))",
        (
            "gate = tl.sigmoid(a * (1.5957691216057308 + 0.07135481627260025 * a * a))\n"
            "grad * (gate + a * gate * (1 - gate) * (1.5957691216057308 + 0.21406444881780073 * a * a))",
        ),
        "F.gelu(a, approximate='tanh')",
        is_activation=True,
    ),
    "silu": Function(
        "a * tl.sigmoid(a)",
        ("gate = tl.sigmoid(a)\ngrad * (gate * (1 + a * (1 - gate)))",),
        "F.silu(a)",
        is_activation=True,
    ),
    "hardswish": Function(
        "a * (tl.minimum(tl.maximum(a + 3, 0.0), 6.0) * (1 / 6))",
        ("tl.where(a <= -3, 0.0, tl.where(a >= 3, grad, grad * (a * (1 / 3) + 0.5)))",),
        "F.hardswish(a)",
        is_activation=True,
    ),
    "sigmoid": Function("tl.sigmoid(a)", ("grad * (result * (1 - result))",), is_activation=True),
    "tanh": Function(
        "# Near zero, the sigmoid form cancels its digits away, and the series keeps them.\n"
        "square = a * a\n"
        "series = a * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))\n"
        "tl.where(square < 1 / 4096, series, 2 * tl.sigmoid(2 * a) - 1)",
        ("grad * (1 - result * result)",),
        "torch.tanh(a)",
        is_activation=True,
    ),
}
