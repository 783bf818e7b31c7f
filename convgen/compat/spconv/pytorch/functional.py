"""Sums of sparse tensors on different sites."""

import torch

from convgen.codegen.errors import SpecError, blame
from convgen.compat.spconv.pytorch.core import SparseConvTensor
from convgen.compat.spconv.pytorch.placement import Placement, Rows
from convgen.runtime.sparse import reach
from convgen.sparse.global_pools import reduce_rows


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """On the union of their sites. If one of them has all of those, the result has its order and its keys."""
    with blame("sparse_add"):
        check_alike(tens)
        own = [one.checked_rows() for one in tens]
    union = reach.union([rows.sites for rows in own])
    whole = next((index for index, rows in enumerate(own) if rows.length == len(rows.sites) == len(union)), None)
    sites = union if whole is None else own[whole].sites
    places = torch.cat([sites.rows_of(one.indices) for one in tens])
    result = tens[whole or 0].replace_feature(
        reduce_rows("sum", torch.cat([one.features for one in tens]), places, len(sites))
    )
    if whole is None:
        result.placement, result.indice_dict = Placement(rows=Rows(union)), {}
    return result


sparse_add_hash_based = sparse_add


def check_alike(tensors: object, channels: bool = True) -> None:
    listed = tensors if isinstance(tensors, list | tuple) else ()
    if not listed or not all(isinstance(one, SparseConvTensor) for one in listed):
        raise SpecError("it needs one SparseConvTensor or more. Pass nothing else.")
    shapes = [(one.batch_size, one.features.shape[1], *one.spatial_shape) for one in listed]
    if len({shape if channels else (shape[0], *shape[2:]) for shape in shapes}) > 1:
        raise SpecError(f"the tensors have the shapes {shapes}, channels second. Make them agree.")
