"""A cache folder for one run of the tests, in place of the user's.

`python -m tests.cache` fills it ahead of the tests, whose workers would each do that for itself.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from ipu_train.files import replacing
from ipu_train.kernels import build
from tests.places import ROOT

STORE = ROOT / ".test-cache"
# These are slow to make, and their names say what they were made from.
_KEPT = ("ipu-train/kernels-*.so", "matplotlib/fontlist-*.json")
# These would win over XDG_CACHE_HOME.
_OVERRIDES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "MPLCONFIGDIR", "WANDB_CACHE_DIR")


@contextlib.contextmanager
def temporary_cache(store):
    """Starts empty but for compiled kernels and the list of fonts, which wait in `store`."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        os.environ["XDG_CACHE_HOME"] = folder
        os.environ["XDG_CONFIG_HOME"] = str(Path(folder, "config"))
        os.environ["KERAS_HOME"] = str(Path(folder, "keras"))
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


def main():
    with temporary_cache(STORE):
        import matplotlib.font_manager  # noqa: F401

        from ipu_train.compat import keras_api

        build.library("float32")
        if keras_api.TRAINS_IN_BFLOAT16:
            build.library("bfloat16")


if __name__ == "__main__":
    main()
