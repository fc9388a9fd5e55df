"""The data sets by name: their shapes, conventions, files and homes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Mapping, Sequence

from ipu_train.data import cifar, idx


@dataclass(frozen=True)
class DatasetInfo:
    shape: tuple[int, int, int]
    classes: Sequence[str]
    sizes: tuple[int, int]
    pixel_norm: str
    crop_padding: int = 0
    flip: bool = False
    centre_share: float | None = None
    files: Sequence[str] = ()
    # Where the files may lie below `dataset-path`. Downloads go to the first.
    folders: Sequence[str] = ()
    class_names_file: str | None = None
    md5_by_url: Mapping[str, str] = field(default_factory=dict)


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _idx_downloads(home: str, *md5s: str) -> dict[str, str]:
    return {f"{home}/{name}.gz": md5 for name, md5 in zip(idx.FILES, md5s)}


_MNIST = DatasetInfo(
    shape=(28, 28, 1),
    classes=_numbered(10),
    sizes=(60_000, 10_000),
    pixel_norm="unit",
    files=idx.FILES,
    folders=("mnist", "MNIST", "MNIST/raw"),
    md5_by_url=_idx_downloads(
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
_FASHION_MNIST = replace(
    _MNIST,
    classes="T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot".split(
        ","
    ),
    folders=("fashion-mnist", "fashion_mnist", "FashionMNIST", "FashionMNIST/raw"),
    md5_by_url=_idx_downloads(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
)
_CIFAR_HOME = "https://www.cs.toronto.edu/~kriz"
_CIFAR10 = DatasetInfo(
    shape=(32, 32, 3),
    classes="airplane automobile bird cat deer dog frog horse ship truck".split(),
    sizes=(50_000, 10_000),
    pixel_norm="per_image",
    crop_padding=4,
    flip=True,
    files=cifar.CIFAR10_FILES,
    folders=("cifar-10-batches-bin", "cifar10"),
    class_names_file="batches.meta.txt",
    md5_by_url={f"{_CIFAR_HOME}/cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
)
_IMAGENET = DatasetInfo(
    shape=(224, 224, 3),
    classes=_numbered(1000),
    sizes=(1_281_167, 50_000),
    pixel_norm="imagenet",
    flip=True,
    centre_share=224 / 256,
    folders=("imagenet", "imagenet-data"),
)

CATALOG = {
    "mnist": _MNIST,
    "fashion_mnist": _FASHION_MNIST,
    "fashion_mnist_sample": replace(_FASHION_MNIST, sizes=(6_000, 1_000), md5_by_url={}),
    "cifar10": _CIFAR10,
    "cifar100": replace(
        _CIFAR10,
        classes=_numbered(100),
        files=cifar.CIFAR100_FILES,
        folders=("cifar-100-binary", "cifar100"),
        class_names_file="fine_label_names.txt",
        md5_by_url={f"{_CIFAR_HOME}/cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"},
    ),
    "imagenet": _IMAGENET,
    # Only synthetic data takes the classes and sizes from here.
    "folder": replace(_IMAGENET, classes=_numbered(10), sizes=(1_000, 200), folders=()),
}
