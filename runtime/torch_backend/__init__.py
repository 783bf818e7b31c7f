"""The `torch` backend: every dense pass on PyTorch's own operators. It is also what kernels race and are checked by."""
