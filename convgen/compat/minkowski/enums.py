"""MinkowskiEngine's enumerations. Those that chose among its implementations are accepted, and change nothing."""

from enum import Enum

SparseTensorQuantizationMode = Enum(
    "SparseTensorQuantizationMode",
    "RANDOM_SUBSAMPLE UNWEIGHTED_AVERAGE UNWEIGHTED_SUM NO_QUANTIZATION MAX_POOL SPLAT_LINEAR_INTERPOLATION",
    start=0,
)
RegionType = Enum("RegionType", "HYPER_CUBE HYPER_CROSS CUSTOM", start=0)
SparseTensorOperationMode = Enum(
    "SparseTensorOperationMode", "SEPARATE_COORDINATE_MANAGER SHARE_COORDINATE_MANAGER", start=0
)
GPUMemoryAllocatorType = Enum("GPUMemoryAllocatorType", "PYTORCH CUDA", start=0)
CoordinateMapType = Enum("CoordinateMapType", "CPU CUDA", start=0)
MinkowskiAlgorithm = Enum("MinkowskiAlgorithm", "DEFAULT MEMORY_EFFICIENT SPEED_OPTIMIZED", start=0)
ConvolutionMode = Enum("ConvolutionMode", "DEFAULT DIRECT_GEMM COPY_GEMM", start=0)
PoolingMode = Enum(
    "PoolingMode",
    """LOCAL_SUM_POOLING LOCAL_AVG_POOLING LOCAL_MAX_POOLING
    GLOBAL_SUM_POOLING_DEFAULT GLOBAL_AVG_POOLING_DEFAULT GLOBAL_MAX_POOLING_DEFAULT
    GLOBAL_SUM_POOLING_KERNEL GLOBAL_AVG_POOLING_KERNEL GLOBAL_MAX_POOLING_KERNEL
    GLOBAL_SUM_POOLING_PYTORCH_INDEX GLOBAL_AVG_POOLING_PYTORCH_INDEX GLOBAL_MAX_POOLING_PYTORCH_INDEX""",
    start=0,
)
