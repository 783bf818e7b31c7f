"""MinkowskiEngine 0.5.4's classes, rules and checkpoint keys, on convgen's sparse ops. Import it as `ME`."""

import sys

import torch

from convgen.codegen.errors import SpecError
from convgen.compat.minkowski import MinkowskiFunctional, MinkowskiOps, modules, rows, sitewise, utils
from convgen.compat.minkowski.convolutions import (
    MinkowskiChannelwiseConvolution,
    MinkowskiConvolution,
    MinkowskiConvolutionBase,
    MinkowskiConvolutionTranspose,
    MinkowskiGenerativeConvolutionTranspose,
)
from convgen.compat.minkowski.coordinates import CoordinateManager, CoordinateMapKey
from convgen.compat.minkowski.enums import (
    ConvolutionMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from convgen.compat.minkowski.kernel import KernelGenerator
from convgen.compat.minkowski.MinkowskiOps import (
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    dense_coordinates,
    to_sparse,
    to_sparse_all,
)
from convgen.compat.minkowski.pools import (
    MinkowskiAvgPooling,
    MinkowskiMaxPooling,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)
from convgen.compat.minkowski.rows import cat
from convgen.compat.minkowski.samplewise import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
    MinkowskiInstanceNorm,
    MinkowskiStableInstanceNorm,
)
from convgen.compat.minkowski.sharing import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from convgen.compat.minkowski.sitewise import (
    MinkowskiBatchNorm,
    MinkowskiInterpolation,
    MinkowskiLinear,
    MinkowskiNetwork,
    MinkowskiNonlinearityBase,
    MinkowskiPruning,
    MinkowskiSinusoidal,
    MinkowskiSyncBatchNorm,
    MinkowskiUnion,
)
from convgen.compat.minkowski.tensor import SparseTensor, TensorField
from convgen.compat.minkowski.windowed import MinkowskiModuleBase

globals().update(sitewise.NONLINEARITIES | rows.ACROSS_TENSORS)

__version__ = "0.5.4"  # whose rules these are; programs check it

# MinkowskiEngine's further submodules, from which programs import these same names.
_SUBMODULES = """MinkowskiBroadcast MinkowskiChannelwiseConvolution MinkowskiCommon MinkowskiConvolution
MinkowskiCoordinateManager MinkowskiInterpolation MinkowskiKernelGenerator MinkowskiNetwork MinkowskiNonlinearity
MinkowskiNormalization MinkowskiPooling MinkowskiPruning MinkowskiSparseTensor MinkowskiTensor
MinkowskiTensorField MinkowskiUnion"""


def is_cuda_available() -> bool:
    return torch.cuda.is_available()


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """All memory is PyTorch's, so it changes nothing."""


def install() -> None:
    """From now on, `import MinkowskiEngine` and imports of its submodules find this package."""
    own = sys.modules[__name__]
    if sys.modules.setdefault("MinkowskiEngine", own) is not own:
        raise SpecError("another MinkowskiEngine has been imported. Call install() before anything imports it.")
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__name__}."):
            sys.modules[f"MinkowskiEngine{name.removeprefix(__name__)}"] = module
    for name in ("collation", "init", "quantization"):
        sys.modules[f"MinkowskiEngine.utils.{name}"] = vars(utils)[name] = utils
    for name in _SUBMODULES.split():
        sys.modules[f"MinkowskiEngine.{name}"] = own
        vars(own).setdefault(name, own)
