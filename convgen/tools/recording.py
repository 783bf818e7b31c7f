"""Finds a model's layers by running one step of it.

The step is real, because only that gives the true layouts: on meta and fake tensors, operators such as `group_norm`
and `pixel_shuffle` forget channels last.
"""

import contextlib
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

import convgen
from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.use import Use
from convgen.fusion import leftovers
from convgen.fusion.leftovers import Leftover
from convgen.runtime import tracing
from convgen.runtime.base import scopes, torch_internals
from convgen.tools import models, report
from convgen.tools.models import Model, Source

_MOST_ELEMENTS = 2**27  # in one tensor of a meta model that is still given memory
_KEPT_ELEMENTS = 2**20  # of a tensor that is saved for backward


def layers(source: Source, model: Model, fuse: bool = False, left: list[Leftover] | None = None) -> list[Spec]:
    """One spec for each op and shape, in the order of their first calls. `left` gets what `fuse` could not fuse."""
    fused = ([] if left is None else left) if fuse else None
    with blame(source.text):
        place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        calls = _on_meta_if_large(source, model, fused)
        if calls is None:
            model = source.make() if any(tensor.is_meta for tensor in model.tensors) else model
            with models.users_code(f"moving the model to {place}"):
                model = model.on(place)
            calls = _record(model, fused)
        for reason in dict.fromkeys(record.reason for record, _ in calls if record.spec is None):
            report.note(f"{source.text}: a layer is left out, as {reason or 'no spec can describe it'}.")
        specs = _specs(calls, source.text)
        if not any(spec.pool is None for spec in specs):
            raise SpecError(
                "the model ran no convolution that convgen can take. Give a model that calls one on these inputs, "
                "through torch.nn, torch.nn.functional or convgen."
            )
    if model.module.training and all(list(spec.runs) == ["forward"] for spec in specs):
        report.note(
            f"{source.text}: the model is in training mode, but no gradient of its outputs reaches a layer, so each "
            "has only its forward pass. For training, return tensors that need a gradient; for inference, use eval()."
        )
    return specs


Calls = list[tuple[tracing.Record, str]]  # each with the name of its module
Fused = list[Leftover] | None  # None: do not fuse. Else it gets the leftovers


def _on_meta_if_large(source: Source, model: Model, fuse: Fused) -> Calls | None:
    """A model that was made on the meta device may not fit in memory."""
    if not any(tensor.is_meta for tensor in model.tensors):
        return None
    try:
        calls = _record(model, fuse)
    except SpecError:  # it needs values
        return None
    shapes = [shape for record, _ in calls if record.spec for shape in record.spec.shapes]
    if max([*map(math.prod, shapes), sum(tensor.numel() for tensor in model.tensors) // 8]) <= _MOST_ELEMENTS:
        return None
    report.note(
        f"{source.text}: this large model stays on the meta device, where some operators lose channels last. "
        "Make it on a real device before you tune it."
    )
    return calls


def _record(model: Model, fuse: Fused) -> Calls:
    convgen.convert(model.module)
    try:
        with _without_activations():
            return _step(model, fuse)
    except SpecError as error:
        if "saved tensor hooks" not in str(error):  # as `torch.func` says of them
            raise
    return _step(model, fuse)


def _step(model: Model, fuse: Fused) -> Calls:
    with convgen.backend("torch"), tracing.trace() as calls, contextlib.ExitStack() as stack:
        names = _Names(calls)
        if fuse is not None:
            torch.compiler.reset()
            fuse.clear()
            stack.enter_context(scopes.for_a_gpu.raised())
            run = torch.compile(
                model.module, backend=convgen.fusing(names.naming_nodes(model.module, fuse)), dynamic=False
            )
        else:
            run = model.module
            stack.enter_context(names.naming_modules(model.module))
            if "torch._dynamo" in sys.modules:  # the model may come compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        with models.users_code("the model"):
            model.step(run)
    return [(record, names.found.get(index, "")) for index, record in enumerate(calls)]


def _without_activations() -> contextlib.AbstractContextManager[Any]:
    """The gradients' values do not matter, so a training step needs no more memory than inference."""

    def pack(tensor: Tensor) -> Any:
        is_large = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > _KEPT_ELEMENTS
        if not is_large or type(tensor) is not Tensor:
            return tensor.detach
        return partial(_zeros, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def _zeros(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.zeros(span, dtype=dtype, device=place).as_strided(shape, strides)


class _Names:
    """The module that each record of a trace comes from, by the record's index."""

    def __init__(self, calls: tracing.Trace) -> None:
        self._calls, self.found = calls, dict[int, str]()

    def _claim(self, start: int, name: str) -> None:
        for index in range(start, len(self._calls)):
            self.found.setdefault(index, name.replace("_orig_mod.", "").removesuffix("_orig_mod"))

    @contextlib.contextmanager
    def naming_modules(self, model: nn.Module) -> Iterator[None]:
        """The innermost module ends first, and so names its own."""
        starts: list[int] = []
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: starts.append(len(self._calls))))
                ending = partial(lambda name, *_: self._claim(starts.pop(), name), name)
                hooks.enter_context(module.register_forward_hook(ending, always_call=True))
            yield

    def naming_nodes(self, model: nn.Module, left: list[Leftover]) -> Any:
        """A backend for `torch.compile` that runs a graph node by node. Hooks would end up inside the graph."""
        owners = {id(weight): name.rpartition(".")[0] for name, weight in model.named_parameters()}
        names = self

        class Naming(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                start, result = len(names._calls), super().run_node(node)
                # A fused node stands where its activation stood, so its weight tells more than its place.
                owned = (owners.get(id(self.env[one])) for one in node.all_input_nodes)
                names._claim(start, next(filter(None, owned), None) or torch_internals.module_of(node))
                return result

        def backend(graph: fx.GraphModule, _: Any) -> Any:
            left.extend(leftovers.of(graph.graph))
            return lambda *inputs: Naming(graph).run(*inputs)

        return backend


def _specs(calls: Calls, source: str) -> list[Spec]:
    runs: dict[Spec, Counter[str]] = {}
    modules: dict[Spec, dict[str, None]] = {}
    for record, module in calls:
        if record.spec:
            spec = replace(record.spec, name=None)
            runs.setdefault(spec, Counter())[record.pass_name] += 1
            modules.setdefault(spec, {}).update({module: None} if record.pass_name == "forward" else {})
    specs: dict[str, Spec] = {}
    for spec, counts in runs.items():
        stem = _identifier(next(iter(modules[spec]), ""), spec.op)
        name = next(name for index in range(1, len(specs) + 2) if (name := _numbered(stem, index)) not in specs)
        use = Use(tuple((one, counts[one]) for one in spec.passes if counts[one]), tuple(filter(None, modules[spec])))
        specs[name] = replace(spec, name=name, source=source, use=use)
    return list(specs.values())


def _numbered(stem: str, index: int) -> str:
    return stem if index == 1 else f"{stem}_{index}"


def _identifier(module: str, op: str) -> str:
    """`layer1.0.conv` gives `layer1_0_conv`, and a `Sequential`'s `0` gives `conv_0`."""
    word = re.sub(r"\W", "_", module)[-80:].lstrip("_")  # a standalone package keeps such names for itself
    for name in (word, f"{op}_{word}", f"{op}_{re.sub(r'[^0-9A-Za-z]', '_', word)}") if word else ():
        with contextlib.suppress(SpecError):
            return values.identifier("name", name)
    return op
