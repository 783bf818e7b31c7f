"""pyproject.toml lists the packages by hand, and a checkout runs whether or not that list is whole."""

import os
import tomllib
from pathlib import Path

from tests.support import ROOT


def test_pyproject_lists_every_folder_of_modules_or_templates():
    folders = {
        ".".join(Path(folder).relative_to(ROOT).parts)
        for folder, _, names in os.walk(ROOT / "convgen", followlinks=True)
        if any(name.endswith((".py", ".jinja")) for name in names)
    }
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted(folders)
