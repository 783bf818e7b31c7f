"""`convert` and `revert`. A converted module keeps its class, and gets methods of its own that reroute their calls.

Pickled models name the functions in this file, so those keep their names and arguments.
"""

import copy
import inspect
import operator
import re
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_variadic

from convgen import calling, functional, layouts, reach, rerouting
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.runtime.base import scopes, subclasses, torch_internals
from convgen.runtime.base.torch_internals import CONV_FORWARD, has_conv_methods
from convgen.runtime.pytorch import guarded

Model = TypeVar("Model", bound=nn.Module)

# The methods of PyTorch's own layers, unless something has replaced them already.
_PLAIN = tuple(
    method
    for methods in map(torch_internals.conv_methods, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
    if all(getattr(method, "__globals__", None) is vars(nn.modules.conv) for method in methods)
    for method in methods
)
_codes: WeakKeyDictionary[type, dict[tuple[Any, ...], CodeType]] = WeakKeyDictionary()


def convert(model: Model, *, channels_last: bool = False) -> Model:
    """Routes the model's convolutions and pools through convgen, in place, and returns it.

    With `channels_last`, each convolution's weight also moves to that layout, at any rank.
    """
    modules = _modules("convert", model)
    with blame("convert"):
        moving = layouts.weights(modules) if values.flag("channels_last", channels_last) else []
    for module in modules:
        _convert(module)
    for weight in moving:
        layouts.to_channels_last(weight)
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


def _convert(module: nn.Module) -> None:
    if parts := _parts(vars(module).get("__prepare_scriptable__")):
        _rebind(module, parts[1])  # it may come from an old pickle, or have been copied attribute by attribute
    # A mode slows every operator under it, so the methods that have no use for one get none.
    names = [name for name in reach.methods(module) if not _parts(vars(module).get(name))]
    for name in names:
        _install(module, name, vars(module).get(name))
    if names:
        vars(module)[torch_internals.REPLICATE] = partial(_replicate, module)
    vars(module)["__prepare_scriptable__"] = partial(_scriptable, module)
    vars(module)["__reduce_ex__"] = partial(_reduce, module)


def _install(module: nn.Module, name: str, earlier: Any) -> None:
    """`earlier` is what the instance had under that name, if anything."""
    plain = name == "forward" and earlier is None and hasattr(module, CONV_FORWARD) and has_conv_methods(module, _PLAIN)
    vars(module)[name] = _method(_layer_forward if plain else _rerouted, module, name, earlier)


def _method(function: Any, module: nn.Module, name: str, earlier: Any) -> Callable[..., Any]:
    """Does what `partial` of the same arguments would, but with code that only this method of this class has.

    Dynamo keeps compiled code, and its count of recompiles, with the code object.
    """
    kind = type(module)
    own = inspect.getattr_static(kind, name)
    binds = earlier is None and inspect.isfunction(own)
    body: Any = function if not binds else _rerouting(name) if function is _rerouted else _plain_forward
    code = _codes.setdefault(kind, {}).setdefault(
        (body.__code__, name, getattr(earlier, "__code__", None)),
        body.__code__.replace(co_name=re.sub(r"\W", "_", f"{kind.__qualname__}_{name}")),
    )
    twin = FunctionType(code, globals(), name, closure=body.__closure__)
    vars(twin)["original"] = function
    # `__wrapped__` is for those who inspect the signature.
    if binds:  # `torch.compile(model.forward)` would put one shared function around anything but a method
        vars(twin)["__wrapped__"] = own
        return MethodType(twin, module)
    method = _Partial(twin, module, name, earlier)
    vars(method)["__wrapped__"] = _unconverted(module, name, earlier)
    return method


class _Partial(partial[Any]):
    """Its function has no name by which a pickle could find it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _method, _parts(self)


def _parts(method: Any) -> tuple[Any, ...]:
    """Of a method that `convert` added: a function of this file, the module, and any other arguments. Else empty."""
    if isinstance(method, MethodType) and getattr(method.__func__, "__globals__", None) is globals():
        return vars(method.__func__)["original"], method.__self__, method.__name__, None
    if isinstance(method, partial) and getattr(method.func, "__globals__", None) is globals():
        return vars(method.func).get("original", method.func), *method.args
    return ()


def _unconverted(module: nn.Module, name: str, earlier: Any) -> Any:
    if earlier is not None:
        return earlier
    own = inspect.getattr_static(type(module), name)
    return own.__get__(module, type(module)) if hasattr(own, "__get__") else own


def _rebind(module: nn.Module, source: nn.Module) -> None:
    """Methods that were copied along with the attributes of `source` would still run that module."""
    for name, method in list(vars(module).items()):
        if (parts := _parts(method)) and parts[1] is source:
            function, _, *rest = parts
            vars(module)[name] = _method(function, module, *rest) if rest else partial(function, module)


def _remove(module: nn.Module) -> None:
    for name, method in list(vars(module).items()):
        if not (parts := _parts(method)):
            continue
        # Another library may have moved a method aside, to put its own in front.
        if parts[2:] in ((), (name, None)):
            del vars(module)[name]
        else:
            vars(module)[name] = _unconverted(*parts[1:])


def _rerouted(module: nn.Module, name: str, earlier: Any, /, *arguments: Any, **keys: Any) -> Any:
    with rerouting.Rerouting():
        if earlier is not None:
            return earlier(*arguments, **keys)
        return getattr(type(module), name)(module, *arguments, **keys)


def _rerouting(name: str) -> Callable[..., Any]:
    def method(module: nn.Module, /, *arguments: Any, **keys: Any) -> Any:
        with rerouting.Rerouting():
            # Looked up now, since parametrizations, lazy layers and FSDP2 change a module's class.
            return getattr(type(module), name)(module, *arguments, **keys)

    return method


def _layer_forward(module: Any, _name: str, _earlier: None, /, input: Tensor) -> Any:
    return _plain_forward(module, input)


def _plain_forward(module: Any, /, input: Tensor) -> Any:
    """PyTorch's own layer needs no mode, and its padding mode no padded copy."""
    # Dynamo traces this for each layer, and that is most of what converting adds to a compile. So it does little.
    if not has_conv_methods(module, _PLAIN):  # it has been patched since
        return _rerouted(module, "forward", None, input)
    weight, bias, mode = module.weight, module.bias, module.padding_mode
    if has_torch_function_variadic(input, weight, bias) and subclasses.must_see_call(map(type, (input, weight, bias))):
        with rerouting.Rerouting():
            return getattr(module, CONV_FORWARD)(input, weight, bias)
    padding = module.padding if mode == "zeros" else torch_internals.mode_padding(module)
    given = (input, weight, bias, module.stride, padding, module.dilation, module.groups, mode)
    if is_dynamo_compiling():
        from convgen.runtime.pytorch.graph_node import outside, run

        if guarded.in_stream:
            return outside("convgen.conversion:convolve", guarded.backend, given, {})
        return run("convgen.conversion:convolve", guarded.backend, guarded.has_trace, given, {})
    return convolve(*given)


def convolve(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any, mode: Any) -> Any:
    """What one of PyTorch's layers does with these."""
    dims = weight.ndim - 2

    def ours() -> Any:
        tensors = calling.conv_tensors(x, weight, bias)
        return functional.call_as_torch(
            "conv", dims, tensors, stride=stride, padding=padding, dilation=dilation, groups=groups, padding_mode=mode
        )

    def theirs() -> Any:
        padded, rest = x, padding
        if mode != "zeros":
            padded, rest = torch.nn.functional.pad(x, [cells for pair in reversed(padding) for cells in pair], mode), 0
        with scopes.own_operators.raised():
            return getattr(torch, f"conv{dims}d")(padded, weight, bias, stride, rest, dilation, groups)

    return rerouting.ours_or_theirs(f"conv{dims}d", x, ours, theirs)


def _replicate(module: nn.Module) -> nn.Module:
    """For DataParallel, which copies a module's attributes."""
    replica: nn.Module = getattr(type(module), torch_internals.REPLICATE)(module)
    _rebind(replica, module)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """For `copy.copy`, which would hand the copy these very methods. It looks for `__copy__` on the class alone."""
    recipe = type(module).__reduce_ex__(module, protocol)
    if isinstance(recipe, str):
        return recipe
    if len(recipe) < 3 or recipe[2] is None:  # as for a graph of `torch.fx`. Arguments cannot refer to their result
        return _converted, _reverted_twin(module).__reduce_ex__(protocol)[:2], *recipe[2:]
    return _blank, recipe[:2], (module, _with_partials(recipe[2])), *recipe[3:]


def _with_partials(state: Any, depth: int = 2) -> Any:
    """A pickle would look a method up by its name, and find the class's. What holds none of ours stays shared."""
    if parts := _parts(state):
        return partial(parts[0], *parts[1:])
    if not depth or not (isinstance(state, dict) or type(state) in (tuple, list)):
        return state
    old = list(state.values() if isinstance(state, dict) else state)
    new = [_with_partials(value, depth - 1) for value in old]
    if all(map(operator.is_, old, new)):
        return state
    return state | dict(zip(state, new, strict=True)) if isinstance(state, dict) else type(state)(new)


def _converted(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    _convert(module := make(*arguments))
    return module


def _blank(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    module = make(*arguments)
    vars(module)["__setstate__"] = partial(_fill, module)
    return module


def _fill(module: nn.Module, given: tuple[nn.Module, Any]) -> None:
    """`given` is the module that the state came from, which in a deep copy is this one, and the state."""
    del vars(module)["__setstate__"]
    module.__setstate__(given[1])
    _rebind(module, given[0])


def _scriptable(module: nn.Module) -> Any:
    """TorchScript gets an unconverted twin, whose children it may replace."""
    twin = _reverted_twin(module)
    return getattr(twin, "__prepare_scriptable__", lambda: twin)()


def _reverted_twin(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(
        {name: copy.copy(value) if isinstance(value, dict) else value for name, value in vars(module).items()}
    )
    _remove(twin)
    return twin
