"""Typed settings, from recipes and flags. Nothing here imports TensorFlow."""
