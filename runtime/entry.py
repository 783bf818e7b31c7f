"""Where a call enters the runtime, from a public function or a built package."""

import marshal
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from convgen.codegen.errors import SpecError
from convgen.runtime import repeats, restating, tracing
from convgen.runtime.base import scopes, subclasses, torch_internals
from convgen.runtime.base.memo import Memo, key_of
from convgen.runtime.base.tensors import Tensors, have_memory, under_autocast
from convgen.runtime.calls.call import Pass
from convgen.runtime.calls.checks import describe
from convgen.runtime.calls.conv import ConvCall
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.families import make_call
from convgen.runtime.calls.request import Request, Resolver, channels_back, channels_second
from convgen.runtime.calls.sequence import SequenceCall
from convgen.runtime.passes import conv, dispatch, operator_format, pool, routing, sequence
from convgen.runtime.pytorch import (
    distributed,
    exporting,  # noqa: F401 - with it come the operators, as one of which a pass runs when it is watched
    sequence_operators,
)

__all__ = ["forget", "gradients", "make_call", "run", "run_call"]

_calls: Memo[tuple[Any, ...], DenseCall] = Memo(4096)
_wholes: Memo[tuple[Any, ...], tuple[Request, DenseCall]] = Memo(1024)


def run(subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors) -> Any:
    """The op's result, or a tuple of that and its indices or moments.

    `resolve(*arguments, facts)` reads the call, once for each set of arguments, shapes, strides and dtypes. This
    function is most of what a repeated call costs, so it is written for speed.
    """
    if (step := scopes.stream.get()) is not None:
        return step.run(run, subject, resolve, arguments, given)
    if has_torch_function_unary(given["x"]) and not scopes.own_operators.is_raised():
        with scopes.own_operators.raised():
            return run(subject, resolve, arguments, given)
    if torch_internals.is_any_autocast_enabled() and "weight" in given:
        if subclasses.must_see_call(map(type, given.values())) and (
            results := _uncast(subject, resolve, arguments, given)
        ):
            return results[0]
        given = under_autocast(given)
    try:
        backend = scopes.backend_of_call()
    except SpecError as error:
        raise SpecError(f"{subject}: {error}") from None
    try:
        # The arguments cannot be their own key: 1 == 1.0 == True.
        brief: Any = (resolve, marshal.dumps(arguments, 2), given["x"].shape, *given)
        earlier = () if tracing.active else repeats.known.get(brief, ())
    except (AttributeError, RuntimeError, TypeError, ValueError):  # no dense tensor, a symbolic size or an object
        brief, earlier = None, ()
    for fits, its_backend, state, again in earlier:
        if its_backend == backend and fits(*given.values()) and (state is None or state == repeats.state(given)):
            return again(given)
    return _decide(subject, resolve, arguments, given, backend, brief)


def _decide(
    subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors, backend: str, brief: Any
) -> Any:
    """Runs a call that is no repeat, and keeps it under `brief` if the next one can run as it did."""
    if backend != "torch" and torch_internals.is_exporting_to_onnx():  # it has standard operators alone
        with scopes.backend("torch"):
            return _decide(subject, resolve, arguments, given, "torch", brief)
    key: Any = (resolve, brief and brief[1])
    try:
        for name, each in given.items():
            key += (name, type(each), each.shape, each.stride(), each.dtype, each.device, each.layout)
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        call = key = None
    if call is None:
        if distributed.has_any(given):
            distributed.check_all_are(subject, given)
            request, whole = _resolve_whole(subject, resolve, arguments, given, key)
            return distributed.run(subject, request, whole, given, backend, run)
        kinds = [type(one) for one in given.values()]
        has_own_rules = any(subclasses.overrides_functions(one) or subclasses.overrides_operators(one) for one in kinds)
        # Under a key of its own, such a call comes this way every time.
        call = _resolve(subject, resolve, arguments, given, (*key, "own rules") if key and has_own_rules else key)
        if has_own_rules and call.torch_has_it and (results := _by_own_rules(call, given, kinds)):
            return results if len(results) > 1 else results[0]
        if has_own_rules:
            given = subclasses.passed_on(given)
    if isinstance(call, SequenceCall) and not sequence.can_run(call, given):
        return restating.run(subject, call, given, run)

    chooses = backend == "triton" or bool(tracing.active) or (backend == "auto" and call.can_race)
    one = _own_pass(call, backend, given) if chooses else None
    results = run_call(call, given, one)
    if tracing.active:
        if one is None:
            dispatch.record_on_torch(call, given, results[0])
    elif (one is None or one.ready) and _calls.get(key) is call:
        repeats.keep(brief, given, backend, chooses, _directly(call, given, one) or partial(_again, call, one))
    return results if len(results) > 1 else results[0]


def gradients(
    subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors, arriving: Tensors
) -> Tensors:
    """The backward pass alone of a causal depthwise layer, for a caller that has its own autograd function."""
    described = None if routing.are_traced([given["x"]]) else describe(subject, given)
    call = _resolve(subject, resolve, arguments, given, described and (resolve, None, *described.items()))
    assert isinstance(call, SequenceCall)
    backend = scopes.backend_of_call()
    is_on_torch = call.on_meta or not call.has_kernels or (backend == "auto" and not call.can_race)
    inputs = {"input" if name == "x" else name: tensor for name, tensor in given.items()}
    return sequence.gradients(call.own_pass("torch" if is_on_torch else backend), inputs | arriving, of_prefix=True)


def _directly(call: DenseCall, given: Tensors, one: Pass | None) -> Callable[[Tensors], Tensor] | None:
    if call.channel_axis != 1 or not isinstance(call, ConvCall):
        return None
    return sequence.directly(call, given, one) if isinstance(call, SequenceCall) else conv.directly(call, given, one)


def _again(call: DenseCall, one: Pass | None, given: Tensors) -> Any:
    results = run_call(call, given, one)
    return results if len(results) > 1 else results[0]


def run_call(call: DenseCall, given: Tensors, one: Pass | None) -> tuple[Tensor, ...]:
    """On tensors as the caller has them. With no pass, straight on PyTorch's operators."""
    run_family: Callable[..., tuple[Tensor, ...]] = (
        pool.run if call.spec.pool else sequence.run if call.spec.sequential else conv.run
    )
    if call.channel_axis == 1:
        return run_family(call, given, one)
    return channels_back(run_family(call, channels_second(given), one))


def _by_own_rules(call: DenseCall, given: Tensors, kinds: list[type]) -> tuple[Tensor, ...]:
    """Through PyTorch's function, which is what a subclass can override. Empty if no subclass is left to ask."""
    on_torch = partial(run_call, call, given, None)
    if subclasses.must_see_call(kinds):
        # What the subclass passes on comes back here. The mode belongs to the layer above, so it is found by name.
        with scopes.own_operators.raised(False), pkgutil.resolve_name("convgen.rerouting:Rerouting")():
            return on_torch()
    kind = next(filter(subclasses.overrides_operators, kinds), None)
    if kind is None:
        return ()
    with scopes.own_operators.raised():
        results = on_torch()
    if not scopes.for_dynamo.is_raised():
        reason = f"{kind.__name__} has a __torch_dispatch__ of its own"
        tracing.record(tracing.Record.on_torch(call.spec.op, "forward", None, reason))
    return results


def _uncast(subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors) -> tuple[Tensor, ...]:
    """A cast may lose a subclass. So it sees the call as it is, and what it passes on is cast when that comes back."""
    own = {name: one for name, one in given.items() if subclasses.overrides_functions(type(one))}
    described = describe(subject, own)
    blanks = {
        name: torch.empty_strided(shape, strides, dtype=dtype, device=place)
        for name, (shape, strides, dtype, place) in described.items()
    }
    cast = under_autocast(given | blanks)
    call = _resolve(subject, resolve, arguments, cast, None)
    return _by_own_rules(call, cast | own, [type(one) for one in own.values()]) if call.torch_has_it else ()


def _own_pass(call: DenseCall, backend: str, given: Tensors) -> Pass | None:
    """None where there is nothing to choose, so that PyTorch runs and differentiates its own operators."""
    if call.on_meta or (backend == "auto" and not call.can_race):
        backend = "torch"
    # Only convgen's operator can tell a trace that compiled code has run it.
    if backend == "torch" and not (tracing.active and scopes.for_dynamo.is_raised()):
        return None
    one = call.own_pass(backend)
    if backend == "triton" and not call.memo and not routing.are_traced(given.values()):
        call.check_kernels_run()
    if backend != "auto":
        return one
    if torch_internals.is_transforming() or not (have_memory(given.values()) or routing.are_traced(given.values())):
        return None
    # A recomputation must save what the first run saved, and a trace wants to know why PyTorch ran.
    if not call.lost_passes or tracing.active or torch_internals.saved_tensor_hook() is not None:
        return one
    return None if dispatch.torch_keeps_all(one, given) else one


def _resolve(subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors, key: Any) -> DenseCall:
    described, key = describe(subject, given), _lasting(key, arguments)
    if key is None:
        return resolve(*arguments, described).call(described)
    return _calls.get(key) or _calls.keep(key, resolve(*arguments, described).call(described))


def _resolve_whole(
    subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors, key: Any
) -> tuple[Request, DenseCall]:
    """Of DTensors. That call never runs, so it is kept apart from those that do."""
    key = _lasting(key, arguments)
    if known := _wholes.get(key):
        return known
    described = describe(subject, given)
    request = resolve(*arguments, described)
    found = request, request.call(described)
    return found if key is None else _wholes.keep(key, found)


def _lasting(key: Any, arguments: tuple[Any, ...]) -> Any:
    """A key that only equal calls have, if there is any."""
    if key is None or (text := key_of(arguments)) is None or _has_symbols(arguments):
        return None
    if key[1] is None or repr(marshal.loads(key[1])) != text:  # NumPy's values, for one, come back as bytes
        return (key[0], text, *key[2:])
    return key


def _has_symbols(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_symbols, value.values() if isinstance(value, dict) else value))
    return isinstance(value, torch.SymInt | torch.SymFloat)


def forget() -> None:
    """Drops every check and choice that was remembered."""
    _calls.clear()
    _wholes.clear()
    repeats.known.clear()
    operator_format.forget()
    sequence_operators.forget()
