"""`hf:` names, and the families that they are built with."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ipu_train
from ipu_train.compat import keras, keras_api
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import resnet, siglip, spec_of, vit
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.model.weights import load, named_variables
from tests.commands import final_state, flags, short_run, summary, write_pictures
from tests.hub_models import (
    CONFIGS,
    HEADS,
    PATCH,
    SIDE,
    WIDTH,
    Network,
    timm_config,
    timm_vit_config,
)
from tests.support import assert_all_close, needs_keras_2, needs_keras_3

PIXELS = np.random.default_rng(1).integers(0, 256, (3, SIDE, SIDE, 3)).astype(np.float32)
RESNET_SIZES = {"layers": [1, 1], "channels": [WIDTH, 2 * WIDTH]}


def architecture_of(name, shape=(SIDE, SIDE, 3), classes=("a", "b")):
    parameters = spec_of(name).implied_options()["hf-params"]
    return Architecture(name, shape, classes, {"name": "batch_norm"}, "none", parameters=parameters)


def loaded(architecture):
    model = architecture.build()
    load(
        model,
        read_starting_weights("pretrained", architecture).fitted_to(model, architecture, True),
    )
    return model


def features(model, pixels):
    return keras.Model(model.input, model.get_layer("predictions").input)(pixels)


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_computes_what_its_maker_defines_in_stock_layers(tmp_path, kind):
    network = Network(kind)
    model = loaded(architecture_of(network.save(tmp_path / "model")))
    assert_all_close([features(model, PIXELS)], [network.features(PIXELS)], 1e-4)
    own = {type(x) for x in model.layers if not type(x).__module__.startswith("keras.")}
    assert own <= {ipu_train.BatchNormIPU}  # A run saves a stock layer in its place.
    assert not [name for name in named_variables(model) if "depthwise" in name]
    keras_api.save_model(model, tmp_path / keras_api.MODEL_FILE)
    again = keras.models.load_model(str(tmp_path / keras_api.MODEL_FILE), compile=False)
    assert_all_close([again(PIXELS)], [model(PIXELS)], 0)


def test_grey_images_are_repeated_into_colour(tmp_path):
    network, grey = Network("vit"), PIXELS[..., :1]
    model = loaded(architecture_of(network.save(tmp_path / "model"), (SIDE, SIDE, 1)))
    assert_all_close([features(model, grey)], [network.features(grey.repeat(3, -1))], 1e-4)


def test_a_grey_model_of_timm_gives_what_its_colour_twin_gives_for_one_channel(tmp_path):
    twin, grey = Network("timm_resnet"), Network("timm_resnet")
    twin.features(PIXELS)
    twin.tensors["conv1.weight"][:, 1:] = 0
    name = grey.save(tmp_path / "model", **timm_config("resnet18", in_chans=1, **RESNET_SIZES))
    weights = {**twin.tensors, "conv1.weight": twin.tensors["conv1.weight"][:, :1].copy()}
    save_file(weights, tmp_path / "model" / "model.safetensors")
    model = loaded(architecture_of(name, (SIDE, SIDE, 1)))
    assert_all_close([features(model, PIXELS[..., :1])], [twin.features(PIXELS)], 1e-4)


@pytest.mark.parametrize(
    ("kind", "side", "expected"),
    [
        ("vit", 3, [0.1481, 4.0, 14.0741]),
        ("vit", 7, [-0.0787, 0.2653, 1.6822, 4.0, 7.0466, 12.4636, 16.551]),
        ("timm_vit", 3, [0.1692, 4.1953, 13.3385]),
        ("timm_vit", 7, [-0.0583, 0.3601, 1.6531, 4.0, 7.3673, 12.4155, 16.4078]),
        *((kind, 5, [0, 1, 4, 9, 16]) for kind in ("vit", "timm_vit")),
    ],
)
def test_positions_are_resized_as_their_library_does(kind, side, expected):
    # From PyTorch 2.13's interpolate(mode="bicubic"), which timm calls with antialias=True.
    network = Network(kind)
    network.features(PIXELS)
    name = "pos_embed" if kind == "timm_vit" else "embeddings.position_embeddings"
    table = np.r_[0, np.tile([0.0, 1.0, 4.0, 9.0, 16.0], 5)][None, :, None].repeat(WIDTH, 2)
    weights = vit.from_pytorch({**network.tensors, name: table}, (2 * PATCH, side * PATCH))
    assert weights["positions/bias"][1:, 0] == pytest.approx(expected * 2, abs=1e-4)


def test_the_positions_of_a_vit_that_timm_saved_for_oblong_images_keep_their_places(tmp_path):
    network, shape = Network("timm_vit"), (SIDE // 2, SIDE * 2)
    name = network.save(tmp_path / "model", **timm_vit_config(size=shape))
    start = read_starting_weights("pretrained", architecture_of(name, (*shape, 3)))
    assert_all_close(
        [start.weights["positions/bias"][1:]], [network.tensors["pos_embed"][0, 1:]], 0
    )


@pytest.mark.slow
def test_mobilenetv3_large_has_as_many_parameters_as_timms():
    model = ipu_train.build_model("mobilenetv3_large", (32, 32, 3), 1000)
    shapes = [x.shape for name, x in named_variables(model).items() if "moving_" not in name]
    assert sum(int(np.prod(x)) for x in shapes) == 5_483_032


def test_the_names_of_a_transformers_resnet():
    stage = "resnet.encoder.stages.1.layers"
    tensors = {
        "resnet.embedder.embedder.convolution.weight": np.ones((4, 3, 7, 7)),
        f"{stage}.0.shortcut.normalization.running_mean": np.ones(4),
        f"{stage}.2.layer.1.convolution.weight": np.ones((4, 2, 3, 3)),
        f"{stage}.2.layer.1.normalization.num_batches_tracked": np.ones(()),
        "classifier.1.bias": np.ones(5),
    }
    assert {name: x.shape for name, x in resnet.from_pytorch(tensors, ()).items()} == {
        "conv1_conv/kernel": (7, 7, 3, 4),
        "conv3_block1_0_bn/moving_mean": (4,),
        "conv3_block3_2_conv/kernel": (3, 3, 2, 4),
        "predictions/bias": (5,),
    }


def head_of(tmp_path, kind, module, **labels):
    """Gives a saved model's head, and the one that a run with the classes a and b starts with."""
    network = Network(kind)
    kernel = np.arange(2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)
    network.tensors.update({f"{module}.weight": kernel, f"{module}.bias": np.float32([3, 4])})
    model = loaded(architecture_of(network.save(tmp_path / "model", **labels)))
    return np.r_[kernel.T, [[3, 4]]], np.vstack(model.get_layer("predictions").get_weights())


@pytest.mark.parametrize(
    ("labels", "order"),
    [
        ({"label_names": ["a", "b"]}, [0, 1]),
        ({"label_names": ["b", "a"]}, [1, 0]),
        ({"label_names": {"1": "a", "0": "b"}}, [1, 0]),
        ({"id2label": {"0": "a", "1": "b"}}, [0, 1]),
    ],
)
def test_a_head_is_kept_for_its_own_classes_in_any_order(tmp_path, labels, order):
    saved, started = head_of(tmp_path, "timm_vit", "head", **labels)
    assert np.array_equal(started, saved[:, order])


@pytest.mark.parametrize("labels", [{"label_names": ["a", "x"]}, {}])
def test_a_head_is_replaced_for_other_or_unnamed_classes(tmp_path, labels):
    _, started = head_of(tmp_path, "timm_vit", "head", **labels)
    assert not started[-1].any()


@pytest.mark.parametrize(("kind", "seen"), [("dinov2", slice(WIDTH)), ("siglip", slice(WIDTH, -1))])
def test_a_head_that_saw_half_of_our_features_ignores_the_rest(tmp_path, kind, seen):
    saved, started = head_of(tmp_path, kind, "classifier", id2label={"0": "a", "1": "b"})
    assert np.array_equal(started[seen], saved[:-1])
    assert started.sum() == saved.sum()


@pytest.mark.slow
def test_a_run_takes_its_options_from_the_config_and_then_needs_the_model_no_more(cli):
    name = Network("dinov2").save("tiny")
    options = cli.options("--model-name", name, "--dataset=folder")
    assert (options["image-size"], options["init-from"]) == (SIDE, "pretrained")
    assert cli.options("--model-name", name, "--init-from=null")["init-from"] is None
    write_pictures(Path("data"))
    own = {"dataset": "folder", "dataset_path": "data", "validation": True, "num_epochs": 1}
    assert "weights of tiny, with a new last layer" in cli.train(model_name=name, **own).err
    shutil.rmtree("tiny")
    resumed = cli.ok("--config=run/config.yml", "--run-dir=run", "--num-epochs=2")
    assert "Resuming from update 3" in resumed.err
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_loss"] == pytest.approx(summary()["validation_loss"])


@pytest.mark.slow
@needs_keras_3
def test_a_siglip_is_fine_tuned_in_all_its_layers_and_exported_to_onnx(cli):
    network = Network("siglip")
    write_pictures(Path("data"))
    options = flags(model_name=network.save("tiny"), dataset_path="data", num_epochs=1)
    cli.ok("--config=finetune", *options, "--tune-below=null", "--device=cpu", "--run-dir=run")
    start = siglip.from_pytorch(network.tensors, (SIDE, SIDE), HEADS)
    trained = final_state()
    assert all((trained[f"weights/{x}"] != y).any() for x, y in start.items() if "kernel" in x)
    cli.ok("export", "run", "--output=model.onnx")  # It checks the file's answers.


@pytest.mark.slow_on_keras_3
def test_other_weights_in_the_folder_make_a_new_run(cli):
    network = Network("timm_resnet")
    command = short_run(model_name=network.save("tiny"), num_epochs=1, run_dir=None)
    cli.ok(*command)
    (first,) = Path("runs").iterdir()
    assert "already" in cli.ok(*command).err
    network.tensors["bn1.bias"][0] += 1
    save_file(network.tensors, "tiny/model.safetensors")
    cli(*command, f"--run-dir={first}").refused("tiny holds other weights")
    assert "began with other weights, so this is a new run" in cli.ok(*command).err
    stored = [
        json.loads(x.read_text())["published_weights"] for x in Path().glob("runs/*/run.json")
    ]
    assert len({x["digest"] for x in stored}) == 2
    shutil.rmtree("tiny")
    assert "already" in cli.ok(f"--config={first}/config.yml", f"--run-dir={first}").err


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("vit", {"model_type": "swin"}, "its model type is swin"),
        ("vit", {"hidden_act": "relu"}, "hidden_act"),
        ("vit", {"hidden_size": 10**9}, "invalid"),
        ("vit", {"patch_size": None}, "invalid"),
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("timm_vit", {"architecture": "vit_base_patch16_clip_224"}, "vit_base_patch16_clip_224"),
        ("timm_vit", timm_vit_config("max"), "global_pool"),
        ("timm_vit", timm_vit_config(in_chans=4), "4 channels"),
        ("siglip", {"vision_config": {"vision_use_head": False}}, "vision_use_head"),
        ("timm_convnext", {"model_args": {"use_grn": True}}, "use_grn"),
    ],
)
def test_another_architecture_is_refused_by_a_dry_run(cli, kind, changes, reason):
    cli("--dry-run", "--model-name", Network(kind).save("tiny", **changes)).refused(reason)


def test_files_that_are_missing_cut_off_or_of_another_model(cli):
    cli("--dry-run", "--model-name=hf:x").refused("hf:OWNER/NAME")
    command = short_run(model_name=Network("vit").save("tiny", num_hidden_layers=1))
    cli(*command).refused("does not fit", "block1")
    weights = Path("tiny/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    cli(*command).refused("model.safetensors is cut off")
    weights.rename("tiny/pytorch_model.bin")
    cli(*command).refused("has no model.safetensors")
    Path("tiny/config.json").write_text('{"model_type": "vi')
    cli(*command).refused("config.json is cut off")
    Path("tiny/config.json").unlink()
    cli(*command).refused("has no config.json")


@needs_keras_2
@pytest.mark.parametrize("kind", ["dinov2", pytest.param("siglip", marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", ["32.32", pytest.param("16.32", marks=pytest.mark.slow)])
def test_a_transformer_trains_on_ipus_with_accumulation_in_a_pipeline(cli, device, kind, precision):
    options = {"model_name": Network(kind).save("tiny"), "num_epochs": 1, "layer_decay": 0.5}
    options.update(pipeline_splits=["block1_attention_norm"], global_batch_size=32, loss_scaling=8)
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device, precision=precision)
    assert summary()["weight_updates"] == 3
    assert_all_close(final_state(), final_state("emulated"), 1e-4 if precision == "32.32" else 1e-2)
