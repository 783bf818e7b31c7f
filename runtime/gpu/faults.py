"""Whose fault a failure is. A kernel's is remembered; the machine's may pass, and so never is."""

import re
import subprocess

from convgen.runtime.gpu import triton_internals

_MACHINE_TYPES = (*triton_internals.CACHE_ERRORS, MemoryError, ImportError, subprocess.SubprocessError)
# Triton, its tools and the driver report these as plain RuntimeErrors and AssertionErrors.
_MACHINE_WORDS = re.compile(
    r"^(CalledProcessError|ImportError|OutOfMemoryError)|out of memory|bad_alloc|allocation failure|No space left"
    r"|Failed to find C|Failed to load newly compiled|libcuda\.so|Cannot find ptxas|Could not open output file"
    r"|failed with error code -(2|9|15)\b"  # ptxas was interrupted or killed
    r"|driver version is insufficient|kernel image is invalid|stream is capturing|uncorrectable|GPU has fallen off",
    re.IGNORECASE,
)
# By CUDA's documentation, no call in the process succeeds after one of these.
_STICKY_WORDS = re.compile(r"illegal (memory access|instruction)|misaligned address|unspecified launch failure")


class DeviceLost(RuntimeError):
    """A kernel has ruined the GPU's context, which only a new process gets back."""


def reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[-250:]}"


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def is_the_machines(error: BaseException) -> bool:
    if isinstance(error, _MACHINE_TYPES) or blames_the_machine(f"{type(error).__name__}: {error}"):
        return True
    return error.__cause__ is not None and is_the_machines(error.__cause__)


def blames_the_machine(text: str) -> bool:
    return bool(_MACHINE_WORDS.search(text))


def is_sticky(text: str) -> bool:
    return bool(_STICKY_WORDS.search(text))
