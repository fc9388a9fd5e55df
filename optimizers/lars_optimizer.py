"""Re-exports from `ipu_train`, for programs run from the checkout."""

from ipu_train import LARSIpuOptimizer

__all__ = ["LARSIpuOptimizer"]
