"""Nested lists, tuples and dictionaries. Keras 2.6 has no `keras.tree`, and PyTorch's is slow."""

from __future__ import annotations

from typing import Any, Callable


def flatten(structure: Any) -> list[Any]:
    if isinstance(structure, dict):
        structure = [structure[key] for key in sorted(structure)]
    if isinstance(structure, (list, tuple)):
        return [leaf for part in structure for leaf in flatten(part)]
    return [structure]


def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
    """Of lists and named tuples. `None` stays as it is."""
    if isinstance(structure, (list, tuple)):
        parts = [map_structure(function, part) for part in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else parts
    return None if structure is None else function(structure)
