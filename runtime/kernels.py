"""Finds a kernel's source file: in the built package, in generated/, in the cache, or by rendering it."""

import atexit
import hashlib
import shutil
import tempfile
import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from convgen.codegen import files
from convgen.codegen.kernel import Kernel
from convgen.runtime import settings, triton_internals
from convgen.runtime.cache import store

GENERATED = Path(__file__).resolve().parent.parent / "generated"
_SEAL = "# sha256: "


@dataclass(frozen=True)
class Loaded:
    function: Any
    parameters: list[str]
    origin: str


_loaded: dict[tuple[str, Path | None, Path], Loaded] = {}
_lock = threading.Lock()


def load(kernel: Kernel, package: Path | None = None) -> Loaded:
    key = (kernel.key, package, settings.cache_dir())
    with _lock:
        if key not in _loaded:
            path, text, origin = _find(kernel, package)
            # The text that was checked is the text that runs. Triton reads the file as well, so one must exist.
            namespace: dict[str, Any] = {"__name__": f"convgen.generated.{kernel.name}"}
            exec(compile(text, str(path), "exec"), namespace)
            function = namespace[kernel.name]
            _loaded[key] = Loaded(function, triton_internals.parameter_names(function), origin)
        return _loaded[key]


def _find(kernel: Kernel, package: Path | None) -> tuple[Path, str, str]:
    for folder, origin in ((package, "package"), (GENERATED, "generated")):
        # The header holds the key, so a kernel from another version of the templates is passed over.
        if folder and (text := _read(path := folder / f"{kernel.name}.py")).startswith(kernel.header):
            return path, text, origin

    path = settings.cache_dir() / "kernels" / f"{kernel.name}.{kernel.key}.py"
    text = _read(path)
    if text.startswith(kernel.header) and text == _sealed(text.rpartition(_SEAL)[0]):
        return path, text, "cache"
    text = _sealed(kernel.render())
    if not store(path, text):
        path = _spare_folder() / path.name
        files.write_all({path: text})
    return path, text, "rendered"


def _sealed(source: str) -> str:
    """With its digest as a last line, by which a damaged file is known. In front, it would move Triton's cache key."""
    return f"{source}{_SEAL}{hashlib.sha256(source.encode()).hexdigest()}\n"


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return ""


@cache
def _spare_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="convgen-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
