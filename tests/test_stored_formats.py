"""What convgen has ever stored still opens, whole. See tests/fixtures/README.md."""

import importlib.util
import json
import re
import shutil
import tomllib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.cli import main
from convgen.codegen import planner, specfile
from convgen.codegen.step import Step
from convgen.runtime.tuning import cache as stored
from tests.scripted import call
from tests.support import DEVICE, ROOT, assert_close, tensor, write_spec

FIXTURES = ROOT / "tests" / "fixtures"
SPEC = FIXTURES / "spec_format_1.toml"
EXPORT = FIXTURES / "cache_export_format_1.json"


@pytest.fixture
def run(capsys):
    def command(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return command


# Spec files

# Each op's value for the keys that are not stored as written, and for some that it leaves to their defaults.
READ_AS = {
    "conv": {"padding": ((1, 1), (2, 0)), "activation": ("leaky_relu", 0.2), "weight_shape": (6, 2, 3, 5)},
    "padding_words": {"stride": (1,) * 6, "groups": 1, "flip": False, "bias": False, "activation": None},
    "whole_prefix": {"op": "conv", "padding": ("causal",), "prefix": 3, "activation": ("silu", None)},
    "short_prefix": {"padding": ((3, 1),), "residual": False},
    "conv_transpose": {"padding": ((1, 1), (1, 1))},
    "to_a_size": {"output_padding": (0,)},
    "max_pool": {"padding": ((1, 1), (1, 1))},
    "min_pool": {"stride": (2,), "ceil_mode": False, "return_indices": False},
    "avg_pool": {"padding": ((1, 1),), "stride": (3,)},
    "sum_pool": {"stride": (1, 2, 3), "padding": ((0, 0),) * 3},
    "sparse_conv_transpose": {"weight_shape": (8, 4, 2, 2)},
    "sparse_avg_pool": {"sites": "window", "stride": (2,) * 4, "count_include_pad": True, "dtype": None},
}
PER_AXIS = ("kernel_size", "stride", "dilation", "padding", "padding_mode", "output_padding", "output_size")
OUTPUT_SHAPES = {
    "conv": (2, 6, 7, 5),
    "padding_words": (1, 2, 2, 3, 3, 4, 4, 3),
    "whole_prefix": (1, 8, 10),
    "short_prefix": (1, 3, 11),
    "conv_transpose": (1, 3, 10, 9),
    "to_a_size": (1, 3, 9),
    "max_pool": (1, 2, 5, 5),
    "min_pool": (1, 2, 4),
    "avg_pool": (1, 2, 4),
    "sum_pool": (1, 2, 6, 3, 2),
    "lp_pool": (1, 2, 5),
    "adaptive_avg_pool": (1, 2, 2, 3),
    "adaptive_max_pool": (1, 2, 1, 1),
    "max_unpool": (1, 2, 10),
    "sparse_conv": (1, 8, 9, 9, 9),
}


def as_written(key, value, dims):
    if isinstance(value, list):
        return tuple(tuple(one) if isinstance(one, list) else one for one in value)
    return (value,) * dims if key in PER_AXIS else value


def test_a_spec_file_in_format_1_gives_every_value_that_it_holds():
    tables, specs = tomllib.loads(SPEC.read_text())["ops"], specfile.load(SPEC)
    assert [spec.name for spec in specs] == list(tables) and len(specs) == 21
    for spec, table in zip(specs, tables.values(), strict=True):
        expected = {key: as_written(key, value, table["dims"]) for key, value in table.items()}
        expected |= READ_AS.get(spec.name, {})
        got = {key: getattr(spec, key) for key in expected}
        if got.get("activation"):
            got["activation"] = (spec.activation.name, spec.activation.parameter)
        assert got == expected, spec.name


def test_a_spec_file_in_format_1_keeps_its_output_shapes():
    specs = {spec.name: spec for spec in specfile.load(SPEC)}
    assert {name: specs[name].output_shape(specs[name].shapes[0]) for name in OUTPUT_SHAPES} == OUTPUT_SHAPES


def test_a_spec_file_in_format_1_is_written_again_with_nothing_lost(tmp_path):
    specs = specfile.load(SPEC)
    assert specfile.load(write_spec(tmp_path, specfile.dumps(specs))) == specs


def test_a_spec_file_in_format_1_builds_a_function_for_every_op(run, tmp_path):
    run("build", SPEC, "-o", tmp_path / "every_op")
    package = imported(tmp_path / "every_op")
    assert [name for name in tomllib.loads(SPEC.read_text())["ops"] if not hasattr(package, name)] == []
    x = tensor(1, 2, 10)
    assert_close(package.avg_pool(x), F.avg_pool1d(x.double(), 3, padding=1) * 3 / 5)


# Built packages

# The first was built before a kernel's last line held a hash of its file.
PACKAGES = ["package_format_1_unsealed", "package_format_1"]


def imported(folder):
    found = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    package = importlib.util.module_from_spec(found)
    found.loader.exec_module(package)
    return package


def check_package(folder):
    """Runs both ops forward and backward beside PyTorch. Returns where their kernels came from."""
    package = imported(folder)
    given = [tensor(*shape).requires_grad_() for shape in ((2, 5, 30), (20, 5, 3), (20,))]
    x, weight, bias = wide = [one.detach().double().requires_grad_() for one in given]
    expected = F.max_pool1d(F.conv1d(F.pad(x, (2, 0)), weight, bias).relu(), 2)
    grad = tensor(*expected.shape)
    with convgen.trace() as calls:
        result = package.shrink(package.block(*given))
        grads = torch.autograd.grad(result, given, grad)
    assert_close(result, expected)
    for got, want in zip(grads, torch.autograd.grad(expected, wide, grad.double()), strict=True):
        assert_close(got, want, "a gradient")
    assert [record.backend for record in calls] == ["triton"] * 5
    return {record.origin for record in calls}


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_in_format_1_runs_forward_and_backward_and_stays_as_it_was(name, tmp_path):
    check_package(copy := shutil.copytree(FIXTURES / name, tmp_path / name))
    assert {path.name: path.read_bytes() for path in copy.glob("*.py")} == {
        path.name: path.read_bytes() for path in (FIXTURES / name).glob("*.py")
    }


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", PACKAGES)
def test_a_package_in_format_1_gives_the_same_values_once_its_kernels_are_outdated(name, tmp_path):
    copy = shutil.copytree(FIXTURES / name, tmp_path / name)
    for path in copy.glob("*.py"):
        # As after an upgrade that changes every template. A kernel that still ran would store nothing.
        path.write_text(re.sub(r"# key: \w+", "# key: " + "0" * 32, path.read_text()).replace("tl.store", "print"))
    assert "package" not in check_package(copy)


# The tuning cache


def stored_tables():
    return [json.loads(path.read_text()) for path in (FIXTURES / "cache_format_2" / "tuning").iterdir()]


@pytest.fixture(params=["a cache in format 2", "an export in format 1"])
def opened(request, run, cache):
    """The cache holds the fixture's entries. Both fixtures have the same four."""
    if "export" in request.param:
        assert run("cache", "import", EXPORT)["entries"] == 4
    else:
        shutil.copytree(FIXTURES / "cache_format_2", cache)


@pytest.mark.usefixtures("opened")
def test_stored_choices_are_listed_whole(run):
    report = run("cache", "list")
    assert report["damaged"] == 0
    assert [(row["winner"], row["schedule"], row["speedup"], row["complete"]) for row in report["entries"]] == [
        ("triton", "gemm_folded", 9.0, True),
        ("torch", "gemm_folded", 0.5, True),
        ("triton", "pool", None, True),
        ("triton", "sparse_gemm", None, False),
    ]
    keys = ("problem", "device", "candidates", "seconds", "torch_seconds", "versions")
    for row, table in zip(report["entries"], json.loads(EXPORT.read_text())["entries"], strict=True):
        assert {key: row[key] for key in keys} == {key: table[key] for key in keys}


@pytest.mark.usefixtures("opened")
def test_stored_choices_are_exported_again_with_nothing_lost(run, tmp_path):
    run("cache", "export", tmp_path / "again.json")
    again = {table["key"]: table for table in json.loads((tmp_path / "again.json").read_text())["entries"]}
    assert len(again) == 4
    for table in stored_tables():
        keys = table.keys() - {"format", "checksum"}  # a later release may write a later format
        assert {key: again[table["key"]][key] for key in keys} == {key: table[key] for key in keys}


@pytest.mark.usefixtures("opened")
@pytest.mark.parametrize(("out", "winner"), [(20, "triton"), (21, "torch")])
def test_a_stored_choice_serves_a_call_without_a_race(scripted, out, winner):
    (entry,) = (
        one for one in stored.read_all() if f"(1, 5, 70) float32, channels first, weight ({out}," in one.problem
    )
    # Its name covers the kernels and libraries of its day, and its tiles are that day's. With today's, it serves.
    problem = Step(convgen.Spec(dims=1, kernel_size=3, out_channels=out), (1, 5, 70), tf32=False).problem("forward")
    plan = planner.candidates(problem, scripted.target)[1]
    fastest = replace(entry.ranking[0], schedule=plan.schedule, config=dict(plan.config))
    stored.write(replace(entry, key=stored.Keys(problem, scripted.target.name).bucket, candidates=(fastest,)))
    with convgen.backend("auto"):
        record = call(out=out)
    assert (record.choice, record.backend, scripted.timed) == ("cache", winner, [])
    assert winner == "torch" or record.config == plan.config


# Pickled models


def test_a_model_pickled_after_convert_runs_through_convgen_and_reverts():
    model = torch.load(FIXTURES / "converted_model.pt", weights_only=False).to(DEVICE)
    x = tensor(2, 2, 12)
    weight, bias = (torch.arange(18.0).reshape(3, 2, 3) - 9) / 8, torch.tensor([-1.0, 0, 1])
    expected = F.max_pool1d(F.conv1d(x.double(), weight.to(DEVICE).double(), bias.to(DEVICE).double(), padding=1), 2)
    with convgen.trace() as calls:
        assert_close(model(x), expected)
    assert [(record.op, record.backend) for record in calls] == [("conv", "triton"), ("max_pool", "triton")]

    convgen.revert(model)
    with convgen.trace() as calls:
        assert_close(model(x), expected)
    assert len(calls) == 0
    assert [name for module in model.modules() for name, value in vars(module).items() if callable(value)] == []
