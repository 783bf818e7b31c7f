"""A call of a convolution on rows of tokens: with ids, with carried state, or with a backward pass that recomputes."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.sequence import SequenceProblem
from convgen.codegen.planning.view import dense_strides, is_channels_last
from convgen.codegen.specs import sequences
from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.ops import LAYOUTS
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.runtime.base.tensors import Tensors, memory_of
from convgen.runtime.calls.call import Layout, Pass
from convgen.runtime.calls.checks import Facts, channels_moved
from convgen.runtime.calls.conv import ConvCall
from convgen.runtime.torch_backend import sequences as on_torch

_GRID = 64  # on multiples of its reciprocal, a short sum is exact in float32


class SequenceCall(ConvCall):
    """Without `has_kernels`, it only checks its tensors, and a plain convolution runs in its place."""

    def _prepare(self, given: dict[str, Facts]) -> None:
        super()._prepare(given)
        spec, (batch, channels, length, *others) = self.spec, self.geometry.input_shape
        slots = given["state"][0][:1] if spec.state_slots and "state" in given else ()
        state = channels_moved((*(slots or [batch]), channels, spec.state or 0, *others), self.channel_axis != 1)
        shapes = {"sequence_ids": (batch, length), "state": state}
        for name in sequences.declared(spec):
            wanted = shapes.get(name, (batch,))
            if name not in given:
                raise SpecError(f"{name} is None, but the spec declares one. Pass a tensor of shape {wanted}.")
            if tuple(given[name][0]) != wanted:
                raise SpecError(
                    f"{name} has shape {tuple(given[name][0])}, but x is {tuple(given['x'][0])}. Use {wanted}."
                )
        if "state" in given and any(not step and size > 1 for size, step in zip(*given["state"][:2], strict=True)):
            raise SpecError("state is expanded, so its cells share memory and cannot be changed. Clone it first.")
        self.kept, self._weight_dtype, self._operator = spec.window.axes[0].extent - 1, given["weight"][2], None
        is_depthwise = self.geometry.weight[:2] == (self.geometry.groups, 1)
        self.has_kernels = spec.suits_sequence_kernels and is_depthwise and bool(state[0] or not spec.state_slots)

        # One token does not show a layout, so a trace gives the state's.
        self._state_last = is_channels_last(*given["state"][:2]) if "state" in given and length == 1 else None

    @cached_property
    def traced_spec(self) -> Spec:
        spec, last = super().traced_spec, self._state_last
        return spec if last is None or self.channel_axis != 1 else replace(spec, layout=LAYOUTS[last])

    @property
    def torch_has_it(self) -> bool:
        return False

    def takes(self, pass_name: str, epilogue: Epilogue, prologue: Prologue | None, tensors: Tensors) -> bool:  # noqa: ARG002
        """It has operators of its own."""
        return False

    def own_pass(self, backend: str) -> Pass:
        return Pass(self, backend, False, "forward", self.spec.epilogue, self.spec.return_prefix and self.kept > 0)

    def on_torch(
        self,
        pass_name: str,
        tensors: Tensors,
        epilogue: Epilogue,  # noqa: ARG002 - every pass has the spec's
        with_extra: bool,
        prologue: Prologue | None = None,  # noqa: ARG002
    ) -> tuple[Tensor, ...]:
        compute = on_torch.forward if pass_name == "forward" else on_torch.backward
        result, *others = compute(self.spec, tensors, with_extra)
        return self.laid_out(result), *others

    def dense_problem(self, pass_name: str, dtype: str, tf32: bool) -> SequenceProblem:
        return SequenceProblem.dense(self.geometry, pass_name, dtype, self.channels_last, tf32)

    def layouts(self, pass_name: str, dtype: torch.dtype, with_extra: bool, epilogue: Epilogue) -> list[Layout]:
        """Sizes may be symbols."""
        shape, goes_back = self.geometry.y, pass_name != "forward"
        extra = (*shape[:2], self.spec.prefix if goes_back else self.kept)
        found: list[Layout] = [("x" if goes_back else "y", shape, dense_strides(shape, self.channels_last), dtype)]
        found += [("extra", extra, dense_strides(extra, True), dtype)] * with_extra
        sums = shape[1] * (self.spec.window.taps + epilogue.bias)
        return found + [("sums", (sums,), (1,), self._weight_dtype)] * goes_back

    def make_plausible(self, operands: Tensors, generator: torch.Generator) -> None:
        """Sequences of a few tokens, distinct slots, and sums that no rounding can take across an activation's kink."""
        for name, tensor in operands.items():
            memory = memory_of(tensor)
            if name == "sequence_ids":
                starts = torch.rand(len(memory), generator=generator, device=self.place) < 0.2
                memory.copy_(starts.cumsum(0) % 5 - 1)
            elif name == "state_slots":  # some are outside the pool
                count = max(len(operands["state"]), len(tensor)) + 1
                order = torch.randperm(count, generator=generator, device=self.place)[: len(tensor)]
                memory[:: max(tensor.stride(0), 1)] = order if tensor.stride(0) or len(tensor) == 1 else -1
            elif name == "state_positions":
                memory.random_(1000, generator=generator)
            elif name in ("input", "prefix", "weight", "bias"):
                memory.mul_(_GRID).round_().div_(_GRID)
