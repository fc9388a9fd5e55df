"""Batch norm whose moving statistics travel to the optimizer as gradients."""
