"""CPU tensors that say they are on a GPU, and that refuse to mix with the host's as a GPU's do."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
# Only the clocks' fillers and the ceilings' matrices are this large. Nobody reads them, so they get no memory.
_HUGE = 2**24
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def install():
    """For this thread, which on a CPU also runs the backward pass."""
    torch.Generator, compile_, mode = _Generator, torch.compile, _Placement()
    mode.__enter__()

    def compile_for_the_cpu(*arguments, **keys):
        """Inductor would make code for the GPU that it was told of, so it sees the tensors as they are."""
        compiled = compile_(*arguments, **keys)

        def run(*arguments, **keys):
            with _pop_mode_temporarily():
                return compiled(*arguments, **keys)

        return run

    torch.compile = compile_for_the_cpu


def is_the_hosts(tensor):
    return hasattr(tensor.untyped_storage(), "is_the_hosts")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.place = _place(device)
        return made


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keys=None):
        keys, name = dict(keys or {}), function.__name__
        if function == Tensor.device.__get__:
            return _place_of(arguments[0])
        if function == Tensor.is_cuda.__get__:
            return _place_of(arguments[0]) == GPU
        if function in (Tensor.to, Tensor.cpu):
            return _moved(*arguments, **keys, **({"device": CPU} if function is Tensor.cpu else {}))
        if function in (torch.autograd.grad, torch.autograd.backward):
            with self._in_the_backward_pass(arguments[0]):
                return function(*arguments, **keys)

        tensors = [one for one in tree_leaves((arguments, keys)) if isinstance(one, Tensor)]
        if name in ("__getitem__", "__setitem__") and _place_of(tensors[0]) == GPU:  # it takes the host's indices
            tensors = tensors[:1]
        places = {_place_of(one) for one in tensors if one.dim() or _place_of(one) != CPU}
        if (asked := keys.get("device")) is not None:
            places = {_place(asked)}
            keys["device"] = _memory(function, arguments, keys) if places == {GPU} else asked
        places = places or {CPU}
        places |= {keys["generator"].place} if keys.get("generator") else set()
        if places >= {CPU, GPU} and name not in _MAY_MIX:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        result = function(*arguments, **keys)
        for one in tree_leaves(result) if places == {CPU} else ():
            if isinstance(one, Tensor):
                one.untyped_storage().is_the_hosts = True
        return result

    def _in_the_backward_pass(self, outputs):
        """A mode is off in the calls that it passes on. The engine takes along those that are on when it starts."""
        if any("CompiledFunction" in one.grad_fn.name() for one in tree_leaves(outputs)):
            return nullcontext()
        start = torch.autograd._engine_run_backward

        def start_within(*arguments, **keys):
            with self:
                return start(*arguments, **keys)

        return mock.patch.object(torch.autograd, "_engine_run_backward", start_within)


def _place(device):
    place = GPU if isinstance(device, int) else torch.device(device)
    return GPU if place.type == "cuda" else place


def _place_of(tensor):
    if tensor.is_meta:
        return GPU if tensor.numel() >= _HUGE else tensor.device
    return CPU if is_the_hosts(tensor) else GPU


def _memory(function, arguments, keys):
    is_huge = function in (torch.empty, torch.randn) and function(*arguments, device="meta").numel() >= _HUGE
    return "meta" if is_huge and "generator" not in keys else CPU


def _moved(tensor, *arguments, copy=False, **keys):
    device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **keys)
    before = _place_of(tensor)
    like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
    place = _place_of(like) if like is not None else before if device is None else _place(device)
    options = {"copy": copy or place != before, "memory_format": layout or torch.preserve_format}
    result = tensor.to(CPU if place == GPU else place, dtype or tensor.dtype, **options)
    if place == CPU:
        result.untyped_storage().is_the_hosts = True
    return result
