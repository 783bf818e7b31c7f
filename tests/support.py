"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import convgen
from convgen.tools import reference

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "benchmarks" / "workloads.toml"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1" else "cpu")
# The largest error, as a share of the largest expected value. For 16 bits that is about three roundings.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
TOLERANCES["tf32"] = 4e-3  # tensor cores cut both operands to 10 bits, towards zero


def tensor(*shape, dtype=torch.float32, channels_last=False, scale=1.0):
    values = (torch.randn(shape, dtype=torch.float64) * scale).to(DEVICE, dtype)
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else values


def assert_close(got, expected, what="result", tf32=False):
    assert got.shape == expected.shape, f"{what}: shape {tuple(got.shape)}, expected {tuple(expected.shape)}"
    error, size = (got.double() - expected).abs().max(), expected.abs().max()
    assert error <= TOLERANCES["tf32" if tf32 else got.dtype] * size, (
        f"{what}: off by {error:.3g} where values reach {size:.3g}"
    )


def check(op, x, weight, bias=None, residual=None, **options):
    """Compares the result and every gradient with the reference's, and returns the result and the trace."""
    given = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    given = {name: value.detach().requires_grad_() for name, value in given.items() if value is not None}
    wide = {name: value.detach().double().requires_grad_() for name, value in given.items()}
    expected = reference.evaluate(op, **wide, **options)
    with convgen.trace() as calls:
        result = getattr(convgen, op)(**given, **options)
        assert result.dtype == x.dtype
        assert_close(result, expected)
        grad = torch.randn_like(result)
        grads = torch.autograd.grad(result, list(given.values()), grad)
    for name, got, want in zip(
        given, grads, torch.autograd.grad(expected, list(wide.values()), grad.double()), strict=True
    ):
        assert_close(got, want, f"gradient of {name}")
    assert [call.pass_name for call in calls] == ["forward", "grad_input", "grad_weight"]
    assert {call.backend for call in calls} == {os.environ["CONVGEN_BACKEND"]}
    return result, calls


def python(*arguments, without=(), **variables):
    """Runs a new process, with these environment variables changed."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in variables.items()}}
    for name in without:
        environment.pop(name, None)
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment, check=False
    )


def write_spec(folder, text):
    (folder / "ops.toml").write_text(text, encoding="utf-8")
    return folder / "ops.toml"
