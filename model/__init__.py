"""Re-exports from `ipu_train`, for programs run from the checkout."""

from ipu_train import build_model

__all__ = ["build_model"]
