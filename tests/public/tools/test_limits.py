"""Spec files at and past the limits, in a process whose memory and processor time are capped."""

import cProfile
import pstats

import pytest

from convgen.cli import main
from tests.support import python, write_spec

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from convgen.cli import main
sys.exit(main(sys.argv[1:]))
"""


def op(name="a", kind="conv", **keys):
    keys = {"dims": 1, "kernel_size": 3} | keys
    return f'[ops.{name}]\nop = "{kind}"\n' + "".join(f"{key} = {value}\n" for key, value in keys.items())


PAST = {
    "axes": (op(dims=10**9), "dims"),
    "taps": (op(dims=6, kernel_size=2**31 - 1), "too many taps"),
    "sparse taps": (op(kind="sparse_conv", kernel_size=2**15 + 1), "too many taps"),
    "channels": (op(in_channels=2**20 + 1), "in_channels"),
    "stride": (op(stride=2**31), "stride"),
    "padding": (op(dilation=2**31 - 1, padding='"full"'), "padding"),
    "an axis": (op(out_channels=1, shapes=[[1, 1, 2**31]]), "shapes[0][2]"),
    "shapes": (op(out_channels=1, shapes=[[1, 1, 9]] * 257), "at most 256"),
    "digits": (op(stride="9" * 10**6), "not valid TOML"),
}


@pytest.mark.parametrize("name", PAST)
def test_what_is_past_a_limit_is_refused_and_writes_nothing(tmp_path, name):
    done = python("-c", CAPPED, "build", write_spec(tmp_path, PAST[name][0]), "-o", tmp_path / "built")
    assert done.returncode == 2 and PAST[name][1] in done.stderr and len(done.stderr) < 500, done.stderr[-500:]
    assert not (tmp_path / "built").exists()


def test_a_file_with_no_end_is_refused():
    done = python("-c", CAPPED, "explain", "/dev/zero")
    assert done.returncode == 2 and "4 MiB" in done.stderr


def test_what_is_at_the_limits_builds_small_files_and_is_explained(tmp_path):
    most = 2**31 - 1
    text = op("a", kernel_size=2**20, groups='"depthwise"', shapes=[[1, 8, 2**20 + 9]])
    text += op(
        "b",
        "conv_transpose",
        stride=most,
        dilation=most - 1,
        kernel_size=2,
        padding=most // 4,
        out_channels=2,
        shapes=[[1, 1, 1]],
    )
    text += op("c", "max_pool", dims=2, kernel_size=2**10, shapes=[[1, 1, 2**12, 2**12]])
    for command in (["explain"], ["build", "-o", tmp_path / "built"]):
        done = python("-c", CAPPED, *command, write_spec(tmp_path, text))
        assert done.returncode == 0, done.stderr[-500:]
    assert max(path.stat().st_size for path in (tmp_path / "built").iterdir()) < 20_000


@pytest.mark.parametrize("few", [10, pytest.param(100, marks=pytest.mark.long)])
def test_ten_times_the_ops_take_ten_times_the_work(tmp_path, few):
    def calls(count, first):
        text = "".join(op(f"a{index}", "sum_pool", kernel_size=first + index) for index in range(count))
        with cProfile.Profile() as profile:
            assert main(["build", str(write_spec(tmp_path, text)), "-o", str(tmp_path / f"built{first}")]) == 0
        return pstats.Stats(profile).total_calls

    calls(1, 50)  # so that loading the templates is not counted
    assert 8 < calls(10 * few, 1000) / calls(few, 100) < 12


@pytest.mark.parametrize(
    "text",
    [
        op('"a(): pass\\nopen(1)\\ndef b"'),
        op("__builtins__"),
        op(padding='"same\\"); open(1) #"'),
        op(activation='["leaky_relu", "0.1; open(1)"]'),
        op(dtype='"{{ 7 * 7 }}"'),
    ],
)
def test_text_that_looks_like_code_is_refused(tmp_path, text):
    assert main(["build", str(write_spec(tmp_path, text)), "-o", str(tmp_path / "built")]) == 2
    assert not (tmp_path / "built").exists()
