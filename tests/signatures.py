"""The public names of convgen, each with its parameters."""

import importlib
import inspect

MODULES = ("", ".nn", ".functional", ".sparse", ".sparse.nn", ".compat.haiku", ".compat.theano", ".compat.minkowski")


def parameters(function):
    """Each one's name, kind and default; None where Python cannot tell."""
    if inspect.isclass(function) and not _is_ours(function.__init__):  # it changes with PyTorch's or Python's version
        return None
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[one.name, one.kind.name, None if one.default is one.empty else _shown(one.default)] for one in found]


def _shown(value):
    return repr(value).partition(" at 0x")[0]


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("convgen")


def public():
    found = {}
    for module in (importlib.import_module(f"convgen{suffix}") for suffix in MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        offered = (
            [name for name, value in vars(module).items() if _is_ours(value)] if hasattr(module, "__path__") else own
        )
        for name in getattr(module, "__all__", offered):
            if name.startswith("_"):
                continue
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(value)
            for member in dir(value) if inspect.isclass(value) else ():
                owner = next((kind for kind in value.__mro__ if member in vars(kind)), None)
                if _is_ours(owner) and not member.startswith("_"):
                    found[f"{module.__name__}.{name}.{member}"] = parameters(getattr(value, member))
    return found
