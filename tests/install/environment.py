"""A fresh virtual environment, which borrows convgen's declared dependencies and nothing else from this one."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def succeed(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def clean_variables():
    """Without those that could show the checkout, or change what convgen does."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "CONVGEN", "TRITON"))}


def dependencies(project):
    return list(map(Requirement, tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]))


def _needed(requirements, without):
    """The distributions that these need, directly or not."""
    seen, waiting = set(), [(requirement, "") for requirement in requirements]
    while waiting:
        requirement, extra = waiting.pop()
        if requirement.name in without or (requirement.marker and not requirement.marker.evaluate({"extra": extra})):
            continue
        for wanted in ("", *requirement.extras):
            if (requirement.name, wanted) not in seen:
                seen.add((requirement.name, wanted))
                waiting += [(Requirement(text), wanted) for text in metadata.requires(requirement.name) or ()]
    return [metadata.distribution(name) for name in {name for name, _ in seen}]


class Environment:
    def __init__(self, folder, requirements, without=()):
        self.folder, self.prefix, self.work = folder, folder / "venv", folder / "work"
        self.work.mkdir()
        venv.create(self.prefix, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.prefix)}))
        # Links, since PyTorch takes gigabytes. They lie apart, so that `site` holds only what pip installs.
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for distribution in _needed(requirements, without):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (borrowed / name).is_symlink():
                    (borrowed / name).symlink_to(distribution.locate_file(name))
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")

    def install(self, *arguments):
        pip = (sys.executable, "-m", "pip", "--python", self.prefix / "bin" / "python")
        succeed(*pip, "install", *arguments, cwd=self.work, env=clean_variables())
        return self

    def run(self, program, *arguments, status=0, **variables):
        caches = {f"{name}_CACHE_DIR": str(self.folder / name) for name in ("CONVGEN", "TRITON", "TORCHINDUCTOR")}
        done = subprocess.run(
            [self.prefix / "bin" / program, *arguments],
            cwd=self.work,
            env=clean_variables() | caches | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def convgen(self, *arguments, **options):
        """The command's report."""
        return json.loads(self.run("convgen", *arguments, "--json", **options).stdout)

    def python(self, code, **variables):
        """What the code prints, as JSON."""
        return json.loads(self.run("python", "-c", code, **variables).stdout)
