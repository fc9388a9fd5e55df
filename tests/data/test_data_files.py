"""The standard data sets' files: finding, checking and downloading them."""

import functools
import hashlib
import http.server
import io
import sys
import tarfile
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from ipu_train.data.loading import load_data
from ipu_train.data.pipeline import plain_batches
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.data.sources import SOURCES, cifar, mnist
from ipu_train.errors import UserError
from tests.commands import settings_of, short_run, write_mnist

FILES = {"mnist": mnist.MNIST, "cifar10": cifar.CIFAR10, "cifar100": cifar.CIFAR100}


def load(dataset, path):
    return load_data(settings_of(dataset=dataset, dataset_path=path).data, 0)


def contents(split, side, pixel_range=None):
    batches = plain_batches(
        split, Preprocessing(side, side, pixel_range=pixel_range), np.arange(len(split)), len(split)
    )
    return [tensor.numpy() for tensor in next(iter(batches))]


def write_cifar(folder, names=cifar.CIFAR10_FILES, label_bytes=1):
    records = np.random.default_rng(0).integers(0, 10, (4, label_bytes + 3072), np.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        records.tofile(folder / name)
    return records


def write_records(path, image_key, label_key, images, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for image, label in zip(images, labels):
            example = tf.train.Example()
            example.features.feature[image_key].bytes_list.value.append(
                tf.io.encode_png(image).numpy()
            )
            example.features.feature[label_key].int64_list.value.append(label)
            writer.write(example.SerializeToString())


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("below", ["", "fashion-mnist"])
def test_idx_files_in_the_folder_or_below(tmp_path, gzipped, below):
    arrays = write_mnist(tmp_path / below, gzipped=gzipped)
    images, labels = contents(load("fashion_mnist", tmp_path).validation, 28)
    assert (images[..., 0] == arrays[2]).all()
    assert (labels == arrays[3]).all()


@pytest.mark.parametrize(("dataset", "label_bytes"), [("cifar10", 1), ("cifar100", 2)])
def test_cifar_planes_and_fine_labels(tmp_path, dataset, label_bytes):
    records = write_cifar(tmp_path / FILES[dataset].folders[0], FILES[dataset].files, label_bytes)
    images, labels = contents(load(dataset, tmp_path).validation, 32)
    assert (labels == records[:, label_bytes - 1]).all()
    assert images[3, 5, 7, 2] == records[3, label_bytes + 2 * 1024 + 5 * 32 + 7]


def test_a_tensorflow_datasets_folder(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    for split in ("train", "test"):
        path = tmp_path / "cifar10" / "3.0.2" / f"cifar10-{split}.tfrecord-00000-of-00001"
        write_records(path, "image", "label", images, [4, 0, 9])
    found, labels = contents(load("cifar10", tmp_path).train, 32)
    assert (found == images).all()
    assert labels.tolist() == [4, 0, 9]


def write_imagenet(folder, labels=(1, 1000, 7, 8)):
    images = [np.full((20 + 3 * n, 31, 3), 50 * n, np.uint8) for n in range(4)]
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        write_records(folder / name, "image/encoded", "image/class/label", images, labels)


def test_imagenet_labels_count_from_one(cli, tmp_path):
    write_imagenet(tmp_path)
    images, labels = contents(load("imagenet", tmp_path).train, 8)
    assert labels.tolist() == [0, 999, 6, 7] * 2
    assert images[:, 0, 0, 0].tolist() == [0, 50, 100, 150] * 2
    assert "on 4 images" in cli.train(dataset="imagenet", global_batch_size=8, validation=True).out


@pytest.mark.parametrize("labels", [(0, 1, 2, 3), (1, 2, 0, 3)])
def test_an_imagenet_label_of_zero(cli, tmp_path, labels):
    write_imagenet(tmp_path, labels)
    cli(*short_run(dataset="imagenet", global_batch_size=8)).refused("from 1")


@pytest.mark.parametrize(
    ("dataset", "write", "victim"),
    [
        ("mnist", write_mnist, "train-images-idx3-ubyte"),
        ("mnist", functools.partial(write_mnist, gzipped=True), "t10k-labels-idx1-ubyte.gz"),
        ("cifar10", write_cifar, "data_batch_3.bin"),
        ("imagenet", write_imagenet, "train-00001-of-00002"),
    ],
)
@pytest.mark.parametrize("kept", [0, 5, -7])
def test_a_truncated_file_is_named_before_anything_is_written(cli, dataset, write, victim, kept):
    write(Path("data"))
    Path("data", victim).write_bytes(Path("data", victim).read_bytes()[:kept])
    cli(*short_run(dataset=dataset, dataset_path="data")).refused(victim, "truncated")
    assert not Path("run").exists()


def test_an_official_cifar_file_cut_between_two_records(tmp_path):
    write_cifar(tmp_path)
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073 * 10_000))
    with pytest.raises(UserError, match=r"data_batch_2\.bin is truncated"):
        load("cifar10", tmp_path)


def test_one_missing_file_is_named(cli):
    write_mnist(Path("data"))
    Path("data", mnist.FILES[1]).unlink()
    cli(*short_run(dataset="mnist", dataset_path="data")).refused(mnist.FILES[1])


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Makes a folder, served on loopback, the home of a data set."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=str(served))
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def publish(dataset):
        checksums = {
            f"http://127.0.0.1:{server.server_port}/{path.name}": hashlib.md5(
                path.read_bytes()
            ).hexdigest()
            for path in sorted(served.iterdir())
        }
        files = replace(FILES[dataset], md5_by_url=checksums)
        monkeypatch.setitem(SOURCES, dataset, replace(SOURCES[dataset], load=files.load))

    yield served, publish
    server.shutdown()
    server.server_close()


def test_downloads_once_with_a_progress_bar(home, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    served, publish = home
    write_mnist(served, gzipped=True)
    publish("mnist")
    assert len(load("mnist", tmp_path / "data").train) == 40
    assert "100%" in capsys.readouterr().err
    for path in served.iterdir():
        path.unlink()
    assert len(load("mnist", tmp_path / "data").train) == 40


def test_takes_only_the_known_files_from_an_archive(home, tmp_path):
    served, publish = home
    write_cifar(tmp_path / "unpacked")
    with tarfile.open(served / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "unpacked", "cifar-10-batches-bin")
        archive.addfile(tarfile.TarInfo("readme.html"), io.BytesIO())
    publish("cifar10")
    assert len(load("cifar10", tmp_path / "data").train) == 20
    assert {path.name for path in (tmp_path / "data").glob("*/*")} == set(cifar.CIFAR10_FILES)


@pytest.mark.parametrize(
    ("spoil", "phrase"), [(Path.unlink, "not found"), (lambda x: x.write_text("?"), "checksum")]
)
def test_a_failed_download_says_where_to_put_which_files(cli, home, spoil, phrase):
    served, publish = home
    write_mnist(served, gzipped=True)
    publish("mnist")
    spoil(served / f"{mnist.FILES[0]}.gz")
    cli(*short_run(dataset="mnist", dataset_path="data")).refused(
        phrase, "data/mnist", *mnist.FILES
    )
    assert not Path("data").exists()


def test_imagenet_with_a_shard_missing_is_refused(tmp_path):
    write_imagenet(tmp_path)
    (tmp_path / "train-00001-of-00002").unlink()
    with pytest.raises(UserError, match=r"1 train shards, but their names say 2.* -of-00001"):
        load("imagenet", tmp_path)
    (tmp_path / "train-00000-of-00002").rename(tmp_path / "train-00000-of-00001")
    assert len(load("imagenet", tmp_path).train) == 4
