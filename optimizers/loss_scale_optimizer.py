"""Re-exports from `ipu_train`, for programs run from the checkout."""

from ipu_train import add_loss_scaling_to_optimizer

__all__ = ["add_loss_scaling_to_optimizer"]
