"""`convgen.Stream`: a causal model, fed in chunks. Each call keeps the cells that its next positions need."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from convgen.codegen.errors import SpecError, blame
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.request import Resolver, Runner
from convgen.runtime.chunks import Chunked, Past, chunked
from convgen.runtime.earlier_pads import EarlierPads
from convgen.runtime.passes import routing


@dataclass(frozen=True)
class _Kept:
    """By one call of a step."""

    described: dict[str, Any]
    weight: weakref.ref[Parameter] | None
    past: Past
    padded: int  # the cells that `F.pad` put before the chunk


class Stream:
    """The state of a causal model that is fed in chunks, along its first spatial axis.

    Each `with stream:` block is one step, which runs the model on one chunk. Joined, the steps' results are the result
    for the whole input. A step that raises leaves the state as it was.
    """

    def __init__(self) -> None:
        self._kept: tuple[_Kept, ...] = ()
        self._open: tuple[_Step, ExitStack] | None = None

    def reset(self) -> None:
        """Starts again, with any model and batch."""
        self._check_closed("reset")
        self._kept = ()

    def detach(self) -> None:
        """Keeps later chunks' gradients from flowing into earlier ones, as after a `backward` for each chunk."""
        self._check_closed("detached")
        self._kept = tuple(replace(one, past=one.past.detached()) for one in self._kept)

    def __enter__(self) -> "Stream":
        self._check_closed("entered again")
        self._open = step, block = _Step(self._kept), ExitStack()
        block.enter_context(step.inside())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._open is not None
        (step, block), self._open = self._open, None
        block.close()
        if kind is None:
            self._kept = step.finished()

    def _check_closed(self, verb: str) -> None:
        if self._open:
            raise SpecError(f"a Stream cannot be {verb} inside its own `with` block. Leave the block first.")


@dataclass
class _Step:
    earlier: tuple[_Kept, ...]
    kept: list[_Kept] = field(default_factory=list)
    outer_hook: object = field(default_factory=torch_internals.saved_tensor_hook)
    pads: EarlierPads = field(default_factory=EarlierPads)
    first_run: "_Step | None" = None  # of a checkpointed region that is being recomputed

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Watching slows every operator, so it ends once a step has shown that the model needs none."""
        token, watches = scopes.stream.set(self), not self.earlier or any(one.padded for one in self.earlier)
        try:
            with self.pads if watches and not self.first_run else nullcontext():
                yield
        finally:
            scopes.stream.reset(token)

    def run(self, run: Runner, subject: str, resolve: Resolver, arguments: tuple[Any, ...], given: Tensors) -> Any:
        if (hook := torch_internals.saved_tensor_hook()) is not None and hook is not self.outer_hook:
            again = partial(self._again, len(self.kept))
            torch_internals.repeat_in_recomputation(hook, "stream", again)
        token = scopes.stream.set(None)
        try:
            op, x, weight = chunked(subject, resolve, arguments, given), given["x"], given.get("weight")
            with blame(subject):
                if routing.are_traced([x]) or torch.jit.is_tracing():  # type: ignore[attr-defined]
                    raise SpecError("a graph cannot hold a Stream's state. Trace the model outside it, with prefix=.")
                if op.may_follow_a_pad and scopes.for_dynamo.is_raised():
                    raise SpecError(
                        "torch.compile would hide from the Stream an F.pad before this layer, which has no padding of "
                        'its own. Give it padding = "causal", or stream the model uncompiled.'
                    )
                past, first = self._past(op, weight), self.first_run
                before = first.kept[len(self.kept)].padded if first else self.pads.before(x, op.axis)
            if before and past.cells:  # that padding belongs before the first chunk alone
                given = given | {"x": x.narrow(op.axis, before, x.shape[op.axis] - before)}
            result, past = op.advance(partial(run, subject), past, given)
        finally:
            scopes.stream.reset(token)
        layer = weakref.ref(weight) if isinstance(weight, Parameter) else None
        self.kept.append(_Kept(op.described, layer, past, before))
        self.pads.forget(result)
        return result

    def _again(self, calls: int) -> AbstractContextManager[None]:
        """A checkpointed region is recomputed on the state that it met, and keeps nothing."""
        return _Step(self.earlier, self.kept[:calls], first_run=self).inside()

    def _past(self, op: Chunked, weight: Tensor | None) -> Past:
        if not self.earlier:
            return Past()
        if (index := len(self.kept)) == len(self.earlier):
            raise SpecError(f"this step makes more calls than the stream's earlier ones, which made {index}. {_REMEDY}")
        known = self.earlier[index]
        for name, value in op.described.items():
            if value != (was := known.described[name]):
                raise SpecError(f"call {index + 1} of this step has {name} {value}, but it had {was} before. {_REMEDY}")
        # A weight that is new may have been made anew for the same layer. One that is known tells the layer.
        if known.weight and known.weight() is not weight:
            for place, other in enumerate(self.earlier):
                if other.weight and other.weight() is weight:
                    raise SpecError(f"call {index + 1} of this step has the weight of call {place + 1}. {_REMEDY}")
        return known.past

    def finished(self) -> tuple[_Kept, ...]:
        if len(self.kept) < len(self.earlier):
            counts = f"{len(self.kept)} calls, but the stream's earlier ones made {len(self.earlier)}"
            raise SpecError(f"this step made {counts}. {_REMEDY}")
        return tuple(self.kept)


_REMEDY = "Run the same layers in the same order on each chunk of one input, or call stream.reset()."
