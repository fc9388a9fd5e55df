"""The tests keep out of the user's cache."""

import os
from pathlib import Path

from ipu_train.files import cache_folder, write_text
from tests.cache import temporary_cache


def test_the_cache_in_use_is_not_the_users():
    assert cache_folder() != Path.home() / ".cache" / "ipu-train"


def test_keras_and_matplotlib_keep_their_files_in_it_too():
    import matplotlib

    folders = os.environ["KERAS_HOME"], matplotlib.get_cachedir(), matplotlib.get_configdir()
    assert all(cache_folder().parent.resolve() in Path(x).resolve().parents for x in folders)


def test_only_the_kernels_outlast_a_run_of_the_tests(tmp_path):
    with temporary_cache(tmp_path / "store"):
        write_text(cache_folder() / "kernels-1.so", "compiled")
        write_text(cache_folder() / "images" / "1.npz", "scanned")
    with temporary_cache(tmp_path / "store"):
        assert [path.name for path in cache_folder().iterdir()] == ["kernels-1.so"]
