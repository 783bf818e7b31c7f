"""Programs that run without convgen: decomposed, as ONNX, and through AOTInductor."""

import json
import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.export import Dim

import convgen
from convgen.runtime.pytorch import carrying, operators
from convgen.tools import reference
from tests.support import DEVICE, assert_close, python, tensor

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
# The suite installs it. `make gpu` installs nothing, and must still reach the tests of AOTInductor.
needs_onnx = pytest.mark.skipif(DEVICE.type == "cuda" and not find_spec("onnxruntime"), reason="it needs onnxruntime")
# It makes `import convgen` fail, as where that is not installed.
WITHOUT = "import sys; sys.modules['convgen'] = None\nimport torch\n"


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8), nn.ReLU())
        self.deep = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SiLU())
        self.up, self.last = nn.ConvTranspose2d(8, 4, 2, stride=2), nn.Conv2d(12, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.up(self.deep(skip))], 1)) + nn.functional.adaptive_avg_pool2d(x, 1).sum()


def unet():
    """Converted, and a copy that is not."""
    model, plain = (torch.manual_seed(0) and UNet().to(DEVICE).eval() for _ in range(2))
    return convgen.convert(model), plain.double()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def in_onnxruntime(program, *tensors):
    import onnxruntime

    model = program.model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    feeds = {one.name: given.cpu().numpy() for one, given in zip(session.get_inputs(), tensors, strict=True)}
    return [torch.from_numpy(one).to(DEVICE) for one in session.run(None, feeds)]


@needs_onnx
@pytest.mark.parametrize("exported_before", [False, True])
def test_a_converted_unet_gives_the_same_values_in_onnxruntime(exported_before):
    (model, plain), given, sizes = unet(), (tensor(2, 3, 8, 12),), ({0: Dim.DYNAMIC},)
    if exported_before:
        model = torch.export.export(model, given, dynamic_shapes=sizes)
        assert "ops.convgen.conv" in model.graph_module.code
    program = torch.onnx.export(model, given, dynamic_shapes=sizes, verbose=False)
    kinds = [node.op_type for node in program.model_proto.graph.node]
    assert [kinds.count(kind) for kind in ("Conv", "ConvTranspose", "MaxPool")] == [3, 1, 1]
    x = tensor(3, 3, 8, 12)
    assert_close(*in_onnxruntime(program, x), plain(x.double()))


NORMED = {"prologue": "silu(x * scale)", "epilogue": "mish(y) * scale + sin(y)", "moments": "instance"}
OPS = {
    "fused": (
        "conv",
        [(2, 4, 6, 7), (4, 2, 3, 3), (4,)],
        {"groups": 2, "padding": "same", "stride": 2, "activation": "gelu"},
    ),
    "normed": ("conv", [(2, 4, 5, 5), (4, 4, 3, 3)], {"padding": 1, "upsample": 2, **NORMED}),
    "folded": (
        "conv",
        [(1, 2, 5, 4, 4), (3, 2, 3, 2, 3)],
        {"padding": ("causal", 1, 1), "padding_mode": ("replicate", "circular", "reflect"), "flip": True},
    ),
    "four axes": ("conv", [(1, 2, 3, 3, 4, 4), (2, 2, 2, 2, 2, 2)], {"activation": "hardswish"}),
    "transposed": (
        "conv_transpose",
        [(2, 4, 5), (4, 3, 4), (3,)],
        {"stride": 2, "padding": "causal", "activation": "elu"},
    ),
    "max": ("max_pool", [(2, 3, 7, 8)], {"kernel_size": 3, "stride": 2, "padding": "same", "return_indices": True}),
    "divided": ("avg_pool", [(2, 3, 7, 8)], {"kernel_size": 3, "divisor_override": 2}),
    "min": ("min_pool", [(2, 3, 7)], {"kernel_size": 2, "dilation": 2}),
    "mean": (
        "avg_pool",
        [(2, 3, 7, 8)],
        {"kernel_size": 3, "padding": 1, "ceil_mode": True, "count_include_pad": False},
    ),
    "sum": ("sum_pool", [(2, 3, 4, 5, 6)], {"kernel_size": 2, "padding": "causal"}),
    "norm": ("lp_pool", [(2, 3, 7, 8)], {"kernel_size": 2, "p": 2}),
    "adaptive mean": ("adaptive_avg_pool", [(2, 3, 7, 8, 5)], {"output_size": 3}),
    "adaptive max": ("adaptive_max_pool", [(2, 3, 7, 8)], {"output_size": (3, 4)}),
}


def case(name):
    """The module, its tensors, and the reference's results."""
    op, shapes, keys = OPS[name]
    scaled = "prologue" in keys
    given = [tensor(*shape) for shape in shapes] + [tensor(4, 1, 1)] * scaled

    def run(function, *tensors):
        found = function(*tensors[: len(shapes)], **keys, **({"operands": {"scale": tensors[-1]}} if scaled else {}))
        return found if isinstance(found, tuple) else (found,)

    expected = run(lambda *tensors, **named: reference.evaluate(op, *tensors, **named), *given)
    return Calling(lambda *tensors: run(getattr(convgen, op), *tensors)).eval(), tuple(given), expected


def assert_all_close(got, expected):
    for one, wanted in zip(got, expected, strict=True):
        if one.is_floating_point():
            assert_close(one, wanted, tf32=one.is_cuda)
        else:
            assert torch.equal(one, wanted)


@needs_onnx
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.long] * (name not in ("normed", "divided", "adaptive max")))
        for name in OPS
    ],
)
def test_each_kind_of_op_becomes_standard_onnx(name):
    module, given, expected = case(name)
    assert_all_close(in_onnxruntime(torch.onnx.export(module, given, verbose=False), *given), expected)


SAME = {"stride": 2, "padding": "same"}
# The sizes that these work out have divisions, or depend on a remainder.
AT_ANY_SIZE = {
    "convolutions": [
        ("conv", (3, 2, 3, 4), SAME),
        ("conv", (3, 2, 2, 5), {"stride": (4, 3), "padding": "same_lower"}),
        ("conv", (2, 1, 3, 2), SAME | {"groups": 2, "upsample": 3, "dilation": 2, "padding_mode": "replicate"}),
        ("conv_transpose", (2, 3, 3, 4), SAME),
    ],
    "padding modes": [
        ("conv", (3, 2, 3, 4), SAME | {"padding_mode": "circular"}),
        ("conv", (3, 2, 4, 3), SAME | {"padding_mode": "reflect"}),
        ("conv", (3, 2, 3, 2), {"padding": ((2, 1), (0, 3)), "padding_mode": "circular"}),
    ],
    "adaptive": [("adaptive_avg_pool", None, {"output_size": (3, 5)}), ("adaptive_avg_pool", None, {"output_size": 1})],
    "adaptive max": [("adaptive_max_pool", None, {"output_size": (3, 5), "return_indices": True})],
    "same": [
        ("max_pool", None, SAME | {"kernel_size": 3, "return_indices": True}),
        ("avg_pool", None, SAME | {"kernel_size": (3, 4), "count_include_pad": False}),
        ("min_pool", None, {"kernel_size": 2, "stride": 3, "padding": "same"}),
        ("lp_pool", None, SAME | {"kernel_size": 3, "p": 4}),
        ("max_pool", None, SAME | {"kernel_size": 3, "dilation": 2, "return_indices": True}),
        ("avg_pool", None, SAME | {"kernel_size": 2, "dilation": 3}),
    ],
    "ceil mode": [
        ("max_pool", None, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True, "return_indices": True}),
        ("max_pool", None, {"kernel_size": 2, "stride": 3, "padding": "causal", "ceil_mode": True}),
        ("avg_pool", None, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
        ("avg_pool", None, {"kernel_size": 2, "stride": 3, "padding": 1, "ceil_mode": True}),
        ("sum_pool", None, {"kernel_size": 3, "stride": 3, "dilation": 2, "ceil_mode": True}),
    ],
}


@needs_onnx
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.long] * (name not in ("convolutions", "adaptive"))) for name in AT_ANY_SIZE],
)
def test_onnx_with_dynamic_sizes_is_right_at_every_remainder(name):
    weights = [[tensor(*shape)] if shape else [] for _, shape, _ in AT_ANY_SIZE[name]]

    def run(evaluate, x):
        pairs = zip(AT_ANY_SIZE[name], weights, strict=True)
        found = (evaluate(op, x, *weight, **keys) for (op, _, keys), weight in pairs)
        return [one for some in found for one in (some if isinstance(some, tuple) else (some,))]

    module = Calling(partial(run, lambda op, *tensors, **keys: getattr(convgen, op)(*tensors, **keys))).eval()
    sizes = (({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),)
    program = torch.onnx.export(module, (tensor(1, 2, 8, 11),), dynamic_shapes=sizes, verbose=False)
    for x in (tensor(1, 2, size, 25 - size) for size in range(6, 18)):
        assert_all_close(in_onnxruntime(program, x), run(reference.evaluate, x))


@needs_onnx
def test_a_max_along_one_axis_leaves_its_length_dynamic():
    keys = {"kernel_size": 3, "stride": 2, "padding": 1, "return_indices": True}
    module, sizes = Calling(partial(convgen.max_pool, **keys)).eval(), (({2: Dim.DYNAMIC},),)
    program = torch.onnx.export(module, (tensor(2, 3, 9),), dynamic_shapes=sizes, verbose=False)
    x = tensor(2, 3, 14)
    assert_all_close(in_onnxruntime(program, x), reference.evaluate("max_pool", x, **keys))


INTEGER_LAYERS = [
    ("conv", (2, 8, 7, 6), (6, 4, 3, 2), {"groups": 2, "stride": (2, 1), "dilation": (1, 2), "padding": (1, (2, -1))}),
    ("conv", (2, 3, 4, 5), (4, 3, 3, 3), {"upsample": 2, "padding": 1, "padding_mode": "reflect", "flip": True}),
    ("conv", (2, 3, 3, 3, 3, 4), (2, 3, 2, 1, 2, 2), {"padding": 1}),
    ("conv_transpose", (2, 4, 4, 5), (4, 3, 3, 2), {"groups": 2, "stride": (2, 3), "padding": (3, 0), "dilation": 2}),
    ("conv_transpose", (2, 4, 5), (4, 3, 4), {"stride": 2, "padding": 1, "output_padding": 1, "flip": True}),
    ("conv", (2, 1101, 3), (1, 1101, 3), {}),  # its sums pass the digits of float32
]


@needs_onnx
@pytest.mark.parametrize("exported_before", [False, pytest.param(True, marks=pytest.mark.long)])
def test_int8_sums_stay_exact_in_onnxruntime(exported_before):
    def run(evaluate, *tensors):
        pairs = zip(INTEGER_LAYERS, tensors[::2], tensors[1::2], strict=True)
        return tuple(evaluate(op, x, weight, **keys) for (op, _, _, keys), x, weight in pairs)

    def ours(op, *tensors, **keys):
        return getattr(convgen, op)(*tensors, **keys, out_dtype=torch.int32)

    shapes = [shape for _, *pair, _ in INTEGER_LAYERS for shape in pair]
    given = tuple(torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in shapes)
    module = Calling(partial(run, ours)).eval()
    program = torch.onnx.export(torch.export.export(module, given) if exported_before else module, given, verbose=False)
    assert [node.op_type for node in program.model_proto.graph.node].count("ConvInteger") == len(INTEGER_LAYERS)
    for last in (given[-2:], [torch.full_like(one, 127) for one in given[-2:]]):
        got, expected = in_onnxruntime(program, *given[:-2], *last), run(reference.evaluate, *given[:-2], *last)
        assert all(torch.equal(one.double(), wanted) for one, wanted in zip(got, expected, strict=True))


@needs_onnx
@pytest.mark.parametrize("dtype", [pytest.param(torch.int8, marks=pytest.mark.long), torch.float8_e4m3fn], ids=str)
def test_layers_that_stay_in_8_bits_run_in_onnxruntime_at_a_new_batch_size(dtype):
    def two_layers(x, weight):
        """Small whole numbers and a power of two, so that nothing but the middle is rounded."""
        middle = convgen.conv(x.to(dtype), weight.to(dtype), epilogue="y / 4", activation="relu", out_dtype=dtype)
        return convgen.conv_transpose(middle, weight.to(dtype), stride=2, out_dtype=torch.float32)

    x, weight = ((tensor(*shape) * 3).round().clamp(-8, 8) for shape in ((3, 4, 6, 5), (5, 4, 3, 3)))
    sizes = (({0: Dim.DYNAMIC}, {}),)
    program = torch.onnx.export(Calling(two_layers).eval(), (x[:2], weight), dynamic_shapes=sizes, verbose=False)
    middle = (reference.evaluate("conv", x, weight) / 4).relu()
    middle = (middle if dtype.is_floating_point else middle.round().clamp(max=127)).to(dtype)
    (got,) = in_onnxruntime(program, x, weight)
    assert torch.equal(got.double(), reference.evaluate("conv_transpose", middle, weight, stride=2))


def test_an_int8_call_keeps_its_values_while_another_thread_exports(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    x = torch.full((1, 2, 3), 5, dtype=torch.int8, device=DEVICE)
    assert convgen.conv(x, x, out_dtype=torch.int32).item() == 150


@pytest.mark.parametrize("name", OPS)
def test_each_kind_of_op_decomposes(name):
    module, given, expected = case(name)
    program = torch.export.export(module, given)
    assert "ops.convgen" in program.graph_module.code
    program = program.run_decompositions(convgen.decompositions())
    assert "ops.convgen" not in program.graph_module.code
    assert_all_close(program.module()(*given), expected)


def test_a_decomposed_program_loads_and_runs_without_convgen(tmp_path):
    (model, plain), x = unet(), tensor(3, 3, 4, 6)
    program = torch.export.export(model, (tensor(2, 3, 4, 6),), dynamic_shapes=({0: Dim("batch")},))
    torch.export.save(program.run_decompositions(convgen.decompositions()), tmp_path / "unet.pt2")
    torch.save((x, plain(x.double()).float()), tmp_path / "pair.pt")
    code = "x, y = torch.load(sys.argv[1] + '/pair.pt')\n"
    code += (
        "torch.testing.assert_close(torch.export.load(sys.argv[1] + '/unet.pt2').module()(x), y, atol=1e-3, rtol=1e-3)"
    )
    assert (done := python("-c", WITHOUT + code, tmp_path)).returncode == 0, done.stderr


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("name", [name for name in OPS if name not in ("norm", "four axes")])
def test_the_kernels_that_a_package_would_carry_give_the_ops_values(name, varies, monkeypatch):
    """Outside a graph, `wrap_triton` launches at once."""
    module, given, expected = case(name)
    graph, carried = torch.export.export(module, given).module(), []
    if DEVICE.type == "cpu":  # torch 2.11 refuses to wrap an interpreted kernel, and later versions return it
        monkeypatch.setattr(torch.library, "wrap_triton", lambda kernel: kernel)
    if varies:
        monkeypatch.setattr(carrying, "is_known", lambda sizes: len(sizes) < given[0].ndim)

    class Carrying(torch.fx.Interpreter):
        def call_function(self, target, arguments, keys):
            if target not in operators.PASSES_OF:
                return target(*arguments, **keys)
            one, tensors = operators.read(target, arguments)
            carried.append(one)
            return operators.as_outputs(one, carrying.run(one, tensors), arguments)

    try:
        got = Carrying(graph).run(*given)
    except convgen.SpecError as refusal:  # with a stride, "same" pads a pool by its size
        assert (name, varies, str(refusal).partition("\n")[0]) == (
            "max",
            True,
            "its kernel is compiled for a size that varies",
        )
        return
    assert len(carried) == 1
    assert_all_close(got, expected)


def test_a_graph_for_an_h100_holds_triton_kernels_that_compile_and_need_nothing_else():
    done = python("-m", "tests.public.pytorch.carried", without=["TRITON_INTERPRET"], CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stderr
    for graph in json.loads(done.stdout).values():
        assert not graph["has_operators"] and len(graph["grids"]) == len(graph["sources"]) >= 3
        # Inductor copies the kernel that each calls, and has found out that each writes just one tensor.
        assert all(source.count("def ") == 2 and "convgen" not in source for source in graph["sources"])
        assert all(len(names) == 1 for names in graph["written"])


@pytest.mark.parametrize(
    "varies", [pytest.param(one, marks=[pytest.mark.long] * (DEVICE.type == "cpu")) for one in (False, True)]
)
def test_a_package_of_aot_inductor_loads_and_runs_without_convgen(tmp_path, varies):
    """On a GPU it carries the kernels. On a CPU it gets PyTorch's operators, and says so."""
    (model, plain), x = unet(), tensor(2 + varies, 3, 8, 8)
    program = torch.export.export(
        model, (tensor(2, 3, 8, 8),), dynamic_shapes=({0: Dim("batch", max=64)} if varies else {},)
    )
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "unet.pt2"))
    told = [one for one in said if "goes into the package as PyTorch's operators" in str(one.message)]
    assert bool(told) == (DEVICE.type == "cpu")
    torch.save((x, plain(x.double()).float()), tmp_path / "pair.pt")
    code = "x, y = torch.load(sys.argv[1] + '/pair.pt')\n"
    code += "got = torch._inductor.aoti_load_package(sys.argv[1] + '/unet.pt2')(x)\n"
    code += "torch.testing.assert_close(got, y, atol=1e-2, rtol=1e-2)"
    assert (done := python("-c", WITHOUT + code, tmp_path)).returncode == 0, done.stderr
