"""What an epilogue keeps for its derivative, and that no expression within the limits is too much for it."""

import re

import pytest

from convgen import Spec
from convgen.codegen import step
from convgen.codegen.specs import expressions
from convgen.codegen.specs.epilogue import SAVED
from convgen.codegen.specs.functions import FUNCTIONS
from tests.support import ROOT


def spec(epilogue, **keys):
    operands = {name: ["channel"] for name in ("a", "b") if re.search(rf"\b{name}\b", epilogue)}
    return Spec(dims=1, kernel_size=3, in_channels=4, out_channels=4, epilogue=epilogue, operands=operands, **keys)


@pytest.mark.parametrize(
    ("text", "saved", "reads"),
    [
        ("y * 2 - a", None, []),
        ("relu(y + a)", "relu(y + a)", [SAVED]),
        ("leaky_relu(y, -1)", "y", [SAVED]),
        ("silu(y + a) + b", "y", [SAVED, "operand0"]),
        ("relu(y) * a", "y", [SAVED, "operand0"]),
        ("silu(y * a + b)", "y", [SAVED, "operand0", "operand1"]),
        ("where(y > 0, a, b)", "y", [SAVED]),
    ],
)
def test_the_forward_pass_keeps_the_result_or_the_sum_or_nothing(text, saved, reads):
    derivative = spec(text).epilogue.derivative
    names = {"y": "y", "a": "operand0", "b": "operand1"}
    assert derivative.saved == (saved and expressions.read("", saved, names))
    assert sorted(derivative.reads) == sorted(reads)


def test_kernels_do_not_depend_on_what_operands_are_called():
    other = Spec(dims=1, kernel_size=3, in_channels=4, out_channels=4, epilogue="y*tl", operands={"tl": "channel"})
    assert set(step.kernels(other)) == set(step.kernels(spec("y * a")))


def balanced(depth, start=0):
    return f"y*{start}" if not depth else f"({balanced(depth - 1, start)})*({balanced(depth - 1, start + 2**depth)})"


@pytest.mark.parametrize(
    "text",
    ["(" * 60 + "y" + ")**3" * 60, "mish(" * 60 + "y*a" + ")" * 60, balanced(8)],
    ids=["cubes", "deep", "wide"],
)
def test_the_text_grows_only_with_the_expression(text):
    for kernel in step.kernels(spec(text, bias=True, activation="gelu")):
        assert len(kernel.render()) < 4000 + 150 * len(text)


def test_no_part_of_a_formula_is_named_like_a_variable_of_a_kernel():
    formulas = [one for row in FUNCTIONS.values() for one in (row.triton, row.from_result, *row.slopes) if one]
    parts = {
        name for one in formulas for names in re.findall(r"^([\w, ]+) = ", one, re.M) for name in names.split(", ")
    }
    with_epilogue = [
        path for path in (ROOT / "templates").rglob("*.jinja") if re.search(r"y\.store|gradient\.", path.read_text())
    ]
    sources = "".join(path.read_text() for path in (*with_epilogue, *(ROOT / "codegen" / "emit").glob("*.py")))
    assert len(parts) > 10 and [name for name in parts if re.search(rf"\b{name}(, \w+)* [-+*&|]?= ", sources)] == []
