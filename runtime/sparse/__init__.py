"""Sparse tensors, their neighbour tables, and the calls that run passes through those."""
