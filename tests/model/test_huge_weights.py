"""A small file that declares huge arrays is refused before any of them is read."""

import io
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from ipu_train import UserError
from ipu_train.model.starting.reading import read_weights_file
from tests.support import needs_keras_3


def hdf5(file):
    with h5py.File(file, "w") as weights:
        weights.attrs["layer_names"] = ["dense"]
        weights.create_dataset("dense/dense/kernel:0", (10**6, 10**6), "f4", chunks=(8, 8))


def keras_archive(path):
    hdf5(buffer := io.BytesIO())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.weights.h5", buffer.getvalue())


def numpy_archive(path):
    np.savez_compressed(path, kernel=np.broadcast_to(np.uint8(0), 80 << 20))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("w.npz", numpy_archive),
        ("w.h5", hdf5),
        pytest.param("w.keras", keras_archive, marks=needs_keras_3),
    ],
)
def test_it_is_refused_by_its_shapes(tmp_path, name, write):
    write(path := Path(tmp_path, name))
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"shapes of its arrays.*kernel"):
            read_weights_file(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
