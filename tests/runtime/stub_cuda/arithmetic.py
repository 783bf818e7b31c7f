"""Gives values to the launches that the stub has accepted, by running their source in Triton's interpreter.

The interpreter has a process of its own, because it leaves Triton's language patched so that nothing compiles.
"""

import io
import linecache
import os
import sys
import traceback
from dataclasses import is_dataclass, replace
from functools import cache
from multiprocessing import Pipe

import numpy
import torch


class Interpreter:
    def __init__(self):
        """It forks, which spares an import of PyTorch."""
        assert "triton" not in sys.modules, "Triton keeps the mode in which it was imported"
        self._pipe, other_end = Pipe()
        if not os.fork():
            self._pipe.close()
            try:
                _serve(other_end)
            finally:
                os._exit(0)
        other_end.close()

    def run(self, function, grid, arguments):
        """The interpreter computes garbage from bfloat16, so such memory passes through float32."""
        memories, wide = {}, {}

        def widened(value):
            if is_dataclass(value) and hasattr(value, "base"):
                return replace(value, base=widened(value.base))
            if not isinstance(value, torch.Tensor):
                return value
            if (key := value.untyped_storage().data_ptr()) not in memories:
                memories[key] = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage())
                wide[key] = memories[key].float() if value.dtype == torch.bfloat16 else memories[key].clone()
            return wide[key].as_strided(value.shape, value.stride(), value.storage_offset())

        with torch._C.DisableTorchFunction():
            path = function.__code__.co_filename
            kernel = (path, "".join(linecache.getlines(path)), function.__name__)
            _send(self._pipe, (kernel, grid, list(map(widened, arguments)), wide))
            if isinstance(answer := _receive(self._pipe), str):
                raise RuntimeError(answer)
            for key, memory in memories.items():
                memory.copy_(answer[key])


def _serve(pipe):
    os.environ["TRITON_INTERPRET"] = "1"
    from convgen.runtime.gpu import triton_internals

    assert triton_internals.interpreting()
    while True:
        kernel, grid, arguments, answer = _receive(pipe)
        try:
            with triton_internals.interpreter_turn(), numpy.errstate(all="ignore"):
                _load(*kernel)[grid](*arguments)
        except Exception:
            answer = traceback.format_exc()
        _send(pipe, answer)


@cache
def _load(path, text, name):
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    namespace = {"__name__": name}
    exec(compile(text, path, "exec"), namespace)
    return namespace[name]


def _send(pipe, message):
    """Unlike a plain pickle, this keeps views of one memory together."""
    torch.save(message, stream := io.BytesIO())
    pipe.send_bytes(stream.getvalue())


def _receive(pipe):
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
