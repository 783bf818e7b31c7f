"""Every use of something that Triton does not promise. Each has a test that fails if it moves."""

import importlib.util
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from convgen.codegen.planning.target import Target
from convgen.runtime.base import locks

# What Triton raises where its cache is on a full or read-only disk, or holds a file that was cut short.
CACHE_ERRORS = (OSError, json.JSONDecodeError)

_interpreter_lock = locks.Lock()


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what it takes of a multiprocessor."""

    code: bytes
    suffix: str
    shared: int
    registers: int
    spills: int  # bytes of local memory per thread
    tensor_cores: bool


def installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
@locks.delaying_forks()
def interpreting() -> bool:
    """Whether kernels run in the interpreter. Triton fixes that for its own library when it is first imported."""
    import triton.language as tl
    from triton.runtime.jit import JITFunction

    if isinstance(tl.zeros, JITFunction):
        return False
    _mend_loop_bounds()
    return True


def _mend_loop_bounds() -> None:
    """Triton 3.6's interpreter calls int() on a one-element array for a loop's bound, which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend


@contextmanager
def interpreter_turn() -> Iterator[None]:
    """One thread at a time, since the interpreter's state is global, and without its overflow checks.

    Those take half of its time, and their verdict is ignored unless Triton is in debug mode.
    """
    with _interpreter_lock:
        from triton.runtime.interpreter import interpreter_builder as builder

        options = builder.options
        builder.options = replace(options, sanitize_overflow=False)
        try:
            yield
        finally:
            builder.options = options


@contextmanager
def cache_in(folder: str) -> Iterator[None]:
    """Inside, Triton keeps its binaries there."""
    from triton import knobs

    with knobs.cache.scope():
        knobs.cache.dir = folder
        yield


def inductor_moved_the_cache() -> bool:
    """Where the user names no folder for Triton's cache, Inductor names its own, at its first kernel."""
    named, inductors = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return bool(named and inductors and Path(named).parent == Path(inductors, "triton"))


def users_cache() -> AbstractContextManager[None]:
    """Inside, Triton looks where `convgen compile` and the compiler's processes write, whatever Inductor has done."""
    from triton import knobs

    return cache_in(knobs.cache.get_triton_dir("cache")) if inductor_moved_the_cache() else nullcontext()


def relaunch(compiled: Any, programs: int) -> Callable[..., None] | None:
    """Launches what a launch returned, on the current stream. It takes all of the kernel's arguments, in order."""
    return None if compiled is None else compiled[(programs, 1, 1)]


def descriptors(shape: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> Callable[[Any], Any]:
    """Makes TMA descriptors of tensors that lie alike. Triton checks only the first: that takes as long as a launch."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    fields: dict[str, Any] = {}

    def describe(tensor: Any) -> Any:
        if not fields:
            fields.update(vars(TensorDescriptor(tensor, list(shape), list(strides), list(box))) | {"base": None})
        made = object.__new__(TensorDescriptor)
        made.__dict__ = {**fields, "base": tensor}
        return made

    return describe


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 runs a C compiler for each signature, at its first launch. This leaves the result in its cache."""
    from triton.backends.nvidia import driver

    if hasattr(driver, "make_launcher") and "cubin" in compiled.asm:
        driver.CudaLauncher(compiled.src, compiled.metadata)


def parameter_names(function: Any) -> list[str]:
    return list(function.arg_names)


def shared_memory_limit(device_index: int) -> int:
    from triton.runtime import driver

    return int(driver.active.utils.get_device_properties(device_index)["max_shared_mem"])


def use_stand_in_driver(target: Target, on_launch: Callable[[tuple[int, ...]], None] = lambda _: None) -> None:
    """From now on, a launch in this process compiles for `target`, reports its grid and computes nothing."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    gpu = GPUTarget("hip", target.name, 64) if target.amd else GPUTarget("cuda", int(target.name[3:]), 32)
    utils = SimpleNamespace(
        load_binary=lambda *_: (object(), object(), 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": target.shared_bytes},
    )
    stand_in = SimpleNamespace(
        utils=utils,
        launcher_cls=lambda *_: lambda *arguments: on_launch(arguments[:3]),
        get_current_target=lambda: gpu,
        # Triton's in-memory cache is keyed by the device alone, so each target must be a device of its own.
        get_current_device=lambda: target.name,
        get_current_stream=lambda _=None: 0,
    )
    driver.set_active(stand_in)


def binary(compiled: Any) -> Binary:
    """From what a launch returned."""
    shared = compiled.metadata.shared
    if "cubin" in compiled.asm:
        code = compiled.asm["cubin"]
        usage, products = (
            cuobjdump("-res-usage", code),
            re.search(r"mma\.sync|wgmma\.|tcgen05\.mma", compiled.asm["ptx"]),
        )
        return Binary(
            code, "cubin", shared, _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage), bool(products)
        )
    text = compiled.asm["amdgcn"]
    registers, spills = (_number(rf"\.{key}:\s+(\d+)", text) for key in ("vgpr_count", "private_segment_fixed_size"))
    return Binary(compiled.asm["hsaco"], "hsaco", shared, registers, spills, "v_mfma" in text)


def cuobjdump(flag: str, cubin: bytes) -> str:
    """The output of NVIDIA's tool, which Triton's wheel carries."""
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.run(
            [knobs.nvidia.cuobjdump.path, flag, path], capture_output=True, text=True, check=True
        ).stdout


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if found is None:
        raise RuntimeError(f"Triton's output no longer matches {pattern!r}")
    return int(found.group(1))
