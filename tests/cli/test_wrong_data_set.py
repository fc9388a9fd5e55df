"""A run refuses a folder that is not the data set that its options name."""

import os
import pickle
from pathlib import Path

import pytest

from tests.commands import short_run
from tests.folders import write

PETS = "{cat,dog}/{1,2,3}.png"


def test_images_are_never_passed_over_for_another_data_set(cli, monkeypatch):
    monkeypatch.setattr("ipu_train.data.download.download", pytest.fail)
    write(f"photos/{PETS}", f"wrapped/archive/{PETS}")
    command = "--config finetune --dataset-path"
    for recipe in ([], ["--config=quickstart"], ["--config=cifar10_resnet20"]):
        cli(*recipe, "--dataset-path", "photos").refused(f"{command} photos")
    cli("--dataset-path", "wrapped").refused(f"{command} wrapped")
    cli("--labels", "labels.csv").refused("--dataset folder")
    assert sorted(os.listdir()) == ["photos", "wrapped"]


@pytest.mark.parametrize("root", ["data", "data/cifar-10-batches-py"])
def test_cifars_python_version_is_named_and_not_unpickled(cli, monkeypatch, root):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    monkeypatch.setattr("ipu_train.data.download.download", pytest.fail)
    Path("data/cifar-10-batches-py").mkdir(parents=True)
    Path("data/cifar-10-batches-py/data_batch_1").write_bytes(pickle.dumps(MakesFolder()))
    cli(*short_run(dataset="cifar10", dataset_path=root)).refused("Python version", "binary")
    assert os.listdir() == ["data"]
