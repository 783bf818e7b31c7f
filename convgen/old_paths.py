"""Modules that have moved still import from where 0.1.0 had them: pickles and users' programs name them so."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDERS = {
    "codegen.specs": "epilogue geometry ops padding pooling spec specfile values window",
    "codegen.planning": "cost plan problem sparse target view",
    "codegen.emit": "kernel",
    "runtime.gpu": "launcher",
    "runtime.base": "scopes",
}
MOVED = {
    f"convgen.{folder.partition('.')[0]}.{name}": f"convgen.{folder}.{name}"
    for folder, names in _FOLDERS.items()
    for name in names.split()
}


class _Finder:
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])  # the import then gives this one


sys.meta_path.append(_Finder())
