"""Any Keras model under the command: `--model-name FILE.py:FUNCTION`."""

import json
import os
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ipu_train
from ipu_train.compat import all_layers, keras, keras_api
from ipu_train.data.loading import load_data
from ipu_train.model.architecture import Architecture
from ipu_train.model.randomness import KeyedDraws
from ipu_train.model.weights import named_variables, read
from ipu_train.rewrites.flattened import flattened
from ipu_train.runs.checkpoints import Checkpoint
from tests.commands import events, final_state, settings_of, short_run, summary
from tests.forks import run_fork
from tests.support import ROOT, assert_all_close, needs_keras_2, needs_keras_3

layers = keras.layers
FILE = ROOT / "tests" / "own_models.py"


def named(function):
    return {"model_name": f"{FILE}:{function}"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def write_model(body, name="mine.py"):
    header = "from ipu_train.compat import keras\nimport tensorflow as tf\nlayers = keras.layers\n"
    Path(name).write_text(header + textwrap.dedent(body))
    return {"model_name": f"{name}:build"}


def weights_of(state):
    return {key[len("weights/") :]: x for key, x in state.items() if key.startswith("weights/")}


@pytest.mark.parametrize("function", ["nested", "quiet_subclassed"])
def test_an_update_is_stock_kerass(cli, function):
    plain = {"l2_regularization": 0, "label_smoothing": 0, "lr_warmup_params": "null"}
    plain.update(lr_schedule="const", learning_rate=0.5, shuffle=False, image_size=28)
    one = {"num_epochs": 1, "weight_updates_per_epoch": 1, "micro_batch_size": 16}
    cli.train(**named(function), **plain, **one, optimizer_params={"momentum": 0})

    data = load_data(settings_of(dataset="fashion_mnist_sample").data, 0)
    images, labels = data.train.decode(tf.range(16), None)
    architecture = Architecture(
        named(function)["model_name"], (28, 28, 1), data.classes, {}, "unit"
    )
    model = architecture.build(seed=7)
    for layer in all_layers(model):
        keras_api.confine_training_mode(layer)
    with tf.GradientTape() as tape:
        probabilities = model(tf.cast(images, tf.float32), training=True)
        loss = -tf.reduce_mean(tf.math.log(tf.gather(probabilities, labels, batch_dims=1)))
        loss += sum(model.losses)
    for variable, gradient in zip(
        model.trainable_weights, tape.gradient(loss, model.trainable_weights)
    ):
        variable.assign_sub(0.5 * gradient)
    assert events()[0]["loss"] == pytest.approx(float(loss), 1e-5)
    expected, found = read(named_variables(flattened(model))), weights_of(final_state())
    # Stock Keras moves a shared layer's statistics twice, and Keras 2.6 stores another variance.
    pooled = [key for key in expected if "norm_2/moving" in key or key.endswith("variance")]
    for key in pooled:
        assert (found.pop(key) != 1).all() == (expected.pop(key) != 1).all()
    assert_all_close(found, expected, 2e-5)


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize("function", ["excited", slow("subclassed")])
def test_it_resumes_bit_for_bit_in_any_layout(cli, function):
    cli.cores = 2
    options = {**named(function), "lr_schedule": "const"}
    cli.train(**options, run_dir="unbroken")
    cli.train(**options, num_epochs=1)
    cli.train(**options)
    assert_all_close(final_state(), final_state("unbroken"), 0)
    cli.devices, stages = 2, {"pipeline_stages": 3, "pipeline_schedule": "Sequential"}
    pipeline = {**stages, "recomputation": True} if function == "excited" else {}
    cli.train(**options, **pipeline, num_replicas=2, cpu_kernels="tensorflow", run_dir="other")
    assert_all_close(final_state("other"), final_state(), 1e-4)


@pytest.mark.slow_on_keras_3
def test_recomputation_keeps_shared_layers_and_penalties(cli):
    short = {**named("nested"), "num_epochs": 1}
    cli.train(**short, run_dir="whole")
    splits = {"pipeline_splits": ["conv_2", "halve", "pool"], "pipeline_schedule": "Sequential"}
    cli.train(**short, **splits, recomputation=True)
    assert_all_close(final_state(), final_state("whole"), 1e-5)
    assert events()[0]["loss"] == pytest.approx(events("whole")[0]["loss"], 1e-6)
    cli(*short_run(**named("subclassed"), pipeline_stages=2, run_dir="b")).refused("subclassed")


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(0.5),
        lambda: layers.GaussianNoise(1.0),
        lambda: layers.SpatialDropout2D(0.5, seed=1),
        lambda: layers.RandomFlip(),
        lambda: layers.Lambda(lambda x: x + tf.random.uniform(tf.shape(x))),
        lambda: layers.Lambda(
            lambda x: x * tf.cast(tf.random.uniform([64, 1, 1, 1], 0, 9, tf.int32), x.dtype)
        ),
    ],
)
def test_draws_follow_the_seed_and_the_key_alone(make):
    inputs = keras.Input((4, 4, 3))
    model = keras.Model(inputs, [make()(inputs), make()(inputs)])
    images = tf.reshape(tf.range(64 * 48, dtype=tf.float32), (64, 4, 4, 3))

    @tf.function(autograph=False)
    def draw(seed, key):
        with KeyedDraws(seed, key).in_force(model):
            return model(images, training=True)

    first, again, later, other = (
        draw(seed, tf.constant(key, tf.int64)) for seed, key in ((1, 5), (1, 5), (1, 6), (2, 5))
    )
    assert_all_close(first, again, 0)
    for different in (first[1], later[0], other[0]):
        assert not np.array_equal(first[0], different)


@pytest.mark.slow_on_keras_3
@pytest.mark.parametrize("function", [slow("excited"), "subclassed"])
def test_fine_tuning_the_head_in_float16_and_using_the_run(cli, function):
    options = {**named(function), "num_epochs": 1, "validation": True}
    cli.train(**options, run_dir="first", recalibrate_batches=2)
    tuned = {"init_from": "first", "freeze_backbone": True, "precision": "16.32"}
    assert "its own last layer" in cli.train(**options, **tuned, loss_scaling=8).err
    before, after = weights_of(final_state("first")), weights_of(final_state())
    changed = [key for key in after if not np.array_equal(after[key], before[key])]
    assert [after[key].shape[-1] for key in changed] == [10, 10]
    assert len(after[changed[0]]) > 1  # Not the first layer, whose input has one channel.
    assert "Worst mistakes" in Path("run/report.html").read_text()

    code = ["--model-name", options["model_name"]] * (function == "subclassed")
    # Where the SDK is present, `auto` would score in an IPU's float16.
    scores = json.loads(cli.ok("evaluate", "run", "--device", "cpu", *code).out)
    assert scores["validation_accuracy"] == summary()["validation_accuracy"]
    cli.ok("export", "run", "--output", "served", *code)
    images, served = (
        np.random.default_rng(0).integers(0, 256, (3, 20, 20, 1)),
        tf.saved_model.load("served"),
    )
    probabilities = served.signatures["serving_default"](images=tf.constant(images, tf.float32))
    run = ipu_train.load_run("run", *code[1:])
    assert_all_close([probabilities["probabilities"]], [run.predict(images)])


@needs_keras_2
@pytest.mark.parametrize(
    ("function", "changes"),
    [("quiet_subclassed", {}), ("nested", {"num_replicas": 2}), ("small", {"pipeline_stages": 2})],
)
def test_on_ipus(cli, device, function, changes):
    options = {**named(function), "num_epochs": 1, "validation": True, **changes}
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device)
    assert_all_close(final_state(), final_state("emulated"), 1e-4)
    assert events()[0]["loss"] == pytest.approx(events("emulated")[0]["loss"], 1e-4)


@needs_keras_2
def test_on_ipus_in_float16_and_what_their_pipelines_refuse(cli, machine):
    on_ipu = {"device": "ipu", "num_epochs": 1, "pipeline_schedule": "Sequential"}
    half = {"precision": "16.16", "loss_scaling": 8, "validation": True}
    cli(*short_run(**named("excited"), **on_ipu, pipeline_stages=2)).refused("weight regularizer")
    cli.train(**named("excited"), **on_ipu, **half)
    assert final_state()["weights/conv2d/kernel"].dtype == np.float16
    cli.ok("export", "run", "--output", "served", "--device", "ipu")
    on_ipu.update(named("nested"), run_dir="other")
    cli(*short_run(**on_ipu, pipeline_splits=["pool"])).refused("activity regularizer")


def test_opening_a_run_runs_no_code_unless_it_is_named_again(cli):
    options = write_model(
        """
        open("ran", "a").close()
        def build(shape, classes):
            doubled = layers.Lambda(lambda x: open("ran", "a").close() or 2 * x)
            return keras.Sequential([doubled, layers.Flatten(), layers.Dense(classes)])
        """
    )
    cli.train(**options, num_epochs=1, validation=True, clean_dir=True)
    os.remove("ran")
    for command in (["evaluate"], ["export", "--output", "out"], ["predict", ROOT / "tests"]):
        cli(command[0], "run", *command[1:]).refused("--model-name mine.py:build")
    assert ipu_train.load_run("run").summary == summary()
    assert not Path("ran").exists()
    shutil.move("mine.py", "moved.py")
    scores = json.loads(cli.ok("evaluate", "run", "--model-name", "moved.py:build").out)
    assert scores["validation_accuracy"] == summary()["validation_accuracy"]
    Path("moved.py").write_text(Path("moved.py").read_text().replace("2 * x", "3 * x"))
    cli("evaluate", "run", "--model-name", "moved.py:build").refused("does not build the model")


@needs_keras_3
def test_a_run_that_needs_its_code_names_the_layer(cli):
    options = write_model(
        """
        class Doubled(layers.Layer):
            def call(self, x): return 2 * x
        def build(shape, classes):
            return keras.Sequential([Doubled(), layers.Flatten(), layers.Dense(classes)])
        """
    )
    cli.train(**options, num_epochs=1)
    cli("evaluate", "run").refused("Could not locate class 'Doubled'")


@pytest.mark.slow_on_keras_3
@needs_keras_3
def test_plain_keras_loads_the_saved_model(cli):
    cli.train(**named("nested"), num_epochs=1)
    images = np.random.default_rng(0).integers(0, 256, (2, 12, 12, 1))
    code = "import keras, numpy; model = keras.models.load_model('run/model.keras'); "
    code += f"print(model(numpy.array({images.tolist()})).numpy().tolist())"
    logits = json.loads(run_fork(code).splitlines()[-1])
    assert_all_close([tf.nn.softmax(logits)], [ipu_train.load_run("run").predict(images)])


def test_an_edited_model_is_another_run(cli):
    text = """
        def build(shape, classes):
            return keras.Sequential([layers.Flatten(), layers.Dropout(0.1), layers.Dense(classes)])
    """
    options = {**write_model(text), "num_epochs": 1}
    cli.train(**options)
    write_model(f"\n        # A comment changes nothing.{text}")
    assert "finished already" in cli.train(**options).err
    for before, after in (("0.1", "0.2"), ("(classes)", "(classes, kernel_initializer='ones')")):
        write_model(text.replace(before, after))
        cli(*short_run(**options)).refused("another model")


HEAD = "layers.Flatten(), layers.Dense(classes)"
MISTAKES = {
    "def built(shape, classes): pass": ["no function build", "Did you mean built?"],
    "def build(shape classes): pass": ["SyntaxError", "mine.py, line 4"],
    "import absent_module": ["ModuleNotFoundError", "line 4: import absent_module"],
    "def build(shape): pass": ["(input_shape, num_classes)", "line 4: def build(shape)"],
    "def build(shape, classes):\n  return 1 / 0": ["ZeroDivisionError", "line 5: return 1 / 0"],
    "def build(shape, classes):\n  layers.Conv2D(4, 99)(keras.Input(shape))": ["line 5: layers"],
    "def build(shape, classes): pass": ["returned None", "line 4"],
    "def build(shape, classes):\n  return keras.Sequential([layers.Flatten(), layers.Dense(7)])": [
        "(None, 7)",
        "10 classes",
        "line 4: def build",
    ],
    f"def build(shape, classes):\n  return keras.Sequential([keras.Input((5, 5, 3)), {HEAD}])": [
        "(12, 12, 1)",
        "line 4",
    ],
    f"classes = 10\nmodel = keras.Sequential([{HEAD}])\nbuild = lambda *_: model": [
        "returned before"
    ],
    "class Own(keras.Model):\n  def call(self, x):\n    return x.missing\n"
    "build = lambda *_: Own()": ["line 6: return x.missing"],
    "class Counting(layers.Layer):\n"
    "  def build(self, _): self.calls = self.add_weight(name='n', shape=(), trainable=False)\n"
    "  def call(self, x, training=None):\n"
    "    if training: self.calls.assign_add(1.0)\n"
    "    return x\n"
    f"build = lambda _, classes: keras.Sequential([Counting(), {HEAD}])": [
        "writes a variable",
        "counting",
    ],
    "class Own(layers.BatchNormalization): pass\n"
    f"build = lambda _, classes: keras.Sequential([Own(), {HEAD}])": ["cannot be deferred"],
}


@pytest.mark.parametrize("code", MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_in_the_model_shows_the_users_line(cli, code):
    cli(*short_run(**write_model(code))).refused(*MISTAKES[code])
    assert not Path("run").exists()


@needs_keras_3
def test_a_variable_that_keras_does_not_track_is_refused(cli):
    code = f"""
        class Gain(layers.Layer):
            def build(self, _): self.gain = tf.Variable(1.5)
            def call(self, x): return x * self.gain
        build = lambda _, classes: keras.Sequential([Gain(), {HEAD}])
    """
    cli(*short_run(**write_model(code))).refused("add_weight")


@pytest.mark.parametrize(
    "values",
    [
        "np.random.rand(12, 12, 1).astype('f')",
        "tf.random.normal((12, 12, 1))",
        "tf.random.normal(())",
        pytest.param("tf.Variable(tf.random.normal(()), trainable=False)", marks=needs_keras_3),
    ],
)
def test_random_values_that_would_not_be_saved_are_refused(cli, values):
    code = f"""
        import numpy as np
        class Gain(layers.Layer):
            def __init__(self):
                super().__init__()
                self.gain = {values}
            def call(self, x): return x * self.gain
        build = lambda _, classes: keras.Sequential([Gain(), {HEAD}])
    """
    cli(*short_run(**write_model(code), image_size=12)).refused("random values")


def test_other_ways_to_name_the_code(cli):
    cli(*short_run(model_name="absent.py:build")).refused("cannot read absent.py")
    cli(*short_run(model_name="mine.py")).refused("mine.py:build")
    Path("unrun.py").write_text("1 / 0")
    assert cli.options("--model-name", "unrun.py:build")["model-name"] == "unrun.py:build"
    cli.train(model_name="tests.own_models:small", num_epochs=1, noise_injector={"scale": 0.1})
    assert Checkpoint.read(Path("run/final-weights.npz")).update == 3
    assert Path("run", keras_api.MODEL_FILE).is_file()
