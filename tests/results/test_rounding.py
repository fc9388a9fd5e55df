"""How the operands of a product are rounded in an int8 ONNX file."""

import numpy as np
import pytest

from tests.support import needs_keras_3

pytestmark = needs_keras_3


@pytest.mark.parametrize(
    ("huge", "divides_freely", "expected"),
    [
        (None, False, (False, False)),
        (None, True, (True, False)),
        ("channel", False, (True, False)),
        ("row", False, (True, True)),
    ],
)
def test_the_quickest_rounding_that_stays_close_is_chosen(huge, divides_freely, expected):
    from ipu_train.results.export.onnx.calibration import Activations
    from ipu_train.results.export.onnx.rounding import choose_rounding

    rng = np.random.default_rng(0)
    sample, matrix = rng.normal(size=(200, 128)), rng.normal(size=(128, 64))
    if huge == "channel":
        sample[:, 3] *= 9
        matrix[3] /= 9
    if huge == "row":
        sample[3] *= 100
    rows = Activations(sample.min(axis=0), sample.max(axis=0), sample)
    rounding = choose_rounding(rows, matrix, divides_freely)
    assert (rounding.divisors is not None, rounding.by_row) == expected


def test_a_product_with_its_bias_and_scale_keeps_small_rows_beside_a_huge_one():
    import onnx
    import onnxruntime

    from ipu_train.results.export.onnx.graph import GraphBuilder
    from ipu_train.results.export.onnx.quantizing import Extent, quantized

    rng = np.random.default_rng(1)
    matrix, bias, scale = (rng.normal(size=x) for x in ((128, 130), 130, 130))
    graph = GraphBuilder()
    tokens = graph.add("Identity", "images")
    product = graph.add("Add", graph.add("MatMul", tokens, matrix), bias)
    graph.name_output(graph.add("Mul", product, scale), "y")
    ends = [
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 80, width])]
        for name, width in (("images", 128), ("y", 130))
    ]
    x = np.float32(rng.normal(size=(4, 80, 128)))
    x[:, 5] *= 100
    content = quantized(graph.model(*ends), Extent.PRODUCTS, [x])
    assert "MatMulInteger" in {node.op_type for node in onnx.load_from_string(content).graph.node}
    (found,) = onnxruntime.InferenceSession(content).run(None, {"images": x})
    expected = (x @ matrix + bias) * scale
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < 0.03


def test_no_pair_of_products_overflows_16_bits_on_a_cpu_without_vnni():
    from ipu_train.results.export.onnx.rounding import weight_levels

    weights = np.random.default_rng(0).normal(size=(385, 500))
    levels, scales = weight_levels(weights, is_multiplied=True)
    pairs = np.int32(levels[:-1]).reshape(-1, 2, 500)
    worst = 255 * np.maximum(np.maximum(pairs, 0).sum(axis=1), np.maximum(-pairs, 0).sum(axis=1))
    assert 32000 < worst.max() <= 32767
    assert (np.abs(levels * scales - weights) <= 0.5001 * scales).all()
