"""What holds for every registered model, and for networks of `keras.applications`."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import BUILT_IN
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.model.weights import load, named_variables, read
from ipu_train.rewrites.classifier import deferred_classifier, flat_classifier
from ipu_train.runs.checkpoints import Checkpoint
from tests.commands import final_state, rewind, short_run
from tests.support import assert_all_close, needs_keras_3
from tests.thinning import thin_out

APPLICATIONS = ["keras:MobileNetV2", "keras:EfficientNetB0"]
QUICK = ("toy_model_bn",)
# These take minutes, so tests/model trains tiny ones of their families.
LARGE = (
    "convnext_tiny",
    "vit_small",
    "dinov2_small",
    "dinov2_small_multipool",
    "siglip2_base",
    "siglip2_base_multipool",
)
# These only repeat the blocks of a shallower one more often.
DEEPER = ("cifar_resnet20", "cifar_resnet32", "cifar_resnet44", "cifar_resnet56", "resnet34")
TRAINED = [name for name in (*BUILT_IN, *APPLICATIONS) if name not in (*LARGE, *DEEPER)]
IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3)).astype(np.float32)


def case(name, *marks):
    return pytest.param(name, marks=marks if name in QUICK else [*marks, pytest.mark.slow])


@pytest.mark.parametrize("name", [case(x) if x in LARGE else x for x in BUILT_IN])
def test_it_builds_as_its_spec_says(name):
    spec, model = BUILT_IN[name], ipu_train.build_model(name, (64, 64, 3), 7)
    assert model.output.shape[1:] == (7,)
    assert model.get_layer(spec.head).weights[0].shape[-1] == 7
    nodes = keras_api.graph_nodes(model)
    maps = [x.outputs[0].shape[-2] for x in nodes if isinstance(x.operation, keras.layers.Conv2D)]
    assert 64 // spec.total_stride({}) <= min(maps)


@pytest.mark.parametrize(
    "name",
    [*map(case, TRAINED), case("keras:ConvNeXtTiny", needs_keras_3)],
)
def test_it_takes_updates_resumes_and_is_served(cli, monkeypatch, name):
    thin_out(monkeypatch, name)
    options = {"model_name": name, "dataset": "cifar10", "synthetic_data": "host", "image_size": 32}
    options.update(weight_updates_per_epoch=1, global_batch_size=4, lr_schedule="const")
    options.update(lr_warmup_params="null", learning_rate=1e-3)
    if name == "spiking_resnet":
        options["spiking_params"] = {"widths": [8], "blocks": 2, "time_steps": 3}
    cli.train(**options, checkpoint_output_dir="kept")
    unbroken = final_state()
    rewind(1)
    first = final_state()
    assert "Resuming from update 1" in cli.train(**options).err
    last = final_state()
    assert_all_close(last, unbroken, 0)
    assert last["optimizer/iterations"] == 2
    kernels = [key for key in last if key.startswith("weights/") and key.endswith("kernel")]
    moved = [key for key in kernels if (last[key] != first[key]).any()]
    # Stochastic depth may drop a block, and a layer scale may start too small to pass a gradient.
    assert len(moved) > len(kernels) / 2

    checkpoint = Checkpoint.read(Path("run/checkpoints/update-00000002.npz"))
    architecture = Architecture.from_mapping(checkpoint.architecture, "")
    trained, twin = (deferred_classifier(architecture, seed=7) for _ in range(2))
    seeded = [read(named_variables(model)) for model in (trained, twin)]
    for weights in seeded:
        weights.pop("whiten_conv/kernel", None)  # A run computes it from its images.
    assert_all_close(*seeded, 0)
    for key, variable in named_variables(trained).items():
        variable.assign(checkpoint.weights[key])
    expected = tf.nn.softmax(trained(IMAGES, training=False))
    saved = ipu_train.load_model(Path("run", keras_api.MODEL_FILE), compile=False)
    assert not [x for x in all_layers(saved) if type(x) is ipu_train.BatchNormIPU]
    run = ipu_train.load_run("run")
    served = tf.saved_model.load(str(run.export("served")))
    answers = served.signatures["serving_default"](images=tf.constant(IMAGES))["probabilities"]
    found = [tf.nn.softmax(saved(IMAGES)), run.predict(IMAGES), answers]
    assert_all_close(found, [expected] * 3, 1e-4)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("MobileNet", "mobilenet"),
        ("VGG16", "vgg16"),
        ("DenseNet121", "densenet"),
        ("EfficientNetB0", "efficientnet"),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_an_application_gets_its_own_preprocessing(name, module, channels):
    spec = Architecture(f"keras:{name}", (), (), {}, "none").spec
    images = keras.Input((32, 32, channels))
    pixels = IMAGES[..., :channels]
    expected = getattr(keras.applications, module).preprocess_input(pixels.repeat(4 - channels, -1))
    assert_all_close([keras.Model(images, spec.preprocess(images))(pixels)], [expected], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module"), [("MobileNetV2", "mobilenet_v2"), ("EfficientNetB0", "efficientnet")]
)
def test_imagenet_weights_give_the_applications_own_outputs(name, module, monkeypatch):
    """Random values stand in for the download."""

    def load_weights(model, *_, **__):
        generator = np.random.default_rng(0)
        for weight in model.weights:
            shape = tuple(weight.shape)
            if len(shape) > 1:
                weight.assign(generator.normal(0, np.prod(shape[:-1]) ** -0.5, shape))
            elif shape:
                weight.assign(generator.uniform(0.3, 0.9, shape))
        for layer in model.layers:
            getattr(layer, "finalize_state", lambda: None)()

    application = getattr(keras.applications, name)
    source = __import__(application.__module__, fromlist=["_"])
    fetching = getattr(source, "file_utils", None) or source.data_utils
    monkeypatch.setattr(fetching, "get_file", lambda *_, **__: "")
    monkeypatch.setattr(keras.Model, "load_weights", load_weights)
    images = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3)).astype(np.float32)
    inputs = getattr(keras.applications, module).preprocess_input(images.copy())
    expected = application(weights="imagenet", classifier_activation=None)(inputs)

    classes = [str(number) for number in range(1000)]
    architecture = Architecture(f"keras:{name}", (224, 224, 3), classes, {}, "none")
    model, start = flat_classifier(architecture), read_starting_weights("pretrained", architecture)
    load(model, start.fitted_to(model, architecture, False))
    assert len(read(named_variables(model))) == len(start.weights)
    assert_all_close([model(images)], [expected], 1e-4)


def test_an_application_that_does_not_exist_or_fit(cli):
    cli(*short_run(model_name="keras:MobilNetV2")).refused("Did you mean MobileNetV2?")
    cli(*short_run(model_name="keras:MobileNetV2")).refused("12x12", "--image-size")
