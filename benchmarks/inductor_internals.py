"""Runs Inductor as far as its list of kernels, and no further. All that it does not promise stays in this file.

Its rules for fusing depend on the device, so each graph is moved to a described H100. Nothing is compiled or run.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.utils import detect_fake_mode
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode

Watching = TorchDispatchMode
_GPU = torch.device("cuda", 0)
_H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
)


@dataclass(frozen=True)
class Scheduled:
    """A kernel of Inductor's own, or a call of another's operator."""

    nbytes: int  # read and written, by Inductor's count
    operator: Any = None
    arguments: tuple[Any, ...] = ()  # the operator's, as fake tensors
    origins: tuple[str, ...] = ()


def backend(found: list[Scheduled]) -> Callable[..., Any]:
    """For `torch.compile`. Each time that a graph runs, it adds its kernels to `found` and gives empty tensors."""

    def schedule(module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        (outputs,) = module.graph.output_node().args
        values = [one.meta["val"] if isinstance(one, fx.Node) else one for one in outputs]  # type: ignore[union-attr]

        with _described_gpu():
            kernels = list(_kernels(module, _moved(module, inputs), options))

        def run(_: list[Any]) -> list[Any]:
            found.extend(kernels)
            return [_blank(one) if isinstance(one, torch.Tensor) else one for one in values]

        vars(run)["_boxed_call"] = True
        return run

    def compile_graph(module: fx.GraphModule, inputs: Any) -> Any:
        with autograd_config.patch(enable_autograd_cache=False):
            patches = {"fx_graph_cache": False}
            return compile_fx.compile_fx(module, inputs, inner_compile=schedule, config_patches=patches)

    return compile_graph


@contextmanager
def _described_gpu() -> Iterator[None]:
    answers = {
        "torch.cuda.get_device_properties": _H100,
        "torch.cuda.get_device_capability": (9, 0),
        "torch.cuda.current_device": 0,
        "torch.cuda._lazy_init": None,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": _H100,
        "torch._inductor.scheduler.has_triton": True,
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(mock.patch("torch._C._conv_determine_backend_memory_format", _format_of_cudnn))
        yield


def _format_of_cudnn(x: torch.Tensor, weight: torch.Tensor, _backend: Any) -> torch.memory_format:
    """Without a GPU, PyTorch takes cuDNN for absent. Its own kernels would make Inductor copy to channels first."""
    return next(
        (one for one in map(suggest_memory_format, (x, weight)) if one != torch.contiguous_format),
        torch.contiguous_format,
    )


def _moved(module: fx.GraphModule, inputs: Any) -> list[Any]:
    """Moves the graph, and returns its new inputs."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda one: _GPU if isinstance(one, torch.device) else one
        )
        node.meta.pop("eager_input_vals", None)
    module.recompile()
    mode = detect_fake_mode(inputs)
    for name, constant in module.named_buffers():
        setattr(module, name, _on_gpu(mode, constant))
    return [_on_gpu(mode, one) if isinstance(one, torch.Tensor) else one for one in inputs]


def _on_gpu(mode: Any, like: torch.Tensor) -> torch.Tensor:
    with mode:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=_GPU)


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


def _kernels(module: fx.GraphModule, inputs: Any, options: dict[str, Any]) -> Iterator[Scheduled]:
    is_inference = options.get("is_inference", False)
    compile_fx.view_to_reshape(module)  # type: ignore[attr-defined]
    with torch.no_grad():
        mode = compile_fx.fake_tensor_prop(module, inputs)
    compile_fx.record_original_output_strides(module)
    with V.set_fake_mode(detect_fake_mode(inputs) or mode):
        compile_fx._recursive_post_grad_passes(module, is_inference=is_inference)
        keys = {"is_inference": is_inference, "is_backward": options.get("is_backward", False)}
        graph = GraphLowering(module, example_inputs=inputs, shape_env=mode.shape_env, **keys)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]), DebugContext():
            graph.run(*inputs)
            graph.init_wrapper_code()
            graph._update_scheduler()
            for node in graph.scheduler.nodes:
                if found := _described(node):
                    yield found


def _described(node: Any) -> Scheduled | None:
    inner = getattr(node, "node", None)
    if isinstance(inner, ir.ExternKernel) and not isinstance(inner, ir.MultiOutput):
        call = inner.fx_node
        arguments: Any = fx.node.map_arg(call.args, lambda one: one.meta["val"])
        results = call.meta["val"] if isinstance(call.meta["val"], tuple | list) else [call.meta["val"]]
        # Inductor's own count leaves out the results of some operators that have several.
        tensors = [
            one for one in torch.utils._pytree.tree_leaves((arguments, results)) if isinstance(one, torch.Tensor)
        ]
        return Scheduled(sum(map(held_bytes, tensors)), call.target, tuple(arguments))
    nbytes = node.get_read_write_buffers_sizes()
    origins = {str(one.target).split(".")[-2:][0] for part in node.get_nodes() for one in part.node.get_origins()}
    return Scheduled(nbytes, origins=tuple(sorted(origins))) if nbytes else None


def held_bytes(tensor: torch.Tensor) -> int:
    """An axis that is broadcast counts once."""
    return (
        tensor.itemsize
        * torch.Size(
            size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ).numel()
    )
