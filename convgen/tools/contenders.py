"""The implementations that the benchmark compares, each as a differentiable function of an op's tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from convgen.codegen.step import Step
from convgen.runtime import entry, restating
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.base.tensors import Tensors
from convgen.runtime.calls.dense import DenseCall
from convgen.runtime.calls.sequence import SequenceCall
from convgen.tools import samples

Contender = Callable[[Tensors], Tensor]


def contenders(step: Step, place: torch.device, inductor: bool) -> dict[str, Contender]:
    op, eager = samples.bound(step, place), on_torch(step, place)

    def on_backend(name: str) -> Contender:
        def run(tensors: Tensors) -> Tensor:
            with scopes.backend(name):
                return samples.result(op(tensors))

        return run

    found = {"generated": on_backend("triton"), "auto": on_backend("auto"), "cudnn": eager}
    if isinstance(call := samples.call(step, place), SequenceCall):  # `eager` adds up shifted copies, with no cuDNN
        found["cudnn"] = scopes.backend("torch")(
            lambda given: samples.result(restating.run("conv", call, given, entry.run))
        )
    if inductor and not step.spec.sparse:
        torch.compiler.reset()  # or the limit on recompilations would soon leave it eager
        known = torch_internals.inductor_options()
        options: dict[str, str | int | bool] = {
            key: "TRITON" for key in known if key.startswith("max_autotune_conv") and key.endswith("backends")
        }
        found["inductor"] = torch.compile(
            eager, dynamic=False, fullgraph=True, options={"max_autotune": True, **options}
        )
    return found


def on_torch(step: Step, place: torch.device) -> Contender:
    """PyTorch's operators, with the padding and the epilogue that the op needs around them."""
    call = samples.call(step, place)
    if not isinstance(call, DenseCall):
        op = samples.bound(step, place)
        return scopes.backend("torch")(lambda tensors: samples.result(op(tensors)))
    call.keeps_layout = False  # PyTorch's users pay for no such copy
    return lambda tensors: entry.run_call(call, tensors, None)[0]


def calls_library(run: Callable[[], object]) -> bool:
    """Whether `run` reaches PyTorch's convolution, as Inductor does where it has no Triton template."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return any(event.name.startswith("aten::convolution") for event in profile.events())
