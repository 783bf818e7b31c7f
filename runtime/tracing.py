"""`convgen.trace()`: a record of every pass that runs."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from convgen.codegen.specs import specfile
from convgen.codegen.specs.ops import MAX_SHAPES
from convgen.codegen.specs.spec import Spec


@dataclass(frozen=True)
class Record:
    op: str
    pass_name: str  # forward, grad_input or grad_weight
    backend: str  # the one that ran: triton or torch
    schedule: str
    config: Mapping[str, int]
    choice: str  # heuristic, tuned or cache
    origin: str | None  # of the main kernel: package, generated, cache or rendered
    spec: Spec | None = field(repr=False)  # of this call alone, with its channels, dtype, layout and shape
    reason: str | None = None  # why PyTorch ran it

    @classmethod
    def on_torch(
        cls, op: str, pass_name: str, spec: Spec | None, reason: str | None = None, choice: str = "heuristic"
    ) -> "Record":
        return cls(op, pass_name, "torch", "torch", {}, choice, None, spec, reason)


class Trace(list[Record]):
    def to_spec(self) -> str:
        """The text of a spec file with every op and shape that ran."""
        if not self:
            warnings.warn("the trace is empty. Run the model inside it, after convgen.convert(model).", stacklevel=2)
        shapes: dict[Spec, dict[tuple[int, ...], None]] = {}
        for spec in dict.fromkeys(record.spec for record in self if record.spec):
            shapes.setdefault(replace(spec, shapes=(), name=None), {})[spec.shapes[0]] = None
        specs: list[Spec] = []
        for spec, seen in shapes.items():
            for start in range(0, len(seen), MAX_SHAPES):
                specs.append(
                    replace(spec, name=f"{spec.op}_{len(specs)}", shapes=list(seen)[start : start + MAX_SHAPES])
                )
        return specfile.dumps(specs)


# Shared by all threads, because on a GPU the backward pass runs on one of PyTorch's own.
active: dict[int, Trace] = {}


@contextmanager
def trace() -> Iterator[Trace]:
    """Collects one record per pass that runs inside, on any thread."""
    calls = Trace()
    active[id(calls)] = calls
    try:
        yield calls
    finally:
        del active[id(calls)]


def record(entry: Record) -> None:
    for calls in list(active.values()):
        calls.append(entry)
