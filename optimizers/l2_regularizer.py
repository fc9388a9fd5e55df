"""Re-exports from `ipu_train`, for programs run from the checkout."""

from ipu_train import add_l2_regularization

__all__ = ["add_l2_regularization"]
