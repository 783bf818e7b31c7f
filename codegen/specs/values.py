"""Readers for the plain values in a spec or a call: numbers, words, flags and per-axis sequences."""

import difflib
import keyword
import numbers
import operator
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from convgen.codegen.errors import SpecError

MAX_DIMS = 6
DTYPES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}  # with their sizes in bytes
QUANTISED = ("int8", "float8_e4m3fn")  # for x and the weight, in the forward pass of a dense convolution
MAX_TAPS = MAX_CHANNELS = 2**20
MAX_SPARSE_TAPS = 2**15
MAX_ROWS = 2**31 - 2**28  # of a sparse tensor. Tables hold int32, with room for a plan's capacity
MAX_EXTENT = 2**31 - 1
MAX_UPSAMPLE = 1024

T = TypeVar("T")


class _Short(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to write out a very long number."""
        return f"a number of {x.bit_length()} bits" if x.bit_length() > 128 else super().repr_int(x, level)


_SHORT = _Short()
_SHORT.maxlist = _SHORT.maxtuple = 10
_SHORT.maxstring = 60


def show(value: object) -> str:
    """A user's value for a message: escaped, and cut if it is long."""
    return _SHORT.repr(value)


def either(options: Iterable[object]) -> str:
    *rest, last = map(str, options)
    return f"{', '.join(rest)} or {last}" if rest else last


def suggestion(word: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word[:100].lower(), known, n=1) if isinstance(word, str) else []
    return f' Did you mean "{close[0]}"?' if close else ""


def is_sequence(value: object) -> bool:
    """Arrays count too."""
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def repeated(value: Any, dims: int) -> Any:
    """PyTorch and Haiku take a sequence of one entry for all axes."""
    return list(value) * dims if is_sequence(value) and len(value) == 1 else value


def integer(key: str, value: Any, least: int = 1, most: int = MAX_EXTENT) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not least <= number <= most:
        raise SpecError(f"{key} = {show(value)} is not allowed. Use a whole number from {least} to {most}.")
    return number


def flag(key: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{key} = {show(value)} is not allowed. Use true or false.")
    return value


def word(key: str, value: object, known: Collection[str]) -> str:
    """One of `known`, whatever its letter case and the spaces around it."""
    if isinstance(value, str) and value.strip().lower() in known:
        return value.strip().lower()
    options = either(f'"{option}"' for option in known)
    raise SpecError(f"{key} = {show(value)} is not known.{suggestion(value, known)} Use {options}.")


def dtype(key: str, value: object, known: Collection[str] = DTYPES) -> str:
    named = str(value).removeprefix("torch.") if type(value).__name__ == "dtype" else value
    return word(key, named, known)


def divisor(key: str, value: object) -> int:
    if (number := integer(key, value, least=-MAX_EXTENT)) == 0:
        raise SpecError(f"{key} = 0 is not allowed. Use any other whole number, or leave it out.")
    return number


def power(key: str, value: Any) -> float:
    number: Any = value  # compared as it is, since a long integer has no float
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 1e-30 < abs(number) < 1e30:
        raise SpecError(f"{key} = {show(value)} is not allowed. Use a finite number other than 0.")
    return float(value)


def identifier(_: str, name: object) -> str:
    # Python would rename an identifier that is not in its normal form, and gives double underscores a meaning.
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or keyword.iskeyword(name)
        or name.startswith("__")
        or unicodedata.normalize("NFKC", name) != name
        or len(name.encode()) > 200
    ):
        raise SpecError(
            "the name cannot be that of a Python function. Use up to 200 letters, digits and underscores, "
            "no keyword, and neither a digit nor two underscores in front."
        )
    return name


def spatial_axes(dims: int, channel_axis: int) -> str:
    first = 2 if channel_axis == 1 else 1
    if dims == 1:
        return f"1 spatial axis (axis {first} of the input)"
    return f"{dims} spatial axes (axes {first} {'and' if dims == 2 else 'to'} {first + dims - 1} of the input)"


def per_axis(key: str, value: Any, dims: int, read: Callable[[str, Any], T], channel_axis: int = 1) -> tuple[T, ...]:
    """One value for every spatial axis, or a sequence with exactly one for each."""
    if not is_sequence(value):
        return (read(key, value),) * dims
    if len(value) != dims:
        entries = "1 entry" if len(value) == 1 else f"{len(value)} entries"
        raise SpecError(
            f"{key} = {show(value)} has {entries}, but there {'is' if dims == 1 else 'are'} "
            f"{spatial_axes(dims, channel_axis)}. Give one value for all of them, or one entry for each."
        )
    return tuple(read(f"{key}[{index}]", entry) for index, entry in enumerate(value))
