"""`convgen doctor`: versions, the device, and what works here. Each "yes" comes from running the thing."""

import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import convgen
from convgen.codegen.errors import SpecError
from convgen.runtime.base import scopes, settings
from convgen.runtime.gpu import triton_internals
from convgen.tools import machine, report
from convgen.tools.report import Report

_SPEC = """
[ops.probe]
op = "conv"
dims = 1
kernel_size = 3
out_channels = 16
dtype = "float16"
layout = "channels_last"
shapes = [[1, 16, 20]]
"""


def doctor() -> Report:
    versions = {"convgen": convgen.__version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "triton", "numpy", "jinja2")}
    gpus, torch_problem = _gpus()
    no_triton = None if triton_internals.installed() else "Triton is not installed; it exists for Linux only"
    cannot_run = torch_problem or no_triton
    kernels = cannot_run or _command_problem("verify")
    on_gpu = bool(gpus) and os.environ.get("TRITON_INTERPRET") != "1"
    no_gpu = "TRITON_INTERPRET=1 is set" if gpus else "PyTorch sees no GPU"

    # None means that it works.
    problems = {
        "settings": _settings_problem(),
        "cache": machine.cache_problem(),
        "torch backend": torch_problem,
        "kernels on a GPU": kernels if on_gpu else no_gpu,
        **({} if on_gpu else {"kernels in the interpreter": kernels}),
        "compiling for sm_90": cannot_run or _command_problem("compile", "--target", "sm_90", "--passes", "forward"),
    }
    variables = ("CONVGEN_BACKEND", "CONVGEN_TUNE", "CONVGEN_TUNE_BUDGET", "TRITON_INTERPRET")
    facts = {**versions, "gpus": ", ".join(gpus) or "none", "cache": str(settings.cache_dir())}
    facts |= {name: os.environ[name] for name in variables if name in os.environ}
    lines = report.table(("", ""), facts.items())[1:]
    lines += report.table(("", ""), ((name, f"no: {why}" if why else "yes") for name, why in problems.items()))
    data = {
        "versions": versions,
        "gpus": gpus,
        "cache": str(settings.cache_dir()),
        "checks": {name: {"works": why is None, "reason": why} for name, why in problems.items()},
    }
    # A missing GPU or Triton is a fact about the machine. Anything else is a fault.
    return Report(data, lines, failed=any(why not in (None, no_gpu, no_triton) for why in problems.values()))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> tuple[list[str], str | None]:
    try:
        import torch

        with scopes.backend("torch"):
            convgen.conv(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())], None
    except Exception as error:  # whatever is broken is what the user came to find out
        return [], f"{type(error).__name__}: {error}"


def _settings_problem() -> str | None:
    try:
        scopes.current_backend()
        settings.tuning(default=True)
        settings.tuning_budget()
    except SpecError as error:
        return str(error)
    return None


def _command_problem(command: str, *options: str) -> str | None:
    """Runs a command on a tiny spec in a process of its own, so that a crash becomes a finding."""
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder) / "probe.toml"
        spec.write_text(_SPEC)
        environment = os.environ | {"CONVGEN_TUNE": "off", "CONVGEN_CACHE_DIR": folder}
        arguments = [sys.executable, "-m", "convgen", command, str(spec), *options]
        done = subprocess.run(arguments, capture_output=True, text=True, env=environment, check=False)
    said = (done.stdout.strip() or done.stderr.strip()).splitlines()
    return None if done.returncode == 0 else " ".join(said[-2:]) or f"it ended with status {done.returncode}"
