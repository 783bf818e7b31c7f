"""`prologue`, `upsample`, `moments` and `out_dtype`, with PyTorch's values and gradients on every backend."""

import math
import pickle
import random
import runpy

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.cli import main
from convgen.codegen.specs import specfile
from convgen.tools import reference
from tests.public.test_epilogue import random_expression
from tests.support import DEVICE, assert_close, tensor, write_spec

pytestmark = pytest.mark.usefixtures("backend")


def outcome(function, tensors, trained=None):
    """Every result, and the gradients of a sum of them all."""
    leaves = [one.detach().requires_grad_(trained is None or index in trained) for index, one in enumerate(tensors)]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    grads = [torch.linspace(1, 2, one.numel(), device=DEVICE).half().view(one.shape).to(one.dtype) for one in results]
    return [*results, *torch.autograd.grad(results, [one for one in leaves if one.requires_grad], grads)]


def compare(op, tensors, operands, trained=None, **options):
    def through(function, cast):
        def run(*leaves):
            named = dict(zip(tensors, leaves, strict=False))
            return function(**named, operands=dict(zip(operands, leaves[len(tensors) :], strict=True)), **options)

        return outcome(run, [cast(one) for one in (*tensors.values(), *operands.values())], trained)

    found = through(getattr(convgen, op), lambda one: one)
    dtype = min(options.pop("out_dtype", tensors["x"].dtype), tensors["x"].dtype, key=lambda one: one.itemsize)
    expected = through(lambda **keys: reference.evaluate(op, **keys), torch.Tensor.double)
    shapes = {name: tuple(one.shape) for name, one in (tensors | operands).items()}
    for index, (got, want) in enumerate(zip(found, expected, strict=True)):
        assert_close(got.to(dtype), want, f"output {index} of {op}, {options}, {shapes}, training {trained}")
    return found


def broadcast(rng, whole):
    shape = [
        cells if rng.random() < (0.8 if axis == 1 else 0.5 if axis == 0 else 0.2) else 1
        for axis, cells in enumerate(whole)
    ]
    return tensor(*shape[rng.choice([0, 0, 0, 0, 1, len(shape)]) :], 2, dtype=torch.float64)[..., 1]


def check_random(seed):
    rng = random.Random(seed)
    dims, op, last = rng.randint(1, 3), rng.choice(["conv", "conv", "conv", "conv_transpose"]), rng.random() < 0.5
    groups, size = rng.choice([1, 1, 1, 2, 8]), rng.choice([1, 2, 3])
    x = tensor(rng.randint(1, 3), 8, *rng.choices([3, 4, 5], k=dims), dtype=torch.float64, channels_last=last)
    tensors = {"x": x, "weight": tensor(8, 8 // groups, *[size] * dims, dtype=torch.float64, scale=0.3)}
    options = {"groups": groups, "stride": rng.choice([1, 1, 2]), "flip": rng.random() < 0.3}
    if op == "conv":
        options |= {"padding": rng.choice([0, 1, "same", [(2, 0)] * dims])}
        options["padding_mode"] = rng.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
        if rng.random() < 0.5:
            options["upsample"] = rng.choices([1, 2, 2, 3], k=dims)
        elif isinstance(options["padding"], list) and options["padding_mode"] == "zeros":
            tensors["prefix"] = tensor(*x.shape[:2], 2, *x.shape[3:], dtype=torch.float64)
    result = reference.evaluate(op, **tensors, **options).shape
    operands = {name: broadcast(rng, x.shape) for name in "ab"[: rng.randint(0, 2)]}
    if operands or rng.random() < 0.5:
        # Never constant, as x - x is: a variance of zero leaves nothing to measure an error against.
        options["prologue"] = "sin(x) + " + random_expression(rng, list(operands)).replace("y", "x")
    if rng.random() < 0.6:
        late = {name: broadcast(rng, result) for name in "cd"[: rng.randint(0, 2)]}
        shared = [name for name, one in operands.items() if math.prod(one.shape[-dims:]) == 1 and rng.random() < 0.5]
        options["epilogue"], operands = random_expression(rng, [*late, *shared]), operands | late
    if rng.random() < 0.4:
        tensors["bias"] = tensor(8, dtype=torch.float64)
    count = len(tensors | operands)
    trained = None if rng.random() < 0.6 else rng.sample(range(count), rng.randint(1, count))
    compare(op, tensors, operands, trained, moments=rng.choice([None, "batch", "instance"]), **options)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(n, marks=pytest.mark.long) for n in range(24, 300))])
def test_random_expressions_windows_and_operand_shapes(seed):
    check_random(seed)


def test_padding_comes_after_the_prologue_and_a_prefix_is_past_it():
    ones = torch.ones(1, 1, 3, device=DEVICE)
    got = convgen.conv(ones, ones, padding=[(2, 1)], prefix=ones[..., :1] * 7, prologue="x + 9")
    assert got.flatten().tolist() == [17, 27, 30, 20]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_norm_and_an_upsampling_in_16_bits_with_float32_operands(dtype):
    tensors = {
        "x": tensor(2, 16, 5, 6, dtype=dtype, channels_last=True),
        "weight": tensor(8, 16, 3, 3, dtype=dtype, scale=0.1),
    }
    operands = {"scale": tensor(2, 16, 1, 1), "shift": tensor(16, 1, 1)}
    found = compare(
        "conv", tensors, operands, padding=1, upsample=2, prologue="silu(x * scale + shift)", moments="instance"
    )
    assert [one.dtype for one in found] == [
        dtype,
        torch.float32,
        torch.float32,
        dtype,
        dtype,
        torch.float32,
        torch.float32,
    ]


@pytest.mark.parametrize(("kind", "shape"), [("batch", (3,)), ("instance", (2, 3))])
@pytest.mark.parametrize("groups", [1, 3])
def test_moments_are_accurate_far_from_zero(kind, shape, groups):
    bias = torch.tensor([1e4, -3e4, 0], device=DEVICE)
    y, mean, variance = convgen.conv(tensor(2, 3, 700), tensor(3, 3 // groups, 1), bias, groups=groups, moments=kind)
    assert mean.shape == variance.shape == shape
    for got, want in zip((mean, variance), reference.moments_of(y.double(), kind), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-3, atol=1e-6)


def test_moments_of_an_infinite_cell_and_of_no_cell():
    x, weight = tensor(2, 1, 9), torch.ones(1, 1, 1, device=DEVICE)
    x[1, 0, 4] = math.inf
    _, mean, variance = convgen.conv(x, weight, moments="instance")
    assert mean[0].isfinite() and variance[0].isfinite() and mean[1] == math.inf and variance[1].isnan()
    (grad,) = torch.autograd.grad(
        convgen.conv(x.requires_grad_(), weight, moments="batch")[1], x, torch.ones_like(mean[0])
    )
    assert_close(grad, torch.full_like(x, 1 / 18))
    assert [one.tolist() for one in convgen.conv(x[:0], weight, moments="batch")] == [[], [0], [0]]


@pytest.mark.parametrize("used", range(3))
def test_a_gradient_may_arrive_at_one_result_alone(used):
    given = tensor(2, 2, 6), tensor(3, 2, 3)
    keys = {"moments": "batch", "activation": "silu"}
    found = outcome(lambda *leaves: convgen.conv(*leaves, **keys)[used], given)
    expected = outcome(
        lambda *leaves: reference.evaluate("conv", *leaves, **keys)[used], [one.double() for one in given]
    )
    for got, want in zip(found, expected, strict=True):
        assert_close(got, want)


def test_the_channels_may_come_last():
    x, weight, gain = tensor(2, 5, 6, 4), tensor(3, 4, 1, 1), tensor(4)
    y, mean, _ = convgen.conv(x, weight, channel_axis=-1, prologue="x * g", operands={"g": gain}, moments="instance")
    assert_close(y, F.conv2d((x * gain).double().movedim(-1, 1), weight.double()).movedim(1, -1))
    assert_close(mean, y.double().mean((1, 2)))


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize(("dtype", "out"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_result_of_another_type_is_rounded_once(op, dtype, out, activation):
    tensors = {
        "x": tensor(2, 4, 9, dtype=dtype),
        "weight": tensor(4, 4, 1, dtype=dtype),
        "bias": tensor(4, dtype=dtype),
    }
    tensors["residual"] = tensor(2, 4, 9, dtype=out)
    y, *grads = compare(op, tensors, {}, out_dtype=out, activation=activation)
    assert [one.dtype for one in (y, *grads)] == [out, dtype, dtype, dtype, out]
    assert_close(y, reference.evaluate(op, **tensors, activation=activation))


def test_a_gradient_does_not_come_from_a_result_that_was_rounded():
    x = torch.full((1, 1, 4), 4.5, device=DEVICE, requires_grad=True)
    y = convgen.conv(x, x.new_ones(1, 1, 1), activation="tanh", out_dtype=torch.float16)
    assert torch.autograd.grad(y.sum(), x)[0][0, 0, 0].item() == pytest.approx(math.cosh(4.5) ** -2, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_8_bits_round_to_nearest_and_saturate(dtype):
    held = torch.arange(256).to(torch.uint8).view(dtype).float()
    held = held[held.isfinite()].sort().values
    ties = (held[1:] + held[:-1]) / 2
    special = torch.tensor([math.inf, -math.inf, math.nan, 1e30, -1e6, 1e-30])
    x = torch.cat([held, ties, ties.nextafter(held[1:]), ties.nextafter(held[:-1]), special]).to(DEVICE).view(1, 1, -1)
    got = convgen.conv(x, x.new_ones(1, 1, 1).requires_grad_(), out_dtype=dtype)
    assert got.dtype == dtype and not got.requires_grad
    expected = reference.rounded(x, str(dtype).removeprefix("torch."))
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=0, equal_nan=True)


def fused(x, weight, scale, place, moments="batch"):
    keys = {
        "prologue": "sin(x * scale) + place",
        "epilogue": "tanh(y) * scale",
        "operands": {"scale": scale, "place": place},
    }
    return convgen.conv(x, weight, padding=1, upsample=2, moments=moments, **keys)


def apart(x, weight, scale, place, moments="batch"):
    y = F.conv1d(((x * scale).sin() + place).repeat_interleave(2, -1), weight, padding=1).tanh() * scale
    axes = (0, 2) if moments == "batch" else 2
    return y, y.mean(axes), y.var(axes, correction=0)


def small():
    return [tensor(*shape, dtype=torch.float64) for shape in ((2, 2, 3), (2, 2, 2), (2, 2, 1), (2, 1, 3))]


def assert_all_close(found, expected):
    for got, want in zip(found, expected, strict=True):
        assert_close(got, want)


def test_second_and_forward_derivatives():
    def derivatives(function):
        def total(*leaves):
            return sum(one.square().sum() for one in function(*leaves))

        torch.manual_seed(0)
        given, tangents = small(), small()
        leaves = [one.clone().requires_grad_() for one in given]
        first = torch.autograd.grad(total(*leaves), leaves, create_graph=True)
        second = torch.autograd.grad(sum(one.square().sum() for one in first), leaves)
        return [*torch.func.jvp(torch.func.grad(total, (0, 1, 2, 3)), tuple(given), tuple(tangents))[1], *second]

    assert_all_close(derivatives(fused), derivatives(apart))


@pytest.mark.parametrize("moments", ["batch", "instance"])
@pytest.mark.parametrize("mapped", range(4))
def test_vmap_over_each_tensor(mapped, moments):
    given, dims = small(), tuple(0 if index == mapped else None for index in range(4))
    given[mapped] = torch.stack([given[mapped] * factor for factor in (1, -2, 0.5)])
    assert_all_close(*(torch.vmap(one, dims)(*given, moments=moments) for one in (fused, apart)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_holds_it_whole(dynamic):
    torch.compiler.reset()
    compiled, given = torch.compile(fused, fullgraph=True, backend="aot_eager", dynamic=dynamic), small()
    assert_all_close(outcome(compiled, given), outcome(apart, given))


def test_an_exported_program_keeps_it(tmp_path):
    class Block(torch.nn.Module):
        def forward(self, *given):
            return *fused(*given), convgen.conv(*given[:2], out_dtype=torch.float8_e4m3fn)

    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default: torch.export refuses the suite's setting
    given = small()
    torch.export.save(torch.export.export(Block(), tuple(given)), tmp_path / "block.pt2")
    *found, narrow = torch.export.load(tmp_path / "block.pt2").module()(*given)
    assert_all_close(found, apart(*given))
    assert torch.equal(narrow.double(), reference.rounded(F.conv1d(*given[:2]), "float8_e4m3fn"))


def test_a_layer_takes_operands_when_it_is_made_and_when_it_is_called():
    x, weight, scale, place = small()
    keys = {"prologue": "sin(x * scale) + place", "epilogue": "tanh(y) * scale", "upsample": 2, "moments": "batch"}
    layer = convgen.nn.Conv1d(2, 2, 2, padding=1, bias=False, operands={"scale": torch.nn.Parameter(scale)}, **keys)
    layer.to(DEVICE, torch.float64).load_state_dict({"weight": weight, "operand_scale": scale})
    torch.compiler.reset()
    for one in (layer, pickle.loads(pickle.dumps(layer)), torch.compile(layer, fullgraph=True, backend="eager")):
        assert_all_close(one(x, operands={"place": place}), apart(x, weight, scale, place))
    with pytest.raises(convgen.SpecError, match="'place' is not a tensor of this call"):
        layer(x)
    with pytest.raises(convgen.SpecError, match="cannot record a layer with operands"):
        torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    with pytest.raises(TypeError, match="unexpected keyword argument 'prolog'"):
        convgen.nn.Conv1d(2, 2, 2, prolog="x")


def test_a_transposed_layer_with_a_prologue_can_be_scripted():
    layer, x = convgen.nn.ConvTranspose1d(2, 3, 2, 2, prologue="elu(x)", device=DEVICE), tensor(1, 2, 4)
    expected = F.conv_transpose1d(F.elu(x.double()), layer.weight.double(), layer.bias.double(), 2)
    assert_all_close([layer(x), torch.jit.script(layer)(x)], [expected] * 2)


@pytest.mark.parametrize("kind", ["batch", "instance"])
@pytest.mark.parametrize("groups", [1, 4])
def test_a_sparse_convolution_has_moments_over_its_sites(kind, groups):
    cells = torch.randperm(400, generator=torch.Generator().manual_seed(0))[:150].to(DEVICE)
    coords = torch.stack([cells % 2 * 2, cells // 2], 1)  # the second sample has no site

    def run(features, weight, moments=kind):
        x = convgen.sparse.SparseTensor(features, coords, (200,))
        return convgen.sparse.conv(
            x, weight, padding=1, groups=groups, sites="input", activation="tanh", moments=moments
        )

    def theirs(features, weight):
        dense = features.new_zeros(3, 200, 4).index_put(tuple(coords.T), features).mT
        y = F.conv1d(dense, weight, padding=1, groups=groups).tanh().mT[tuple(coords.T)]
        return y, *reference.moments_of(y, kind, coords[:, 0], 3)

    given = tensor(150, 4), tensor(4, 4 // groups, 3)
    found = outcome(lambda *leaves: ((one := run(*leaves))[0].features, *one[1:]), given)
    assert_all_close(found, outcome(theirs, [one.double() for one in given]))


SPEC = """
[ops.block]
op = "conv"
dims = 1
kernel_size = 2
padding = 1
in_channels = 2
out_channels = 2
upsample = 2
prologue = "sin(x * scale) + place"
epilogue = "tanh(y) * scale"
moments = "batch"
operands = { scale = ["batch", "channel"], place = ["batch", "spatial"] }
"""


def test_a_built_package_has_every_kernel_of_a_fused_op(tmp_path, backend, cache):
    assert main(["build", str(write_spec(tmp_path, SPEC)), "-o", str(tmp_path / "ops")]) == 0
    block, given = runpy.run_path(tmp_path / "ops" / "__init__.py")["block"], small()
    for trained in (None, [0, 2], [0]):
        with convgen.trace() as calls:
            found = outcome(lambda x, weight, scale, place: block(x, weight, scale=scale, place=place), given, trained)
        assert_all_close(found, outcome(apart, given, trained))
        assert {call.origin for call in calls} == {"package" if backend == "triton" else None}
    assert not list(cache.glob("**/*.py"))
    (traced,) = specfile.load(write_spec(tmp_path, calls.to_spec()))
    assert traced.table().items() >= specfile.load(write_spec(tmp_path, SPEC))[0].table().items()


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (SPEC, 0),
        (SPEC.replace('moments = "batch"', 'out_dtype = "float8_e4m3fn"'), 0),
        (SPEC.replace("sin(x * scale)", "log(x)").replace('"batch"\n', '"instance"\ndtype = "float16"\n'), 0),
        (SPEC.replace("sin(x * scale)", "log(-abs(x) - 1)"), 2),
        (SPEC.partition("upsample")[0].replace('"conv"', '"sparse_conv"') + 'moments = "instance"', 0),
    ],
    ids=["fused", "8 bits", "a logarithm", "no value", "sparse"],
)
def test_verify_checks_them(tmp_path, text, status):
    assert main(["verify", str(write_spec(tmp_path, text))]) == status


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"prologue": "x + y"}, r"prologue = .*column 5 .*Only an epilogue has it"),
        ({"prologue": "2"}, "does not use x"),
        (
            {"prologue": "x * g", "operands": {"g": (3, 1)}},
            r"operands.g has shape \(3, 1\).* in an input of \(1, 2, 6\)",
        ),
        ({"prologue": "x * g", "epilogue": "y * g", "operands": {"g": (2, 1)}}, "does not broadcast"),
        ({"prologue": "x * 2", "operands": {"g": ()}}, "'g', which no expression names"),
        ({"upsample": 0}, "upsample = 0"),
        ({"upsample": 1.0}, "upsample = 1.0"),
        ({"upsample": (2, 2)}, "upsample"),
        ({"upsample": 2, "padding": 2, "prefix": (1, 2, 2)}, "prefix cannot be combined with upsample"),
        ({"moments": "group"}, '"batch" or "instance"'),
        ({"moments": "batch", "out_dtype": torch.int8}, "moments needs a result of 16 bits or more"),
        ({"out_dtype": torch.int32}, "exact sums of an int8 x"),
        ({"out_dtype": torch.int16}, "out_dtype = 'int16'"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_refusal_names_the_cause(keys, message):
    tensors = {"operands": {name: tensor(*shape) for name, shape in keys.get("operands", {}).items()}}
    tensors |= {"prefix": tensor(*keys["prefix"])} if "prefix" in keys else {}
    with pytest.raises(convgen.SpecError, match=message):
        convgen.conv(tensor(1, 2, 6), tensor(3, 2, 3), **keys | tensors)
