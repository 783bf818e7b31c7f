"""What a command works on: the ops of a spec file, or the layers of a model."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from convgen.codegen.errors import SpecError, blame
from convgen.codegen.specs import specfile
from convgen.codegen.specs.spec import Spec
from convgen.tools import machine

if TYPE_CHECKING:
    from convgen.fusion.leftovers import Leftover
    from convgen.tools.models import Source


def is_a_model(text: str) -> bool:
    """A spec file may have a colon in its name."""
    return text.endswith(".py") or (
        ":" in os.path.basename(text) and not text.endswith(".toml") and not os.path.exists(text)
    )


class Layers:
    """A spec file is read, and a model made, at once. The model runs when its `specs` are first asked for."""

    def __init__(self, text: str, only: Sequence[str], fuse: bool, runs_kernels: bool) -> None:
        self.source: Source | None = None
        self._only, self._fuse = only, fuse
        self.left: list[Leftover] = []  # what `fuse` could not fuse, once the model has run
        if not is_a_model(text):
            if fuse:
                raise SpecError(
                    f"{text}: --fuse needs a model, as a spec file says by itself what is fused. Leave it out."
                )
            self.specs = specfile.load(Path(text), only)
            return
        if runs_kernels:
            machine.kernel_device()  # the model's imports may load Triton, which then keeps its mode
        from convgen.tools import models  # a spec file needs no torch

        self.source = models.Source(text)
        self._made = [self.source.make()]

    @cached_property
    def specs(self) -> list[Spec]:
        from convgen.tools import recording

        assert self.source is not None
        found = {
            str(spec.name): spec for spec in recording.layers(self.source, self._made.pop(), self._fuse, self.left)
        }
        with blame(self.source.text):
            modules = {name: spec.use.modules if spec.use else () for name, spec in found.items()}
            return [found[name] for name in specfile.select(modules, self._only)]

    def flags(self) -> list[str]:
        """What a spec file cannot say of its model's settings."""
        if self.source is None:
            return []
        import torch

        return ["--no-tf32"] * (not self.allows_tf32()) + ["--cudnn-benchmark"] * torch.backends.cudnn.benchmark

    def allows_tf32(self) -> bool:
        """A model's function may have turned it off, as its program does."""
        if self.source is None:
            return True
        from convgen.runtime.passes import dispatch

        return dispatch.tf32_allowed()
