"""`export --quantize int8`, and the exports of transformers and ConvNeXts."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.results.export import ExportRequest, int8
from ipu_train.results.trained_model import TrainedModel
from tests.arrays import examples_of
from tests.commands import flags, write_pictures
from tests.hub_models import Network
from tests.support import needs_keras_3


def quantized(*sizes):
    """A stand-in file is its size in bytes, and misreads the images whose number is below it."""
    numbers = np.arange(100, dtype=np.uint8)
    examples = examples_of(numbers.reshape(-1, 1, 1, 1), numbers % 2, also_scored=True)
    model = TrainedModel(Architecture("toy_model", (1, 1, 1), "ab", {}, "unit"), {})

    def load(content):
        misread = len(content) if len(content) < 90 else 0
        return lambda x: {
            "probabilities": np.eye(2)[np.int32(x.ravel() + (x.ravel() < misread)) % 2]
        }

    request = ExportRequest(model, Path(), None, examples)
    methods = [lambda _, size=size: bytes(size) for size in sizes]
    return len(int8.quantized(request, load(bytes(300)), 300, methods, load))


def test_less_is_quantized_if_that_hurts_and_a_loss_or_a_small_saving_is_refused():
    assert quantized(2, 1) == 2
    assert quantized(30, 1) == 1
    with pytest.raises(UserError, match=r"100 held-out images.* 97\.0% in int8 and 100\.0% in f"):
        quantized(30, 3)
    with pytest.raises(UserError, match=r"0\.0001 MB and 0\.0003 MB"):
        quantized(100, 1)


@pytest.mark.slow
@needs_keras_3
def test_an_int8_file_is_small_and_as_accurate(cli):
    import onnxruntime

    def build(input_shape, num_classes):
        from keras import Input, Sequential, layers

        convolutions = [layers.Conv2D(96, 3, activation="relu") for _ in range(2)]
        top = [layers.GlobalAveragePooling2D(), layers.Dense(num_classes)]
        return Sequential([Input(input_shape), *convolutions, *top])

    write_pictures(Path("data/train"), count=16)
    write_pictures(Path("data/val"), count=4, seed=1)
    options = {"dataset": "folder", "dataset_path": "data", "image_size": 8, "learning_rate": 0.1}
    run = ipu_train.train(**options, model_name=build, num_epochs=4, global_batch_size=8, seed=1)
    cli("export", run.path, "--output=served", "--quantize=int8").refused(".onnx or .tflite")
    images = np.float32([np.full((8, 8, 3), x) for x in ([40, 40, 200], [200, 40, 40])])
    files = [run.export(f"model.{x}", quantize="int8") for x in ("onnx", "tflite")]
    assert all(x.stat().st_size < run.keras_model().count_params() * 4 / 3 for x in files)
    from_onnx, _ = onnxruntime.InferenceSession(files[0]).run(None, {"images": images})
    runner = tf.lite.Interpreter(str(files[1])).get_signature_runner()
    for found in (from_onnx, runner(images=images)["probabilities"]):
        np.testing.assert_allclose(found, run.predict(images), atol=0.05)


@pytest.mark.slow
@needs_keras_3
@pytest.mark.parametrize("kind", ["dinov2", "timm_convnext"])
def test_the_new_families_pass_the_check_of_every_format(cli, kind):
    write_pictures(Path("data"))
    cli.ok(*flags(config="finetune", dataset_path="data", model_name=Network(kind).save("tiny")))
    for output in ("model.onnx", "model.tflite", "served"):
        assert "it is within" in cli.ok("export", "runs/finetune", "--output", output).err
