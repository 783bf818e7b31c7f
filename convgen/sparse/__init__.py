"""Convolution and pooling on sparse tensors, with the dense ops' arguments."""

from convgen.runtime.sparse.tensor import SparseTensor, cat
from convgen.sparse import nn
from convgen.sparse.functions import avg_pool, conv, conv_transpose, lp_pool, max_pool, min_pool, sum_pool
from convgen.sparse.global_pools import global_avg_pool, global_max_pool, global_sum_pool

from_dense = SparseTensor.from_dense

__all__ = [
    "SparseTensor",
    "avg_pool",
    "cat",
    "conv",
    "conv_transpose",
    "from_dense",
    "global_avg_pool",
    "global_max_pool",
    "global_sum_pool",
    "lp_pool",
    "max_pool",
    "min_pool",
    "nn",
    "sum_pool",
]
