"""Prints a stage's plan as a function of the input's sizes."""

import ast
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from convgen.codegen import any_size
from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.text import block, indented, lines
from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import Boxes, Launch, Plan, Type
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.specs import sizes
from convgen.codegen.specs.sizes import Size
from convgen.codegen.standalone.stages import Stage

_WIDTH = 104  # of the lines in a launch, without their margin


def body(stage: Stage, plan: Plan, dtype: str, result: Sequence[int]) -> str:
    """`result` is the shape of the op's. Tensors of `dtype` are left without one, so that types can share the text."""
    buffers = {view.buffer: name for name, view in (stage.inputs | stage.results).items()}
    is_general = _varies(result[0])
    printer = _Printer(dtype, buffers, is_general)
    for axis, size in zip(axis_names(len(result) - 2), result[2:], strict=True):
        printer.name(f"out_{axis}", size)
    numbers = [pair for launch in plan.launches for pair in _arguments(launch).items() if isinstance(pair[1], Size)]
    for name, number in sorted(numbers, key=lambda pair: len(repr(pair[1]))):
        if any(sign in printer.text(number) for sign in ("cdiv", "//", "%", "max")):
            printer.name(name.lower(), number)
    scratch = {name: view.cells for name, view in plan.scratch.items()}
    if is_general:
        reaches = map(printer.text, any_size.reaches(plan))
        printer.statements.append(_call("index, unsigned = index_types", reaches))
    parts = (f"{printer.quoted(one.view)}: ({printer.quoted(one.whole)}, {one.offset})" for one in plan.parts)
    fields = [
        _call("inputs=dict", (f"{name}={printer.tensor(view)}" for name, view in stage.inputs.items())),
        _call("results=dict", (f"{name}={printer.tensor(view)}" for name, view in stage.results.items())),
    ]
    spans = (f"{name}={printer.tensor(plan.scratch[name].reshaped([span], [1]))}" for name, span in scratch.items())
    fields += [_call("scratch=dict", spans)] * bool(scratch)
    fields += [block("parts={", *(f"{part}," for part in parts)) + "\n}"] * bool(plan.parts)
    fields += [block("launches=[", *(f"{printer.launch(one)}," for one in plan.launches)) + "\n]"]
    return lines(*printer.statements, block("return Plan(", *(f"{one}," for one in fields)), ")")


class _Printer:
    def __init__(self, dtype: str, buffers: dict[str, str], is_general: bool) -> None:
        self.statements: list[str] = []
        self._dtype, self._buffers, self._names, self._is_general = dtype, buffers, dict[Size, str](), is_general

    def name(self, wanted: str, number: Any) -> None:
        if _varies(number) and not self.text(number).isidentifier():
            taken = self._names.values()
            name = next(
                one for count in range(1, len(taken) + 2) if (one := wanted + f"_{count}" * (count > 1)) not in taken
            )
            self.statements.append(f"{name} = {self.text(number)}")
            self._names[number] = name

    def text(self, number: Any) -> str:
        return sizes.text(number, self._names)

    def numbers(self, values: Iterable[int]) -> str:
        listed = list(map(self.text, values))
        return f"({', '.join(listed)}{',' * (len(listed) == 1)})"

    def quoted(self, buffer: View | str) -> str:
        name = buffer.buffer if isinstance(buffer, View) else buffer
        return json.dumps(self._buffers.get(name, name))

    def tensor(self, view: View) -> str:
        """Every tensor of a stage is dense."""
        is_first = view == view.reshaped(view.shape, dense_strides(view.shape))
        assert is_first or view == view.reshaped(view.shape, dense_strides(view.shape, True)), view
        dtype = f", dtype=torch.{view.dtype}" * (view.dtype != self._dtype)
        return f"Dense({self.numbers(view.shape)}{', last=True' * (not is_first)}{dtype})"

    def launch(self, launch: Launch) -> str:
        head = [json.dumps(launch.kernel.name), self.text(launch.programs), str(launch.warps), str(launch.stages)]
        given = (f"{name}={self._argument(name, one)}" for name, one in _arguments(launch).items())
        return block("launch(", _filled(head), _filled(given)) + "\n)"

    def _argument(self, name: str, given: Any) -> str:
        match given:
            case View():
                return self.quoted(given)
            case Boxes(view, box):
                return f"Boxes({', '.join([self.quoted(view), *map(self.numbers, (view.shape, view.strides, box))])})"
            case Type(kind):
                return name.lower() if self._is_general and name in ("INDEX", "UNSIGNED") else f"tl.{kind}"
            case str():
                return json.dumps(given)
        return self.text(given)


def _arguments(launch: Launch) -> dict[str, Any]:
    return {name: launch.arguments[name] for name in _parameters(launch.kernel)}


@lru_cache(maxsize=1024)
def _parameters(kernel: Kernel) -> list[str]:
    function = ast.parse(kernel.render()).body[-1]
    assert isinstance(function, ast.FunctionDef)
    return [one.arg for one in function.args.args]


def _varies(number: object) -> bool:
    return isinstance(number, Size)


def _call(function: str, arguments: Iterable[str]) -> str:
    listed = list(arguments)
    short = f"{function}({', '.join(listed)})"
    return short if len(short) <= _WIDTH else f"{function}(\n{indented(_filled(listed), '    ')}\n)"


def _filled(words: Iterable[str]) -> str:
    return lines(*_rows(words))


def _rows(words: Iterable[str]) -> Iterator[str]:
    row = ""
    for word in words:
        if row and len(row) + len(word) > _WIDTH - 2:
            yield row
            row = ""
        row += f"{' ' * bool(row)}{word},"
    yield row
