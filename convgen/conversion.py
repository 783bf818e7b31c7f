"""`convert` and `revert`. A converted module keeps its class, and gets methods of its own that reroute their calls.

Pickled models name the functions in this file, so those keep their names and arguments.
"""

import copy
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from convgen import calling, functional, reach, rerouting
from convgen.codegen.errors import SpecError
from convgen.runtime import graphs, scopes, torch_internals

Model = TypeVar("Model", bound=nn.Module)

# The methods of PyTorch's own layers, unless something has replaced them already.
_PLAIN = [
    methods
    for methods in map(torch_internals.conv_methods, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
    if all(getattr(method, "__globals__", None) is vars(nn.modules.conv) for method in methods)
]


def convert(model: Model) -> Model:
    """Routes the model's convolutions and pools through convgen, in place, and returns it."""
    for module in _modules("convert", model):
        # A mode slows every operator under it, so the methods that have no use for one get none.
        names = [name for name in reach.methods(module) if not _is_ours(vars(module).get(name))]
        for name in names:
            _install(module, name, vars(module).get(name))
        if names:
            vars(module)[torch_internals.REPLICATE] = partial(_replicate, module)
        vars(module)["__prepare_scriptable__"] = partial(_scriptable, module)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, in place, and returns the model."""
    for module in _modules("revert", model):
        _remove(module)
    return model


def _modules(function: str, model: Any) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise SpecError(f"{function}: the model is a {type(model).__name__}. Pass a torch.nn.Module.")
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) and function == "convert":
            raise SpecError(
                f"convert: {name or 'the model'} is TorchScript, whose calls cannot be rerouted. "
                "Convert the module that it was made from."
            )
    return list(modules.values())


def _install(module: nn.Module, name: str, earlier: Any) -> None:
    """`earlier` is what the instance had under that name, if anything. A partial is what PyTorch's tracers unwrap."""
    plain = name == "forward" and earlier is None and _is_plain_layer(module)
    method = partial(_layer_forward if plain else _rerouted, module, name, earlier)
    vars(method)["__wrapped__"] = earlier or getattr(module, name)  # for those who inspect its signature
    vars(module)[name] = method


def _remove(module: nn.Module) -> None:
    for name, method in list(vars(module).items()):
        if not _is_ours(method):
            continue
        # Another library may have moved a method aside, to put its own in front.
        if len(method.args) == 1 or method.args[1:] == (name, None):
            del vars(module)[name]
        else:
            vars(module)[name] = method.__wrapped__


def _is_ours(method: Any) -> bool:
    return isinstance(method, partial) and method.func in (_rerouted, _layer_forward, _replicate, _scriptable)


def _rerouted(module: nn.Module, name: str, earlier: Any, /, *arguments: Any, **keys: Any) -> Any:
    with rerouting.Rerouting():
        if earlier is not None:
            return earlier(*arguments, **keys)
        # Looked up now, since parametrizations, lazy layers and FSDP2 change a module's class.
        return getattr(type(module), name)(module, *arguments, **keys)


def _layer_forward(module: Any, _name: str, _earlier: None, /, input: Tensor) -> Any:
    """PyTorch's own layer needs no mode, and its padding mode no padded copy."""
    if not (isinstance(input, Tensor) and _is_plain_layer(module)):  # it may have been patched since
        return _rerouted(module, "forward", None, input)
    tensors = calling.operands(input, module.weight, module.bias)
    keys = {key: getattr(module, key) for key in ("stride", "padding", "dilation", "groups", "padding_mode")}
    if module.padding_mode != "zeros":
        keys["padding"] = torch_internals.mode_padding(module)
    if torch.compiler.is_dynamo_compiling():
        return graphs.add_call("convgen.conversion:convolve", len(module.kernel_size), tensors, **keys)
    return convolve(len(module.kernel_size), tensors, **keys)


def convolve(dims: int, tensors: dict[str, Any], **keys: Any) -> Any:
    def theirs() -> Any:
        x, weight, bias, padding = tensors["x"], tensors["weight"], tensors.get("bias"), keys["padding"]
        if keys["padding_mode"] != "zeros":
            cells = [cells for pair in reversed(padding) for cells in pair]
            x, padding = torch.nn.functional.pad(x, cells, keys["padding_mode"]), 0
        with scopes.own_operators.raised():
            return getattr(torch, f"conv{dims}d")(
                x, weight, bias, keys["stride"], padding, keys["dilation"], keys["groups"]
            )

    ours = partial(functional.call_as_torch, "conv", dims, tensors, **keys)
    return rerouting.ours_or_theirs(f"conv{dims}d", tensors["x"], ours, theirs)


def _replicate(module: nn.Module) -> nn.Module:
    """DataParallel copies a module's attributes, so the copy's methods would still run the original."""
    replica: nn.Module = getattr(type(module), torch_internals.REPLICATE)(module)
    for name, method in list(vars(replica).items()):
        if _is_ours(method):
            vars(replica)[name] = partial(method.func, replica, *method.args[1:])
    return replica


def _scriptable(module: nn.Module) -> Any:
    """TorchScript gets an unconverted twin, whose children it may replace."""
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
    )
    _remove(twin)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


def _is_plain_layer(module: nn.Module) -> bool:
    forward, convolve = torch_internals.conv_methods(type(module))
    is_patched = torch_internals.CONV_FORWARD in vars(module)
    return not is_patched and any(forward is first and convolve is second for first, second in _PLAIN)
