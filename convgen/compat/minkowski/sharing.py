"""Whether new tensors get a coordinate manager each, or share one."""

from convgen.codegen.errors import SpecError
from convgen.compat.minkowski.coordinates import CoordinateManager
from convgen.compat.minkowski.enums import SparseTensorOperationMode

_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_manager: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """A shared manager keeps every set of sites, so clear it after each step."""
    global _mode
    if not isinstance(operation_mode, SparseTensorOperationMode):
        raise SpecError(f"operation_mode = {operation_mode!r} is not allowed. Use a SparseTensorOperationMode.")
    _mode = operation_mode


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def global_coordinate_manager() -> CoordinateManager | None:
    return _manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    global _manager
    _manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    set_global_coordinate_manager(None)


def manager_for_a_new_tensor(dims: int = 0) -> CoordinateManager:
    global _manager
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(dims)
    _manager = _manager or CoordinateManager(dims)
    return _manager
