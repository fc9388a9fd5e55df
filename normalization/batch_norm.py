"""Re-exports from `ipu_train`, for programs run from the checkout."""

from ipu_train import BatchNormIPU, add_bn_moving_vars_updates_to_optimizer

__all__ = ["BatchNormIPU", "add_bn_moving_vars_updates_to_optimizer"]
