"""`convgen spec`: a model's layers as a spec file."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path

from convgen.codegen import files
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import specfile
from convgen.codegen.specs.spec import Spec
from convgen.tools.report import Report, write

_MARK = "# Written by `convgen spec`, which replaces this file only while it is unchanged.\n"


def spec(specs: Sequence[Spec], file: Path | None, flags: Sequence[str] = ()) -> Report:
    advice = [f"For the model's settings, give `tune` {' and '.join(flags)}."] if flags else []
    advice += ["Give `compile` --no-tf32 too."] * ("--no-tf32" in flags)
    text = "".join(f"# {line}\n" for line in advice) + specfile.dumps(specs)
    data = {"file": file and str(file), "ops": tomllib.loads(text)["ops"]}
    if file is None:
        return Report(data, [text.rstrip()])
    write(file, files.sealed(_MARK + text.rstrip()))
    pools = sum(one.pool is not None for one in specs)
    return Report(data, [f"Wrote {len(specs) - pools} convolutions and {pools} pools to {file}.", *advice])


def check_output(file: Path) -> None:
    """Before the model runs."""
    if not os.path.lexists(file):
        return
    try:
        # Git may have changed the line ends, which reading as text undoes.
        text = file.read_text(encoding="utf-8") if file.is_file() else None
    except (OSError, UnicodeDecodeError):
        text = None
    if text is None or (text and not (text.startswith(_MARK) and files.is_sealed(text))):
        raise SpecError(f"{file} exists, and is not as `convgen spec` wrote it. Remove it, or choose another name.")
