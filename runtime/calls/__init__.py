"""A call, checked and resolved: its sizes, the layouts of its results, and its passes on PyTorch's operators."""
