"""The replay of a model's first steps keeps up with the tuner that it runs."""

from tests.support import python

SPEC = """
[ops.layer]
op = "conv"
dims = 1
kernel_size = 3
out_channels = 16
shapes = [[2, 16, 32]]
"""


def test_every_pass_of_a_layer_gets_a_whole_race(tmp_path):
    (tmp_path / "ops.toml").write_text(SPEC)
    done = python("-m", "benchmarks.first_step", tmp_path / "ops.toml", "--slowdown", "0", CONVGEN_TUNE="on")
    assert done.stdout.startswith("3 races") and "0 were cut short" in done.stdout, done.stdout + done.stderr
