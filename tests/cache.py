"""A cache folder for one run of the tests, in place of the user's."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from ipu_train.files import replacing

# These are slow to make, and their names say what they were made from.
_KEPT = ("ipu-train/kernels-*.so", "matplotlib/fontlist-*.json")
# These would win over XDG_CACHE_HOME.
_OVERRIDES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "WANDB_CACHE_DIR")


@contextlib.contextmanager
def temporary_cache(store):
    """Starts empty but for compiled kernels and the list of fonts, which wait in `store`."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["XDG_CACHE_HOME"] = folder
        for name in _OVERRIDES:
            os.environ.pop(name, None)
        _copy_kept(store, Path(folder))
        yield
        if os.access(store.parent, os.W_OK):
            _copy_kept(Path(folder), store)


def _copy_kept(source, target):
    for pattern in _KEPT:
        for path in source.glob(pattern):
            with replacing(target / path.relative_to(source)) as partial:
                shutil.copy(path, partial)
