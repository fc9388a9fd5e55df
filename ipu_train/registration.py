"""Lets Keras find our classes in a saved file after a mere `import ipu_train`.

That import must not load TensorFlow, so the classes are loaded when Keras first asks for one.
Keras has no plug-ins, and imports no module that a file names, so a program that imports it after
`ipu_train` can be served only by an import hook. The hook removes itself once Keras is there.
"""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Where Keras 3 and Keras 2.6 look up the name of a registered class.
_REGISTRIES = ("keras.src.saving.object_registration", "keras.utils.generic_utils")
_OUR_PREFIXES = ("ipu_train>", "IpuTrain")


def register_on_demand() -> None:
    loaded = [sys.modules[name] for name in _REGISTRIES if name in sys.modules]
    if loaded:
        _extend(loaded[0])
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _REGISTRIES:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_extend(module: ModuleType) -> None:
                execute(module)
                _extend(module)

            spec.loader.exec_module = execute_and_extend
        return spec


def _extend(registry: Any) -> None:
    look_up = registry.get_registered_object

    # Cached, as Keras 2.6 forgets what is registered while it loads a file.
    @functools.lru_cache(maxsize=None)
    def ours() -> dict[str, object]:
        importlib.import_module("ipu_train._library")
        return dict(registry.get_custom_objects())

    @functools.wraps(look_up)
    def get_registered_object(name: object, *args: object, **kwargs: object) -> object:
        found = look_up(name, *args, **kwargs)
        if found is None and isinstance(name, str) and name.startswith(_OUR_PREFIXES):
            return ours().get(name)
        return found

    registry.get_registered_object = get_registered_object
