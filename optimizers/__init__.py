"""Re-exports from `ipu_train`, for programs run from the checkout."""
