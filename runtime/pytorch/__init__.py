"""How convgen shows itself to PyTorch's operators, compiler and distributed tensors."""
