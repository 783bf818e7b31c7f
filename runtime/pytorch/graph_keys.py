"""What a call traces to depends on more than its node shows. PyTorch's cache of traced graphs must see that too."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from convgen.runtime.base import settings, torch_internals
from convgen.runtime.gpu import device
from convgen.runtime.passes import dispatch
from convgen.runtime.tuning import cache as tuning_cache
from convgen.runtime.tuning import rival
from convgen.runtime.tuning.entries import digest

# Reading the tuning cache once for each graph is enough.
_entries: WeakKeyDictionary[fx.Graph, str] = WeakKeyDictionary()


def key(graph: fx.Graph, backend: str, values: list[Any]) -> str:
    """Of all that a call on `values` depends on, other than its arguments and the settings that PyTorch keys on."""
    facts: list[object] = [sys.modules["convgen"].__version__, _source(), torch_internals.is_deterministic()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if backend == "auto" and tensors and device.kernels_can_race(tensors[0].device):
        racer = device.device_for(tensors[0].device)
        if graph not in _entries:
            _entries[graph] = tuning_cache.fingerprint()
        facts += [racer.model, racer.target, _entries[graph], tuning_cache.versions()]
        facts += [settings.tuning(racer.tunes_by_default), dispatch.tf32_allowed()]
        facts += [rival.of_convolutions()]
        # A graph for any size leaves a pass to PyTorch by what won at the sizes of its first call.
        sizes = [size for tensor in tensors if tensor.layout == torch.strided for size in tensor.shape]
        facts.append(list(map(torch_internals.example_size, sizes)))
    return digest(repr(facts))


@cache
def _source() -> str:
    """The version is not enough for those who install from a branch."""
    root, total = Path(__file__).parents[2], hashlib.sha256()
    folders = os.walk(root, followlinks=True)
    for path in sorted(Path(folder, name) for folder, _, names in folders for name in names):
        if path.suffix in (".py", ".jinja") and path.is_file():
            total.update(path.read_bytes())
    return total.hexdigest()
