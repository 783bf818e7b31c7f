"""The statements of an op's autograd function. They follow `runtime/passes/conv.py`, for first derivatives."""

from dataclasses import dataclass
from functools import cached_property

from convgen.codegen.specs.epilogue import SUM, Epilogue
from convgen.codegen.specs.spec import Spec
from convgen.codegen.standalone.stages import WIDE, Stage, fuses_prologue, whole_operands


@dataclass(frozen=True)
class Autograd:
    """Operands go by their numbers here, so that no name of a user's meets one of these."""

    spec: Spec
    stages: dict[str, Stage]

    @property
    def inputs(self) -> list[str]:
        return list(self.stages["forward"].inputs)

    @property
    def outputs(self) -> list[str]:
        return ["y", *["choices"] * self.spec.return_indices, *["mean", "variance"] * bool(self.spec.moments)]

    @property
    def returned(self) -> list[str]:
        return [f"lying_like(x, {name})" if name in ("y", "choices") else name for name in self.outputs]

    @property
    def cast(self) -> list[str]:
        """By autocast. A user's own operands stay as they are."""
        return [name for name in self.inputs if name in ("x", "weight", "bias", "residual", "prefix")]

    @property
    def arriving(self) -> list[str]:
        return ["grad", *["_"] * self.spec.return_indices, *["mean_grad", "variance_grad"] * bool(self.spec.moments)]

    @property
    def training(self) -> str:
        return "training" if "training" in self.stages else "forward"

    @cached_property
    def kept(self) -> list[str]:
        forward = self.stages[self.training]
        later = (stage for name, stage in self.stages.items() if name not in ("forward", "training") and stage.results)
        read = {name for stage in later for name in stage.inputs}
        return [name for name in (*forward.inputs, *forward.results) if name in read]

    @property
    def typed(self) -> list[str]:
        """The operands whose types the backward pass must know."""
        return [*whole_operands(self.spec.epilogue), *whole_operands(self.spec.prologue)]

    def run(self, name: str, of_x: str = "ctx.sizes, ctx.dtype", called: str = "") -> str:
        stage = self.stages[name]
        return f"{unpacked(list(stage.results))} = {called or name.upper()}({', '.join([of_x, *stage.inputs])})"

    def backward(self) -> list[str]:
        spec, grads = self.spec, {name: f"grad_{name}" for name in self.inputs}
        lines = [f"{unpacked(self.kept)} = ctx.saved_tensors"] if self.kept else []
        if spec.pool:
            return [*lines, self.run("grad_input"), "return grad_x"]
        if spec.moments:
            counted = [0, *range(2, spec.dims + 2)][spec.epilogue.tallies_samples :]
            lines += [
                f"count = {' * '.join(f'grad.shape[{axis}]' for axis in counted)}",
                "mean_grad, variance_grad = mean_grad / count, variance_grad / count",
            ]
        if stage := self.stages.get("epilogue_grad"):
            lines += self._through("epilogue_grad", spec.epilogue)
            grads |= self._of_operands(spec.epilogue, stage)
            if (of_sum := (stage.gradients or {})[SUM]) != "grad":
                lines += ["arrived, grad = grad, grad_sum" if "grad" in grads.values() else f"grad = {of_sum}"]
                grads = {name: "arrived" if one == "grad" else one for name, one in grads.items()}
        elif spec.residual:
            grads["residual"] = "grad"
        of_input = ["x", *["prefix"] * bool(spec.prefix), *(one.name for one in (spec.prologue or Epilogue()).operands)]
        lines += self._if_needed(of_input, self._to_input())
        lines += self._if_needed(["weight", *["bias"] * spec.sums_bias_with_weight], [self.run("grad_weight")])
        grads |= {name: f"at_least(ctx.{name}_dtype, {grads[name]})" for name in self.typed}
        return [*lines, f"return {', '.join(grads.values())}"]

    def _to_input(self) -> list[str]:
        spec, lines = self.spec, [self.run("grad_input")]
        if spec.prefix:
            lines += [f"grad_prefix, grad_x = grad_x[:, :, :{spec.prefix}], grad_x[:, :, {spec.prefix}:]"]
        if fuses_prologue(spec):
            shape = ", ".join(["-1", "ctx.sizes[1]", *["1"] * spec.dims])
            planes = enumerate(spec.prologue.backwards[True].sums)
            lines += [f"grad_{one.name} = sums.select(-2, {plane}).reshape({shape})" for plane, one in planes]
        elif stage := self.stages.get("prologue_grad"):
            found = self._of_operands(spec.prologue, stage) | {"x": (stage.gradients or {})[SUM]}
            changed = {f"grad_{name}": one for name, one in found.items() if one != f"grad_{name}"}
            lines += self._through("prologue_grad", spec.prologue)
            lines += [f"{', '.join(changed)} = {', '.join(changed.values())}"] * bool(changed)
        return lines

    def _through(self, name: str, epilogue: Epilogue) -> list[str]:
        if name + WIDE not in self.stages:
            return [self.run(name)] if self.stages[name].results else []
        given = (*self.spec.arguments.items(), *self.spec.prologue_arguments.items())
        declared = {one.name: f"torch.{dtype}" for key, one in given if (dtype := dict(self.spec.dtypes).get(key))}
        tests = " and ".join(f"ctx.{one}_dtype == {declared.get(one, 'ctx.dtype')}" for one in whole_operands(epilogue))
        return [f"stage = {name.upper()} if {tests} else {(name + WIDE).upper()}", self.run(name, called="stage")]

    def _of_operands(self, epilogue: Epilogue, stage: Stage) -> dict[str, str]:
        """Autograd adds each up over the axes along which its operand does not vary."""
        shape = ", ".join(["1", "-1", *["1"] * self.spec.dims])
        return {
            one.name: (stage.gradients or {})[one.name] + f".view({shape})" * (one.per_channel and one.name != "bias")
            for one in epilogue.operands
        }

    def _if_needed(self, names: list[str], body: list[str]) -> list[str]:
        tests = " or ".join(f"ctx.needs_input_grad[{self.inputs.index(name)}]" for name in names)
        return [
            " = ".join([*(f"grad_{name}" for name in names), "None"]),
            f"if {tests}:",
            *(f"    {one}" for one in body),
        ]


def unpacked(names: list[str]) -> str:
    return ", ".join(names) if len(names) > 1 else f"({names[0]},)"
