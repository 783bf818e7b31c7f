"""Finds a kernel's source: in the built package, in generated/, in the cache, or by rendering it."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from convgen.codegen import files
from convgen.codegen.emit import code, naming
from convgen.codegen.emit.kernel import Kernel
from convgen.runtime.base import cache_folder, locks, settings
from convgen.runtime.gpu import triton_internals

GENERATED = Path(__file__).resolve().parents[2] / "generated"


@dataclass(frozen=True)
class Loaded:
    function: Any
    parameters: list[str]
    origin: str


_lock = locks.Lock()


def load(kernel: Kernel, package: Path | None = None) -> Loaded:
    with _lock:
        return _load(kernel, package, settings.cache_dir())


@lru_cache(maxsize=1024)
def _load(kernel: Kernel, package: Path | None, _: Path) -> Loaded:
    path, text, origin = _find(kernel, package)
    function = define(text, str(path), _name(path), {"__name__": f"convgen.generated.{kernel.name}"})
    return Loaded(function, triton_internals.parameter_names(function), origin)


def define(text: str, path: str, name: str, namespace: dict[str, Any]) -> Any:
    """Triton reads source through linecache. So the text that was checked runs, whatever becomes of the file."""
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    exec(compile(text, path, "exec"), namespace)
    return namespace[name]


def _find(kernel: Kernel, package: Path | None) -> tuple[Path, str, str]:
    cached = cache_folder.path("kernels", f"{kernel.name}.{kernel.key}.py")
    for origin, path in _places(kernel, package, cached):
        text = cache_folder.read(path)
        is_todays = text.startswith(kernel.header) and files.is_sealed(text)
        # An earlier text of the same code is better than a new one: Triton's cache has its binaries.
        if f"\ndef {_name(path)}(" in text and (is_todays or code.digest(text) == kernel.code):
            return path, text, origin
    text = files.sealed(kernel.render())
    cache_folder.store(cached, text)
    return cached, text, "rendered"


def _places(kernel: Kernel, package: Path | None, cached: Path) -> Iterator[tuple[str, Path]]:
    start, end = naming.lasting(kernel.name)
    if package:
        yield "package", package / f"{kernel.name}.py"
        yield from (("package", path) for path in sorted(package.glob(f"{start}_*{end}.py")))
    yield "generated", GENERATED / f"{kernel.name}.py"
    yield "cache", cached
    yield from (("cache", path) for path in cache_folder.own_files("kernels", start=start) if f"{end}." in path.name)


def _name(path: Path) -> str:
    """Of the function in that file. An earlier release may have given the kernel another than today's."""
    return path.name.partition(".")[0]
