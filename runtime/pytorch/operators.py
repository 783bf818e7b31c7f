"""Every pass as a PyTorch operator, such as `torch.ops.convgen.conv_grad_input`, for whatever must see operators.

Each has its own autograd kernel: `register_autograd` would refuse `torch.func.grad` and give zeros for `jvp`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.problem import sum_dtype
from convgen.codegen.planning.view import dense_strides
from convgen.codegen.specs.epilogue import PLAIN
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.codegen.specs.ops import DENSE_OPS, PASSES
from convgen.codegen.specs.prologue import Backwards
from convgen.runtime import tracing
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import DTYPE_NAMES, TORCH_DTYPES, Tensors, autocast
from convgen.runtime.base.untraced import untraced
from convgen.runtime.calls.call import Pass, Results
from convgen.runtime.calls.pool import PoolCall
from convgen.runtime.passes import conv, dispatch, operator_format, pool, routing, tangents
from convgen.runtime.passes.operator_format import Arguments, dense_call
from convgen.runtime.torch_backend.choices import as_taps

Outputs = tuple[Tensor, ...]  # as a pass's results, with no element in those that it does not have


def read(operator: Any, given: tuple[Any, ...]) -> tuple[Pass, Tensors]:
    """The pass that a call of one of these operators stands for."""
    return _read(*PASSES_OF[operator], given)


def _read(op: str, own_name: str, given: tuple[Any, ...]) -> tuple[Pass, Tensors]:
    arguments = Arguments(*given)
    like, shapes = arguments.first, (tuple(arguments.input_shape), tuple(arguments.result_shape))
    own = operator_format.read(arguments.call, *shapes, like.dtype, like.device)
    call, spec = dense_call(own), own.call.spec
    addends = {"bias": arguments.bias is not None, "residual": arguments.residual is not None}
    epilogue = replace(spec.epilogue if arguments.activate else PLAIN, **addends)
    epilogue = next(one for one in (spec.epilogue, PLAIN, epilogue) if one == epilogue)  # those know their derivatives
    prologue = spec.prologue if arguments.enter else None
    goes_back = own_name == "grad_input" and prologue is not None
    if goes_back and prologue and not spec.prefix:
        epilogue, prologue = prologue.backwards[arguments.activate], None
    one = Pass(call, own.backend, own.tf32, call.geometry.swap(own_name), epilogue, arguments.with_extra, prologue)
    names = operator_format.names(one)
    tensors = {name: tensor for name, tensor in zip(names, arguments.tensors, strict=False) if tensor is not None}
    # A kernel trusts its shapes, and anyone can call an operator.
    fits = spec.op == op and len(tensors) == sum(tensor is not None for tensor in arguments.tensors)
    fits &= (epilogue == PLAIN or own_name == "forward" or goes_back) and (one.saves_extra or not one.with_extra)
    fits &= arguments.enter == (goes_back != bool(prologue)) and (
        len(given) > operator_format.USUAL or not epilogue.moments
    )
    if not (fits and call.takes(one.name, epilogue, prologue, tensors)):
        described = {name: (tuple(tensor.shape), tensor.dtype, str(tensor.device)) for name, tensor in tensors.items()}
        raise SpecError(f"{op}: {own_name} from {shapes[0]} to {shapes[1]} cannot take {described}. Call convgen.{op}.")
    return one, tensors


def _outputs(results: Results, given: tuple[Any, ...]) -> Outputs:
    (result, extra, *totals), arguments = results, Arguments(*given)
    if len(given) > operator_format.USUAL:
        totals += [result.new_empty(0) for _ in range(2 - len(totals))]
    return result, extra if arguments.with_extra and extra is not None else result.new_empty(0), *totals


@untraced
def _run(op: str, own_name: str, *given: Any) -> Outputs:
    one, tensors = _read(op, own_name, given)
    call = dense_call(one)
    if one.backend == "auto" and not call.can_race:
        one.backend = "torch"
    call.check_values(tensors)
    result, extra, *others = as_outputs(one, dispatch.run_pass(one, tensors), given)
    return _as_promised(one, result), _as_promised(one, extra) if one.with_extra else extra, *others


def as_outputs(one: Pass, results: Results, given: tuple[Any, ...]) -> Outputs:
    """Of kernels or of PyTorch's operators, whose choices are always indices."""
    result, extra, *totals = results
    if isinstance(one.call, PoolCall) and extra is not None and extra.dtype != _extra_dtype(one, result):
        extra = as_taps(one.call.geometry, extra)
    return _outputs((result, extra, *totals), given)


def _as_promised(one: Pass, tensor: Tensor) -> Tensor:
    """With the very strides and offset of the fake result, on which compiled code relies."""
    strides = dense_strides(tensor.shape, dense_call(one).is_channels_last(RESULT_OF[one.name]))
    if tensor.stride() == strides and not tensor.storage_offset():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.storage_offset() or any(size > 1 and own != wanted for size, own, wanted in steps):
        return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return tensor.as_strided(tensor.shape, strides)


def _extra_dtype(one: Pass, result: Tensor) -> torch.dtype:
    spec = one.call.spec
    if spec.pool:
        return TORCH_DTYPES[spec.pool.choice_dtype(spec.window)]
    return result.dtype if result.itemsize > one.call.dtype.itemsize else one.call.dtype


def _fake(op: str, own_name: str, *given: Any) -> Outputs:
    (one, _), like = _read(op, own_name, given), given[0]
    call, name = dense_call(one), RESULT_OF[one.name]
    if tracing.active and not routing.are_traced([like]):  # compiled code is running on meta tensors
        tracing.record(tracing.Record.on_torch(op, own_name, call.traced_spec))
    shape = call.geometry.shape_of(name)
    empty = partial(like.new_empty_strided, shape, dense_strides(shape, call.is_channels_last(name)))
    result = empty(dtype=TORCH_DTYPES[one.epilogue.stored_dtype or DTYPE_NAMES[like.dtype]])
    extra = empty(dtype=_extra_dtype(one, result)) if one.with_extra else None
    sizes, wide = shape[not one.epilogue.tallies_samples : 2], TORCH_DTYPES[sum_dtype(DTYPE_NAMES[like.dtype])]
    shapes = (
        [sizes] * 2
        if one.epilogue.moments
        else [(*sizes[:-1], one.epilogue.planes, sizes[-1])] * bool(one.epilogue.sums)
    )
    return _outputs((result, extra, *(like.new_empty(own, dtype=wide) for own in shapes)), given)


@untraced
def _differentiate(op: str, own_name: str, *given: Any) -> Outputs:
    one, tensors = _read(op, own_name, given)
    below, spec = partial(_below_autograd, torch.is_grad_enabled()), one.call.spec
    has_tangents = any(unpack_dual(tensor).tangent is not None for tensor in tensors.values())
    if isinstance(one.epilogue, Backwards) and (has_tangents or routing.needs_grad(tensors)):
        raise SpecError(f"{op}: a traced backward pass with a prologue has no derivative. Differentiate convgen.{op}.")
    if has_tangents:
        return _outputs((pool.with_tangents if spec.pool else tangents.run)(one, tensors), given)
    if not routing.needs_grad(tensors):
        with torch_internals.below_autograd(torch.is_grad_enabled()):  # `routing.run` has weighed PyTorch already
            return _outputs(routing.as_operator(one, tensors), given)
    function = pool.Pooling if spec.pool else conv.Convolution
    recorded = replace(one, with_extra=one.with_extra or one.needs_extra(tensors))
    results = torch_internals.apply_in_operator(function, recorded, below, tuple(tensors), *tensors.values())
    return _outputs(results, given)


def _below_autograd(grad_enabled: bool, one: Pass, tensors: Tensors) -> Results:
    compiling = scopes.for_dynamo.is_raised() and one.backend == "auto" and routing.are_traced(tensors.values())
    if compiling and not tracing.active and routing.kernel_wins(one, tensors) is False:
        return dispatch.run_on_torch(one, tensors)
    with torch_internals.below_autograd(grad_enabled):
        return routing.as_operator(one, tensors)


def _map(operator: Any, own_name: str, info: Any, in_dims: tuple[Any, ...], *given: Any) -> tuple[Outputs, Any]:
    """The mapped axis joins the batch. Where each entry has a weight of its own, it joins the groups instead."""
    arguments, count = Arguments(*given), info.batch_size
    spec = operator_format.parse(arguments.call)[0]
    dims: Any = Arguments(*in_dims).tensors
    # The positions of the weight, and of the operands with one value per channel. Those have no batch axis.
    shared = [] if spec.pool else [2] if own_name == "grad_weight" else [1, 2]
    shared += [index for index, one in enumerate(arguments.operands, 5) if one.ndim - (dims[index] is not None) == 1]
    totals = (spec.moments if own_name == "forward" else "sums") if arguments.activate else None
    axis = int(
        own_name == "grad_weight" or totals in ("batch", "sums") or any(dims[index] is not None for index in shared)
    )

    def joined(index: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or (index in shared and not axis):
            return tensor
        own = 0 if index in shared else axis
        if dims[index] is None:
            tensor = tensor.unsqueeze(own).expand(*tensor.shape[:own], count, *tensor.shape[own:])
        else:
            tensor = tensor.movedim(dims[index], own)
        return tensor.flatten(own, own + 1)

    shapes = [
        [size * (count if index == axis else 1) for index, size in enumerate(shape)]
        for shape in (arguments.input_shape, arguments.result_shape)
    ]
    call = operator_format.with_groups(arguments.call, count) if axis else arguments.call
    tensors = [joined(index, tensor) for index, tensor in enumerate(arguments.tensors)]
    fused = (tensors[5:], arguments.enter) if len(given) > operator_format.USUAL else ()
    outputs = operator(*tensors[:5], *shapes, call, arguments.activate, arguments.with_extra, *fused)
    own = 0 if own_name == "grad_weight" else axis
    first = None if not totals else outputs[2].ndim - 1 if axis else 0  # they end in the channels
    places = (own, own if arguments.with_extra else None, first, None if totals == "sums" else first)[: len(outputs)]
    split = (
        one if place is None else torch.unflatten(one, place, (count, one.shape[place] // max(count, 1)))
        for one, place in zip(outputs, places, strict=True)
    )
    return tuple(split), places


def _cast(operator: Any, kind: str, *given: Any) -> Any:
    """For an exported program that runs under autocast."""
    dtype = torch.get_autocast_dtype(kind)
    with torch.autocast(kind, enabled=False):
        return operator(*(autocast(one, dtype) if isinstance(one, Tensor) else one for one in given))


def _register(op: str, own_name: str, overload: str = "", schema: str = operator_format.SCHEMA) -> None:
    packet = dispatch.operator_name(op, own_name)
    name = f"{packet}.{overload}" if overload else packet
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(getattr(torch.ops.convgen, packet), overload or "default")
    PASSES_OF[operator] = op, own_name
    _library.impl(name, partial(_run, op, own_name), "CompositeExplicitAutograd")
    _library.impl(name, partial(_differentiate, op, own_name), "Autograd")
    torch.library.register_fake(operator, partial(_fake, op, own_name), lib=_library)
    torch.library.register_vmap(operator, partial(_map, operator, own_name), lib=_library)
    if packet in ("conv", "conv_transpose"):
        _library.impl(name, partial(_cast, operator, "cpu"), "AutocastCPU")
        _library.impl(name, partial(_cast, operator, "cuda"), "AutocastCUDA")


PASSES_OF: dict[Any, tuple[str, str]] = {}
_library = torch.library.Library("convgen", "DEF")
for _op in DENSE_OPS:
    for _name in PASSES if _op.startswith("conv") else PASSES[:2]:
        _register(_op, _name)
for _op in ("conv", "conv_transpose"):
    for _name in PASSES:
        _register(_op, _name, "fused", operator_format.FUSED_SCHEMA)
