"""Counts the bytes and the launches of a model's whole step: eager, under Inductor, and under `convgen.fusing`.

These are counts, and need no GPU. docs/performance.md has the method.
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import convgen
from benchmarks import inductor_internals
from benchmarks.inductor_internals import Scheduled, held_bytes
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.planning.view import View
from convgen.runtime.base.tensors import DTYPE_NAMES
from convgen.runtime.passes import dispatch
from convgen.runtime.pytorch import operators
from convgen.tools import report
from convgen.tools.models import Model, Source

MODELS = [
    f"examples/models.py:{name}"
    for name in ("resnet50", "efficientnet", "convnext", "stable_diffusion_decoder", "video_decoder")
]
_ATEN = torch.ops.aten


@dataclass(frozen=True)
class Launch:
    what: str
    nbytes: int


def eager(model: Model) -> list[Launch]:
    """Each operator reads its tensors once, and writes its results once."""
    found: list[Launch] = []

    class Counting(inductor_internals.Watching):
        def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keys: Any = None) -> Any:
            result = operator(*arguments, **(keys or {}))
            if not (operator.is_view or "empty" in str(operator) or "view" in str(operator)):
                found.extend(_of_pytorch(operator, arguments, sum(map(held_bytes, _tensors((arguments, result))))))
            return result

    on_meta = model.on(torch.device("meta"))
    with Counting():  # type: ignore[no-untyped-call]
        on_meta.step()
    return found


def compiled(model: Model, fused: bool) -> list[Launch]:
    """From Inductor's list of kernels. Each of convgen's operators counts as its untuned plan for an H100."""
    kernels: list[Scheduled] = []
    backend = inductor_internals.backend(kernels)
    torch.compiler.reset()
    with convgen.backend("triton"):
        model.step(torch.compile(model.module, backend=convgen.fusing(backend) if fused else backend, dynamic=False))
    return [launch for kernel in kernels for launch in _launches(kernel)]


def _launches(kernel: Scheduled) -> Iterable[Launch]:
    if kernel.operator is None:
        return [Launch(" ".join(kernel.origins), kernel.nbytes)]
    if getattr(kernel.operator, "namespace", "") != "convgen":
        return _of_pytorch(kernel.operator, kernel.arguments, kernel.nbytes)
    one, tensors = operators.read(kernel.operator, kernel.arguments)
    views = {name: View.of(name, each.shape, each.stride(), DTYPE_NAMES[each.dtype]) for name, each in tensors.items()}
    plan = planner.candidates(dispatch.problem(one, views), TARGETS["sm_90"])[0]
    return [Launch(f"convgen {launch.kernel.template}", launch.work.nbytes) for launch in plan.launches]


def _of_pytorch(operator: Any, arguments: tuple[Any, ...], nbytes: int) -> Iterator[Launch]:
    """cuDNN counts at its best: one launch for each pass, with no scratch, and with the bias for nothing."""
    if operator is not _ATEN.convolution_backward.default:
        yield Launch(str(operator), nbytes)
        return
    of_input, of_weight, of_bias = arguments[-1]
    yield from [Launch(str(operator), sum(map(held_bytes, arguments[:3])))] * (of_input + of_weight)
    yield from [Launch("aten.sum", held_bytes(arguments[0]))] * of_bias


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for one in value:
            yield from _tensors(one)


def count(source: Source, training: bool) -> dict[str, list[Launch]]:
    model = source.make()
    model.module.train(training)
    return {"inductor": compiled(model, False), "convgen": compiled(model, True), "eager": eager(model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="FILE.py:FUNCTION")
    parser.add_argument("--mode", choices=("inference", "training"), help="only this one")
    parser.add_argument("--kernels", action="store_true", help="also list the kinds of kernel that move the most")
    arguments, rows, ways = parser.parse_args(), [], ("eager", "inductor", "convgen")
    for text in arguments.models:
        for mode in [arguments.mode] if arguments.mode else ("inference", "training"):
            report.note(f"Counting {text}, {mode}.")
            found = count(Source(text), mode == "training")
            totals = {way: sum(launch.nbytes for launch in found[way]) for way in ways}
            sizes = (f"{totals[way] / 1e6:,.0f}" for way in ways)
            ratio = f"{totals['convgen'] / totals['inductor']:.2f}"
            rows.append((text.rpartition(":")[2], mode, *sizes, ratio, *(str(len(found[way])) for way in ways)))
            for way in ways[1:] if arguments.kernels else ():
                print("\n".join([f"{text}, {mode}, {way}", *_by_kind(found[way]), ""]))
    header = ("model", "step", *(f">{way} MB" for way in ways), ">ratio", *(f">{way} launches" for way in ways))
    print(
        "\n".join([*report.table(header, rows), "Counts, not timings. The ratio is convgen's bytes over Inductor's."])
    )


def _by_kind(launches: list[Launch]) -> list[str]:
    kinds = {one.what: [other.nbytes for other in launches if other.what == one.what] for one in launches}
    largest = sorted(kinds.items(), key=lambda pair: -sum(pair[1]))[:14]
    return report.table(
        (">MB", ">launches", "kernel"), [(f"{sum(n) / 1e6:,.0f}", str(len(n)), k[:140]) for k, n in largest]
    )


if __name__ == "__main__":
    main()
