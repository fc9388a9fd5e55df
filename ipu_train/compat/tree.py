"""Walking nested lists, tuples and dictionaries.

Keras 2.6 has no `keras.tree`, and on PyTorch that of Keras 3 is slow.
"""

from __future__ import annotations

from typing import Any, Callable


def flatten(structure: object) -> list[Any]:
    """Returns the leaves in order, those of a dictionary by their sorted keys."""
    if isinstance(structure, dict):
        structure = [structure[key] for key in sorted(structure)]
    if isinstance(structure, (list, tuple)):
        return [leaf for part in structure for leaf in flatten(part)]
    return [structure]


def map_structure(function: Callable[..., object], structure: object) -> Any:
    """Applies `function` to each leaf of nested lists and named tuples, except to None."""
    if isinstance(structure, (list, tuple)):
        parts = [map_structure(function, part) for part in structure]
        return type(structure)(*parts) if hasattr(structure, "_fields") else parts
    return None if structure is None else function(structure)
