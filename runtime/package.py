"""The one call that a built package makes into convgen."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import specfile
from convgen.codegen.specs.epilogue import argument
from convgen.codegen.specs.spec import Spec
from convgen.runtime import entry
from convgen.runtime.calls.checks import Facts
from convgen.runtime.calls.request import Request
from convgen.runtime.passes import operator_format
from convgen.runtime.pytorch import graphs
from convgen.runtime.sparse.op import SparseOp

FORMATS = (1,)


def bind(file: str, *, format: int, ops: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """`ops` holds each op's table, as in a spec file. Kernels are looked for beside `file`."""
    folder = Path(file).resolve().parent
    if format not in FORMATS:
        raise SpecError(f"{folder} has package format {format}, which this convgen does not read. Upgrade convgen.")
    operator_format.packages[folder.name] = folder
    return {name: _bound(specfile.from_table(name, table, folder.name), folder) for name, table in ops.items()}


def _bound(spec: Spec, folder: Path) -> Callable[..., Any]:
    if not spec.sparse:
        return BoundOp(spec, folder)
    op = SparseOp(spec, folder)

    def call(x: Any, weight: Any = None, sites: Any = None, **declared: Any) -> Any:
        given = _given(**declared)
        return op(x, given if spec.pool else {"weight": weight} | given, sites)

    return call


def _given(operands: Mapping[str, Any] = {}, **others: Any) -> dict[str, Any]:
    named = others | {argument(name): tensor for name, tensor in operands.items()}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


class BoundOp:
    """A spec as a function of its tensors."""

    def __init__(self, spec: Spec, package: Path | None = None) -> None:
        self.spec, self.package, self._subject = spec, package, spec.subject
        self._text = json.dumps([spec.table(), spec.name, package and package.name])
        self._second = "indices" if spec.op == "max_unpool" else None if spec.pool else "weight"

    def __call__(self, x: Tensor, second: Tensor | None = None, **declared: Any) -> Any:
        """`second` is a convolution's weight, or max_unpool's indices."""
        given: dict[str, Any] = {"x": x, self._second: second} if self._second else {"x": x}
        return self.on(given | _given(**declared))

    def on(self, given: dict[str, Tensor]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return graphs.add_call(f"{__name__}:call_described", self._text, given)
        return entry.run(self._subject, self.resolve, (), given)

    def resolve(self, _given: dict[str, Facts]) -> Request:
        return Request(self.spec, self.package)


def call_described(text: str, given: dict[str, Tensor]) -> Any:
    """A bound op as a graph can hold it."""
    return _described(text).on(given)


@lru_cache(maxsize=4096)
def _described(text: str) -> BoundOp:
    table, name, package = json.loads(text)
    return BoundOp(Spec(**table, name=name), operator_format.packages.get(package))
