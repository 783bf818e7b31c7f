"""What a command needs of this machine and of its specs."""

import os
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from convgen.codegen.errors import SpecError
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import steps
from convgen.runtime.base import settings
from convgen.runtime.gpu import triton_internals
from convgen.tools import report

if TYPE_CHECKING:
    import torch


def need_triton() -> None:
    if not triton_internals.installed():
        raise SpecError("this command needs Triton, which is not installed. Install it; it exists for Linux only.")


def need_shapes(specs: Sequence[Spec]) -> None:
    bare = [spec for spec in specs if not steps(spec)]
    if len(bare) == len(specs):
        raise SpecError(f"{bare[0].subject}: has no shapes to work on. Add shapes = [[batch, channels, ...]].")
    for spec in bare:
        report.note(f"{spec.subject}: left out, as it has no shapes.")


def cache_problem() -> str | None:
    try:
        settings.cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=settings.cache_dir()):
            return None
    except OSError as error:
        return (
            f"{settings.cache_dir()} cannot be written ({error.strerror}). Set CONVGEN_CACHE_DIR to a writable folder."
        )


def kernel_device() -> "torch.device":
    """The GPU, or else the CPU with Triton's interpreter switched on."""
    import torch

    need_triton()
    if not torch.cuda.is_available() and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu" if triton_internals.interpreting() or not torch.cuda.is_available() else "cuda")
