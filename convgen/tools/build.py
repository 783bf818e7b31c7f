"""`convgen build`: specs into an importable package."""

import sys
from collections.abc import Sequence
from pathlib import Path

from convgen.codegen import package
from convgen.codegen.planning.target import Target
from convgen.codegen.specs.spec import Spec
from convgen.tools.report import Report, note


def build(
    specs: Sequence[Spec], folder: Path, check: bool = False, kernels_only: bool = False, targets: Sequence[Target] = ()
) -> Report:
    """With `targets`, the package is a standalone one."""
    if targets:
        from convgen.tools import standalone  # it imports torch

        wanted, choices = standalone.sources(specs, targets)
        remarks = [f"{sum(choices)} of {len(choices)} plans for listed shapes are tuned choices."] * bool(choices)
    else:
        wanted, remarks = package.sources(specs, bind=not kernels_only), []
    changed = package.differences(folder, wanted) if check else package.write(folder, wanted)
    data = {"folder": str(folder), "ops": [spec.name for spec in specs], "files": list(wanted), "changed": changed}
    if check and changed:
        lines = [f"{folder} is out of date. Build it again without --check.", *(f"  {name}" for name in changed)]
        return Report(data, lines, failed=True)
    removed = sum(name not in wanted for name in changed)
    state = f"{len(changed) - removed} files written" if changed else "up to date"
    state += f", and {removed} files of an earlier build removed" if removed else ""
    if folder.name in sys.stdlib_module_names:
        note(f"{folder} hides Python's own {folder.name} from programs that run beside it. Prefer another name.")
    kernels = sum(map(package.is_a_kernel, wanted.values()))
    return Report(data, [f"{folder}: {len(specs)} ops, {kernels} kernels, {state}", *remarks])
