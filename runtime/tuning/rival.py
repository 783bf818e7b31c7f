"""What a generated kernel races against. A verdict holds only for the rival that it was reached with."""

import contextlib

import torch

from convgen.codegen.specs.spec import Spec

_WITHOUT_CUDNN, _BENCHMARK = "PyTorch without cuDNN", ", benchmark"


def of(spec: Spec) -> str:
    """In words, as entries store it."""
    return "PyTorch" if spec.pool or spec.sparse else of_convolutions()


def of_convolutions() -> str:
    if not torch.backends.cudnn.enabled:
        return _WITHOUT_CUDNN
    version = None
    with contextlib.suppress(RuntimeError):  # PyTorch will not name a cuDNN that is older than its own
        version = torch.backends.cudnn.version()
    return f"cuDNN {version or 'of unknown version'}{_BENCHMARK if torch.backends.cudnn.benchmark else ''}"


def is_the_default(rival: str) -> bool:
    return rival != _WITHOUT_CUDNN and not rival.endswith(_BENCHMARK)
