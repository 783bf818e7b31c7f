"""The commands on a model: FILE.py:FUNCTION."""

import sys
import textwrap
import tomllib

import pytest
import torch

import convgen
from convgen.cli import main
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.tuning import cache
from convgen.tools import models
from tests import scripted as scripts
from tests.support import DEVICE, ROOT, python

ALL = ["forward", "grad_input", "grad_weight"]
SMALL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv1d(3, 16, 3, padding=1)
        self.blocks = nn.Sequential(*(nn.Conv1d(16, 16, 3, padding=1, bias=False) for _ in range(3)))
        self.pool = nn.MaxPool1d(2)

    def forward(self, x):
        return self.pool(self.blocks(self.stem(x).relu()))

def make():
    return Net(), torch.randn(2, 3, 20)

def serve():
    return Net().eval(), torch.randn(2, 3, 20)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Writes a file, and returns the words that name its function."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(text=SMALL, function="make"):
        (tmp_path / "net.py").write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(text))
        return f"{tmp_path / 'net.py'}:{function}"

    return write


def ops(run, *arguments):
    return tomllib.loads(run("spec", *arguments))["ops"]


def returning(expression):
    return f"def make():\n    return {expression}"


# What is recorded


def test_layers_carry_their_modules_name_their_count_and_the_passes_that_they_need(run, model):
    assert {name: (op["count"], op["passes"]) for name, op in ops(run, model()).items()} == {
        "stem": (1, ["forward", "grad_weight"]),
        "blocks_0": (3, ALL),
        "pool": (1, ["forward", "grad_input"]),
    }
    assert {tuple(op["passes"]) for op in ops(run, model(function="serve")).values()} == {("forward",)}


def test_a_frozen_layer_needs_no_weight_gradient(run, model):
    layers = "nn.Sequential(*(nn.Conv1d(2, 2, size).requires_grad_(size == 2) for size in (1, 2, 3)))"
    found = ops(run, model(returning(f"{layers}, torch.ones(1, 2, 4)")))
    assert [op["passes"] for op in found.values()] == [["forward"], ["forward", "grad_weight"], ALL[:2]]


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_the_layout_after_a_group_norm_is_the_one_that_really_runs(run, model, place):
    text = model(f"""
        def make():
            net = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3))
            last = {{"device": {place!r}, "dtype": torch.bfloat16, "memory_format": torch.channels_last}}
            return net.to(**last), torch.ones(2, 4, 9, 9).to(**last)
    """)
    made = models.Source(text).make().on(DEVICE)
    really_last = not made.module[:3](*made.arguments).is_contiguous()
    second = ops(run, text)["conv_3"]
    assert (second.get("layout") == "channels_last", second["dtype"]) == (really_last, "bfloat16")
    assert really_last or DEVICE.type == "cuda"


@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_model_that_needs_values_still_works(run, model, place):
    text = model(f"""
        class Net(nn.Conv1d):
            def forward(self, x):
                return super().forward(x[..., : 5 + int(x.sum().item() == 0)])

        def make():
            return Net(2, 3, 3, device={place!r}), torch.zeros(1, 2, 9, device={place!r})
    """)
    assert [op["shapes"] for op in ops(run, text).values()] == [[[1, 2, 6]]]


def test_functional_calls_keywords_autocast_and_nested_outputs_are_followed(run, model):
    text = model("""
        print("the user's own output")

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(4, 2, 3))

            def forward(self, *, audio, gain):
                with torch.autocast(audio.device.type, torch.bfloat16):
                    return {"scores": [torch.nn.functional.conv1d(audio * gain, self.weight)], "note": None}

        def make():
            return Net(), {"audio": torch.ones(1, 2, 9), "gain": 2}
    """)
    (op,) = ops(run, text).values()
    assert (op["dtype"], op["passes"]) == ("bfloat16", ["forward", "grad_weight"])


def test_a_converted_model_and_an_importable_module_give_the_same_layers(run, model, tmp_path, monkeypatch):
    expected = ops(
        run, model(SMALL + "\ndef converted():\n    import convgen\n    return convgen.convert(Net()), make()[1]")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "net", raising=False)
    assert ops(run, "net:converted") == ops(run, "net.py:converted") == expected


def test_fuse_gives_the_layers_as_fusing_leaves_them(run, model):
    plain, fused = ops(run, model()), ops(run, model(), "--fuse")
    assert fused == plain | {"stem": plain["stem"] | {"activation": "relu"}}


def test_a_modules_name_stays_text(run, model, tmp_path):
    names = ["a b", "a-b", 'x"]\n[ops', "class", "\x1b[2J"]
    layers = f"nn.Sequential(OrderedDict((name, nn.Conv1d(2, 2, 1 + index)) for index, name in enumerate({names!r})))"
    text = model("from collections import OrderedDict\n" + returning(f"{layers}, torch.ones(1, 2, 20)"))
    assert len(ops(run, text)) == len(names) and "\x1b" not in run("explain", text) + run("spec", text)
    run("build", text, "-o", tmp_path / "built")
    compile((tmp_path / "built" / "__init__.py").read_text(), "built", "exec")


ODD = """
import collections, dataclasses

@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    x: torch.Tensor

class Net(nn.Conv1d):
    def __init__(self, forward):
        super().__init__(2, 3, 3)
        self.scale, self.way = torch.ones(2, 1), forward

    def forward(self, given):
        return self.way(super().forward, self, given)

def make():
    with torch.device("meta"):
        x = torch.ones(1, 2, 9)
        return Net(lambda conv, self, given: FORWARD), (INPUT,)
"""


@pytest.mark.parametrize(
    ("forward", "given"),
    [
        ("Box(conv(given.x))", "Box(x)"),
        ("conv(given['x'] * self.scale)", "collections.OrderedDict(x=x)"),
        ("torch.func.grad(lambda y: y.square().sum())(conv(given))", "x"),
    ],
)
def test_tensors_are_found_in_dataclasses_mappings_and_attributes_and_under_transforms(run, model, forward, given):
    (op,) = ops(run, model(ODD.replace("FORWARD", forward).replace("INPUT", given))).values()
    assert (op["shapes"], op["passes"]) == ([[1, 2, 9]], ["forward", "grad_weight"])


def test_a_training_model_whose_outputs_need_no_gradient_is_told_so(model, capsys):
    assert main(["spec", model(ODD.replace("FORWARD", "conv(given).detach()").replace("INPUT", "x"))]) == 0
    assert "only its forward pass" in capsys.readouterr().err


def test_a_file_in_a_package_may_import_its_neighbours_and_change_the_folder(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "a_package_of_nets").mkdir()
    (folder / "__init__.py").touch()
    (folder / "parts.py").write_text("import torch\nfrom torch import nn\n" + SMALL)
    (folder / "net.py").write_text("import os\nfrom .parts import make\nos.chdir(os.path.dirname(__file__))")
    run("spec", "a_package_of_nets/net.py:make", "-o", "ops.toml")
    assert (tmp_path / "ops.toml").exists()


# The commands


def test_spec_says_which_flags_stand_for_the_models_settings(run, model, monkeypatch):
    assert "give `tune` --no-tf32." in run("spec", model())
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert "`tune`" not in run("spec", model())
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert "give `tune` --cudnn-benchmark." in run("spec", model())


def test_the_spec_file_gives_what_the_model_gives(run, model, tmp_path):
    assert "2 convolutions and 1 pools" in run("spec", model(), "-o", tmp_path / "ops.toml")
    from_file, from_model = (
        run("explain", source, "--no-tf32", "--json") for source in (tmp_path / "ops.toml", model())
    )
    assert from_file["totals"] == from_model["totals"]
    assert [row["name"] for row in from_file["ranking"]] == [row["name"] for row in from_model["ranking"]]


def test_spec_replaces_only_its_own_unchanged_file(run, model, tmp_path):
    path = tmp_path / "ops.toml"
    run("spec", model(), "-o", path)
    run("spec", model(function="serve"), "-o", path)
    path.write_text(edited := path.read_text().replace("count = 3", "count = 4"))
    assert "Remove it" in run("spec", model(), "-o", path, status=2) and path.read_text() == edited


def test_explain_ranks_the_layers_and_counts_each_as_often_as_it_runs(run, model):
    report = run("explain", model(), "--json")
    shares = [row["share"] for row in report["ranking"]]
    assert report["ranking"][0]["modules"] == ["blocks.0", "blocks.1", "blocks.2"]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    stem, block = (2 * (2 * 20) * 16 * channels * 3 for channels in (3, 16))
    flops = {row["name"]: row["flops"] for row in report["ranking"]}
    assert (flops["stem"], flops["blocks_0"]) == (2 * stem, 3 * 3 * block)
    assert report["totals"]["flops"] == sum(flops.values()) and report["totals"]["count"] == 5

    forward = run("explain", "--passes", "forward", model(), "--only", "blocks.1", "--json")
    assert [(row["name"], row["flops"]) for row in forward["ranking"]] == [("blocks_0", 3 * block)]
    assert "blocks.0" in run("explain", model()) and "none was measured" in run("explain", model())


def test_explain_says_which_layers_are_likely_to_stay_with_cudnn(run):
    found = {
        name: {row["name"]: row["likely"] for row in run("explain", path, "--json")["ranking"]}
        for name in ("resnet50", "convnext")
        if (path := ROOT / "benchmarks" / "models" / f"{name}.toml")
    }
    assert (found["resnet50"]["conv1"], found["resnet50"]["layer3_1_conv2"]) == ("convgen", "cuDNN")
    assert found["convnext"]["stages_0_blocks_0_conv_dw"] == "convgen"


def test_verify_passes_on_generated_kernels(run, model):
    checks = run("verify", model(), "--json")["checks"]
    assert {row["op"] for row in checks} == {"stem", "blocks_0", "pool"} and all(row["ok"] for row in checks)
    assert {row["schedule"] for row in checks if row["pass"] == "forward"}.isdisjoint({"torch", "-"})


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("function", ["make", "serve"])
def test_after_tune_the_model_finds_every_choice(run, model, function):
    text = model(function=function)
    passes = {row["pass"] for row in run("tune", text, "--json")["results"]}
    assert passes == (set(ALL) if function == "make" else {"forward"})
    made = models.Source(text).make().on(DEVICE)
    convgen.convert(made.module)
    with convgen.trace() as calls:
        made.step()
    assert {(record.backend, record.choice) for record in calls} == {("triton", "cache")}


ONE = returning("nn.Conv1d(16, 16, 1).half().eval(), torch.ones(1, 16, 64).half()")


@pytest.mark.usefixtures("cache")
def test_require_tuned_fails_until_a_gpu_has_tuned_every_pass(run, model, monkeypatch, tmp_path):
    command, gpu = ("compile", model(ONE), "--require-tuned"), scripts.install(monkeypatch, TARGETS["sm_90"])
    assert "convgen tune" in run(*command, status=1)
    assert "would check nothing" in run(*command, "--passes", "grad_input", status=2)

    gpu.model = "interpreter"
    run("tune", model(ONE))
    run("cache", "export", tmp_path / "choices.json")
    assert "serves no GPU" in run("cache", "import", tmp_path / "choices.json")
    run(*command, status=1)

    gpu.model = "an H100"
    made = models.Source(model(ONE)).make().on(DEVICE)
    scripts.forget()
    convgen.convert(made.module)
    made.step()  # under `triton`, so PyTorch has not raced
    assert "not finished" in run(*command, status=1)
    run("tune", model(ONE))
    run("cache", "export", tmp_path / "choices.json")
    said = run("cache", "import", tmp_path / "choices.json")
    assert "1 entry can serve an H100" in said and "What was imported serves no GPU" not in said
    assert {launch["choice"] for launch in run(*command, "--json")["launches"] if launch["role"] == "main"} == {"cache"}


@pytest.mark.usefixtures("cache")
def test_one_race_settles_a_weight_gradient_with_the_bias_and_without(run, model, monkeypatch):
    scripts.install(monkeypatch, TARGETS["sm_90"]).model = "an H100"
    given = (model(ONE.replace(".eval()", "")), "--passes", "grad_weight")
    assert [row["choice"] for row in run("tune", *given, "--json")["results"]] == ["tuned", "cache"]
    find = cache.find  # an entry of format 1 answers only to the very problem that raced
    monkeypatch.setattr(cache, "find", lambda keys, *rest: find(keys, *rest) if keys.problem.with_extra else None)
    run("compile", *given, "--require-tuned")


def test_bench_without_a_gpu_says_so_and_what_to_do(model):
    never_run = model(returning("nn.Conv1d(1, 1, 1), torch.ones(1, 2, 3)"))
    done = python("-m", "convgen", "bench", never_run, TRITON_INTERPRET=1)
    assert done.returncode == 2 and "needs a GPU" in done.stderr and "convgen explain" in done.stderr


@pytest.mark.parametrize("command", ["spec", "explain", "compile", "verify", "tune"])
def test_every_command_refuses_a_model_with_no_convolution(run, model, command):
    text = model(returning("nn.Sequential(nn.Linear(4, 4), nn.MaxPool1d(2)), torch.ones(1, 2, 4)"))
    assert "no convolution" in run(command, text, status=2)


@pytest.mark.parametrize(
    ("text", "function", "said"),
    [
        (SMALL, "mak", 'Did you mean "make"'),
        (SMALL, "", "names no function"),
        ("make = 3", "make", "no function"),
        ("def make(:", "make", "SyntaxError"),
        ("import nothing_like_it", "make", "nothing_like_it"),
        ("raise SystemExit(0)", "make", "SystemExit"),
        ("def make(batch): pass", "make", "'batch'"),
        (returning("1 / 0"), "make", "line 4: return 1 / 0"),
        (returning("None"), "make", "returned None"),
        (returning("nn.Conv1d(1, 1, 1)"), "make", "returned a Conv1d"),
        (returning("torch.ones(1), nn.Conv1d(1, 1, 1)"), "make", "a tuple of (Tensor, Conv1d)"),
        (returning("nn.Conv1d(1, 1, 1), 'x'"), "make", "a str as its inputs"),
        (returning("nn.Conv1d(1, 1, 1), torch.ones(1, 2, 3)"), "make", "channels"),
    ],
)
def test_a_bad_model_gets_status_2_and_the_cause_and_nothing_is_written(run, model, tmp_path, text, function, said):
    assert said in run("spec", model(text, function), "-o", tmp_path / "ops.toml", status=2)
    assert not (tmp_path / "ops.toml").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [(["missing.py:make"], "missing.py is not a Python file"), (["no.such_package:make"], "No module named")],
)
def test_a_missing_file_or_module_is_named(run, words, said):
    assert said in run("explain", *words, status=2)
