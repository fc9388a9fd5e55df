"""The tests keep out of the user's cache."""

from pathlib import Path

from ipu_train.files import cache_folder, write_text
from tests.cache import temporary_cache


def test_the_cache_in_use_is_not_the_users():
    assert cache_folder() != Path.home() / ".cache" / "ipu-train"


def test_only_the_kernels_outlast_a_run_of_the_tests(tmp_path):
    with temporary_cache(tmp_path / "store"):
        write_text(cache_folder() / "kernels-1.so", "compiled")
        write_text(cache_folder() / "images" / "1.npz", "scanned")
    with temporary_cache(tmp_path / "store"):
        assert [path.name for path in cache_folder().iterdir()] == ["kernels-1.so"]
