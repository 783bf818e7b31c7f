import importlib
import os
import re
import shutil
import signal
import sys

import pytest
import torch

import convgen
from convgen.cli import main
from convgen.codegen import files
from convgen.tools import reference
from tests.support import ROOT, assert_close, python, tensor, write_spec

SPEC = """
[ops.block]
op = "conv"
dims = 2
kernel_size = 3
padding = 1
bias = true
residual = true
activation = "silu"

[ops.convgen]
op = "conv_transpose"
dims = 1
kernel_size = 4
stride = 2
in_channels = 4
out_channels = 2
dtype = "float32"
"""


@pytest.fixture
def build(tmp_path):
    spec = write_spec(tmp_path, SPEC)
    return lambda *options, folder="my_ops": main(["build", str(spec), "-o", str(tmp_path / folder), *options])


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: importlib.import_module("my_ops")
    sys.modules.pop("my_ops", None)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_built_op_is_differentiable_and_runs_the_packages_own_kernels(build, load, cache):
    assert build() == 0
    tensors = [tensor(*shape).requires_grad_() for shape in ((2, 4, 5, 5), (6, 4, 3, 3), (6,), (2, 6, 5, 5))]
    with convgen.trace() as calls:
        result = load().block(*tensors)
        result.sum().backward()
    assert_close(result, reference.evaluate("conv", *tensors, padding=1, activation="silu"))
    assert [call.origin for call in calls] == ["package"] * 3 and not cache.exists()


def test_what_the_spec_states_is_checked_at_each_call(build, load):
    build()
    ops = load()
    assert ops.convgen(tensor(1, 4, 3), tensor(4, 2, 4)).shape == (1, 2, 8)
    for arguments, said in [
        ((tensor(1, 3, 3), tensor(3, 2, 4)), "in_channels = 4"),
        ((tensor(1, 4, 3), tensor(4, 2, 3)), r"use \(4, 2, 4\)"),
        ((tensor(1, 4, 3).double(), tensor(4, 2, 4).double()), 'dtype = "float32"'),
        ((tensor(1, 4, 3, 3), tensor(4, 2, 4)), "dims = 1"),
    ]:
        with pytest.raises(convgen.SpecError, match=f'my_ops, op "convgen": .*{said}'):
            ops.convgen(*arguments)
    with pytest.raises(convgen.SpecError, match="bias is None"):
        ops.block(tensor(1, 1, 3, 3), tensor(1, 1, 3, 3), None, tensor(1, 1, 3, 3))


def test_a_kernel_from_other_templates_is_passed_over(build, load, tmp_path):
    build()
    for path in (tmp_path / "my_ops").glob("[!_]*.py"):
        path.write_text(path.read_text().replace("# key: ", "# key: 0") + "\nraise SystemExit\n")
    x, weight = tensor(1, 4, 3), tensor(4, 2, 4)
    with convgen.trace() as calls:
        assert_close(load().convgen(x, weight), reference.evaluate("conv_transpose", x, weight, stride=2))
    assert calls[0].origin != "package"


def test_the_same_spec_builds_the_same_files_anywhere(build, tmp_path):
    build()
    assert (
        python("-m", "convgen", "build", tmp_path / "ops.toml", "-o", tmp_path / "other", PYTHONHASHSEED=7).returncode
        == 0
    )
    assert contents(tmp_path / "my_ops") == contents(tmp_path / "other")


def test_check_fails_on_any_difference_and_a_build_mends_it(build, tmp_path):
    assert build("--check") == 1 and not (tmp_path / "my_ops").exists()
    assert (build(), build("--check")) == (0, 0)
    (tmp_path / "my_ops" / "notes.py").write_text("mine")
    before = set(contents(tmp_path / "my_ops"))
    assert (build("--only", "block", "--check"), build("--only", "block"), build("--only", "block", "--check")) == (
        1,
        0,
        0,
    )
    assert "notes.py" in set(contents(tmp_path / "my_ops")) < before


def test_a_file_that_it_did_not_write_is_never_overwritten(build, tmp_path, capsys):
    (tmp_path / "my_ops").mkdir()
    (tmp_path / "my_ops" / "__init__.py").write_text("mine")
    assert build() == 2 and "did not write it" in capsys.readouterr().err
    assert contents(tmp_path / "my_ops") == {"__init__.py": b"mine"}


def test_a_failure_leaves_nothing_behind(build, tmp_path, monkeypatch):
    assert (
        build(folder="my-ops")
        == build(folder="ops.toml/inner")
        == build(folder="x" * 300)
        == build(folder="torch")
        == 2
    )

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert build(folder="deep/my_ops") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["ops.toml"]


def test_bad_input_exits_2_with_a_message_and_no_traceback(tmp_path):
    spec = write_spec(tmp_path, SPEC + "groups = 3\n")
    done = python("-m", "convgen", "build", spec, "-o", tmp_path / "my_ops")
    said = f'convgen: {spec}, op "convgen": in_channels = 4 cannot be split into groups = 3. Use 1 or 2.\n'
    assert (done.returncode, done.stdout, done.stderr) == (2, "", said)
    assert not (tmp_path / "my_ops").exists()


def test_a_package_of_format_1_still_opens():
    namespace = {"__file__": str(ROOT / "tests" / "absent" / "__init__.py")}
    table = '{"op": "conv", "dims": 1, "kernel_size": 2, "padding": [[1, 0]], "bias": True}'
    exec(
        f"import convgen.runtime.package\nops = convgen.runtime.package.bind(__file__, format=1, ops={{'f': {table}}})",
        namespace,
    )
    x, weight, bias = tensor(1, 2, 4), tensor(2, 2, 2), tensor(2)
    assert_close(
        namespace["ops"]["f"](x, weight, bias=bias), reference.evaluate("conv", x, weight, bias, padding="causal")
    )
    with pytest.raises(convgen.SpecError, match="Upgrade convgen"):
        convgen.runtime.package.bind(namespace["__file__"], format=2, ops={})


def test_a_kernel_cut_short_in_a_package_is_never_run(tmp_path, monkeypatch):
    spec = '[ops.a]\nop = "conv"\ndims = 1\nkernel_size = 6\nin_channels = 12\nout_channels = 20\n'
    assert main(["build", str(write_spec(tmp_path, spec)), "-o", str(tmp_path / "cut_ops")]) == 0
    monkeypatch.syspath_prepend(tmp_path)
    op, x, weight = importlib.import_module("cut_ops").a, tensor(1, 12, 9), tensor(20, 12, 6)
    # Without its seal it is whole, as in packages that predate seals. Without its store it would still parse.
    for end, origins in (("\n\n# sha256", {"package"}), ("        tl.store(y_ptr", {"rendered", "cache"})):
        for path in (tmp_path / "cut_ops").glob("gemm_forward*.py"):
            path.write_text(path.read_text().rpartition(end)[0])
        convgen.runtime.gpu.kernels._load.cache_clear()
        convgen.runtime.entry.forget()
        with convgen.trace() as calls:
            torch.testing.assert_close(op(x, weight), torch.nn.functional.conv1d(x, weight))
        assert calls[0].origin in origins


def test_a_pipe_in_the_folder_is_not_read(build, tmp_path):
    (tmp_path / "my_ops").mkdir()
    os.mkfifo(tmp_path / "my_ops" / "__init__.py")
    assert (build("--check"), build()) == (1, 2)


def test_what_a_killed_build_left_goes_with_the_next(build, tmp_path):
    code = "import os, sys; from convgen.cli import main; os.replace = lambda *_: os.kill(os.getpid(), 9); main()"
    folder = tmp_path / "my_ops"
    assert python("-c", code, "build", tmp_path / "ops.toml", "-o", folder).returncode == -signal.SIGKILL
    left = contents(folder)
    assert left and all(name.endswith(".tmp") for name in left)
    (folder / ".mine.tmp").write_text("mine")
    for _ in ("with files to write", "with none"):
        assert build() == 0
        assert [path.name for path in folder.glob(".*")] == [".mine.tmp"]
        (folder / min(left)).write_text("")


def test_any_writer_removes_a_killed_ones_files_and_spares_a_live_ones(tmp_path, monkeypatch):
    (tmp_path / f".{'0' * 32}.tmp").write_text("left")
    replace = os.replace

    def meanwhile(*paths):
        monkeypatch.setattr(os, "replace", replace)
        files.write_all({tmp_path / "second": "2"})
        replace(*paths)

    monkeypatch.setattr(os, "replace", meanwhile)
    files.write_all({tmp_path / "first": "1"})
    assert contents(tmp_path) == {"first": b"1", "second": b"2"}


# The spec of the packages in tests/fixtures, whose `__init__.py` has no seal.
OLD_SPEC = """
[ops.block]
op = "conv"
dims = 1
kernel_size = 3
padding = "causal"
bias = true
activation = "relu"
in_channels = 5
out_channels = 20

[ops.shrink]
op = "max_pool"
dims = 1
kernel_size = 2
in_channels = 20
"""
EDITS = {
    "a function": ("__init__.py", lambda text: text + "\n\ndef mine():\n    return 1\n"),
    "a comment": ("__init__.py", lambda text: text.replace("\nimport", "\n# mine\nimport")),
    "a body": ("__init__.py", lambda text: text.replace('["shrink"](x)', '["shrink"](x) * 2')),
    "a table": ("__init__.py", lambda text: text.replace('"causal"', '"same"')),
    "no Python": ("__init__.py", lambda text: text + "def ("),
    "a kernel": ("gemm_weight_k3_*.py", lambda text: text.replace("import triton\n", "import triton  # mine\n")),
    "a kernel's seal": ("gemm_weight_k3_*.py", lambda text: text.rpartition("# sha256")[0] + "# mine\n"),
}


@pytest.fixture(params=["today's", "package_format_1"])
def built(request, tmp_path, build):
    write_spec(tmp_path, OLD_SPEC)
    if request.param == "today's":
        build()
    else:
        shutil.copytree(ROOT / "tests" / "fixtures" / request.param, tmp_path / "my_ops")
    return tmp_path / "my_ops"


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_is_neither_overwritten_nor_removed(built, build, edit, capsys):
    pattern, change = EDITS[edit]
    path = min(built.glob(pattern))
    path.write_text(change(path.read_text()))
    before = contents(built)
    for options in [()] if edit == "a table" else [(), ("--only", "shrink")]:
        assert build(*options) == 2 and f"{path} was edited" in capsys.readouterr().err
    assert contents(built) == before
    path.unlink()
    assert (build(), build("--check")) == (0, 0)


@pytest.mark.parametrize("spec", [OLD_SPEC, OLD_SPEC.replace('"causal"', '"same"'), SPEC], ids=["same", "near", "far"])
def test_a_package_that_nobody_edited_is_built_again_from_any_spec(built, build, tmp_path, spec):
    write_spec(tmp_path, spec)
    assert (build(), build(folder="fresh")) == (0, 0)
    assert contents(built) == contents(tmp_path / "fresh")


def test_a_released_package_is_up_to_date_under_its_old_names_until_a_kernel_differs(build, tmp_path, capsys):
    write_spec(tmp_path, OLD_SPEC)
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "release_5b7a48b" / "package", tmp_path / "my_ops")
    build(folder="fresh")
    later = sorted(name for name in contents(tmp_path / "fresh") if re.search("tma_store|widening|narrowing", name))
    assert build("--check") == 1 and capsys.readouterr().out.split("--check.")[1].split() == later
    for name in later:  # kernels that the release lacked
        shutil.copy(tmp_path / "fresh" / name, folder)
    assert build("--check") == 0
    old = folder / "gemm_weight_k3_6ed50d7a.py"
    old.write_text(files.sealed(old.read_text().rpartition("\n\n# sha256")[0].replace("box_w < ", "box_w <= ")))
    capsys.readouterr()
    assert build("--check") == 1
    assert capsys.readouterr().out.split()[-3:] == ["--check.", old.name, "gemm_weight_k3_p2_6ed50d7a.py"]
    assert build() == 0 and contents(folder) == contents(tmp_path / "fresh")


def test_a_package_from_before_all_seals_is_built_again(build, tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "package_format_1_unsealed", tmp_path / "my_ops")
    assert (build(), build("--check")) == (0, 0)


def test_a_missing_seal_other_line_ends_and_a_file_cut_short_are_no_edits(build, tmp_path):
    build()
    init, kernel = tmp_path / "my_ops" / "__init__.py", tmp_path / "my_ops" / "reduce.py"
    init.write_text(init.read_text().rpartition("\n\n# sha256")[0], newline="\r\n")
    assert build("--check") == 0
    kernel.write_text(kernel.read_text()[:-200])
    assert (build("--check"), build(), build("--check")) == (1, 0, 0)


def test_a_name_from_the_standard_library_gets_a_note(build, capsys):
    assert build(folder="random") == 0 and "hides Python's own random" in capsys.readouterr().err
