"""Runs plans on PyTorch tensors: dispatch, autograd, tuning, caches and launches."""
