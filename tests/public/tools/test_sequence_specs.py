"""The commands, on specs with the keys for sequences."""

import importlib
import json

import pytest
import torch

import convgen
from convgen.cli import main
from convgen.tools import reference_sequences
from tests.support import DEVICE, assert_close, tensor, write_spec

SPECS = """
[ops.packed]
dims = 1
in_channels = 8
kernel_size = 4
padding = "causal"
groups = "depthwise"
bias = true
activation = "silu"
sequence_ids = true
prefix = true
return_prefix = true
shapes = [[2, 8, 16]]

[ops.decode]
dims = 1
in_channels = 8
kernel_size = 4
padding = "causal"
groups = "depthwise"
state = true
state_slots = true
shapes = [[2, 8, 1]]

[ops.dense]
dims = 1
in_channels = 2
out_channels = 3
kernel_size = 3
padding = "same"
sequence_ids = true
shapes = [[1, 2, 6]]
""".replace("\ndims", '\nop = "conv"\ndims')


@pytest.mark.usefixtures("cache")
def test_the_commands_take_such_specs_and_a_package_runs_them(tmp_path, capsys, monkeypatch):
    def run(command, *others):
        assert main([command, str(write_spec(tmp_path, SPECS)), *map(str, others)]) == 0
        return capsys.readouterr().out

    checks = json.loads(run("verify", "--json"))["checks"]
    assert {"next prefix", "state", "grad_prefix", "grad_weight"} <= {row["pass"] for row in checks}
    assert "decoding" in run("explain")
    assert len(json.loads(run("tune", "--json", "--only", "packed", "--only", "decode"))["results"]) == 3
    run("build", "-o", tmp_path / "my_sequences")
    monkeypatch.syspath_prepend(tmp_path)
    built = importlib.import_module("my_sequences")
    x, weight, bias, prefix = tensor(2, 8, 16), tensor(8, 1, 4), tensor(8), tensor(2, 8, 3)
    ids, state = torch.tensor([[0] * 16, [0] * 9 + [1] * 7], dtype=torch.int32, device=DEVICE), tensor(5, 8, 3)
    with convgen.trace() as calls:
        got = built.packed(x, weight, bias, prefix, ids)
        built.decode(x[..., :1], weight, state, ids.new_tensor([4, 0]))
    assert [call.origin for call in calls] == ["package"] * 2 and calls[0].choice == "cache"
    expected = reference_sequences.evaluate(
        x, weight, bias, prefix=prefix, sequence_ids=ids, activation="silu", groups="depthwise", padding="causal"
    )
    assert_close(got[0], expected)
    assert torch.equal(state[[4, 0], :, -1], x[..., 0])
