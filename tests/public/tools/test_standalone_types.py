"""Standalone ops whose tensors have several types."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import convgen
from convgen import Spec
from convgen.codegen import any_size
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.standalone.stages import stages
from convgen.codegen.step import Step
from convgen.tools import reference, samples, standalone
from tests.public.tools.standalone_ops import FUSED, built_op
from tests.support import DEVICE, tensor


def test_a_float32_operands_gradient_may_pass_the_range_of_float16(tmp_path, monkeypatch):
    keys = {"epilogue": "y * gain", "operands": {"gain": "channel"}, "moments": "instance", "dtype": "float16"}
    spec = Spec(name="op", dims=1, kernel_size=1, in_channels=1, out_channels=1, **keys)
    op, gain = built_op(spec, tmp_path, monkeypatch), torch.ones((), device=DEVICE, requires_grad=True)
    for batch in (1, 0):
        x = torch.full((batch, 1, 80), 1000, device=DEVICE, dtype=torch.float16)
        result = op(x, x.new_ones(1, 1, 1), gain=gain)[0]
        assert torch.autograd.grad(result, gain, torch.ones_like(result))[0] == 80_000 * batch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_tensors_that_it_is_built_for_in_float32_may_come_in_either_type(dtype, tmp_path, monkeypatch):
    keys = {"prologue": "x + skip", "epilogue": "y * gain", "operands": {"gain": "channel", "skip": "spatial"}}
    keys |= {"dtypes": {"residual": "float32", "operands": {"gain": "float32", "skip": "float32"}}, "residual": True}
    sizes = {"dims": 1, "kernel_size": 3, "in_channels": 2, "out_channels": 2}
    spec = Spec(name="op", dtype="float16", out_dtype="float32", **sizes, **keys)
    # Small whole numbers, so that every value and gradient is exact.
    shapes = {"x": (2, 2, 7), "weight": (2, 2, 3), "residual": (2, 2, 5), "gain": (2, 1), "skip": (7,)}
    wide = {name: tensor(*shape).round().double().requires_grad_() for name, shape in shapes.items()}
    given = {name: one.to(torch.float16 if name in ("x", "weight") else dtype) for name, one in wide.items()}
    got = built_op(spec, tmp_path, monkeypatch)(**given)
    expected = (torch.conv1d(wide["x"] + wide["skip"], wide["weight"]) + wide["residual"]) * wide["gain"]
    found = [(one, *torch.autograd.grad(one.sum(), list(wide.values()))) for one in (got.double(), expected)]
    assert all(map(torch.equal, *found))


WHOLE = ["batch", "channel", "spatial"]
# Gradients that are stored in different types, in a spec that names none or some.
MIXED = {
    "a gate and a scale": {"epilogue": "y * a * b", "operands": {"a": WHOLE, "b": []}},
    "one declared": {
        "epilogue": "y * a + 3 * b",
        "operands": {"a": WHOLE, "b": WHOLE},
        "dtypes": {"operands": {"b": "float32"}},
    },
    "declared narrow": {
        "epilogue": "y * a + b",
        "operands": {"a": "spatial", "b": "spatial"},
        "dtypes": {"operands": {"a": "float16"}},
    },
    "before the sum": {"prologue": "x * a * b", "operands": {"a": "spatial", "b": "channel"}},
}


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of the result, which nothing here reads
@pytest.mark.parametrize("name", MIXED)
def test_each_operand_gets_its_own_gradient_in_its_own_type(name, tmp_path, monkeypatch):
    spec = Spec(name="op", dims=1, kernel_size=1, in_channels=2, out_channels=2, **MIXED[name])
    op, made = built_op(spec, tmp_path, monkeypatch), samples.arguments(Step(spec, (3, 2, 5)), DEVICE)
    options = {key: value for key, value in MIXED[name].items() if key.endswith("logue")}
    # Each product of float16 is exact, but with the larger numbers only float32 holds the operands' gradients.
    for operands, size in ((torch.float16, 1), (torch.float32, 1), (torch.float32, 2**14)):
        wide = {key.removeprefix("operands."): one.sign().double() for key, one in made.items()}
        wide = {key: (one * size if key == "x" else one).requires_grad_() for key, one in wide.items()}
        given = {key: one.to(torch.float16 if key in ("x", "weight") else operands) for key, one in wide.items()}
        own = {key: wide[key] for key in "ab"}
        results = op(**given), reference.evaluate("conv", wide["x"], wide["weight"], operands=own, **options)
        sent = tensor(3, 2, 5).sign() * 8
        for got, expected in zip(
            *(torch.autograd.grad(y, list(own.values()), sent.to(y)) for y in results), strict=True
        ):
            assert torch.equal(got, expected), (operands, size)


@pytest.mark.parametrize("standing_alone", [True, False])
def test_an_added_operands_gradient_is_summed_in_its_own_type(standing_alone, tmp_path, monkeypatch):
    op = partial(convgen.conv, epilogue="y + skip")
    x, skip = tensor(8, 1, 3, dtype=torch.float16), tensor(3).requires_grad_()
    if standing_alone:
        keys = {"epilogue": "y + skip", "operands": {"skip": "spatial"}, "dtype": "float16"}
        spec = Spec(name="op", dims=1, kernel_size=1, in_channels=1, out_channels=1, **keys)
        op = built_op(spec, tmp_path, monkeypatch)
    with convgen.backend("triton"):
        result = op(x, x.new_ones(1, 1, 1), **({"skip": skip} if standing_alone else {"operands": {"skip": skip}}))
        assert torch.autograd.grad(result, skip, torch.full_like(result, 2**14))[0].tolist() == [2**17] * 3


@pytest.mark.parametrize("name", [name for name, keys in FUSED.items() if "out_dtype" not in keys])
def test_every_type_has_the_same_stages_with_their_tensors_in_one_order(name):
    spec = Spec(in_channels=4, out_channels=4, **{"dims": 2, "kernel_size": 3, "padding": 1} | FUSED[name])
    typed = (stages(Step(replace(spec, dtype=dtype), any_size.shape(spec))) for dtype in ("float16", "float32"))
    narrow, wide = ({name: [*one.inputs, *one.results] for name, one in found.items()} for found in typed)
    assert narrow == wide


def test_a_type_that_only_some_of_its_dtypes_take_is_refused_in_the_ops_name_once():
    keys = {"residual": True, "out_dtype": "float16", "dtypes": {"residual": "float32"}}
    spec = Spec(name="op", dims=1, kernel_size=1, in_channels=1, out_channels=1, **keys)
    with pytest.raises(convgen.SpecError, match="residual has dtype float32") as raised:
        standalone.sources([spec], [TARGETS["sm_90"]])
    assert str(raised.value).count(spec.subject) == 1
