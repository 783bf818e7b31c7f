"""The function that a built package offers for a spec."""

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import sequences
from convgen.codegen.specs.spec import Spec


def parameters(spec: Spec) -> str:
    fixed, own = _tensors(spec) + _keywords(spec), [name for name, _ in spec.operands]
    if taken := [name for name in own if name in fixed or name.startswith("__")]:
        raise SpecError(f"{spec.subject}: the built function cannot take an operand named {taken[0]}. Rename it.")
    return ", ".join(fixed + ["*"] * bool(own) + own)


def arguments(spec: Spec) -> str:
    own = ", ".join(f'"{name}": {name}' for name, _ in spec.operands)
    keywords = [f"{name}={name}" for name in _keywords(spec)] + [f"operands={{{own}}}"] * bool(own)
    return ", ".join(_tensors(spec) + keywords)


def summary(spec: Spec) -> str:
    total = " + ".join([f"{spec.op}({', '.join(_tensors(spec))})", *_addends(spec)])
    value = spec.epilogue.formula.text if spec.epilogue.formula else total
    size = "x".join(map(str, spec.kernel_size or spec.output_size or ()))
    facts = [
        f"{spec.activation.name}({value})" if spec.activation else value,
        *[f"for y = {total}"] * bool(spec.epilogue.formula),
        f"with a {size} window" if spec.kernel_size else f"to {size}",
    ]
    facts += [f"with {spec.prologue.formula.text} for x"] if spec.prologue else []
    facts += ["upsampled"] * spec.window.upsamples + ["after a prefix"] * bool(spec.prefix)
    facts += ["within each sequence"] * spec.sequence_ids + ["and the next prefix"] * spec.return_prefix
    facts += ["after a state that it changes in place"] * (spec.state is not None)
    return ", ".join(facts + ["and its mean and variance"] * bool(spec.moments))


def _tensors(spec: Spec) -> list[str]:
    return ["x", "indices"] if spec.op == "max_unpool" else ["x"] if spec.pool else ["x", "weight"]


def _addends(spec: Spec) -> list[str]:
    return [one.name for one in spec.epilogue.addends]


def _keywords(spec: Spec) -> list[str]:
    own = ["prefix"] * bool(spec.prefix) + list(sequences.declared(spec))
    return _addends(spec) + own + ["sites"] * (spec.sites == "given")
