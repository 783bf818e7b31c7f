"""The function that a built package offers for a spec."""

from convgen.codegen.specs.spec import Spec


def parameters(spec: Spec) -> str:
    return ", ".join(_operands(spec) + _keywords(spec))


def arguments(spec: Spec) -> str:
    return ", ".join([*_operands(spec), *(f"{name}={name}" for name in _keywords(spec))])


def summary(spec: Spec) -> str:
    total = " + ".join([f"{spec.op}({', '.join(_operands(spec))})", *_addends(spec)])
    size = "x".join(map(str, spec.kernel_size or spec.output_size or ()))
    facts = [
        f"{spec.activation.name}({total})" if spec.activation else total,
        f"with a {size} window" if spec.kernel_size else f"to {size}",
    ]
    return ", ".join(facts + ["after a prefix"] * bool(spec.prefix))


def _operands(spec: Spec) -> list[str]:
    return ["x", "indices"] if spec.op == "max_unpool" else ["x"] if spec.pool else ["x", "weight"]


def _addends(spec: Spec) -> list[str]:
    return ["bias"] * spec.bias + ["residual"] * spec.residual


def _keywords(spec: Spec) -> list[str]:
    return _addends(spec) + ["prefix"] * bool(spec.prefix) + ["sites"] * (spec.sites == "given")
