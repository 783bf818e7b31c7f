"""The one call that a built package makes into convgen."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from convgen.codegen import specfile
from convgen.codegen.errors import SpecError
from convgen.codegen.spec import Spec
from convgen.runtime import entry
from convgen.runtime.call import Call, Facts

FORMATS = (1,)


def bind(file: str, *, format: int, ops: Mapping[str, Any]) -> dict[str, Callable[..., Tensor]]:
    """`ops` holds each op's table, as in a spec file. Kernels are looked for beside `file`."""
    folder = Path(file).resolve().parent
    if format not in FORMATS:
        raise SpecError(f"{folder} has package format {format}, which this convgen does not read. Upgrade convgen.")
    return {name: BoundOp(specfile.from_table(name, table, folder.name), folder) for name, table in ops.items()}


class BoundOp:
    """A spec as a function of its tensors."""

    def __init__(self, spec: Spec, package: Path | None = None) -> None:
        self.spec, self.package, self._subject = spec, package, spec.subject

    def __call__(self, x: Tensor, weight: Tensor, **declared: Tensor | None) -> Tensor:
        given = {"x": x, "weight": weight, **{name: tensor for name, tensor in declared.items() if tensor is not None}}
        return entry.run(self._subject, BoundOp.resolve, self, given)

    def resolve(self, given: dict[str, Facts]) -> Call:
        return Call(self.spec, self.package, 1, given)
