"""Each export gives `predict`'s probabilities in its own runtime, or is not kept."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.lite.python import schema_py_generated as schema

import ipu_train
from ipu_train.compat import all_layers, keras
from ipu_train.compat.common import KERAS_3
from ipu_train.data.preprocessing import Preprocessing
from ipu_train.model.architecture import Architecture
from ipu_train.model.families.users_code import NamedFunction
from ipu_train.model.weights import named_variables, read
from ipu_train.results.export import ExportRequest, checking, export, fixed_size
from ipu_train.results.run_predictor import RunPredictor
from ipu_train.results.trained_model import TrainedModel
from ipu_train.rewrites.classifier import flat_classifier
from ipu_train.rewrites.stock import stock
from ipu_train.runs.legacy.preprocessing import Format2Preprocessing
from tests import own_models
from tests.commands import SHORT_RUN, settings_of, write_pictures
from tests.support import ROOT, needs_keras_2, needs_keras_3
from tests.thinning import thin_out

CLASSES = ['a "b", é', "red\nline"]
ONNX = pytest.param("m.onnx", marks=needs_keras_3)
FILES = [ONNX, "m.tflite"]
slow = pytest.mark.slow
layers = keras.layers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A small ResNet, trained on a folder."""
    folder = tmp_path_factory.mktemp("exports")
    write_pictures(folder / "data", CLASSES)
    options = {**SHORT_RUN, "dataset": "folder", "dataset_path": folder / "data", "num_epochs": 1}
    options.update(model_name="cifar_resnet8", image_size=16, run_dir=folder / "run")
    options.update(global_batch_size=8, cpu_kernels="tensorflow")
    return ipu_train.train(options.pop("config"), **options)


@pytest.fixture
def stored(cli):
    """A tiny run, alone in the working directory."""
    return shutil.copytree(ROOT / "tests/stored" / f"format2_keras{3 if KERAS_3 else 2}", "run")


def pictures(count, shape, seed=1):
    """Noise around a colour that differs between pictures."""
    generator = np.random.default_rng(seed)
    colours = generator.integers(0, 156, (count, 1, 1, shape[-1]))
    return np.uint8(colours + generator.integers(0, 100, (count, *shape)))


def untrained(name, size=16, channels=3, norm="batch_norm", pixel_norm="unit", **fields):
    """With the statistics of some pictures, and no block switched off by a scale of zero."""
    name = NamedFunction.of(name) if callable(name) else name
    shape, fields = (size, size, channels), {"centre_share": 7 / 8, "pixels_of_format": 2, **fields}
    norm = {"name": norm, **({"num_groups": 4} if norm == "group_norm" else {})}
    architecture = Architecture(name, shape, tuple("abcde"), norm, pixel_norm, **fields)
    model = stock(flat_classifier(architecture, seed=0))
    for layer in all_layers(model):
        if getattr(layer, "gamma", None) is not None and not layer.gamma.numpy().round(3).any():
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5, np.float32))
    ipu_train.recalibrate(model, [np.float32(pictures(16, shape, seed=0))])
    return TrainedModel(architecture, read(named_variables(model)))


def exported(model, name):
    export(ExportRequest(model, Path(name), settings_of(device="cpu").runtime))
    return Path(name)


def interpreter_of(path):
    if not KERAS_3:
        return tf.lite.Interpreter(str(path))
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(path))


def answers(path, images, output="probabilities"):
    images = np.float32(images)
    if path.suffix.lower() == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(path).run([output], {"images": images})[0]
    if path.suffix.lower() == ".tflite":
        return interpreter_of(path).get_signature_runner()(images=images)[output]
    served = tf.saved_model.load(str(path))
    return served.signatures["serving_default"](images=tf.constant(images))[output]


def metadata_of(path):
    if path.suffix.lower() == ".onnx":
        import onnxruntime

        texts = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    elif path.is_file():
        with zipfile.ZipFile(path) as archive:
            texts = {Path(name).stem: archive.read(name) for name in archive.namelist()}
    else:
        texts = {x.stem: x.read_text() for x in (path / "assets.extra").iterdir()}
    return {name: json.loads(text) for name, text in texts.items()}


def assert_agrees(path, predict, shape):
    images = pictures(5, shape)
    expected = predict(images)
    assert np.ptp(expected, axis=0).max() > 1e-3
    for count in (1, 5):
        found = answers(path, images[:count])
        np.testing.assert_allclose(found, expected[:count], 0, 1e-4, err_msg=path.name)


@pytest.mark.parametrize("name", [*FILES, "served.v2"])
@pytest.mark.slow_on_keras_3
def test_a_resnet_gives_predicts_probabilities(run, cli, name):
    path = Path("new", name)
    assert "passed its check" in cli.ok("export", run.path, "--output", path).err
    assert sorted(Path().iterdir()) + sorted(path.parent.iterdir()) == [path.parent, path]
    assert_agrees(path, run.predict, (16, 16, 3))
    known = np.asarray(Image.open(run.path.parent / "data" / CLASSES[0] / "0.png").resize((16, 16)))
    mixed = np.stack([known, np.zeros_like(known), *pictures(4, known.shape)])
    flags = [row["unfamiliar"] for row in run.predict_rows(mixed)]
    assert list(answers(path, mixed, "unfamiliar")) == flags
    assert set(flags) == {False, True}
    described = metadata_of(path)
    assert bool(described.pop("training_filter", None)) == (path.suffix.lower() == ".onnx")
    assert described == {
        "classes": CLASSES,
        "task": {"name": "single-label"},
        "preprocessing": {
            "height": 16,
            "width": 16,
            "channels": 3,
            "layout": "NHWC",
            "input_range": [0, 255],
            "resize": "squeeze",
            "centre_share": None,
            "crop_share": None,
            "pixel_range": None,
        },
    }
    if path.suffix == ".tflite":
        interpreter = interpreter_of(path)
        (given,) = interpreter.get_input_details()
        names = [x["name"] for x in (given, *interpreter.get_output_details())]
        assert names == ["images", "probabilities", "unfamiliar"]
        assert given["shape_signature"].tolist() == [-1, 16, 16, 3]
        model = schema.ModelT.InitFromObj(schema.Model.GetRootAsModel(path.read_bytes(), 0))
        table = {x.name: model.buffers[x.buffer].data for x in model.metadata}
        assert json.loads(bytes(table[b"classes"])) == CLASSES
    if path.is_dir():
        shapes = {"a.png": (9, 30, 3), "b.jpg": (70, 41, 3), "c.bmp": (16, 16, 3)}
        for file, shape in shapes.items():
            Image.fromarray(pictures(1, shape, shape[0])[0]).save(file)
        served = tf.saved_model.load(str(path))
        files = tf.constant([Path(file).read_bytes() for file in shapes])
        found = served.signatures["serving_bytes"](image_bytes=files)["probabilities"]
        np.testing.assert_allclose(found, run.predict(list(shapes)), 0, 1e-4)


def as_in_applications(input_shape, num_classes):
    """What converters stumble on in EfficientNet and ConvNeXt."""
    parts = [layers.Normalization(mean=[0.4, 0.5, 0.6], variance=[0.1, 0.2, 0.3])]
    parts += [layers.Conv2D(6, 3, groups=3), layers.LayerNormalization(), layers.Activation("gelu")]
    parts += [layers.GlobalAveragePooling2D(), layers.Dense(num_classes)]
    return keras.Sequential([keras.Input(input_shape), *parts])


def case(name, *marks, **arguments):
    return pytest.param(name, arguments, marks=marks, id=getattr(name, "__name__", name))


@needs_keras_3
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        case(as_in_applications),
        case("toy_model", slow, channels=1, centre_share=None),
        case("cifar_resnet8", slow, size=224, norm="group_norm", pixel_norm="per_image"),
        case("resnet18", slow, size=224, pixel_norm="imagenet", symmetric_padding=True),
        case("cifar_resnet8", slow, norm="group_norm", strided_groups=True),
        case("resnet50", slow, size=64, norm="group_norm", strided_groups=True),
        case("wide_resnet16_4", slow, channels=1),
        # Among many more neurons, rounding would flip a spike.
        case("spiking_resnet", slow, channels=1, parameters={"widths": (8, 8), "blocks": 1}),
        case("keras:MobileNetV2", slow, size=96, pixel_norm="none"),
        case("keras:EfficientNetB0", slow, size=64, channels=1, pixel_norm="none"),
        case("keras:ConvNeXtTiny", slow, size=32, pixel_norm="none"),
        case(own_models.excited, slow),
        case(own_models.nested, slow, channels=1),
        case(own_models.subclassed, slow),
    ],
)
def test_other_models_give_predicts_probabilities(cli, monkeypatch, name, arguments):
    if isinstance(name, str):
        thin_out(monkeypatch, name)
    model = untrained(name, **arguments)
    predictor, shape = RunPredictor(model), model.architecture.input_shape
    for output in ("m.onnx", "m.tflite"):
        assert_agrees(exported(model, output), lambda x: predictor.predict(x)[1], shape)


@pytest.fixture(scope="module")
def application():
    model = untrained("keras:MobileNet", 32, pixel_norm="none")
    return model, RunPredictor(model)


@pytest.mark.parametrize("output", FILES)
def test_a_keras_application_gives_predicts_probabilities(cli, application, output):
    model, predictor = application
    assert_agrees(exported(model, output), lambda x: predictor.predict(x)[1], (32, 32, 3))


class Gain(layers.Layer):
    """Keras 3 does not count this variable among the weights."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.gain = tf.Variable([0.5, 2.0, -1.0], trainable=False)

    def call(self, x):
        return x * self.gain


@pytest.mark.parametrize("output", [*FILES, "served"])
@pytest.mark.slow_on_keras_3
def test_a_plain_variable_is_exported(cli, output):
    def build(input_shape, num_classes):
        parts = [Gain(), layers.Flatten(), layers.Dense(num_classes)]
        return keras.Sequential([keras.Input(input_shape), *parts])

    model = untrained(build, 4)
    assert_agrees(exported(model, output), lambda x: RunPredictor(model).predict(x)[1], (4, 4, 3))


@pytest.mark.parametrize("centre_share", [None, 7 / 8, 0.7, 1.0])
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        # Format 2 had only squares.
        *((Format2Preprocessing, (side, side)) for side in (4, 28, 75, 224)),
        *((Preprocessing, size) for size in [(4, 4), (75, 75), (24, 40), (40, 24)]),
    ],
)
def test_the_fixed_preprocessing_rounds_every_pixel_alike(size, centre_share, kind):
    preprocessing = kind(*size, centre_share)
    images = tf.constant(pictures(2, (*size, 3)), tf.float32)
    fixed = fixed_size.resized(images, fixed_size.resizing_taps(preprocessing))
    np.testing.assert_array_equal(fixed, preprocessing(images))


@pytest.mark.parametrize("name", [pytest.param("M.ONNX", marks=needs_keras_3), "M.TFLite"])
def test_the_metadata_has_the_squeeze_and_the_pixel_range(cli, caplog, name):
    caplog.set_level("INFO", "ipu_train")
    model = untrained("toy_model", 8, 1, centre_share=None, pixel_range=(100.0, 4000.0))
    found = metadata_of(exported(model, name))["preprocessing"]
    assert (found["resize"], found["channels"], found["pixel_range"]) == ("squeeze", 1, [100, 4000])
    assert "map 100 to 0 and 4000 to 255" in caplog.text


@pytest.mark.parametrize("name", ["m.keras", "m.H5", "m.pb", "m.pt", "m.onnx.gz", ".keras"])
def test_a_suffix_never_names_another_format(cli, stored, name):
    cli("export", stored, "--output", name).refused("There is no export to", ".onnx or .tflite")
    assert list(Path().iterdir()) == [Path(stored)]


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_a_file_is_not_for_ipus_and_replaces_nothing(cli, stored, name):
    cli("export", stored, "--output", name, "--device", "ipu").refused("is a SavedModel")
    Path(name).write_text("mine")
    Path("empty", name).mkdir(parents=True)
    Path(f"link{name}").symlink_to("nowhere")
    for output in (name, f"empty/{name}", f"link{name}"):
        cli("export", stored, "--output", output).refused("exists already")
    cli("export", stored, "--output", f"{name}/served").refused("not a folder")
    assert Path(name).read_text() == "mine"


@needs_keras_3
@pytest.mark.parametrize("module", ["onnx", "onnxruntime", "tf2onnx"])
def test_a_missing_extra_is_named(cli, stored, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    cli("export", stored, "--output", "new/m.onnx").refused('pip install ".[onnx]"')
    assert list(Path().iterdir()) == [Path(stored)]


@needs_keras_2
def test_onnx_says_what_the_poplar_stack_lacks(cli, stored):
    cli("export", stored, "--output", "m.onnx").refused("onnxruntime", "Python 3.11")


@pytest.mark.parametrize("name", [*FILES, "served"])
def test_an_export_that_differs_is_not_kept(cli, stored, monkeypatch, name):
    def spoiled(model):
        return keras.Model(model.input, layers.Rescaling(1.0, [0.01, 0.0])(model.outputs[0]))

    monkeypatch.setattr("ipu_train.results.export.serving.folded", spoiled)
    outcome = cli("export", stored, "--output", f"new/{name}")
    assert (outcome.status, list(Path().iterdir())) == (1, [Path(stored)])
    assert "differ from the trained model's" in outcome.err


def test_the_check_sees_through_certainty_and_allows_for_thresholds(caplog):
    architecture = Architecture("toy_model", (32, 32, 3), "ab", {}, "unit")

    def check(trained, served):
        def logits(function, images, **_):
            return tf.stack([function(images), tf.zeros(len(images))], axis=1)

        checking.check(
            TrainedModel(architecture, {}),
            lambda x, training: logits(trained, x),
            lambda x: {"probabilities": tf.nn.softmax(logits(served, x))},
        )

    def mean(x):
        return tf.reduce_mean(tf.cast(x, tf.float32), [1, 2, 3])

    with pytest.raises(ipu_train.RunError, match="not kept"):
        check(lambda x: mean(x) / 100 + 20, lambda x: mean(x) / 100 + 21)
    with pytest.raises(ipu_train.RunError, match="not kept"):
        check(lambda x: mean(x > 128), lambda x: mean(x > 140))
    with pytest.raises(ipu_train.RunError, match="not finite"):
        check(lambda x: mean(x) * np.nan, mean)
    check(lambda x: mean(x > 128), lambda x: mean(x >= 128))
    assert "sensitive to rounding" in caplog.text


def with_layer(function):
    def build(input_shape, num_classes):
        parts = [layers.Lambda(function, input_shape), layers.Flatten(), layers.Dense(num_classes)]
        return keras.Sequential([keras.Input(input_shape), *parts])

    return untrained(build, 4)


@pytest.mark.parametrize("name", FILES)
def test_an_operation_that_a_format_lacks_is_named(cli, name):
    with pytest.raises(ipu_train.UserError, match=r"cannot be converted.*Digamma.*SavedModel"):
        exported(with_layer(lambda x: tf.math.digamma(x + 1)), name)
    assert not list(Path().iterdir())


def test_a_saved_model_cannot_hold_python_code(cli):
    model = with_layer(lambda x: tf.reshape(tf.numpy_function(np.abs, [x], x.dtype), tf.shape(x)))
    with pytest.raises(ipu_train.UserError, match="calls Python"):
        exported(model, "served")
