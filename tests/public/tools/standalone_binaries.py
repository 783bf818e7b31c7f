"""Prints the binaries and grids that a listed layer launches for an H100: through convgen, and standing alone."""

import contextlib
import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from triton import knobs

import convgen
from convgen.cli import main
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs import specfile
from convgen.codegen.step import steps
from convgen.runtime.gpu import device, triton_internals
from convgen.tools import samples

SPEC = """
[ops.dense]
op = "conv"
dims = 2
in_channels = 64
out_channels = 64
kernel_size = 3
padding = 1
bias = true
activation = "relu"
dtype = "bfloat16"
layout = "channels_last"
shapes = [[16, 64, 32, 32]]
"""
folder, gpu, grids, hashes = Path(sys.argv[1]), device.Device(), [], []
gpu.target = TARGETS["sm_90"]
(folder / "dense.toml").write_text(SPEC)
with contextlib.redirect_stdout(sys.stderr):
    main(["build", str(folder / "dense.toml"), "-o", str(folder / "for_h100"), "--standalone"])
sys.path.append(str(folder))
alone = importlib.import_module("for_h100")
triton_internals.use_stand_in_driver(gpu.target, grids.append)
knobs.compilation.listener = lambda *, metadata, **_: hashes.append(metadata["hash"])


def launched(op, given):
    grids.clear(), hashes.clear()
    result = op(given)
    torch.autograd.grad(result, list(given.values()), torch.zeros_like(result))
    return hashes.copy(), grids.copy()


(step,), place = steps(specfile.load(folder / "dense.toml")[0]), torch.device("cpu")
with (
    mock.patch.object(device, "device_for", lambda _: gpu),
    mock.patch.object(alone._launching.Stage, "_target", lambda *_: "sm_90"),
    convgen.backend("triton"),
):
    given = {name: one.requires_grad_() for name, one in samples.arguments(step, place).items()}
    ours, its = launched(samples.bound(step, place), given), launched(lambda given: alone.dense(**given), given)
print(json.dumps(dict(zip(("binaries", "grids"), zip(ours, its, strict=True), strict=True))))
