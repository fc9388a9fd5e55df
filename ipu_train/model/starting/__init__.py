"""Weights that were trained elsewhere, and fitting them to a model."""
