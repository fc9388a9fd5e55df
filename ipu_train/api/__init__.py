"""Runs from Python. The command is a thin layer on this. TensorFlow loads only when needed."""
