"""A pass as the arguments of a PyTorch operator. Exported programs store them, so the text carries a version."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.planning.view import dense_strides
from convgen.codegen.specs import geometry, specfile, tensor_types
from convgen.codegen.specs.description import types_as_table
from convgen.codegen.specs.geometry import FACTORS_OF, Shape
from convgen.codegen.specs.prologue import Backwards
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base import settings
from convgen.runtime.base.tensors import DTYPE_NAMES, TORCH_DTYPES, Tensors, is_known
from convgen.runtime.calls.call import Pass
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.families import make_call

FORMAT = 1
SCHEMA = (
    "(Tensor first, Tensor? second, Tensor? bias, Tensor? residual, Tensor? prefix, SymInt[] input_shape, "
    "SymInt[] result_shape, str call, bool activate, bool with_extra) -> (Tensor, Tensor)"
)
USUAL = 10  # arguments
# The overload `fused`, for any number of operands and for a prologue. It also has room for two totals.
FUSED_SCHEMA = SCHEMA.partition(") ->")[0] + ", Tensor[] operands, bool enter) -> (Tensor, Tensor, Tensor, Tensor)"
# What the shapes and the tensors say for themselves.
_IMPLIED = ("in_channels", "out_channels", "dtype", "dtypes", "layout", "weight_layout", "shapes")

packages: dict[str, Path] = {}  # those that this process has imported, by name: a graph must not hold a path


class Arguments(NamedTuple):
    """As in the schema. The shapes are those of the op's own input and result, whichever pass this is."""

    first: Tensor
    second: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    prefix: Tensor | None
    input_shape: Shape
    result_shape: Shape
    call: str
    activate: bool  # with all of the spec's epilogue that follows the bias and the residual
    with_extra: bool
    operands: Sequence[Tensor] = ()  # the epilogue's own, and then the prologue's
    # With the spec's prologue. For an input gradient that is its derivative, and `activate` then adds its sums.
    enter: bool = False

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self[:5], *self.operands)


def names(one: Pass) -> list[str]:
    """What the pass calls `Arguments.tensors`."""
    first, second = FACTORS_OF[one.name]
    own = (*one.epilogue.operands[len(one.epilogue.addends) :], *(one.prologue.operands if one.prologue else ()))
    return [
        first,
        "choices" if one.call.spec.pool else second,
        "bias",
        "residual",
        "prefix",
        *(each.name for each in own),
    ]


def write(one: Pass, tensors: Tensors) -> tuple[Any, ...]:
    """The `Arguments`. The last two are left out unless the pass needs the overload `fused`."""
    sizes, epilogue, listed = one.call.geometry, one.epilogue, [tensors.get(name) for name in names(one)]
    activate = epilogue.summing if isinstance(epilogue, Backwards) else not epilogue.only_adds
    enter = bool(one.prologue) or isinstance(epilogue, Backwards)
    given = (*listed[:5], sizes.input_shape, sizes.result_shape, text(one), activate, one.with_extra)
    return (*given, listed[5:], enter) if listed[5:] or enter or epilogue.planes else given


def dense_call(one: Pass) -> DenseCall:
    """Only those have operators."""
    assert isinstance(one.call, DenseCall)
    return one.call


def text(one: Pass) -> str:
    call, key = dense_call(one), ("text", one.backend)
    known: str = call.memo.get(key) or call.memo.setdefault(key, _text(call, one.backend))
    return known


def _text(call: DenseCall, backend: str) -> str:
    table = {key: value for key, value in call.spec.table().items() if key not in _IMPLIED}
    table |= {"output_size": 1} if call.spec.output_size else {}  # the result's shape holds the sizes
    table |= {"dtypes": types_as_table(call.dtypes)} if call.dtypes else {}  # a pass has only some of the tensors
    layouts = {"input": call.input_last, "weight": call.is_channels_last("weight"), "result": call.channels_last}
    last = [name for name, is_last in layouts.items() if is_last]
    package = call.package and call.package.name
    return json.dumps({"format": FORMAT, "spec": table, "backend": backend, "channels_last": last, "package": package})


def with_groups(call: str, factor: int) -> str:
    """The same call on `factor` times the groups, each of which may have operands of its own."""
    table = json.loads(call)
    for axes in table["spec"].get("operands", {}).values():
        axes.append("channel")
    if table["spec"]["op"].startswith("conv") and (groups := table["spec"].get("groups", 1)) != "depthwise":
        table["spec"]["groups"] = groups * int(factor)
    return json.dumps(table)


def read(call: str, input_shape: Shape, result_shape: Shape, dtype: torch.dtype, place: torch.device) -> Pass:
    """The op's own pass."""
    table = parse(call)[1]
    build = _known_call if is_known(input_shape + result_shape) else _call
    made = build(call, input_shape, result_shape, dtype, place, packages.get(table["package"]))
    return made.own_pass(table["backend"])


@lru_cache(maxsize=4096)
def parse(call: str) -> tuple[Spec, dict[str, Any]]:
    try:
        table = json.loads(call)
        known = table["format"] == FORMAT and table["backend"] in settings.BACKENDS
        if known and isinstance(table["channels_last"], list) and isinstance(table["package"], str | None):
            return replace(specfile.from_table("call", table["spec"], "an operator"), name=None, source=None), table
    except (json.JSONDecodeError, KeyError, TypeError):
        pass
    raise SpecError(
        f"an operator's call is not in format {FORMAT}. Upgrade convgen, or export the program again with this one."
    )


def _call(
    call: str,
    input_shape: Shape,
    result_shape: Shape,
    dtype: torch.dtype,
    place: torch.device,
    package: Path | None,
) -> DenseCall:
    spec, table = parse(call)
    if not len(input_shape) == len(result_shape) == spec.dims + 2:
        raise SpecError(f"{spec.op}: shapes {input_shape} and {result_shape} do not have {spec.dims} spatial axes.")
    sizes = result_shape[2:] if spec.output_size else None
    if sizes and is_known(sizes):
        spec = replace(spec, output_size=sizes)

    def dense(shape: Shape, name: str = "", dtype: torch.dtype = dtype) -> Facts:
        return torch.Size(shape), dense_strides(shape, name in table["channels_last"]), dtype, place

    given = {"x": dense(input_shape, "input")}
    if spec.op == "max_unpool":
        given["indices"] = dense(input_shape, dtype=torch.int64)
    elif not spec.pool:
        given["weight"] = dense(geometry.weight_shape(spec, input_shape[1], result_shape[1]), "weight")
        for name, shape in spec.operand_shapes(input_shape, result_shape).items():
            own = tensor_types.of(spec, name, DTYPE_NAMES.get(dtype, "float32"))  # the call refuses an unknown one
            given[name] = dense(shape, dtype=TORCH_DTYPES[own])
        if spec.prefix:
            given["prefix"] = dense((*input_shape[:2], spec.prefix, *input_shape[3:]))
    made = make_call(spec, package, 1, given, "result" in table["channels_last"], sizes)
    with blame(spec.op):
        if made.geometry.result_shape != result_shape:
            raise SpecError(f"input {input_shape} gives {made.geometry.result_shape}, not {result_shape}. Use that.")
    return made


_known_call = lru_cache(maxsize=4096)(_call)
forget = _known_call.cache_clear
