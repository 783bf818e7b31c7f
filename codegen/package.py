"""Builds specs into an importable package: one file per kernel, and an `__init__.py` that binds them."""

import ast
import json
import keyword
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from convgen.codegen import files, step
from convgen.codegen.emit import code, naming
from convgen.codegen.emit.kernel import MARK, Kernel, render_file
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import specfile, values
from convgen.codegen.specs.spec import Spec

FORMAT = 1
_INIT = "__init__.py"


def sources(specs: Sequence[Spec], bind: bool = True) -> dict[str, str]:
    """The package's files by name. Without `bind`, it holds only kernels and imports nothing but triton."""
    kernels = _kernels(specs)
    texts = {_INIT: _init(specs if bind else ()), **{name: kernels[name].render() for name in sorted(kernels)}}
    return {name: files.sealed(text) for name, text in texts.items()}


def _kernels(specs: Iterable[Spec]) -> dict[str, Kernel]:
    return {f"{kernel.name}.py": kernel for spec in specs for kernel in step.kernels(spec)}


def _init(specs: Iterable[Spec]) -> str:
    ops = [
        {"name": spec.name, "spec": spec, "table": {key: _literal(value) for key, value in spec.table().items()}}
        for spec in specs
    ]
    return render_file("package", mark=MARK, format=FORMAT, ops=ops)


def differences(folder: Path, wanted: dict[str, str]) -> list[str]:
    """What is out of date. A file that another version wrote with the same code is not, whatever its name."""
    changed, good = _changes(folder, wanted), set()
    if files.sealed(_read(folder / _INIT) or "") == wanted[_INIT]:  # convgen 0.1.0 did not seal it
        good.add(_INIT)
    for name in (name for name in changed if is_a_kernel(wanted.get(name, ""))):
        for other in (other for other in changed if _lasting(other) == _lasting(name)):
            text = _read(folder / other) or ""
            if files.is_sealed(text) and code.digest(text) == code.digest(wanted[name]):
                good |= {name, other}
                break
    return [name for name in changed if name not in good]


def is_a_kernel(text: str) -> bool:
    return text.partition("\n")[2].startswith("# key: ")


def _lasting(file: str) -> tuple[str, str]:
    return naming.lasting(file.removesuffix(".py"))


def _changes(folder: Path, wanted: dict[str, str]) -> list[str]:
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
    changed = _changes(folder, wanted)
    for path in (folder / name for name in changed):
        if os.path.lexists(path) and not _ours(path):
            raise SpecError(f"{path} exists, and convgen did not write it. Move it, or build into another folder.")
    if edited := [folder / name for name in changed if _was_edited(folder / name, wanted)]:
        named = ", ".join(map(str, edited[:5])) + (f" and {len(edited) - 5} more" if len(edited) > 5 else "")
        raise SpecError(
            f"{named} {'was' if len(edited) == 1 else 'were'} edited after convgen wrote "
            f"{'it' if len(edited) == 1 else 'them'}, and a build would lose that. Move your changes to the spec or "
            "to a file of your own, delete what was edited, and build again."
        )
    try:
        files.remove_unfinished(folder)
        files.write_all({folder / name: wanted[name] for name in changed if name in wanted})
        for path in _leftovers(folder, wanted):
            path.unlink()
    except OSError as error:
        raise SpecError(f"{folder} cannot be written ({error.strerror}). Build into another folder.") from None
    return changed


def _was_edited(path: Path, wanted: dict[str, str]) -> bool:
    """Whether a file of convgen's holds something that convgen did not put there. One that was cut short does not."""
    text, new = _read(path), wanted.get(path.name, "")
    if text is None or files.is_sealed(text) or new.startswith(text):
        return False
    if files.has_seal(text):
        return True
    if path.name == _INIT:
        return not _is_as_built(path, text, wanted)
    # Only a package from before all seals has a kernel without one. Its header then tells whether to expect `new`.
    is_expected = text.splitlines()[:2] == new.splitlines()[:2]
    return is_expected or any(files.has_seal(_read(other) or "") for other in path.parent.glob("*.py"))


def _is_as_built(path: Path, text: str, wanted: dict[str, str]) -> bool:
    """For an `__init__.py` without a seal: whether the tables in it give this very text, and these kernels."""
    try:
        found = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.keyword) and node.arg == "ops")
        tables: Any = next((ast.literal_eval(node.value) for node in found), {})
        specs = [specfile.from_table(name, table, _INIT) for name, table in tables.items()]
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError):
        return False
    if _init(specs) != text:
        return False
    # After a change to a table, the folder has kernels that the spec needs and the tables do not explain.
    unexplained = set(map(_lasting, wanted.keys() - {_INIT})) - set(map(_lasting, _kernels(specs)))
    return not specs or not any(_lasting(one.name) in unexplained and _ours(one) for one in path.parent.glob("*.py"))


def _leftovers(folder: Path, wanted: dict[str, str]) -> list[Path]:
    """Files of an earlier build. A copy that someone made under another name is theirs."""
    found = folder.glob("*.py") if os.path.isdir(folder) else ()
    paths = (path for path in found if path.name not in wanted and _ours(path))
    marks = ("\ndef {0.stem}(", MARK + " as {0.name}. ")  # of a kernel, and of a standalone package's other files
    return [path for path in paths if any(mark.format(path) in (_read(path) or "") for mark in marks)]


def _ours(path: Path) -> bool:
    return not path.is_symlink() and (_read(path) or "").startswith(MARK)


def _read(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8") if path.is_file() else None  # reading a pipe would never end
    except (OSError, UnicodeDecodeError):
        return None


def _literal(value: object) -> str:
    """A checked spec holds only flags, numbers, checked text and collections of them, so none of it can become code."""
    if isinstance(value, dict):
        return "{\n" + "".join(f"    {_literal(name)}: {_literal(entry)},\n" for name, entry in value.items()) + "}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list) and len(json.dumps(value)) > 80:
        return "[\n" + "".join(f"    {json.dumps(entry)},\n" for entry in value) + "]"
    text = repr(value) if isinstance(value, bool) else json.dumps(value)
    return text.replace("e+", "e")
