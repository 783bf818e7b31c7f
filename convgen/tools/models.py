"""A user's model on the command line: `FILE.py:FUNCTION` or `package.module:FUNCTION`."""

import contextlib
import copy
import dataclasses
import importlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import values
from convgen.runtime.sparse.tensor import SparseTensor

_RETURNS = "Return (model, inputs): a torch.nn.Module, and a tensor, a tuple of arguments or a dict of keywords."


@dataclasses.dataclass(frozen=True)
class Model:
    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def step(self, run: Callable[..., Any] | None = None) -> list[Tensor]:
        """The forward pass, by `run` if given, and in training mode the backward pass. Returns the outputs."""
        inputs = (self.arguments, self.keywords)
        with torch.set_grad_enabled(self.module.training):
            # Fresh aliases, so that no step adds to an earlier one's gradients.
            arguments, keywords = _mapped(lambda one: one.detach().requires_grad_(one.requires_grad), inputs)
            outputs = list(_tensors((self.module if run is None else run)(*arguments, **keywords), set()))
            if self.module.training and (wanted := [one for one in outputs if one.requires_grad]):
                torch.autograd.backward(wanted, [torch.ones_like(one) for one in wanted])
                self.module.zero_grad()
        return [one.detach() for one in outputs]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.module.parameters(), *self.module.buffers(), *_tensors((self.arguments, self.keywords), set())]

    def on(self, place: torch.device) -> "Model":
        """The module is moved in place. Meta tensors, which have no values, get zeros."""

        def moved(tensor: Tensor) -> Tensor:
            made = torch.zeros_like(tensor, device=place) if tensor.is_meta else tensor.detach().to(place)
            return made.requires_grad_(tensor.requires_grad)

        # A model that is there already may be spread over several GPUs, and may want some inputs on the CPU.
        placed = [*self.module.parameters()] or self.tensors
        if all(one.device.type == place.type for one in placed) and not any(one.is_meta for one in self.tensors):
            return self
        for module in self.module.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_meta:
                    is_parameter = isinstance(tensor, nn.Parameter)
                    new = nn.Parameter(moved(tensor), tensor.requires_grad) if is_parameter else moved(tensor)
                    setattr(module, name, new)
            vars(module).update({name: moved(one) for name, one in vars(module).items() if isinstance(one, Tensor)})
        return Model(self.module.to(place), *_mapped(moved, (self.arguments, self.keywords)))


class Source:
    """The function that makes a model."""

    def __init__(self, text: str) -> None:
        self.text = text
        home, _, name = text.rpartition(":")
        with blame(text):
            if not (home and name) or text.endswith(".py"):
                raise SpecError(f"names no function. Write {text.removesuffix(':')}:FUNCTION. {_RETURNS}")
            module = _import_file(Path(home)) if _is_a_path(home) else _import_module(home)
            self._function = getattr(module, name, None)
            if not callable(self._function):
                own = [key for key, one in vars(module).items() if getattr(one, "__module__", None) == module.__name__]
                offer = f"Use {values.either(own[:12])}." if own else f"Define it. {_RETURNS}"
                raise SpecError(f"{home} has no function {values.show(name)}.{values.suggestion(name, own)} {offer}")

    def make(self) -> Model:
        """A new one at each call."""
        assert callable(self._function)
        with blame(self.text):
            with users_code("the function"):
                returned = self._function()
            if not (isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[0], nn.Module)):
                raise SpecError(f"the function returned {_kind(returned)}. {_RETURNS}")
            module, inputs = returned
            if isinstance(inputs, Tensor | SparseTensor):
                return Model(module, (inputs,), {})
            if isinstance(inputs, tuple):
                return Model(module, inputs, {})
            if isinstance(inputs, Mapping) and all(isinstance(key, str) for key in inputs):
                return Model(module, (), dict(inputs))
            raise SpecError(f"the function returned {_kind(inputs)} as its inputs. {_RETURNS}")


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    """What goes wrong inside is bad input."""
    try:
        with quietly():
            yield
    except (Exception, SystemExit) as error:
        said = "".join(traceback.format_exception_only(error)).strip()[:2000]
        raise SpecError(f"{what} raised {said}{_place(error)}") from None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The user's output stays out of the report, and their code sees none of the command's arguments."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.argv = arguments


def _place(error: BaseException) -> str:
    """The innermost line that is neither Python's, PyTorch's nor convgen's."""
    libraries = tuple(os.path.dirname(sys.modules[name].__file__ or "") + os.sep for name in ("torch", "convgen"))
    others = ("<", *libraries, contextlib.__file__, os.path.dirname(importlib.__file__))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    return f"\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _is_a_path(home: str) -> bool:
    return home.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", home)


def _import_file(path: Path) -> ModuleType:
    """As `python FILE.py` would find its imports, but without running its main block."""
    found = importlib.util.spec_from_file_location(f"convgen_model_{path.stem}", path) if os.path.isfile(path) else None
    if found is None or found.loader is None:
        raise SpecError(f"{path} is not a Python file that exists. Check its path.")
    folder = path.resolve().parent
    sys.path.insert(0, str(folder))
    packages = list(takewhile(lambda one: (one / "__init__.py").is_file(), (folder, *folder.parents)))
    if packages:  # so that its relative imports work too
        sys.path.append(str(packages[-1].parent))
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    module.__package__, module.__spec__ = ".".join(one.name for one in reversed(packages)), None
    with users_code(f"importing {path}"):
        # From the text, since a cached bytecode file does not notice an edit in the second that it was made.
        exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` has it
    with users_code(f"importing {name}"):
        return importlib.import_module(name)


def _kind(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of ({', '.join(type(one).__name__ for one in value[:6])})"
    return "None" if value is None else f"a {type(value).__name__}"


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, SparseTensor):
        features = change(value.features)
        if features.device == value.device:
            return value.replace_features(features)
        return SparseTensor(features, value.coords, value.spatial_shape, value.batch_size)
    if isinstance(value, MutableMapping) or _fields(value):
        changed = copy.copy(value)
        for name in _fields(value):
            object.__setattr__(changed, name, _mapped(change, getattr(value, name)))  # it may be frozen
        for key in value if isinstance(value, MutableMapping) else ():
            changed[key] = _mapped(change, value[key])
        return changed
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))(_mapped(change, one) for one in value)
    return value


def _fields(value: Any) -> list[str]:
    is_data = dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module)
    return [one.name for one in dataclasses.fields(value) if hasattr(value, one.name)] if is_data else []


def _tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Those that a result holds, also in the attributes of a library's own output class."""
    if id(value) in seen or isinstance(value, nn.Module | ModuleType | type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | SparseTensor):
        yield value if isinstance(value, Tensor) else value.features
        return
    parts: Any = value if isinstance(value, tuple | list) else getattr(value, "__dict__", {}).values()
    parts = value.values() if isinstance(value, Mapping) else parts
    for part in [*parts, *(getattr(value, name) for name in _fields(value))]:
        yield from _tensors(part, seen)
