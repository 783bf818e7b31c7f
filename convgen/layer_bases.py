"""The bases of `convgen.nn`'s layers: their `forward`, as Python, `torch.fx` and TorchScript each run it.

A layer's twin is the class of the same name in `torch.nn`. A script runs the twin's code where that is safe, and
otherwise records the call through `layer_calls`.
"""

from collections.abc import Callable
from itertools import cycle
from types import FunctionType
from typing import Any, ClassVar

from torch import Tensor, fx, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.overrides import has_torch_function_variadic

from convgen import calling, layer_calls, rerouting
from convgen.codegen.errors import SpecError
from convgen.layer_calls import layer, layer_with_indices
from convgen.layer_fusing import Fusing
from convgen.runtime.base import scopes, subclasses, torch_internals
from convgen.runtime.base.torch_internals import CONV_FORWARD

fx.wrap("layer")
fx.wrap("layer_with_indices")


def _renamed(function: Any, name: str) -> FunctionType:
    """TorchScript knows a method by the function's own name."""
    copy = FunctionType(function.__code__, function.__globals__, name, function.__defaults__, function.__closure__)
    copy.__annotations__ = function.__annotations__
    return copy


class _Layer(nn.Module):
    """TorchScript reads the properties here once, as constants, and compiles only the branches that they choose.

    `__prepare_scriptable__` would be simpler, but what it returns takes the layer's place in the user's own model.
    """

    dims: int
    _twins_method: Callable[..., Tensor]
    _TWINS_METHOD: ClassVar[str] = "forward"
    _CONSTANTS: ClassVar[tuple[str, ...]] = ("_scripts_as_twin", "_gives_indices", "_text")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("__constants__", "__jit_unused_properties__"):
            owners = [cls] if name in vars(cls) else cls.__bases__
            names = [one for owner in owners for one in getattr(owner, name, ())]
            setattr(cls, name, list(dict.fromkeys([*names, *cls._CONSTANTS])))
        if cls.__module__ == "convgen.nn" and (twin := getattr(nn, cls.__name__, None)):
            cls._twins_method = _renamed(getattr(twin, cls._TWINS_METHOD), "_twins_method")

    def _call(self) -> tuple[str, dict[str, Any]]:
        """The name and the keys for `layer_calls.run`."""
        raise NotImplementedError

    def _twin_can_run(self) -> bool:
        """Whether there is a twin in `torch.nn` that knows these arguments."""
        return False

    def _run(self, given: tuple[Any, ...], tensors: dict[str, Any], **more: Any) -> Any:
        """`given` is what the twin's method would take."""
        if has_torch_function_variadic(*tensors.values()):
            kinds = [type(one) for one in tensors.values()]
            if any(issubclass(kind, fx.Proxy) for kind in kinds):
                if "operands" in more:
                    raise SpecError("torch.fx cannot record a layer with operands. Use torch.export.")
                x, second, bias, *_ = (*tensors.values(), None, None)
                if self._gives_indices:
                    return layer_with_indices(self._text, x)
                return layer(self._text, x, second, bias, more.get("output_size"))
            # A subclass with a function of its own expects the very call that PyTorch's layer makes.
            if subclasses.must_see_call(kinds) and self._twin_can_run():
                with rerouting.Rerouting():
                    return self._twins_method(*given)
        name, keys = self._call()
        return layer_calls.run(name, self.dims, tensors, keys | more if more else keys)

    @property
    def _scripts_as_twin(self) -> bool:
        """Such a script runs without convgen, and without Python."""
        return self._twin_can_run() and scopes.current_backend() != "triton"

    @property
    def _gives_indices(self) -> bool:
        return bool(getattr(self, "return_indices", False))

    @property
    def _text(self) -> str:
        name, keys = self._call()
        return layer_calls.text(name, self.dims, keys)


class _Convolves(_Layer, Fusing):
    """What all convolution layers share."""

    # TorchScript has no type for an attribute that is a tuple of any length.
    _CONSTANTS: ClassVar[tuple[str, ...]] = (*_Layer._CONSTANTS, "kernel_size", "stride", "dilation")

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Any
    dilation: tuple[int, ...]
    groups: int
    padding_mode: Any
    weight: Tensor
    bias: Tensor | None

    def _convolved(self, given: tuple[Any, ...], tensors: dict[str, Any], operands: Any, **more: Any) -> Any:
        if (self._fused or operands is not None) and (own := self._operands(operands)):
            calling.add_fused("conv", tensors, more, own)
        return self._run(given, tensors, **more)

    @property
    def _text(self) -> str:
        if self._own_operands or "moments" in dict(self._fused):
            raise SpecError(
                "TorchScript and torch.fx cannot record a layer with operands or moments. Use torch.export."
            )
        return super()._text

    def _call(self) -> tuple[str, dict[str, Any]]:
        keys = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        op, own = ("conv_transpose", "output_padding") if self.transposed else ("conv", "padding_mode")
        keys[own] = getattr(self, own)
        return op, keys | dict(self._fused) if self._fused else keys

    def _twin_can_run(self) -> bool:
        if self._fused or not hasattr(self, "_twins_method") or not isinstance(self.padding_mode, str):
            return False
        if isinstance(self.padding, str):
            return self.padding in ("same", "valid") and max(self.stride) == 1 and not self.transposed
        if not all(isinstance(pad, int) for pad in self.padding):
            return False
        # Under a padding mode, the twin misses a change to `padding`.
        return self.padding_mode == "zeros" or torch_internals.mode_padding(self) == [(n, n) for n in self.padding]

    def _is_the_twins(self, input: Any) -> bool:
        """Integer and complex input goes to the twin. A tracer does not know the input's dtype, but the weight's."""
        like = input if isinstance(input, Tensor) else next(self.parameters(), None)
        return like is not None and not like.is_floating_point() and self._twin_can_run()

    @property
    def _scripts_as_twin(self) -> bool:
        # PyTorch's 16-bit convolutions on a CPU have faults that convgen goes round.
        is_unsafe = any(one.is_cpu and one.itemsize == 2 for one in self.parameters())
        return self._is_the_twins(None) or (super()._scripts_as_twin and not is_unsafe)


class Convolution(_Convolves):
    _TWINS_METHOD = CONV_FORWARD

    def forward(self, input: Tensor, operands: dict[str, Tensor] | None = None) -> Tensor:
        """`operands` are those of the layer's expressions that it was not made with."""
        if not is_scripting():  # noqa: SIM102 - TorchScript skips a branch only on this test alone
            if not isinstance(operands, fx.Proxy | None):
                tensors = calling.conv_tensors(input, self.weight, self.bias)
                return self._convolved((input, self.weight, self.bias), tensors, operands)  # type: ignore[no-any-return]
        result: Tensor = self._conv_forward(input, self.weight, self.bias)  # type: ignore[operator]
        return result

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not is_scripting():
            if self._is_the_twins(input):
                return self._twins_method(input, weight, bias)
            result: Tensor = self._convolved((input, weight, bias), calling.conv_tensors(input, weight, bias), None)
        elif self._scripts_as_twin:
            result = self._twins_method(input, weight, bias)
        else:
            result = layer(self._text, input, weight, bias, None)
        return result


# Subclasses call or override the twin's method to change the weight, and the twin's own would lose the padding.
setattr(Convolution, CONV_FORWARD, _renamed(Convolution._convolve, CONV_FORWARD))


class TransposedConvolution(_Convolves):
    _CONSTANTS = (*_Convolves._CONSTANTS, "output_padding")
    output_padding: tuple[int, ...]

    def forward(
        self, input: Tensor, output_size: list[int] | None = None, operands: dict[str, Tensor] | None = None
    ) -> Tensor:
        """`output_size` is the spatial sizes, or the whole shape."""
        if not is_scripting():
            if self._is_the_twins(input):
                return self._twins_method(input, output_size)
            tensors = calling.conv_tensors(input, self.weight, self.bias)
            result: Tensor = self._convolved((input, output_size), tensors, operands, output_size=output_size)
        elif self._scripts_as_twin:
            result = self._twins_method(input, output_size)
        else:
            result = layer(self._text, input, self.weight, self.bias, output_size)
        return result


class Pool(_Layer):
    # TorchScript must infer the result's type, which depends on `return_indices`.
    def forward(self, input: Tensor):  # type: ignore[no-untyped-def]
        if not is_scripting():
            return self._run((input,), {"x": input})
        elif self._scripts_as_twin:
            return self._twins_method(input)
        elif self._gives_indices:
            return layer_with_indices(self._text, input)
        else:
            return layer(self._text, input, None, None, None)


class TwinPool(Pool):
    """A twin's pool through `convgen.functional`. The twin's constructor stores the arguments that are named here."""

    function: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]]

    def _call(self) -> tuple[str, dict[str, Any]]:
        stored = {name: value for name in self.arguments if (value := getattr(self, name, ...)) is not ...}
        return f"{self.function}{self.dims}d", stored

    def _twin_can_run(self) -> bool:
        """In a script, that is: there it takes no None among sizes."""
        keys = {
            key: one if isinstance(one, list | tuple) else [one] * self.dims for key, one in self._call()[1].items()
        }
        pads = keys.get("padding", [])
        if not all(isinstance(size, int) for size in (*pads, *keys.get("output_size", ()))):
            return False
        sizes = zip(cycle(pads), cycle(keys.get("kernel_size", ())), range(self.dims))
        return all(0 <= 2 * pad <= kernel for pad, kernel, _ in sizes)

    @property
    def _scripts_as_twin(self) -> bool:
        """PyTorch's powers overflow, and its 3-D average refuses an input that only the padding makes large enough."""
        name, keys = self._call()
        is_unsafe = self.function == "lp_pool" or (name == "avg_pool3d" and keys["padding"] not in (0, (0, 0, 0)))
        return super()._scripts_as_twin and not is_unsafe


class TwinUnpool(TwinPool):
    def forward(self, input: Tensor, indices: Tensor, output_size: list[int] | None = None) -> Tensor:  # type: ignore[override]
        if not is_scripting():
            tensors = {"x": input, "indices": indices}
            result: Tensor = self._run((input, indices, output_size), tensors, output_size=output_size)
        elif self._scripts_as_twin:
            result = self._twins_method(input, indices, output_size)
        else:
            result = layer(self._text, input, indices, None, output_size)
        return result
