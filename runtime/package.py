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


def bind(file: str, *, format: int, ops: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    """`ops` holds each op's table, as in a spec file. Kernels are looked for beside `file`."""
    folder = Path(file).resolve().parent
    if format not in FORMATS:
        raise SpecError(f"{folder} has package format {format}, which this convgen does not read. Upgrade convgen.")
    return {name: BoundOp(specfile.from_table(name, table, folder.name), folder) for name, table in ops.items()}


class BoundOp:
    """A spec as a function of its tensors."""

    def __init__(self, spec: Spec, package: Path | None = None) -> None:
        self.spec, self.package, self._subject = spec, package, spec.subject
        self._second = "indices" if spec.op == "max_unpool" else None if spec.pool else "weight"

    def __call__(self, x: Tensor, second: Tensor | None = None, **declared: Tensor | None) -> Any:
        """`second` is a convolution's weight, or max_unpool's indices."""
        given: dict[str, Any] = {"x": x, self._second: second} if self._second else {"x": x}
        return self.on(given | {name: tensor for name, tensor in declared.items() if tensor is not None})

    def on(self, given: dict[str, Tensor]) -> Any:
        return entry.run(self._subject, BoundOp.resolve, self, given)

    def resolve(self, given: dict[str, Facts]) -> Call:
        return entry.make_call(self.spec, self.package, 1, given)
