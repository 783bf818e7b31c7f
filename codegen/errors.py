"""The one exception that convgen refuses input with."""

from collections.abc import Iterator
from contextlib import contextmanager


class SpecError(ValueError, RuntimeError):
    """A spec, a call or a setting was refused. The message names the op, the value and the remedy."""

    __module__ = "convgen"


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Put `subject` in front of any refusal, so that the code inside need not know whose value it checks."""
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{subject}: {str(error).removeprefix(f'{subject}: ')}") from None
