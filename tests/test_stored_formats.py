"""What convgen has ever stored still opens, whole. See tests/fixtures/README.md."""

import importlib.util
import json
import lzma
import re
import shutil
import tomllib

import pytest
import torch
import torch.nn.functional as F
from torch.export.passes import move_to_device_pass

import convgen
from convgen.cli import main
from convgen.codegen.emit import code, naming
from convgen.codegen.planning.target import INTERPRETER
from convgen.codegen.specs import specfile
from convgen.runtime.gpu import kernels
from convgen.runtime.tuning import cache as stored
from convgen.runtime.tuning import old_keys
from tests import scripted as scripts
from tests.covering import packages
from tests.scripted import call
from tests.support import DEVICE, ROOT, assert_close, tensor, write_spec

FIXTURES = ROOT / "tests" / "fixtures"
RELEASED = FIXTURES / "release_5b7a48b"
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

# Their templates have changed since, but not the code of these kernels.
# The first was built before a kernel's last line held a hash of its file.
OLDER = ["package_format_1_unsealed", "package_format_1"]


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


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.suffix in (".py", ".json")
    }


@pytest.fixture
def launched(monkeypatch, cache):  # noqa: ARG001 - an empty cache, which has no kernels to offer
    """Gets the file of each kernel that is loaded, helpers too."""
    paths, find = [], kernels._find

    def watched(kernel, package):
        found = find(kernel, package)
        paths.append(found[0])
        return found

    monkeypatch.setattr(kernels, "_find", watched)
    return paths


def test_a_released_package_runs_its_own_kernels_and_stays_as_it_was(launched, tmp_path):
    copy = shutil.copytree(RELEASED / "package", tmp_path / "released")
    assert check_package(copy) == {"package"}
    assert len(launched) >= 6 and {path.parent for path in launched} == {copy}
    assert contents(copy) == contents(RELEASED / "package")


@pytest.mark.parametrize("name", OLDER)
def test_an_older_package_still_runs_its_own_kernels(launched, tmp_path, name):
    copy = shutil.copytree(FIXTURES / name, tmp_path / name)
    assert check_package(copy) == {"package"} and {path.parent for path in launched} == {copy}
    assert contents(copy) == contents(FIXTURES / name)


def test_released_kernels_in_the_cache_are_run_under_their_old_names(launched, cache, tmp_path):
    copy = shutil.copytree(RELEASED / "package", tmp_path / "released")
    (cache / "kernels").mkdir(parents=True)
    for path in set(copy.glob("*.py")) - {copy / "__init__.py"}:
        path.rename(cache / "kernels" / f"{path.stem}.{'0' * 32}.py")
    before = contents(cache / "kernels")
    assert check_package(copy) == {"cache"} and contents(cache / "kernels") == before
    assert any(path.name.startswith("gemm_weight_k3_6ed50d7a.") for path in launched)


def test_a_package_gives_the_same_values_once_its_kernels_are_outdated(launched, tmp_path):
    copy = shutil.copytree(RELEASED / "package", tmp_path / "outdated")
    for path in set(copy.glob("*.py")) - {copy / "__init__.py"}:
        # As after an upgrade that changes every template. A kernel that still ran would store nothing.
        path.write_text(re.sub(r"# key: \w+", "# key: " + "0" * 32, path.read_text()).replace("tl.store", "print"))
    assert "package" not in check_package(copy) and copy not in {path.parent for path in launched}


# The tuning cache


def test_a_template_renders_the_released_code_for_as_long_as_old_entries_are_trusted_with_it():
    texts = json.loads(lzma.decompress((RELEASED / "kernels.json.xz").read_bytes()))
    assert texts.keys() == json.loads((RELEASED / "kernel_code.json").read_text()).keys()
    released = {(re.search(r"(\w+)\.py\.jinja", text)[1], naming.lasting(name)): text for name, text in texts.items()}
    today = {(one.template, naming.lasting(one.name)): one for package in packages().values() for one in package}
    pinned = {today[key]: text for key, text in released.items() if key in today and key[0] in old_keys.TEMPLATES}
    assert {one.template for one in pinned} == old_keys.TEMPLATES.keys()
    changed = {one.template for one, text in pinned.items() if one.code != code.digest(text)}
    assert changed == old_keys.CHANGED, "if that is meant, say so in runtime/tuning/old_keys.py"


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


@pytest.fixture
def their_machine(monkeypatch, cache):  # noqa: ARG001 - it may tune
    """With the GPU and the libraries that the fixtures were timed with, since an entry serves no others."""
    monkeypatch.setattr(stored, "versions", lambda: {"torch": "2.14.1", "triton": "3.8.0"})
    return scripts.install(monkeypatch, INTERPRETER)


def fastest(folder, words):
    (table,) = (one for one in map(json.loads, contents(folder).values()) if words in one["problem"])
    return min(table["candidates"], key=lambda one: one["seconds"])["config"]


@pytest.mark.parametrize("carried", [False, True], ids=["a cache in format 2", "an export in format 1"])
def test_released_choices_serve_calls_as_they_are_without_a_race(their_machine, run, cache, carried):
    folder = RELEASED / "cache_format_2"
    if carried:
        run("cache", "import", RELEASED / "cache_export.json")
    else:
        shutil.copytree(folder, cache)
    before = contents(cache / "tuning")
    with convgen.backend("auto"):
        ours, theirs = call(out=20), call(out=21)
    with convgen.trace() as calls:
        convgen.max_pool(tensor(1, 5, 300), 2)
        convgen.sparse.conv(sparse_tensor(), tensor(20, 5, 3), padding=1)
    assert [(one.choice, one.backend, one.config) for one in (ours, theirs, *calls)] == [
        ("cache", "triton", fastest(folder, "channels first, weight (20,")),
        ("cache", "torch", {}),
        ("cache", "triton", fastest(folder, "max_pool")),
        ("cache", "triton", fastest(folder, "sparse_conv")),
    ]
    assert not their_machine.timed and contents(cache / "tuning") == before


@pytest.mark.parametrize("carried", [False, True])
def test_a_choice_in_format_1_serves_a_call_as_it_is(their_machine, run, cache, tmp_path, carried):
    shutil.copytree(RELEASED / "cache_format_1", cache)
    if carried:
        run("cache", "export", tmp_path / "old.json")
        run("cache", "clear")
        run("cache", "import", tmp_path / "old.json")
    their_machine.model = "interpreter"
    record = call()
    assert (record.choice, record.config) == ("cache", fastest(RELEASED / "cache_format_1", "conv"))
    assert not their_machine.timed


@pytest.mark.usefixtures("opened", "their_machine")
def test_a_choice_from_before_the_release_is_kept_but_tuned_again(cache):
    before = contents(cache / "tuning")
    assert call().choice == "tuned" and before.items() < contents(cache / "tuning").items()


# Pickles and exported programs


def stored_model(x):
    """What each fixture's model computes."""
    weight, bias = (torch.arange(18.0).reshape(3, 2, 3) - 9) / 8, torch.tensor([-1.0, 0, 1])
    return F.max_pool1d(F.conv1d(x.double(), weight.to(x.device).double(), bias.to(x.device).double(), padding=1), 2)


def sparse_tensor():
    return torch.load(RELEASED / "sparse_tensor.pt", weights_only=False, map_location=DEVICE)


@pytest.mark.parametrize("name", ["layers.pt", "program.pt2"])
def test_released_layers_run_from_a_pickle_and_from_an_exported_program(name):
    if name.endswith("pt2"):
        model = move_to_device_pass(torch.export.load(RELEASED / name), DEVICE).module()
    else:
        model = torch.load(RELEASED / name, weights_only=False).to(DEVICE)
    x = tensor(2, 2, 12)
    with convgen.trace() as calls:
        assert_close(model(x), stored_model(x))
    assert [(record.op, record.backend) for record in calls] == [("conv", "triton"), ("max_pool", "triton")]


def test_a_released_sparse_tensor_keeps_its_sites_and_features():
    x, weight = sparse_tensor(), tensor(4, 5, 3)
    cells, dense = torch.arange(12) * 3 // 2, torch.zeros(1, 5, 20, dtype=torch.float64, device=DEVICE)
    dense[0, :, cells] = (torch.arange(60.0).reshape(12, 5) / 60).T.to(dense)
    assert_close(x.dense(), dense)
    assert_close(convgen.sparse.conv(x, weight, padding=1).dense(), F.conv1d(dense, weight.double(), padding=1))


def test_a_model_pickled_after_convert_runs_through_convgen_and_reverts():
    model = torch.load(FIXTURES / "converted_model.pt", weights_only=False).to(DEVICE)
    x = tensor(2, 2, 12)
    expected = stored_model(x)
    with convgen.trace() as calls:
        assert_close(model(x), expected)
    assert [(record.op, record.backend) for record in calls] == [("conv", "triton"), ("max_pool", "triton")]

    convgen.revert(model)
    with convgen.trace() as calls:
        assert_close(model(x), expected)
    assert len(calls) == 0
    assert [name for module in model.modules() for name, value in vars(module).items() if callable(value)] == []
