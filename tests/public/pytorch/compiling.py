"""What the tests of `torch.compile`, `torch.export` and fusion share."""

import torch
from torch import nn

from tests.support import DEVICE, assert_close, tensor


class Graphs:
    """A backend that keeps the graphs that Inductor would get, and runs them as they are."""

    def __init__(self):
        self.compiles, self.graphs = 0, []

    def __call__(self, graph, inputs):
        from functorch.compile import aot_module_simplified, make_boxed_func

        def keep(traced, _):
            self.graphs.append([str(node.target) for node in traced.graph.nodes if node.op == "call_function"])
            return make_boxed_func(traced)

        self.compiles += 1
        return aot_module_simplified(graph, inputs, fw_compiler=keep, bw_compiler=keep)

    def operators(self, word):
        return [name for graph in self.graphs for name in graph if word in name]


def wide(*shape, **options):
    return tensor(*shape, dtype=torch.float64, **options).requires_grad_()


def assert_same_step(function, other, *tensors, parameters=()):
    got, expected = function(*tensors), other(*tensors)
    assert_close(got, expected)
    assert got.stride() == expected.stride()
    leaves = (*tensors, *parameters)
    for one, wanted in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (got, expected)), strict=True):
        assert_close(one, wanted, "gradient")


def changes_parity(backend):
    """Older releases' own pools make each size's remainder a condition of the graph."""
    return int(backend == "triton" or torch.__version__ >= "2.14")


def small_model():
    layers = [nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GELU(), nn.MaxPool2d(2)]
    layers += [nn.ConvTranspose2d(4, 2, 2, 2), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*layers).to(DEVICE, torch.float64)
