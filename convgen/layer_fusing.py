"""What a convolution layer keeps of its `prologue`, `epilogue`, `operands`, `upsample`, `moments` and `out_dtype`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, fx, nn

from convgen import calling
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec

_FUSED = {"prologue", "epilogue", "operands", "upsample", "moments", "out_dtype"}


class Fusing(nn.Module):
    # These are on the class for layers that have none, and for those from a pickle of 0.1.0.
    _fused = ()  # type: tuple[tuple[str, Any], ...]
    _own_operands = ()  # type: tuple[str, ...]

    def _fuse(self, spec: Spec, given: dict[str, Any]) -> None:
        """An operand that is a parameter becomes one of the layer's, and any other a buffer."""
        if unknown := sorted(given.keys() - _FUSED):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        tensors, keys = dict[str, Any](), dict[str, Any]()
        calling.add_fused(spec.op, tensors, keys, given.pop("operands", None), **given)
        names = keys.pop("operands")
        # The expressions may name operands that come with a call, so they are read then.
        replace(spec, **{key: keys[key] for key in keys.keys() - {"prologue", "epilogue"}})
        for name, tensor in zip(names, tensors.values(), strict=True):
            if not (isinstance(tensor, Tensor) and isinstance(name, str) and name.isidentifier()):
                raise SpecError(f"{spec.op}: operands has {values.show(name)}. Give each tensor under a Python name.")
            register = self.register_parameter if isinstance(tensor, nn.Parameter) else self.register_buffer
            register(f"operand_{name}", tensor)  # type: ignore[arg-type]
        if keys or names:
            self._fused, self._own_operands = tuple(keys.items()), tuple(names)

    def _operands(self, given: Any) -> dict[str, Any]:
        """Its own, and those that a call gave."""
        if not isinstance(given, Mapping | fx.Proxy | None):
            raise SpecError(f"operands is a {type(given).__name__}. Pass tensors by name.")
        own = {name: getattr(self, f"operand_{name}") for name in self._own_operands}
        return own | dict(given) if isinstance(given, Mapping) else own
