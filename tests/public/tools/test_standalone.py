"""`convgen build --standalone`."""

import ast
import importlib
import itertools
import json
import random
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from convgen import Spec
from convgen.cli import main
from convgen.codegen import any_size
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs import sizes, specfile
from convgen.codegen.standalone.stages import stages
from convgen.codegen.step import Step
from convgen.runtime.gpu import device
from convgen.tools import reference, samples, standalone
from tests import random_specs
from tests.public.tools.standalone_ops import FUSED, built_op, imported
from tests.support import DEVICE, ROOT, assert_close, python, tensor, write_spec

TARGET = device.device_for(DEVICE).target.name
SPECS = (ROOT / "examples" / "standalone.toml").read_text()


def build(spec, folder, *flags):
    return main(["build", str(spec), "-o", str(folder), "--standalone", "--target", TARGET, *flags])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standalone")
    assert build(write_spec(folder, SPECS), folder / "made") == 0
    return folder


def test_without_convgen_two_renamed_copies_give_pytorchs_values_eager_and_compiled(built, tmp_path):
    shutil.copytree(built / "made", tmp_path / "renamed")
    shutil.copytree(built / "made", tmp_path / "library" / "inner")
    done = python(ROOT / "tests" / "public" / "tools" / "standalone_user.py", PYTHONPATH=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


def test_it_imports_only_torch_triton_and_itself_and_passes_the_linter(built):
    nodes = [node for path in (built / "made").glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = {one.name for node in nodes if isinstance(node, ast.Import) for one in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "triton"}
    done = python("-m", "ruff", "check", "--isolated", "--select", "E9,F,B,UP", built / "made")
    assert done.returncode == 0, done.stdout


def test_its_own_test_passes_and_notices_a_wrong_kernel(built, monkeypatch):
    tests = importlib.import_module(f"{(own := imported(built / 'made', monkeypatch)).__name__}.test_ops")
    monkeypatch.setattr(tests, "CASES", {name: tests.CASES[name] for name in ("causal", "pool")})
    case = tests.TestOps()
    case.test_small_inputs_give_pytorchs_values_and_gradients()
    case.test_the_plans_of_listed_shapes_agree_with_those_for_any_size()
    monkeypatch.setattr(own, "causal", lambda x, weight, bias, right=own.causal: right(x, weight.flip(2), bias))
    with pytest.raises(AssertionError):
        case.test_small_inputs_give_pytorchs_values_and_gradients()


def test_at_listed_shapes_it_launches_convgens_own_binaries(built):
    done = python(
        "-m", "tests.public.tools.standalone_binaries", built, without=["TRITON_INTERPRET"], CUDA_VISIBLE_DEVICES=""
    )
    assert done.returncode == 0, done.stderr[-3000:]
    for ours, its in json.loads(done.stdout).values():
        assert ours and ours == its


def check(spec, shapes, tmp_path, monkeypatch):
    """With no listed shape, so every call takes the plans for any size."""
    spec = replace(spec, name="op", shapes=shapes[:1] if spec.output_size and spec.transposed else ())
    monkeypatch.setattr(standalone, "_sample", lambda _: standalone.package.Sample({}, [], []))
    op = built_op(spec, tmp_path, monkeypatch)
    for shape in shapes:
        given = samples.arguments(Step(spec, shape), DEVICE)
        given = {name.removeprefix("operands."): one.requires_grad_() for name, one in given.items()}
        wide = {name: one.detach().double().requires_grad_() for name, one in given.items()}
        operands = {"operands": {name: wide[name] for name, _ in spec.operands}} if spec.operands else {}
        others = {name: one for name, one in wide.items() if name not in dict(spec.operands)}
        options = {key: value for key, value in samples.options(spec).items() if key != "out_dtype"}
        found = op(**given), reference.evaluate(spec.op, **others, **operands, **options)
        got, expected = (one if isinstance(one, tuple) else (one,) for one in found)
        pairs = [
            pair for pair in zip(got, expected, strict=True) if pair[0].is_floating_point() or not torch.equal(*pair)
        ]
        sent = [torch.randn_like(one) for one, _ in pairs]
        grads = torch.autograd.grad([one for one, _ in pairs], list(given.values()), sent)
        wanted = torch.autograd.grad([one for _, one in pairs], list(wide.values()), [one.double() for one in sent])
        for one, want in (*pairs, *zip(grads, wanted, strict=True)):
            finite = want.isfinite()  # a max pool's window may hold no cell
            assert torch.equal(one.isfinite(), finite)
            assert torch.allclose(one[finite], want[finite], rtol=1e-9, atol=1e-9), shape


def sizes_for(spec, rng):
    """The least that fits, and two others."""
    least, channels = any_size.least_sizes(spec), spec.in_channels or rng.randint(1, 5)
    most = max(2, round(200 ** (1 / spec.dims)) // 2)
    more = [[size + rng.randint(0, most) for size in least] for _ in range(2)]
    return [(batch, channels, *cells) for batch, cells in zip((1, 2, 3), [least, *more], strict=True)]


SLOW = ("rolling", "band", "patches")  # in the interpreter
KINDS = [kind for kind in (*random_specs.KINDS, *random_specs.POOLS) if kind not in ("lp_pool", "max_unpool")]


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[pytest.mark.long] * (seed > 0 or kind in SLOW))
        for kind in KINDS
        for seed in range(8)
    ],
)
def test_the_plans_for_any_size_are_right_at_the_least_sizes_and_at_others(kind, seed, tmp_path, monkeypatch):
    step = random_specs.draw(seed, kind)
    channels = None if step.spec.pool and seed % 2 else step.shape[1]
    spec = replace(step.spec, dtype="float64", in_channels=channels, shapes=[step.shape])
    shapes = [step.shape] + ([] if spec.transposed and spec.output_size else sizes_for(spec, random.Random(seed)))
    check(spec, shapes, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("name", "op", "groups"),
    [
        pytest.param(name, op, groups, marks=[pytest.mark.long] * ((op, groups) != ("conv", 1)))
        for name, keys in FUSED.items()
        for op, groups in itertools.product(("conv", "conv_transpose"), (1, 4))
        if "out_dtype" not in keys and (op == "conv" or not keys.keys() & {"upsample", "prefix"})
    ],
)
def test_fused_ops_at_any_size(name, op, groups, tmp_path, monkeypatch):
    keys = {"dims": 2, "kernel_size": 3, "padding": 1, "groups": groups, "dtype": "float64"} | FUSED[name]
    spec = Spec(op, in_channels=4, out_channels=4, layout="channels_last" if groups == 1 else None, **keys)
    check(spec, sizes_for(spec, random.Random(0))[::2], tmp_path, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize(
    "keys",
    [
        {"out_channels": 2, "kernel_size": 3, "stride": 2, "padding": "same", "bias": True, "moments": "instance"},
        {"groups": "depthwise", "kernel_size": 3, "padding": 1, "padding_mode": "reflect", "activation": "silu"},
        {"op": "adaptive_avg_pool", "output_size": 3},
        {"op": "adaptive_max_pool", "output_size": 1},
    ],
    ids=["dense", "depthwise", "adaptive", "global"],
)
def test_sizes_beyond_those_that_the_plans_were_made_on(keys, tmp_path, monkeypatch):
    check(Spec(dims=1, in_channels=2, dtype="float64", **keys), [(1, 2, 40_001), (70, 2, 9)], tmp_path, monkeypatch)


WIDE = {"dims": 2, "kernel_size": 3, "padding": 1, "in_channels": 256, "out_channels": 256, "dtype": "float16"}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("keys", [{"stride": 2, "layout": "channels_last"}, {"groups": 256, "moments": "batch"}])
def test_every_plan_that_might_be_taken_has_programs_at_the_least_sizes(target, keys):
    spec = Spec(**WIDE, **keys)
    least = dict(zip(any_size.names(spec), (1, 256, *any_size.least_sizes(spec)), strict=True))
    problems = map(Step(spec, any_size.shape(spec)).problem, spec.passes)
    launches = [launch for problem in problems for plan in any_size.plans(problem, target) for launch in plan.launches]
    assert len(launches) > 20 and min(sizes.value(launch.programs, least) for launch in launches) >= 1


def test_the_indices_widen_before_any_lane_passes_32_bits():
    keys = {"groups": "depthwise", "padding": "same", "prologue": "x * g", "operands": {"g": "channel"}}
    spec = Spec(dims=1, kernel_size=4, in_channels=1024, dtype="bfloat16", **keys)
    plan = any_size.plan(stages(Step(spec, any_size.shape(spec)))["grad_input"].problem, TARGETS["sm_90"])
    for given, is_wide in (({"n": 8, "w": 4096}, False), ({"n": 8400, "w": 7}, None), ({"n": 600, "w": 4096}, True)):
        reach = max(sizes.value(one, given) for one in any_size.reaches(plan))
        assert 2 * reach > sizes.value(plan.main.programs, given) * plan.main.arguments["BLOCK"]
        assert is_wide in (None, reach >= 2**30)


def test_ceil_mode_adds_no_window_under_same_padding(tmp_path, monkeypatch):
    spec = Spec("max_pool", dims=1, kernel_size=7, stride=5, padding="same", ceil_mode=True, dtype="float64")
    check(spec, [(1, 2, size) for size in range(8, 13)], tmp_path, monkeypatch)


def test_derivatives_that_it_lacks_are_refused_and_never_dropped(built, monkeypatch):
    op = imported(built / "made", monkeypatch).causal
    x, weight, bias = tensor(1, 16, 3).requires_grad_(), tensor(16, 1, 4), tensor(16)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(op(x, weight, bias).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        op(forward_ad.make_dual(x.detach(), x.detach()), weight, bias)
    graph = make_fx(op)(x.detach(), weight, bias)
    torch.testing.assert_close(result := graph(-x, weight, bias), op(-x, weight, bias))
    with pytest.raises(RuntimeError, match="no gradient through its ops"):
        result.sum().backward()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="tensors with memory"):
        op(x, weight, bias)


@pytest.mark.parametrize(
    ("words", "call"),
    [
        (r"stem: x has shape \(1, 5, 9, 9\). Use \(1, 8, 9, 9\)", lambda x, *rest: (x[:, :5], *rest)),
        ("stem: x has dtype torch.float32. Use bfloat16", lambda *given: [one.float() for one in given]),
        ("with 3 axes. Give it a batch axis", lambda x, *rest: (x[0], *rest)),
        ("sizes of at least", lambda x, *rest: (x[..., :0], *rest)),
        ("stem: weight has shape", lambda x, weight, *rest: (x, weight[1:], *rest)),
        ("stem: bias has dtype", lambda x, weight, bias, gain: (x, weight, bias.float(), gain)),
        (r"stem: gain has shape \(16,\)", lambda *given: (*given[:3], given[3].flatten())),
        ("got a NoneType", lambda x, weight, _, gain: (x, weight, None, gain)),
    ],
)
def test_a_call_that_does_not_fit_gets_a_message_from_the_package(built, monkeypatch, words, call):
    shapes = (1, 8, 9, 9), (16, 8, 3, 3), (16,), (16, 1, 1)
    *given, gain = call(*(tensor(*shape, dtype=torch.bfloat16) for shape in shapes))
    with pytest.raises((ValueError, TypeError), match=words):
        imported(built / "made", monkeypatch).stem(*given, gain=gain)


def test_an_empty_batch_autocast_and_a_scalar_operand(built, monkeypatch):
    ops = imported(built / "made", monkeypatch)
    x, weight, bias, gain = (tensor(*shape).requires_grad_() for shape in ((0, 8, 5, 5), (16, 8, 3, 3), (16,), ()))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = ops.stem(x, weight, bias, gain=gain)
        assert result.shape == (0, 16, 3, 3) and not torch.autograd.grad(result.sum(), weight)[0].any()
        result = ops.stem(x := tensor(1, 8, 5, 5), weight, bias, gain=gain)
    keys = {"stride": 2, "padding": "same", "epilogue": "y * gain", "operands": {"gain": gain}, "activation": "silu"}
    expected = reference.evaluate("conv", *(one.bfloat16() for one in (x, weight, bias)), **keys)
    assert_close(result, expected)
    grads = (torch.autograd.grad(one.square().sum(), gain)[0].bfloat16() for one in (result, expected))
    assert_close(*grads)


@pytest.mark.parametrize(
    ("words", "table"),
    [
        ('op "other": it cannot stand alone, as a sparse op', 'op = "sparse_conv"\nin_channels = 2\nout_channels = 2'),
        ("lp_pool has to look", 'op = "lp_pool"'),
        ("Give in_channels and out_channels", 'op = "conv"'),
        (
            "Drop the underscore",
            'op = "conv"\nin_channels = 1\nout_channels = 1\nepilogue = "y * _a"\noperands = { _a = [] }',
        ),
    ],
)
def test_an_op_that_cannot_stand_alone_is_refused_before_anything_is_written(tmp_path, capsys, words, table):
    spec = write_spec(tmp_path, f"{SPECS}\n[ops.other]\ndims = 1\nkernel_size = 3\n{table}\n")
    assert build(spec, tmp_path / "made") == 2
    assert words in capsys.readouterr().err and not (tmp_path / "made").exists()


def test_check_and_rebuilds_leave_other_peoples_files_alone(tmp_path, capsys):
    spec, folder = write_spec(tmp_path, SPECS), tmp_path / "made"
    assert (
        build(spec, folder, "--only", "pool", "--only", "up")
        == 0
        == build(spec, folder, "--only", "pool", "--only", "up", "--check")
    )
    shutil.copy(folder / "_op_up.py", folder / "my_copy.py")
    assert build(spec, folder, "--only", "pool", "--check") == 1 and "_plans_up.py" in capsys.readouterr().out
    assert build(spec, folder, "--only", "pool") == 0
    assert [path.name for path in folder.glob("*up*")] == [] and (folder / "my_copy.py").exists()
    write_spec(tmp_path, SPECS.replace("[[2, 8, 12, 12]]", "[[2, 8, 12, 14]]"))
    assert build(spec, folder, "--only", "pool", "--check") == 1 and "_plans_pool.py" in capsys.readouterr().out
    (folder / "_launching.py").write_text("mine")
    assert build(spec, folder, "--only", "pool") == 2 and (folder / "_launching.py").read_text() == "mine"


def test_it_takes_the_caches_choice(tmp_path, monkeypatch):
    (spec,) = specfile.load(write_spec(tmp_path, SPECS), ["causal"])
    last = []

    def chosen(problem, target, _):
        last.append(standalone.package.any_size.planner.candidates(problem, target)[-1])
        return [(last[-1], "cache", True)]

    monkeypatch.setattr(standalone, "chosen", chosen)
    files, choices = standalone.sources([spec], [TARGETS["sm_90"], TARGETS["sm_80"]])
    assert all(choices) and '"sm_80"' in files["_plans_causal.py"]
    assert all(
        ", ".join(f"{key} {value}" for key, value in plan.config.items()) in files["_plans_causal.py"] for plan in last
    )


def test_it_takes_a_model(tmp_path):
    assert build(f"{ROOT / 'examples' / 'models.py'}:small", tmp_path / "made") == 0
    assert len(list((tmp_path / "made").glob("_op_*.py"))) > 1


def test_it_takes_a_model_with_a_private_layer(tmp_path):
    layers = "nn.Sequential(OrderedDict(_own=nn.Conv1d(2, 2, 3))), torch.randn(1, 2, 5)"
    imports = "from collections import OrderedDict\nimport torch\nfrom torch import nn"
    (tmp_path / "private.py").write_text(f"{imports}\ndef make():\n    return {layers}\n")
    assert build(f"{tmp_path / 'private.py'}:make", tmp_path / "made") == 0
    assert (tmp_path / "made" / "_op_own.py").exists()
