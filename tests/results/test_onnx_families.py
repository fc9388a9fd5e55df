"""Each family's ONNX file, in float32 and int8, in ONNX Runtime and OpenVINO."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ipu_train.compat import keras
from ipu_train.model.architecture import Architecture
from ipu_train.model.families import convnext, siglip, vit
from ipu_train.model.families.dinov2 import dinov2
from ipu_train.results.export import ExportRequest, export
from ipu_train.results.familiarity import Familiarity
from ipu_train.results.heatmaps import Explainer
from ipu_train.results.run_predictor import RunPredictor
from tests.commands import settings_of
from tests.results.test_exports import pictures, untrained
from tests.support import needs_keras_3

pytestmark = needs_keras_3

SMALL = {"depth": 1, "width": 128, "heads": 2, "mlp_width": 256, "patch": 8}
layers = keras.layers


def family(function, **sizes):
    def build(input_shape, num_classes):
        factory = Architecture("toy_model", input_shape, "ab", {}, "unit").factory(seed=0)
        images = keras.Input(input_shape)
        x = layers.Resizing(40, 40)(layers.Rescaling(1 / 64, -2)(images))
        return keras.Model(images, function(factory, x, num_classes, **sizes))

    return build


FAMILIES = [
    pytest.param(family(dinov2, **SMALL), id="dinov2"),
    pytest.param("cifar_resnet8"),
    pytest.param(family(siglip.siglip, **SMALL), id="siglip", marks=pytest.mark.slow),
    pytest.param(family(vit.vit, **SMALL), id="vit", marks=pytest.mark.slow),
    pytest.param(
        family(convnext.convnext, blocks=(1, 1), widths=(32, 128)),
        id="convnext",
        marks=pytest.mark.slow,
    ),
    pytest.param("mobilenetv3_large", marks=pytest.mark.slow),
    pytest.param("resnet18", marks=pytest.mark.slow),
]


def in_both_runtimes(content, images, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    import onnxruntime
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    session = onnxruntime.InferenceSession(content)
    names = ["probabilities", "unfamiliar"]
    return session.run(names, {"images": images}), [compiled(images)[name] for name in names]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_lean_and_agrees_in_both_runtimes(cli, monkeypatch, name):
    import onnx

    from ipu_train.results.export.onnx.quantizing import Extent, quantized

    norm = "none" if callable(name) else "unit"
    # A norm needs more than one place to take steady statistics from.
    side = 96 if name == "mobilenetv3_large" else 32
    model = untrained(name, side, pixel_norm=norm, pixels_of_format=None, centre_share=None)
    images = np.float32(pictures(24, (side, side, 3)))
    features = RunPredictor(model, embeds=True).predict(images).values
    familiarity = Familiarity.fit(features, [features.shape[1]], np.arange(24))
    margins = familiarity.margins(features)
    model = replace(
        model, familiarity=replace(familiarity, limit=familiarity.limit + np.median(margins))
    )
    expected = model.architecture.task.answers(model.keras_model()(images).numpy())
    path = Path("m.onnx")
    export(ExportRequest(model, path, settings_of(device="cpu").runtime))
    written = onnx.load(path)
    onnx.checker.check_model(written)
    assert {x.op_type for x in written.graph.node}.isdisjoint(
        {"Shape", "Gather", "Unsqueeze", "Cast"}
    )
    is_clear = np.abs(margins - np.median(margins)) > 1e-5
    for probabilities, flags in in_both_runtimes(path.read_bytes(), images, monkeypatch):
        np.testing.assert_allclose(probabilities, expected, 0, 1e-4)
        assert (flags == (margins < np.median(margins)))[is_clear].all()

    # An untrained deep network enlarges any rounding, so its convolutions stay in float32 here.
    extent = Extent.CONVOLUTIONS_TOO if name == "cifar_resnet8" else Extent.PRODUCTS
    small = quantized(written, extent, [images[:12], images[12:]])
    assert len(small) < 0.4 * path.stat().st_size
    together, in_openvino = in_both_runtimes(small, images, monkeypatch)
    for probabilities, _ in (together, in_openvino):
        assert np.abs(probabilities - expected).mean() < 0.02
    alone, _ = in_both_runtimes(small, images[:1], monkeypatch)
    np.testing.assert_allclose(alone[0], together[0][:1], 0, 1e-3)


@pytest.mark.parametrize("name", FAMILIES[:5])
def test_it_has_a_heat_map_that_follows_the_image(cli, name):
    norm = "none" if callable(name) else "unit"
    model = untrained(name, 32, pixel_norm=norm, pixels_of_format=None, centre_share=None)
    images = np.full((2, 32, 32, 3), 128, np.float32)
    images[0, 2:10, 22:30] = images[1, 22:30, 2:10] = (255, 0, 0)
    maps = Explainer(model.keras_model(), model.architecture.task)(images)
    assert (maps.shape, maps.min(), maps.max()) == ((2, 32, 32), 0, 1)
    assert np.abs(maps[0] - maps[1]).max() > 0.5
