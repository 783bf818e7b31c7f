"""A spec knows the types of a call's other tensors, so what is tuned and compiled from it is what the call needs."""

import pytest
import torch
from torch import nn

import convgen
from convgen import Spec, SpecError, sparse
from convgen.cli import main
from convgen.codegen.specs import specfile
from convgen.codegen.step import step_of, steps
from convgen.runtime import entry
from convgen.runtime.base import scopes
from convgen.runtime.package import BoundOp
from convgen.runtime.tuning import tuner
from convgen.tools import reference, verify
from tests.support import DEVICE, assert_close, tensor, write_spec

HALF = torch.bfloat16


def half(*shape, **keys):
    return tensor(*shape, **keys).to(HALF).requires_grad_()


def whole(*shape, dtype):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def scaled():
    operands = {"gain": tensor(2, 8, 1).requires_grad_(), "bias": tensor(8, 1).requires_grad_(), "skip": half(2, 8, 6)}
    keys = {"prologue": "x * gain", "epilogue": "y * bias + skip", "operands": operands}
    return convgen.conv(half(2, 8, 8), half(8, 8, 3), half(8), **keys)


def normed(backend="eager"):
    layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3))
    model = layers.to(DEVICE, HALF, memory_format=torch.channels_last)
    with scopes.for_a_gpu.raised():
        return torch.compile(model, backend=convgen.fusing(backend))(half(2, 8, 4, 4, channels_last=True))


def packed(groups=8):
    weight, ids = tensor(8, 8 // groups, 4).requires_grad_(), whole(2, 16, dtype=torch.int64)
    return convgen.conv(half(2, 8, 16), weight, tensor(8), groups=groups, padding="causal", sequence_ids=ids)


def quantised():
    x, weight = whole(2, 32, 9, dtype=torch.int8), whole(8, 32, 3, dtype=torch.int8)
    return convgen.conv(x, weight, whole(8, dtype=torch.int32), out_dtype=HALF)


def wide_residual():
    return convgen.conv(half(2, 8, 6), half(8, 8, 1), residual=tensor(2, 8, 6), out_dtype=torch.float32)


def on_sites():
    x = sparse.SparseTensor.from_dense(half(1, 8, 4, 4).detach())
    keys = {"epilogue": "y * gain", "operands": {"gain": tensor(8)}, "sites": "input"}
    return sparse.conv(x, half(8, 8, 3, 3), padding=1, **keys).features


CALLS = {
    "operands": (scaled, {"operands": {"gain": "float32", "bias": "float32"}}),
    "a fused norm": (normed, None),
    "a fused norm, through the operators": (lambda: normed("aot_eager"), None),
    "sequences": (packed, {"weight": "float32", "sequence_ids": "int64"}),
    "8 bits": (quantised, {"bias": "int32"}),
    "a residual": (wide_residual, {"residual": "float32"}),
    "sparse": (on_sites, {"operands": {"gain": "float32"}}),
}


def types(problem):
    return problem.pass_name, {view.buffer: view.dtype for view in problem.views}


@pytest.mark.parametrize("name", CALLS)
def test_a_traced_spec_has_the_problems_that_its_calls_met(name, monkeypatch, tmp_path):
    (run, dtypes), met, choose = CALLS[name], [], tuner.choose
    torch.compiler.reset()
    entry.forget()
    monkeypatch.setattr(tuner, "choose", lambda *given: met.append(given[1]) or choose(*given))
    with convgen.trace() as calls:
        if (result := run()).requires_grad:
            result.backward(torch.ones_like(result))
    specs = specfile.load(write_spec(tmp_path, calls.to_spec()))
    assert specs[-1].dtypes and dtypes in (None, specs[-1].table()["dtypes"])
    planned = [types(problem) for spec in specs for step in steps(spec) for _, problem in step.needed_problems()]
    assert met and not [one for one in map(types, met) if one not in planned]


@pytest.mark.parametrize("run", [scaled, packed, lambda: packed(groups=1), quantised, wide_residual, on_sites])
def test_such_a_spec_verifies(run, tmp_path):
    with convgen.trace() as calls, convgen.backend("torch"):
        run()
    assert main(["verify", str(write_spec(tmp_path, calls.to_spec()))]) == 0


@pytest.mark.parametrize("dtypes", [{}, {"weight": "float32"}])
def test_a_built_op_takes_a_wider_weight_whether_or_not_it_says_so(dtypes):
    keys = {"padding": "causal", "sequence_ids": whole(2, 9, dtype=torch.int32)}
    spec = Spec(dims=1, kernel_size=3, padding="causal", sequence_ids=True, dtype=HALF, dtypes=dtypes)
    x, weight = half(2, 4, 9), tensor(5, 4, 3)
    got = BoundOp(spec).on({"x": x, "weight": weight, "sequence_ids": keys["sequence_ids"]})
    assert_close(got, reference.evaluate("conv", x, weight, padding="causal"))


GAINED = {"dims": 1, "kernel_size": 3, "bias": True, "epilogue": "y * Gain", "operands": {"Gain": ["channel"]}}


def test_its_forms_give_one_spec():
    forms = ({"operands": {"Gain": torch.float32}}, {"operands.Gain": "FLOAT32"}, {"Operands": {"Gain": "float32"}})
    assert len({Spec(**GAINED, dtype=HALF, dtypes=form) for form in forms}) == 1
    assert Spec(**GAINED, dtype="float32", dtypes=forms[0]) == Spec(**GAINED, dtype="float32")


@pytest.mark.parametrize(
    ("dtypes", "message"),
    [
        ("float32", "is not a table"),
        ({"Gain": "float32"}, "Use operands.Gain"),
        ({"bias": "float32"}, "no such tensor can differ from x here"),
        ({"operands": {"Gain": "float64"}}, "operands.Gain has dtype float64, but x has bfloat16"),
        ({"operands": {"Gain": 32}}, "dtypes.operands.Gain = 32"),
    ],
)
def test_a_type_that_no_call_could_have_is_refused(dtypes, message):
    with pytest.raises(SpecError, match=message):
        Spec(**GAINED, dtype=HALF, dtypes=dtypes)


def test_without_a_dtype_the_types_must_suit_the_one_that_tools_assume():
    with pytest.raises(SpecError, match=r"operands\.Gain has dtype int32, but x has float32"):
        Spec(**GAINED, dtypes={"operands": {"Gain": "int32"}})


def test_verify_allows_a_narrow_operands_gradient_its_rounding():
    spec = Spec(**GAINED, in_channels=3, out_channels=3, dtypes={"operands": {"Gain": "bfloat16"}})
    rows = {row["pass"]: row for row in verify.check(step_of(spec, (2, 3, 9)), DEVICE)}
    assert all(row["ok"] for row in rows.values())
    assert rows["grad_weight"]["tolerance"] < rows["grad_operands.Gain"]["tolerance"]
