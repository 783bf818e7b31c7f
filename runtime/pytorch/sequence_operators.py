"""The sequence kernels as PyTorch's operators, for the graphs of `torch.compile`. Exported programs never hold them."""

from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.runtime.base.tensors import Tensors, is_known
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Pass
from convgen.runtime.calls.checks import Facts, describe
from convgen.runtime.calls.sequence import SequenceCall
from convgen.runtime.passes import dispatch, operator_format
from convgen.runtime.passes.sequence import OPERATORS

_REQUIRED = ("x", "y", "weight", "input")


def _read(operator: str, *given: Any) -> tuple[Pass, Tensors]:
    *listed, text, with_extra = given
    tensors = {name: one for name, one in zip(OPERATORS[operator], listed, strict=True) if one is not None}
    described = tuple(describe(operator, tensors).items())
    is_fixed = all(is_known((*shape, *strides)) for _, (shape, strides, *_) in described)
    table = operator_format.parse(text)[1]
    call = (_known_call if is_fixed else _call)(text, described, operator_format.packages.get(table["package"]))
    backend = "torch" if table["backend"] == "auto" and not call.can_race else table["backend"]
    name = "grad_input" if operator == "sequence_grad" else "forward"
    if with_extra and not (call.spec.prefix if name == "grad_input" else call.kept and "state" not in tensors):
        raise SpecError(f"{operator}: this call has no prefix to give. Call convgen.conv.")
    return Pass(call, backend, False, name, call.spec.epilogue, with_extra), tensors


def _call(text: str, described: tuple[tuple[str, Facts], ...], package: Path | None) -> SequenceCall:
    """A kernel trusts its shapes, and anyone can call an operator."""
    (spec, table), given = operator_format.parse(text), dict(described)
    arriving = {name: given.pop(name) for name in ("y", "extra_grad") if name in given}
    given = {"x": given.pop("input" if arriving else "x"), **given}
    call = SequenceCall(spec, package, 1, given, "result" in table["channels_last"])
    shapes = {"y": call.geometry.y, "extra_grad": (*call.geometry.y[:2], call.kept)}
    fits = all((tuple(one[0]), *one[2:]) == (shapes[name], *given["x"][2:]) for name, one in arriving.items())
    declared = {"x", "weight", *(name for name in given if getattr(spec, name, None))}
    if not (call.has_kernels and fits and given.keys() == declared):
        raise SpecError(f"the sequence kernels cannot take {dict(described)}. Call convgen.conv.")
    return call


_known_call = lru_cache(maxsize=1024)(_call)
forget = _known_call.cache_clear


def _outputs(one: Pass, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Always a result and an extra, and from the backward pass the sums."""
    result, *others = tensors
    return result, others.pop(0) if one.with_extra else result.new_empty(0), *others


@untraced
def _run(operator: str, *given: Any) -> tuple[Tensor, ...]:
    one, tensors = _read(operator, *given)
    found = [result for result in dispatch.run_pass(one, tensors) if result is not None]
    layouts = one.call.layouts(one.name, given[0].dtype, one.with_extra, one.epilogue)
    return _outputs(one, [_lying(result, layout[2]) for result, layout in zip(found, layouts, strict=False)])


def _lying(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Compiled code relies on the very strides of the fake result."""
    if tensor.stride() == strides and not tensor.storage_offset():
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _fake(operator: str, *given: Any) -> tuple[Tensor, ...]:
    one, _ = _read(operator, *given)
    return _outputs(one, list(one.call.results(one.name, given[0], one.with_extra, one.epilogue).values()))


_library = torch.library.Library("convgen", "FRAGMENT")
for _name, _tensors in OPERATORS.items():
    _kinds = {"state": "Tensor(a!)"} | dict.fromkeys(_REQUIRED, "Tensor")
    _parameters = ", ".join(f"{_kinds.get(one, 'Tensor?')} {one}" for one in _tensors)
    _results = ", ".join(["Tensor"] * (3 if _name == "sequence_grad" else 2))
    _library.define(
        f"{_name}({_parameters}, str call, bool with_extra) -> ({_results})", tags=(torch.Tag.pt2_compliant_tag,)
    )
    _library.impl(_name, partial(_run, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"convgen::{_name}", partial(_fake, _name), lib=_library)
