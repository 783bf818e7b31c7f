"""Builds specs into an importable package: one file per kernel, and an `__init__.py` that binds them."""

import json
import keyword
import os
from collections.abc import Sequence
from pathlib import Path

from convgen.codegen import files, step, values
from convgen.codegen.errors import SpecError
from convgen.codegen.kernel import MARK, render_file
from convgen.codegen.spec import Spec

FORMAT = 1


def sources(specs: Sequence[Spec], bind: bool = True) -> dict[str, str]:
    """The package's files by name. Without `bind`, it holds only kernels and imports nothing but triton."""
    kernels = {kernel.name: kernel for spec in specs for kernel in step.kernels(spec)}
    ops = [
        {"name": spec.name, "spec": spec, "table": {key: _literal(value) for key, value in spec.table().items()}}
        for spec in specs
    ]
    init = render_file("package", mark=MARK, format=FORMAT, ops=ops if bind else [])
    return {"__init__.py": init, **{f"{name}.py": files.sealed(kernels[name].render()) for name in sorted(kernels)}}


def differences(folder: Path, wanted: dict[str, str]) -> list[str]:
    """The files that a build would add, change or remove."""
    stale = [name for name, text in wanted.items() if _read(folder / name) != text]
    return sorted(stale + [path.name for path in _leftovers(folder, wanted)])


def write(folder: Path, wanted: dict[str, str]) -> list[str]:
    """Brings `folder` up to date, and returns the files that changed."""
    name = Path(os.path.abspath(folder)).name
    if not name.isidentifier() or keyword.iskeyword(name) or name in ("convgen", "torch", "triton"):
        raise SpecError(
            f"{folder}: a package named {values.show(name)} could not be imported beside convgen. "
            "Use another name, of letters, digits and underscores."
        )
    changed = differences(folder, wanted)
    for path in (folder / name for name in changed):
        if os.path.lexists(path) and not _ours(path):
            raise SpecError(f"{path} exists, and convgen did not write it. Move it, or build into another folder.")
    try:
        files.write_all({folder / name: wanted[name] for name in changed if name in wanted})
        for path in _leftovers(folder, wanted):
            path.unlink()
    except OSError as error:
        raise SpecError(f"{folder} cannot be written ({error.strerror}). Build into another folder.") from None
    return changed


def _leftovers(folder: Path, wanted: dict[str, str]) -> list[Path]:
    """Kernels of an earlier build. A copy that someone made under another name is theirs."""
    found = folder.glob("*.py") if os.path.isdir(folder) else ()
    paths = (path for path in found if path.name not in wanted and _ours(path))
    return [path for path in paths if f"\ndef {path.stem}(" in (_read(path) or "")]


def _ours(path: Path) -> bool:
    return not path.is_symlink() and (_read(path) or "").startswith(MARK)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8") if path.is_file() else None  # reading a pipe would never end
    except (OSError, UnicodeDecodeError):
        return None


def _literal(value: object) -> str:
    """A checked spec holds only flags, numbers, known words and lists of them, so none of it can become code."""
    if isinstance(value, list) and len(json.dumps(value)) > 80:
        return "[\n" + "".join(f"    {json.dumps(entry)},\n" for entry in value) + "]"
    text = repr(value) if isinstance(value, bool) else json.dumps(value)
    return text.replace("e+", "e")
