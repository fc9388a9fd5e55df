"""Setting a module up as it is first imported, so that tests which never import it stay quick."""

import contextlib
import importlib
import sys
from importlib.machinery import PathFinder


@contextlib.contextmanager
def on_import(names, action):
    """Calls `action` in place of the first import of any of `names`, or now if that is past."""
    hook = _Hook(names, action)
    if any(name in sys.modules for name in names):
        action()
    else:
        sys.meta_path.insert(0, hook)
    try:
        yield
    finally:
        hook.remove()


class _Hook:
    def __init__(self, names, action):
        self._names, self._action = names, action

    def remove(self):
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec:
            spec.loader = self
        return spec

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        # Python gives the importer whatever `sys.modules` holds afterwards.
        self.remove()
        del sys.modules[module.__name__]
        self._action()
        importlib.import_module(module.__name__)
