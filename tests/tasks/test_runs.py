"""Tags and numbers through whole runs: training, finetune, predict, evaluate and the exports."""

import csv
import io
import json
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import ipu_train
from ipu_train.compat import keras
from ipu_train.runtime.portable.runtime import PortableRuntime
from ipu_train.training.build import Job
from tests.commands import flags, summary
from tests.support import assert_all_close, needs_keras_2, needs_keras_3

SIZE = "8x24"
OPTIONS = {
    "dataset": "folder",
    "device": "cpu",
    "precision": "32.32",
    "cpu_kernels": "tensorflow",
    "seed": 1,
    "image_size": SIZE,
    "micro_batch_size": 8,
    "global_batch_size": 16,
    "validation_micro_batch_size": 20,
    "optimizer": "adamw",
    "learning_rate": 0.1,
    "num_epochs": 3,
}


class Data(NamedTuple):
    task: str
    folder: Path
    columns: list
    targets: np.ndarray

    @property
    def options(self):
        table = {"labels": str(self.folder / "labels.csv"), "label_column": ",".join(self.columns)}
        return {"dataset_path": str(self.folder), "task": self.task, **table}

    @property
    def paths(self):
        return [str(self.folder / f"{x:03}.png") for x in range(len(self.targets))]


def build(input_shape, num_classes):
    images = keras.Input(input_shape)
    mixed = keras.layers.Conv2D(4, 1, name="mix")(keras.layers.Rescaling(1 / 64, -2)(images))
    features = keras.layers.GlobalAveragePooling2D(name="pool")(mixed)
    return keras.Model(images, keras.layers.Dense(num_classes, name="head")(features))


def pretrained(input_shape, num_classes):
    model = build(input_shape, num_classes)
    model.get_layer("mix").set_weights([np.eye(3, 4)[None, None], np.ones(4)])
    return model


@pytest.fixture(scope="module", params=["multi-label", "regression"])
def data(request, tmp_path_factory):
    """160 images to train on and 60 to score, whose red and green tell the targets."""
    folder = tmp_path_factory.mktemp("data")
    generator = np.random.default_rng(0)
    hidden = generator.normal(size=(220, 2))
    if request.param == "regression":
        columns = ["price"]
        targets = np.round(np.exp(13 + hidden[:, :1] + generator.normal(0, 0.1, (220, 1))))
        targets[3] *= 30
    else:
        columns = ["common", "rare"]
        targets = 1 * (hidden > [0, 0.7])
        hidden = 3 * targets - 1.5 + hidden / 8
        targets[3, 0] = 1 - targets[3, 0]
    rows = [["path", "split", *columns]]
    for number, (colour, own) in enumerate(zip(hidden, targets)):
        pixels = 128 + 25 * np.r_[colour, 0] + generator.uniform(-30, 30, (8, 24, 3))
        Image.fromarray(np.uint8(pixels.clip(0, 255))).save(folder / f"{number:03}.png")
        rows.append([f"{number:03}.png", "train" if number < 160 else "validation", *own])
    (folder / "labels.csv").write_text("".join(",".join(map(str, x)) + "\n" for x in rows))
    return Data(request.param, folder, columns, targets)


def train(data, run_dir, **changes):
    options = {**OPTIONS, "model_name": build, **data.options, **changes}
    return ipu_train.train(**options, run_dir=str(run_dir))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("run"), tta=True)


def test_a_run_learns_and_evaluate_repeats_its_scores(data, run):
    result = run.summary
    assert (result["task"], run.task, run.classes) == (data.task, data.task, data.columns)
    assert result["validation_beats_baseline"]
    assert not any("accuracy" in key for key in result)
    scores = ipu_train.load_run(run.path).evaluate(device="cpu")
    numbers = {key: x for key, x in scores.items() if isinstance(x, float)}
    assert numbers == pytest.approx({key: result[key] for key in numbers}, 1e-4)
    answers, targets = run.predict(data.paths[160:]), data.targets[160:]
    if data.task == "regression":
        assert result["validation_mae"] == pytest.approx(np.abs(answers - targets).mean(), 1e-4)
        assert result["validation_mae"] < 0.4 * result["validation_baseline"]
        assert "price: predicted against true" in (run.path / "report.html").read_text("utf-8")
    else:
        assert result["validation_mean_average_precision"] > 0.99


def test_predict_prints_each_tasks_rows(cli, data, run):
    header, *rows = csv.reader(io.StringIO(cli.ok("predict", run.path, *data.paths[160:]).out))
    targets = data.targets[160:]
    if data.task == "regression":
        assert header == ["path", "value", "low", "high", "unfamiliar"]
        value, low, high = np.float64([row[1:4] for row in rows]).T
        assert value == pytest.approx(run.predict(data.paths[160:])[:, 0], 1e-5)
        is_covered = (low <= targets[:, 0]) & (targets[:, 0] <= high)
        assert is_covered.mean() == pytest.approx(run.summary["validation_coverage"])
    else:
        assert header == ["path", "label", "probability", "unfamiliar"]
        tags = [[x for x, has in zip(data.columns, own) if has] or [""] for own in targets]
        expected = {(path, tag) for path, own in zip(data.paths[160:], tags) for tag in own}
        assert {(path, tag) for path, tag, *_ in rows} == expected
    assert [list(row) for row in run.predict_rows(data.paths[160:])] == [header] * len(rows)
    cli("predict", run.path, data.paths[0], "--top-k=2").refused("--top-k", data.task)


def test_a_checkpoint_has_its_own_calibration(data, run):
    first = min((run.path / "checkpoints").iterdir())
    logged = next(x for x in run.metrics if x["update"] == int(re.sub(r"\D", "", first.name)))
    scores = run.evaluate(checkpoint=first, device="cpu")
    assert scores["validation_loss"] == pytest.approx(logged["validation_loss"], 1e-4)
    assert scores["per_class"] != run.summary["per_class"]
    assert None not in scores.values()


def served(path):
    """A function from images to the export's outputs by name, and its metadata."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [x.name for x in session.get_outputs()]
        metadata = session.get_modelmeta().custom_metadata_map
        return lambda x: dict(zip(names, session.run(None, {"images": x}))), metadata
    if path.suffix == ".tflite":
        import zipfile

        runner = tf.lite.Interpreter(str(path)).get_signature_runner()
        with zipfile.ZipFile(path) as archive:
            metadata = {Path(x).stem: archive.read(x) for x in archive.namelist()}
        return lambda x: runner(images=x), metadata
    module = tf.saved_model.load(str(path))
    metadata = {x.stem: x.read_text() for x in (path / "assets.extra").iterdir()}
    return lambda x: module.signatures["serving_default"](images=tf.constant(x)), metadata


@pytest.mark.parametrize(
    "name",
    [
        "served",
        pytest.param("model.onnx", marks=[needs_keras_3, pytest.mark.slow]),
        pytest.param("model.tflite", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_on_keras_3
def test_an_export_agrees_with_predict(data, run, tmp_path, name):
    images = np.float32([np.asarray(Image.open(x)) for x in data.paths[160:]])
    serve, metadata = served(run.export(tmp_path / name))
    output, added = (
        ("values", "interval") if data.task == "regression" else ("probabilities", "thresholds")
    )
    found = serve(images)
    assert set(found) == {output, "unfamiliar"}
    assert_all_close([found[output]], [run.predict(images)], 1e-4)
    assert json.loads(metadata[added])


def test_an_export_for_ipus_agrees_with_predict(data, run, tmp_path, machine):
    images = np.float32([np.asarray(Image.open(x)) for x in data.paths[:3]])
    serve, _ = served(run.export(tmp_path / "ipu", device="ipu", micro_batch_size=3))
    found = dict(serve(images))
    assert list(found.pop("unfamiliar")) == [run.predict_rows(x)[0]["unfamiliar"] for x in images]
    assert_all_close(list(found.values()), [run.predict(images)], 1e-4)


def test_the_saved_keras_model_has_the_fitted_numbers(data, run):
    images = np.float32([np.asarray(Image.open(x)) for x in data.paths[160:]])
    (file,) = run.path.glob("model.*")
    for model in (keras.models.load_model(str(file), compile=False), run.keras_model()):
        outputs = model(images)
        answers = outputs if data.task == "regression" else tf.sigmoid(outputs)
        assert_all_close([answers], [run.predict(images)], 1e-4)
    assert_all_close([ipu_train.load_run(run.path).predict(images)], [run.predict(images)])


def test_an_accumulated_update_is_stock_keras_s_on_all_but_the_calibration_images(
    data, tmp_path, monkeypatch
):
    seen = {}
    take_updates, calibrate = PortableRuntime.train, Job.calibrate

    def noting_batch(self, stream, *arguments):
        seen["trained"] = set(map(stream.examples.name, range(len(stream.examples))))
        seen["batch"] = next(iter(stream.micro_batches(32, [0])))
        seen["weights"] = self.model.get_weights()
        take_updates(self, stream, *arguments)
        seen["updated"] = self.model.get_weights()

    def noting_images(job, weights):
        seen["calibrated"] = set(map(job.plan.stream.examples.name, job.plan.spared))
        seen["task"] = job.plan.architecture.task
        return calibrate(job, weights)

    monkeypatch.setattr(PortableRuntime, "train", noting_batch)
    monkeypatch.setattr(Job, "calibrate", noting_images)
    one_update = {"num_epochs": 1, "weight_updates_per_epoch": 1, "lr_schedule": "const"}
    batch = {"micro_batch_size": 4, "global_batch_size": 32, "num_replicas": 2, "mixup": 1}
    train(data, tmp_path, **one_update, **batch, optimizer="sgd", validation=False)
    assert seen["trained"] ^ seen["calibrated"] == set(data.paths[:160])
    assert len(seen["calibrated"]) == 32

    images, targets = (x.numpy() for x in seen["batch"])
    assert not np.isin(targets, data.targets).all()  # They are mixed.
    model = build((8, 24, 3), len(data.columns))
    model.set_weights(seen["weights"])
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    if data.task == "regression":
        loss = keras.losses.Huber()
        logarithms = np.log(data.targets[:160])
        targets = (np.log(targets) - logarithms.mean()) / logarithms.std()
    model.compile(keras.optimizers.SGD(0.1), loss)
    model.train_on_batch(np.float32(images), targets)
    assert_all_close(seen["updated"], model.get_weights())


@needs_keras_2
@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"num_replicas": 2, "pipeline_splits": ["pool"], "global_batch_size": 64}, 1e-3),
        ({"precision": "16.32"}, 0.05),
    ],
    ids=["replicated and pipelined", "float16"],
)
def test_ipus_end_where_a_cpu_does(data, tmp_path, device, changes, tolerance):
    changes = {**changes, "num_epochs": 1, "optimizer": "sgd"}
    on_cpu = train(data, tmp_path / "cpu", **changes)
    on_ipu = train(data, tmp_path / "ipu", **changes, device=device)
    event = {key: x for key, x in on_cpu.metrics[0].items() if key != "images_per_second"}
    assert {key: on_ipu.metrics[0][key] for key in event} == pytest.approx(event, tolerance)
    assert_all_close([on_ipu.predict(data.paths)], [on_cpu.predict(data.paths)], tolerance)


@pytest.mark.slow_on_keras_3
def test_finetune_fits_a_head_and_finds_the_wrong_label(cli, data):
    options = {"model_name": f"{__name__}:pretrained", "init_from": "null", "image_size": SIZE}
    command = flags(config="finetune", **options, **data.options, device="cpu", tune_below=0)
    outcome = cli.ok(*command, "--run-dir=run")
    assert re.search(f"not applied to {data.task}: .*class-balance", outcome.err)
    main = "mean absolute error" if data.task == "regression" else "mean average precision"
    score, baseline = re.findall("^(?:Validation|Baseline).*", outcome.out, re.M)
    assert re.fullmatch(r"Baseline: [\d.,%]+, by [a-z ]+\.", baseline)
    assert re.match(rf"Validation {main} \S+ on 60 images \(95% interval \S+ to \S+\)", score)
    assert outcome.out.endswith("ipu-train predict run IMAGE_OR_FOLDER\n")
    assert summary()["weight_updates"] == 0
    _, first, *_ = csv.reader(Path("run/suspect-labels.csv").read_text().splitlines())
    assert first[0] == data.paths[3]
    assert "003.png" in Path("run/report.html").read_text("utf-8").partition("Suspect labels")[2]
    cli(*command, "--run-dir=other", "--class-balance=weights").refused("class-balance", data.task)


@pytest.mark.slow
def test_a_stopped_trial_resumes_to_the_same_calibrated_model(data, tmp_path):
    def finetune(name, epochs):
        options = {"model_name": pretrained, "init_from": None, "image_size": SIZE, "seed": 1}
        options.update(lr_schedule="const", lr_warmup_params=None, learning_rate=0.01, device="cpu")
        return ipu_train.train(
            "finetune", **options, **data.options, num_epochs=epochs, run_dir=tmp_path / name
        )

    finetune("resumed", 1)
    resumed, unbroken = (finetune(name, 2) for name in ("resumed", "unbroken"))
    assert resumed.summary["weight_updates"] == 20
    assert resumed.summary["per_class"] == unbroken.summary["per_class"]


def test_an_own_model_whose_outputs_are_bounded_is_refused(data, tmp_path):
    def bounded(input_shape, num_classes):
        return keras.Sequential([build(input_shape, num_classes), keras.layers.ReLU()])

    with pytest.raises(ipu_train.UserError, match=f"ends in Relu, but for {data.task}"):
        train(data, tmp_path, model_name=bounded)
