"""Reads the keys that hold pointwise work: `activation`, `operands`, `prologue` and `epilogue`."""

import keyword
import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import expressions, pointwise, values
from convgen.codegen.specs.epilogue import ACTIVATIONS, EARLY, OWN, SUM, Activation, Epilogue, Formula, Operand
from convgen.codegen.specs.functions import FUNCTIONS

AXES = ("batch", "channel", "spatial")
MAX_OPERANDS = 16

Declared = tuple[tuple[str, tuple[str, ...]], ...]  # a user's operands by name, with the axes along which each varies


def varying(shape: Sequence[int], dims: int, last: bool = False) -> list[str]:
    """The axes along which a tensor varies, once it is broadcast. With `last`, channels are its last axis."""
    axes = ["batch", *["spatial"] * dims, "channel"] if last else ["batch", "channel", *["spatial"] * dims]
    return [axis for axis, size in zip(axes[::-1], shape[::-1], strict=False) if not isinstance(size, int) or size != 1]


def read_activation(value: Any) -> Activation | None:
    if value is None or isinstance(value, Activation):
        return value
    if isinstance(value, str) and value.strip().lower() == "swish":  # the nearest name is another function's
        raise SpecError(f'activation = {values.show(value)} is not known. Use "silu", which is the same function.')
    if not (values.is_sequence(value) and len(value) == 2):
        name = values.word("activation", value, ACTIVATIONS)
        return Activation(name, FUNCTIONS[name].number)
    name, number = values.word("activation", value[0], ACTIVATIONS), value[1]
    if FUNCTIONS[name].number is None:
        raise SpecError(f'activation = {values.show(value)}: {name} takes no number. Write "{name}" alone.')
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) < 1e38 or math.isnan(number):
        raise SpecError(f'activation = {values.show(value)} needs a finite number, as in ("{name}", 0.2).')
    return Activation(name, float(number))


def read_operands(key: str, value: Any) -> Declared:
    if isinstance(value, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):
        value = dict(value)  # as a spec stores them
    if not isinstance(value, Mapping):
        raise SpecError(f'{key} = {values.show(value)} is not a table. Write it as in {{ gain = ["channel"] }}.')
    if len(value) > MAX_OPERANDS:
        raise SpecError(f"{key} has {len(value)} entries. Use at most {MAX_OPERANDS}.")
    declared = []
    for name, axes in value.items():
        is_name = isinstance(name, str) and name.isidentifier() and unicodedata.normalize("NFKC", name) == name
        if not is_name or keyword.iskeyword(name) or name in ("x", SUM, *expressions.NAMED):
            raise SpecError(
                f"{key} has one named {values.show(name)}. Use a Python name, but not x, y or a function's."
            )
        words = {values.word(f"{key}.{name}", axis, AXES) for axis in (axes if values.is_sequence(axes) else [axes])}
        declared.append((name, tuple(axis for axis in AXES if axis in words)))
    return tuple(declared)


def read_formulas(
    prologue: Any, epilogue: Any, declared: Declared, sparse: bool = False
) -> tuple[Formula | None, Formula | None]:
    first = _read_formula("prologue", prologue, "x", EARLY, declared, sparse)
    second = _read_formula("epilogue", epilogue, SUM, OWN, declared, sparse)
    used = [name for formula in (first, second) for name in given_names(formula, declared)]
    if unused := [name for name, _ in declared if name not in used]:
        raise SpecError(f"operands has {values.show(unused[0])}, which no expression names. Use it, or remove it.")
    return first, second


def given_names(formula: Formula | None, declared: Declared) -> dict[str, Operand]:
    """Its operands, by the names that the user gave them."""
    own = formula.operands if formula else ()
    return {declared[int(one.name.removeprefix(OWN).removeprefix(EARLY))][0]: one for one in own}


def _read_formula(key: str, value: Any, variable: str, stem: str, declared: Declared, sparse: bool) -> Formula | None:
    if isinstance(value, Epilogue):  # as a spec stores it
        value = value.formula and value.formula.text
    if value is None:
        return None
    if not isinstance(value, str):
        raise SpecError(f'{key} = {values.show(value)} is not text. Write an expression, as in "{variable} * gain".')
    text = " ".join(value.split())
    names = {name: f"{stem}{index}" for index, (name, _) in enumerate(declared)}
    expression = expressions.read(key, text, {variable: SUM} | names)
    used = pointwise.names(expression)
    if SUM not in used:
        what = "the convolution's result" if variable == SUM else "the input"
        raise SpecError(f"{key} = {values.show(text)} does not use {variable}, {what}. Write it in terms of that.")
    operands = tuple(Operand(names[name], _per(axes, sparse)) for name, axes in declared if names[name] in used)
    return None if expression == SUM else Formula(expression, operands, text=text)


def _per(axes: tuple[str, ...], sparse: bool) -> str:
    if set(axes) <= {"channel"}:
        return "channel"
    if sparse:  # its rows go through the samples and the space
        return "cell"
    return "sample" if "spatial" not in axes else "cell" if "channel" in axes else "position"
