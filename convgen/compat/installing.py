"""Makes a drop-in answer to the name of the package that it stands in for."""

import importlib
import pkgutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from convgen.codegen.errors import SpecError


def install(own_name: str, name: str) -> None:
    """For imports of the package and its modules, for `find_spec`, and for `importlib.metadata`."""
    package = importlib.import_module(own_name)
    if (earlier := sys.modules.get(name)) is package:
        return
    if earlier is not None:
        raise SpecError(f"{name} is already imported, and others may hold its functions. Call install() before that.")
    inner = (one.name for one in pkgutil.walk_packages(package.__path__, f"{own_name}."))
    modules = {name + one.removeprefix(own_name): importlib.import_module(one) for one in (own_name, *inner)}
    sys.modules.update(modules)
    sys.meta_path.insert(0, _Finder(_Distribution(name, package.__version__)))


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, version: str) -> None:
        self._texts = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", "top_level.txt": name}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder):
    def __init__(self, distribution: _Distribution) -> None:
        self._distribution = distribution

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        wanted = context and context.name
        if not wanted or wanted.lower().replace("-", "_") == self._distribution.name:
            yield self._distribution
