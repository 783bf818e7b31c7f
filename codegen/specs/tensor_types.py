"""Which of a call's tensors may have another type than x, and the key `dtypes`, which says that some do."""

from collections.abc import Mapping
from typing import Any

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.codegen.specs.description import Description
from convgen.codegen.specs.epilogue import OPERANDS, argument
from convgen.codegen.specs.sequences import INDICES
from convgen.codegen.specs.values import DTYPES, QUANTISED, either

Types = tuple[tuple[str, str], ...]  # by the tensors' names in a call
_INTEGERS = ("int32", "int64")


def of(spec: Description, name: str, beside: str) -> str:
    """The type to prepare for, `beside` that of x."""
    given: Mapping[str, str] = dict(spec.dtypes)
    return given.get(name) or _usual(spec, name, {"x": beside, **given})


def differing(spec: Description, types: Mapping[str, str]) -> Types:
    """The `dtypes` of a call whose tensors have those types."""
    named = (name for name in _names(spec) if name in types)
    return tuple((name, types[name]) for name in named if types[name] != _usual(spec, name, types))


def read(spec: Description, key: str, value: Any) -> Types:
    """Once the spec's other keys are read."""
    if isinstance(value, tuple) and all(isinstance(pair, tuple) and len(pair) == 2 for pair in value):
        value = dict(value)  # as a spec stores them
    if not isinstance(value, Mapping):
        raise SpecError(f'{key} = {values.show(value)} is not a table. Write it as in {{ operands.gain = "float32" }}.')
    given, names = dict[str, str](), _names(spec)
    for word, entry in value.items():
        word = str(word).strip() if str(word).startswith(OPERANDS) else str(word).strip().lower()
        is_nested = f"{word}." == OPERANDS and isinstance(entry, Mapping)
        for name, dtype in ({argument(one): its for one, its in entry.items()} if is_nested else {word: entry}).items():
            if name not in names:
                remedy = f"Use {either(names)}." if names else f"Remove {key}."
                raise SpecError(f"{key} has {values.show(name)}, but no such tensor can differ from x here. {remedy}")
            given[name] = values.dtype(f"{key}.{name}", dtype, (*DTYPES, *QUANTISED, *_INTEGERS))
    types = dict.fromkeys(("x", "weight"), spec.assumed_dtype) | given
    check(spec, types)
    return differing(spec, types) if spec.dtype else tuple((name, given[name]) for name in names if name in given)


def check(spec: Description, types: Mapping[str, str]) -> None:
    """Those of a call come as PyTorch prints them, and a message shows them so."""
    plain = {name: shown.removeprefix("torch.") for name, shown in types.items()}
    for name, shown in types.items():
        if name in INDICES:
            if plain[name] not in _INTEGERS:
                raise SpecError(f"{name} has dtype {shown}. Use int32 or int64.")
        elif spec.sequential and name in ("weight", "bias"):  # kernels widen them as they load them
            if plain[name] not in DTYPES or plain[name] != plain["weight"]:
                raise SpecError(f"{name} has dtype {shown}. Give the weight and the bias one of {either(DTYPES)}.")
        elif name != "indices" and (said := remedy(name, plain[name], plain["x"], spec.out_dtype)):
            raise SpecError(f"{name} has dtype {shown}, but x has {types['x']}. {said}")


def remedy(name: str, dtype: str | None, beside: str, out_dtype: str | None) -> str | None:
    """What to do about a call's tensor, unless its type can stand `beside` that of x."""
    if dtype == beside:
        return None
    is_held = dtype in DTYPES and dtype != "float64"  # by the sums
    if beside not in QUANTISED:
        if name.startswith(OPERANDS):
            return None if is_held else "Cast it to that, or to float32."
        is_like_result = name == "residual" and is_held and dtype == out_dtype
        return None if is_like_result else "Cast one, or use torch.autocast."
    if name in ("x", "y", "weight", "prefix"):
        return "Both factors must have the same 8-bit type."
    if out_dtype == "int32":
        return None if dtype == "int32" else "Cast it to int32, like the result."
    return None if is_held or dtype == "int32" else "Cast it to float32."


def _names(spec: Description) -> list[str]:
    """Of the tensors whose type may differ. Only a spec with an `out_dtype` can have 8-bit factors."""
    may = {"weight": spec.sequential, "bias": spec.bias and (spec.sequential or spec.out_dtype)}
    may |= {"residual": spec.residual and spec.out_dtype, **{name: getattr(spec, name) for name in INDICES}}
    return [*(name for name, does in may.items() if does), *(argument(name) for name, _ in spec.operands)]


def _usual(spec: Description, name: str, types: Mapping[str, str]) -> str:
    """Beside 8-bit factors, scales are float32, and what is added has the type of the sums or of the result."""
    if name in INDICES:
        return "int32"
    if types["x"] not in QUANTISED:
        return types.get("weight", types["x"]) if name == "bias" and spec.sequential else types["x"]
    wanted: str = spec.out_dtype
    return wanted if wanted == "int32" or (name == "residual" and wanted in ("float16", "bfloat16")) else "float32"
