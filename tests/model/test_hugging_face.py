"""`hf:` names, and the families that they are built with."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ipu_train.compat import keras, keras_api
from ipu_train.errors import UserError
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import resnet, spec_of, vit
from ipu_train.model.starting import hub
from ipu_train.model.starting.reading import read_starting_weights
from ipu_train.model.weights import load, named_variables
from tests.commands import final_state, short_run, summary, write_pictures
from tests.hub_models import CONFIGS, SIDE, Network
from tests.support import assert_all_close, needs_keras_2, needs_keras_3

PIXELS = np.random.default_rng(1).integers(0, 256, (3, SIDE, SIDE, 3)).astype(np.float32)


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
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    assert not [name for name in named_variables(model) if "depthwise" in name]
    keras_api.save_model(model, tmp_path / keras_api.MODEL_FILE)
    again = keras.models.load_model(str(tmp_path / keras_api.MODEL_FILE), compile=False)
    assert_all_close([again(PIXELS)], [model(PIXELS)], 0)


def test_grey_images_are_repeated_into_colour(tmp_path):
    network, grey = Network("vit"), PIXELS[..., :1]
    model = loaded(architecture_of(network.save(tmp_path / "model"), (SIDE, SIDE, 1)))
    assert_all_close([features(model, grey)], [network.features(grey.repeat(3, -1))], 1e-4)


def test_positions_are_resized_as_pytorch_does():
    # From torch.nn.functional.interpolate(mode="bicubic") of PyTorch 2.13.
    row = np.array([0.0, 1.0, 4.0, 9.0, 16.0])
    assert vit._bicubic_matrix(5, 3) @ row == pytest.approx([0.1481, 4.0, 14.0741], abs=1e-4)
    assert vit._bicubic_matrix(5, 7) @ row == pytest.approx(
        [-0.0787, 0.2653, 1.6822, 4.0, 7.0466, 12.4636, 16.551], abs=1e-4
    )
    assert np.array_equal(vit._bicubic_matrix(5, 5), np.eye(5))


def test_the_names_of_a_transformers_resnet():
    stage = "resnet.encoder.stages.1.layers"
    tensors = {
        "resnet.embedder.embedder.convolution.weight": np.ones((4, 3, 7, 7)),
        f"{stage}.0.shortcut.normalization.running_mean": np.ones(4),
        f"{stage}.2.layer.1.convolution.weight": np.ones((4, 2, 3, 3)),
        f"{stage}.2.layer.1.normalization.num_batches_tracked": np.ones(()),
        "classifier.1.bias": np.ones(5),
    }
    assert {name: x.shape for name, x in resnet.from_pytorch(tensors).items()} == {
        "conv1_conv/kernel": (7, 7, 3, 4),
        "conv3_block1_0_bn/moving_mean": (4,),
        "conv3_block3_2_conv/kernel": (3, 3, 2, 4),
        "predictions/bias": (5,),
    }


@pytest.mark.parametrize(("labels", "is_kept"), [(("a", "b"), True), (("x", "y"), False)])
def test_a_head_is_kept_only_for_its_own_classes(tmp_path, labels, is_kept):
    network = Network("timm_vit")
    network.tensors["head.weight"] = np.ones((2, 8), np.float32)
    network.tensors["head.bias"] = np.ones(2, np.float32)
    model = loaded(architecture_of(network.save(tmp_path / "m", id2label=dict(enumerate(labels)))))
    assert (model.get_layer("predictions").get_weights()[0] == 1).all() == is_kept


@pytest.mark.slow
def test_a_run_takes_its_options_from_the_config_and_then_needs_the_model_no_more(cli):
    name = Network("dinov2").save("tiny")
    options = cli.options("--model-name", name, "--dataset=folder")
    assert (options["image-size"], options["init-from"]) == (SIDE, "pretrained")
    assert cli.options("--model-name", name, "--init-from=null")["init-from"] is None
    write_pictures(Path("data"))
    own = {"dataset": "folder", "dataset_path": "data", "validation": True, "num_epochs": 1}
    assert "Starting from tiny, with a new head" in cli.train(model_name=name, **own).err
    shutil.rmtree("tiny")
    resumed = cli.ok("--config=run/config.yml", "--run-dir=run", "--num-epochs=2")
    assert "Resuming from update 3" in resumed.err
    scores = json.loads(cli.ok("evaluate", "run", "--device=cpu").out)
    assert scores["validation_loss"] == pytest.approx(summary()["validation_loss"])


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("vit", {"model_type": "swin"}, "ResNet, ConvNeXt, ViT or DINOv2"),
        ("vit", {"hidden_act": "relu"}, "hidden_act"),
        ("vit", {"hidden_size": 10**9}, "invalid"),
        ("vit", {"patch_size": None}, "invalid"),
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("timm_vit", {"architecture": "vit_base_patch16_clip_224"}, "vit_base_patch16_clip_224"),
        ("timm_vit", {"global_pool": "avg"}, "global_pool"),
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


@needs_keras_3
def test_failures_of_the_hub(monkeypatch):
    from huggingface_hub import errors

    def failing_with(kind):
        def download(*_):
            raise kind.__new__(kind)

        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        return hub.read_json("owner/name", "config.json")

    assert failing_with(errors.RemoteEntryNotFoundError) is None
    with pytest.raises(UserError, match="no model of that name"):
        failing_with(errors.RepositoryNotFoundError)
    with pytest.raises(UserError, match="Without a network"):
        failing_with(errors.LocalEntryNotFoundError)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="need an extra"):
        hub.read_json("owner/name", "config.json")


@needs_keras_2
@pytest.mark.parametrize("precision", ["32.32", pytest.param("16.32", marks=pytest.mark.slow)])
def test_a_transformer_trains_on_ipus_with_accumulation_in_a_pipeline(cli, device, precision):
    options = {"model_name": Network("dinov2").save("tiny"), "num_epochs": 1, "layer_decay": 0.5}
    options.update(pipeline_splits=["block1_attention_norm"], global_batch_size=32, loss_scaling=8)
    cli.train(**options, run_dir="emulated")
    cli.train(**options, device=device, precision=precision)
    assert summary()["weight_updates"] == 3
    assert_all_close(final_state(), final_state("emulated"), 1e-4 if precision == "32.32" else 1e-2)
