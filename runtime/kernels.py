"""Finds a kernel's source: in the built package, in generated/, in the cache, or by rendering it."""

import linecache
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from convgen.codegen import files
from convgen.codegen.kernel import Kernel
from convgen.runtime import cache_folder, locks, settings, triton_internals

GENERATED = Path(__file__).resolve().parent.parent / "generated"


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
    # Triton reads a kernel's source through linecache. So the text that was checked is the text that runs, whatever
    # becomes of the file.
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    namespace: dict[str, Any] = {"__name__": f"convgen.generated.{kernel.name}"}
    exec(compile(text, str(path), "exec"), namespace)
    function = namespace[kernel.name]
    return Loaded(function, triton_internals.parameter_names(function), origin)


def _find(kernel: Kernel, package: Path | None) -> tuple[Path, str, str]:
    cached = cache_folder.path("kernels", f"{kernel.name}.{kernel.key}.py")
    places = {"package": package and package / f"{kernel.name}.py", "generated": GENERATED / f"{kernel.name}.py"}
    for origin, path in (*places.items(), ("cache", cached)):
        text = cache_folder.read(path) if path else ""
        # The header holds the key, so a kernel from another version of the templates is passed over.
        if not (path and text.startswith(kernel.header)):
            continue
        # A package that was built before kernels had seals is compared with what it should hold.
        if files.is_sealed(text) or (origin == "package" and text == kernel.render()):
            return path, text, origin
    text = files.sealed(kernel.render())
    cache_folder.store(cached, text)
    return cached, text, "rendered"
