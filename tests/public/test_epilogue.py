"""An epilogue is any expression over named operands, with PyTorch's values and gradients on every backend."""

import math
import random
import runpy

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.cli import main
from convgen.codegen.specs import specfile
from convgen.codegen.specs.expressions import NAMED
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.runtime import entry
from convgen.tools import reference, reference_sparse
from tests.support import DEVICE, assert_close, tensor, write_spec

pytestmark = pytest.mark.usefixtures("backend")

SPECIAL = [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.0, 2.5, -2.5, 3.0, -3.0, 6.0, 1e-4, -1e-4, 0.3, -7.3, 19.0, 25.0, -25.0]
IN_PYTORCH = {"gelu_tanh": lambda a: F.gelu(a, approximate="tanh"), "where": lambda a, b, c: torch.where(a != 0, b, c)}
# At a tie, PyTorch's versions give the gradient to different arguments.
IN_PYTORCH["clamp"] = lambda a, b, c: torch.where(a.maximum(b) > c, c, torch.where(a < b, b, a))
SIGNS = {"+": "add", "-": "sub", "*": "mul", "/": "div", "**": "pow", "<": "lt", "<=": "le", "==": "eq", "!=": "ne"}


def outcome(function, tensors):
    leaves = [one.detach().requires_grad_() for one in tensors]
    result = function(*leaves)
    grad = torch.linspace(1, 2, result.numel(), device=DEVICE).view(result.shape).to(result.dtype)
    tied = result + sum(0 * leaf.nan_to_num().sum() for leaf in leaves)  # a comparison alone records nothing
    return [result.detach(), *torch.autograd.grad(tied, leaves, grad)]


def cell_by_cell(expression):
    """As a function of y, b and c, through a convolution that changes nothing."""

    def run(y, *others):
        operands = dict(zip("bc", others, strict=False))
        return convgen.conv(y, y.new_ones(1, 1, 1), epilogue=expression, operands=operands)

    return run


def grid(count, dtype, values=SPECIAL):
    """Every combination of those values, for `count` arguments."""
    axis = torch.tensor(values[: None if count < 3 else 7], dtype=dtype, device=DEVICE)
    return [one.reshape(1, 1, -1) for one in torch.meshgrid(*[axis] * count, indexing="ij")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", [*NAMED, *SIGNS])
def test_each_function_has_pytorchs_values_and_gradients_at_its_kinks_and_poles(name, dtype):
    count = len(FUNCTIONS[name].slopes) - (FUNCTIONS[name].number is not None)
    expression = f"y {name} b" if name in SIGNS else f"{name}({', '.join('ybc'[:count])})"
    theirs = IN_PYTORCH.get(name) or getattr(torch, SIGNS.get(name, name), None) or getattr(F, name)
    given = grid(count, dtype)
    expected = outcome(lambda *wide: theirs(*wide).double(), [one.double() for one in given])
    # PyTorch's hardsigmoid has its slope in float32, whatever the type.
    rtol, atol = (1e-11, 1e-14) if dtype == torch.float64 and name != "hardsigmoid" else (2e-5, 2e-6)
    for got, want in zip(outcome(cell_by_cell(expression), given), expected, strict=True):
        torch.testing.assert_close(got, want.to(dtype), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in NAMED if name != "where"])
def test_no_function_hides_a_nan(name):
    count = len(FUNCTIONS[name].slopes) - (FUNCTIONS[name].number is not None)
    given = grid(count, torch.float32, [math.nan, 1.0, 2.0])
    got = cell_by_cell(f"{name}({', '.join('ybc'[:count])})")(*given)
    assert torch.equal(got.isnan(), sum(given).isnan())


@pytest.mark.parametrize(
    ("expression", "theirs"),
    [
        ("-y ** 2 + 2 ** -1 - y ** 3", lambda y: -(y**2) + 0.5 - y**3),
        ("0.1 ** y * sqrt(2) / 3", lambda y: 0.1**y * 2**0.5 / 3),
        ("(y > 0) + (y > 1) - (1 < 2)", lambda y: (y > 0).double() + (y > 1).double() - 1),
        ("where(y > 0, 0.1, -0.7) * y", lambda y: torch.where(y > 0, y * 0.1, y * -0.7)),
        ("clamp(y, -0.1, 1.7) - minimum(0.7, y)", lambda y: y.clamp(-0.1, 1.7) - y.clamp(max=0.7)),
        ("1 - leaky_relu(y, -2) * elu(y, -0.5)", lambda y: 1 - F.leaky_relu(y, -2) * F.elu(y, -0.5)),
        ("\n  +y * 1 \t / 1 ", lambda y: y),
    ],
)
def test_numbers_and_comparisons_keep_the_precision_of_float64(expression, theirs):
    given = grid(1, torch.float64)
    for got, want in zip(outcome(cell_by_cell(expression), given), outcome(theirs, given), strict=True):
        torch.testing.assert_close(got, want, rtol=1e-11, atol=1e-14)


def compare(op, x, weight, operands, tensors={}, **options):  # noqa: B006
    """The result and every gradient, against the reference."""
    given = {"x": x, "weight": weight, **tensors}

    def call(function, cast):
        def run(*leaves):
            named = dict(zip(given, leaves, strict=False))
            return function(**named, operands=dict(zip(operands, leaves[len(given) :], strict=True)), **options)

        return outcome(run, [cast(one) for one in (*given.values(), *operands.values())])

    found = call(getattr(convgen, op), lambda one: one)
    expected = call(lambda **keys: reference.evaluate(op, **keys), torch.Tensor.double)
    assert [one.dtype for one in found] == [x.dtype, *(one.dtype for one in (*given.values(), *operands.values()))]
    for name, got, want in zip(("result", *given, *operands), found, expected, strict=True):
        assert_close(got.to(x.dtype), want, f"{name} of {options}, {[one.shape for one in operands.values()]}")


def random_expression(rng, names):
    """Smooth and bounded, so that rounding stays small. It uses y and each name."""
    parts = [*names, "y", *rng.choices(["y", *names, "0.75", "-2"], k=rng.randint(0, 3))]
    while len(parts) > 1:
        rng.shuffle(parts)
        form = rng.choice(["({} + {})", "({} - {})", "({} * {})", "({} / (2 + sin({})))", "(sigmoid({}) * {})"])
        joined = form.format(parts.pop(), parts.pop())
        parts.append(rng.choice(["{}", "{}", "tanh({})", "silu({})", "softplus({})", "cos({})"]).format(joined))
    return parts[0]


def check_random(seed):
    rng = random.Random(seed)
    dims, op, last = rng.randint(1, 3), rng.choice(["conv", "conv", "conv_transpose"]), rng.random() < 0.5
    groups, size = rng.choice([1, 1, 8]), rng.choice([1, 2, 3])
    x = tensor(rng.randint(1, 3), 8, *rng.choices([3, 4, 7], k=dims), dtype=torch.float64, channels_last=last)
    weight = tensor(8, 8 // groups, *[size] * dims, dtype=torch.float64, scale=(8 // groups * size**dims) ** -0.5)
    options = {"groups": groups, "stride": rng.choice([1, 2]), "activation": rng.choice([None, None, "gelu", "tanh"])}
    result = reference.evaluate(op, x, weight, **options).shape
    operands = {}
    for name in "abc"[: rng.randint(0, 3)]:
        shape = [cells if rng.random() < (0.8 if axis == 1 else 0.4) else 1 for axis, cells in enumerate(result)]
        shape = shape[rng.choice([0, 0, 0, 1, len(shape) - 1, len(shape)]) :]
        operands[name] = tensor(*shape, 2, dtype=torch.float64)[..., 1]  # with gaps, and off its alignment
    addends = {"bias": tensor(8, dtype=torch.float64), "residual": tensor(*result, dtype=torch.float64)}
    tensors = {name: one for name, one in addends.items() if rng.random() < 0.4}
    compare(op, x, weight, operands, tensors, epilogue=random_expression(rng, list(operands)), **options)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(n, marks=pytest.mark.long) for n in range(16, 400))])
def test_random_expressions_and_operand_shapes(seed):
    check_random(seed)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float32_operands_beside_16_bit_tensors(dtype):
    operands = {"gain": tensor(5, 1), "shift": tensor(5, 1, dtype=dtype), "skip": tensor(2, 5, 30), "slope": tensor()}
    given = tensor(2, 4, 32, dtype=dtype), tensor(5, 4, 3, dtype=dtype, scale=0.3), operands
    compare("conv", *given, {"bias": tensor(5, dtype=dtype)}, epilogue="silu(y * gain + shift) + skip * slope")


@pytest.mark.parametrize(
    ("expression", "dtype", "value", "slope"),
    [
        ("log(1 + exp(y + b))", torch.float16, 12, 1),
        ("1 / (1 + exp(-y - b))", torch.float16, -12, math.exp(-12)),
        ("sin(y + (b + 1000.5))", torch.bfloat16, 1, math.cos(1001.5)),
    ],
)
def test_a_value_inside_it_need_not_fit_16_bits(expression, dtype, value, slope):
    given = torch.full((1, 1, 2), value, dtype=dtype, device=DEVICE), torch.zeros((), device=DEVICE)
    assert outcome(cell_by_cell(expression), given)[1][0, 0, 0].item() == pytest.approx(slope, rel=0.01)


@pytest.mark.parametrize("expression", ["y + skip / 2 + shift", "y - skip - shift", "silu(y * shift) * skip"])
@pytest.mark.parametrize("trained", ["x", "weight", "bias", "skip", "shift"])
def test_one_tensor_alone_may_need_a_gradient(expression, trained):
    shapes = {"x": (2, 2, 6), "weight": (3, 2, 3), "bias": (3,), "skip": (2, 3, 4), "shift": (3, 1)}
    given = {name: tensor(*shape).requires_grad_(name == trained) for name, shape in shapes.items()}
    keys = {"epilogue": expression, "operands": {name: given[name] for name in ("skip", "shift")}}
    factors = [given[name] for name in ("x", "weight", "bias")]
    results = convgen.conv(*factors, **keys), reference.evaluate("conv", *factors, **keys)
    assert_close(*(torch.autograd.grad(result.square().sum(), given[trained])[0] for result in results))


@pytest.mark.parametrize("pack", [lambda t: t.mT.contiguous().mT, lambda t: torch.stack([t, t], -1)[..., 1]])
def test_a_hook_may_give_saved_tensors_other_strides(pack):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: pack(t.detach()) if t.ndim > 1 else t, lambda t: t):
        compare("conv", tensor(2, 4, 3, 5), tensor(4, 4, 1, 1), {}, activation="silu")


@pytest.mark.parametrize("trained", [False, True])
def test_constant_operands_make_it_keep_nothing_but_its_result(backend, trained):
    x, weight, gain, kept = tensor(2, 2, 6).requires_grad_(), tensor(3, 2, 3), tensor(3, 1), set()
    keys = {"epilogue": "y * gain", "operands": {"gain": gain.requires_grad_(trained)}, "activation": "relu"}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (t.shape == (2, 3, 4) and kept.add(t.data_ptr())) or t, lambda t: t
    ):
        result = convgen.conv(x, weight, **keys)
    assert backend == "torch" or (kept == {result.data_ptr()}) != trained
    expected = reference.evaluate("conv", x, weight, **keys)
    assert_close(*(torch.autograd.grad(one.square().sum(), x)[0] for one in (result, expected)))


def test_one_with_a_comparison_is_checked_only_once(monkeypatch):
    given = tensor(1, 1, 4), tensor(1, 1, 2)
    first = convgen.conv(*given, epilogue="where(y < 0, y / 8, y)")
    monkeypatch.setattr(entry, "make_call", None)
    assert torch.equal(convgen.conv(*given, epilogue="where(y < 0, y / 8, y)"), first)


@pytest.mark.parametrize("name", ["tl", "acc", "grad", "saved", "bias", "weight", "operand0", "SUM", "größe", "n"])
def test_an_operands_name_is_only_a_name(name):
    operands = {"other": tensor(3, 1), name: tensor(2, 3, 4)}
    compare("conv", tensor(2, 2, 6), tensor(3, 2, 3), operands, {"bias": tensor(3)}, epilogue=f"y * {name} + other")


def test_a_quotient_past_the_tensors_end_does_not_spoil_a_sum():
    operands = {"gain": tensor(3, 1).abs() + 1, "size": tensor(1, 3, 5).abs() + 1}
    compare("conv", tensor(1, 2, 7), tensor(3, 2, 3), operands, {"bias": tensor(3)}, epilogue="y * gain / size")


def test_operands_broadcast_against_the_result_as_the_caller_has_it():
    x, weight, gain, wave = tensor(2, 6, 7, 4), tensor(5, 4, 1, 1), tensor(5), tensor(7, 1)
    got = convgen.conv(x, weight, channel_axis=-1, epilogue="y * gain + wave", operands={"gain": gain, "wave": wave})
    assert_close(got, F.conv2d(x.double().movedim(-1, 1), weight.double()).movedim(1, -1) * gain + wave)


def fused(x, weight, gain, skip):
    return convgen.conv(x, weight, epilogue="sin(y * gain) * skip + gain", operands={"gain": gain, "skip": skip})


def apart(x, weight, gain, skip):
    return (F.conv1d(x, weight) * gain).sin() * skip + gain


def small():
    return [tensor(*shape, dtype=torch.float64) for shape in ((2, 2, 4), (2, 2, 2), (2, 1), (2, 1, 3))]


def test_second_and_forward_derivatives():
    def derivatives(function):
        torch.manual_seed(0)
        given, tangents = small(), small()
        loss = torch.func.grad(lambda *leaves: function(*leaves).square().sum(), (0, 1, 2, 3))
        leaves = [one.clone().requires_grad_() for one in given]
        first = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), leaves)
        return [*torch.func.jvp(loss, tuple(given), tuple(tangents))[1], *second]

    for got, want in zip(derivatives(fused), derivatives(apart), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("mapped", range(4))
def test_vmap_over_each_tensor(mapped):
    given, dims = small(), tuple(0 if index == mapped else None for index in range(4))
    given[mapped] = torch.stack([given[mapped] * factor for factor in (1, -2, 0.5)])
    assert_close(torch.vmap(fused, dims)(*given), torch.vmap(apart, dims)(*given))


def test_a_compiled_graph_holds_it_whole():
    torch.compiler.reset()
    compiled, given = torch.compile(fused, fullgraph=True, backend="aot_eager"), small()
    for got, want in zip(outcome(compiled, given), outcome(apart, given), strict=True):
        assert_close(got, want)


def test_an_add_after_it_is_not_fused_in_front_of_it():
    torch.compiler.reset()
    given, after = small(), tensor(2, 2, 3, dtype=torch.float64)
    compiled = torch.compile(lambda: (fused(*given) + after).relu(), backend=convgen.fusing("eager"))
    assert_close(compiled(), (apart(*given) + after).relu())


def test_an_exported_program_keeps_it(tmp_path):
    class Block(torch.nn.Module):
        def forward(self, *given):
            return fused(*given)

    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default: torch.export refuses the suite's setting
    given = small()
    torch.export.save(torch.export.export(Block(), tuple(given)), tmp_path / "block.pt2")
    assert_close(torch.export.load(tmp_path / "block.pt2").module()(*given), apart(*given))


def test_autocast_leaves_operands_as_they_are():
    x, weight = torch.ones(1, 1, 2, device=DEVICE), torch.ones(1, 1, 1, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = convgen.conv(x, weight, epilogue="(a - y) * 1024", operands={"a": x + 2**-10})
    assert got.dtype == torch.bfloat16 and (got == 1).all()


def test_a_sparse_convolution_takes_operands_against_its_rows():
    coords = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 5], [0, 6]], device=DEVICE)
    given = [tensor(*shape) for shape in ((5, 4), (6, 4, 3), (6,), (5, 1), (5, 6))]
    keys = {"padding": 1, "epilogue": "tanh(y * gain) * rows + skip"}

    def ours(features, weight, gain, rows, skip):
        x = convgen.sparse.SparseTensor(features, coords, (8,))
        operands = {"gain": gain, "rows": rows, "skip": x.replace_features(skip)}
        return convgen.sparse.conv(x, weight, sites="input", operands=operands, **keys).features

    def theirs(features, weight, gain, rows, skip):
        operands = {"gain": gain, "rows": rows, "skip": skip}
        return reference_sparse.evaluate(
            "conv", coords, features, (1, 4, 8), coords, weight=weight, operands=operands, **keys
        )[1]

    for got, want in zip(outcome(ours, given), outcome(theirs, [one.double() for one in given]), strict=True):
        assert_close(got, want)


SPEC = """
[ops.block]
op = "conv"
dims = 1
kernel_size = 2
in_channels = 2
out_channels = 2
epilogue = "sin(y * größe) * skip + größe"
operands = { "größe" = ["channel"], skip = ["spatial", "batch"] }
"""


def test_a_spec_file_declares_operands_and_its_function_takes_them_as_keywords(tmp_path, backend):
    path = write_spec(tmp_path, SPEC)
    assert main(["build", str(path), "-o", str(tmp_path / "ops")]) == 0
    block, (x, weight, gain, skip) = runpy.run_path(tmp_path / "ops" / "__init__.py")["block"], small()
    with convgen.trace() as calls:
        assert_close(block(x, weight, größe=gain, skip=skip), apart(x, weight, gain, skip))
    assert calls[0].origin == ("package" if backend == "triton" else None)
    with pytest.raises(convgen.SpecError, match=r"operands.größe has shape \(2, 1, 3\), which does not broadcast"):
        block(x, weight, größe=skip, skip=skip)
    (traced,) = specfile.load(write_spec(tmp_path, calls.to_spec()))
    assert traced.table().items() >= specfile.load(write_spec(tmp_path, SPEC))[0].table().items()


@pytest.mark.parametrize("name", ["weight", "__debug__"])
def test_a_built_function_refuses_an_operand_that_cannot_be_its_keyword(tmp_path, capsys, name):
    assert main(["build", str(write_spec(tmp_path, SPEC.replace("skip", name))), "-o", str(tmp_path / "ops")]) == 2
    assert f"an operand named {name}" in capsys.readouterr().err and not (tmp_path / "ops").exists()


@pytest.mark.parametrize(("expression", "status"), [("y > 0", 0), ("round(y * 3) + y", 0), ("log(y)", 2)])
def test_verify_looks_past_jumps_and_says_when_it_cannot_check(tmp_path, expression, status):
    text = f'{SPEC.partition("epilogue")[0]}epilogue = "{expression}"\ndtype = "float16"'
    assert main(["verify", str(write_spec(tmp_path, text))]) == status


@pytest.mark.parametrize(
    ("epilogue", "operands", "message"),
    [
        ("y * gian", {"gain": (3, 1)}, r"column 5 .*'gian' is not a tensor of this call. Did you mean \"gain\""),
        ("x + y", {}, r"column 1 .*'x' is not a tensor"),
        ("y * 2", {"gain": (3, 1)}, "'gain', which no expression names"),
        (None, {"gain": (3, 1)}, "'gain', which no expression names"),
        ("gain", {"gain": (3, 1)}, "does not use y"),
        ("y * gain", {"gain": (3,)}, r"operands.gain has shape \(3,\), which does not broadcast .* \(1, 3, 4\)"),
        ("y * gain", {"gain": (2, 1, 3, 4)}, "does not broadcast"),
        ("y * exp", {"exp": ()}, "one named 'exp'"),
        ("y", {1: ()}, "one named 1"),
        ("y +", {}, "at column 4 .its end"),
        ("y % 2", {}, "that is not allowed"),
        ("0 < y < 1", {}, "that is not allowed"),
        ("y.exp()", {}, "that is not allowed"),
        ("__import__('os')", {}, "is not a known function"),
        ("sine(y)", {}, 'Did you mean "sin"'),
        ("clamp(y, 0)", {}, "clamp cannot take 2 arguments. Give it 3"),
        ("leaky_relu(y, y)", {}, "column 15 .*takes a number here"),
        ("y * 1e39", {}, "too large"),
        ("y # + 1", {}, "cannot hold a comment"),
        ("y\0", {}, "epilogue = "),
        ("y" + " + y" * 1100, {}, "Use at most 4096"),
        ("y" + " + y" * 64, {}, "more than 64 levels"),
        ("-" * 4000 + "y", {}, "64 levels"),
        ("(" * 2000 + "y" + ")" * 2000, {}, "epilogue = "),
        ("y", {f"a{n}": () for n in range(17)}, "Use at most 16"),
        (len, {}, "is not text"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_points_at_the_place(epilogue, operands, message):
    tensors = {name: tensor(*shape) for name, shape in operands.items()}
    with pytest.raises(convgen.SpecError, match=message):
        convgen.conv(tensor(1, 2, 6), tensor(3, 2, 3), epilogue=epilogue, operands=tensors)


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (lambda: {"gain": 2.0}, "operands.gain is a float"),
        (lambda: {"gain": tensor(dtype=torch.float64)}, "operands.gain has dtype torch.float64"),
        (lambda: {"gain": tensor().long()}, "operands.gain has dtype torch.int64"),
        (lambda: [tensor()], "operands is a list"),
    ],
)
def test_an_operand_must_be_a_tensor_that_the_sums_can_hold(operands, message):
    with pytest.raises(convgen.SpecError, match=message):
        convgen.conv(tensor(1, 2, 6), tensor(3, 2, 3), epilogue="y * gain", operands=operands())
