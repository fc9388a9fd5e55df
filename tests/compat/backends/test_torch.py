"""What is particular to PyTorch."""

import numpy as np
import pytest

from ipu_train import BatchConfig, prepare, recalibrate
from ipu_train.compat import keras
from tests.compat.backends.oracle import Case
from tests.compat.backends.programs import BACKEND, Norm, fit, network, prepared

if BACKEND != "torch":
    pytest.skip("PyTorch only", allow_module_level=True)

import torch


@pytest.mark.parametrize("count", [1, 2])
def test_a_recomputed_call_counts_once(count):
    layer, inputs = Norm(momentum=0.5), Case().data()[0]
    layer.build((None, 3))
    optimizer = prepare(layer, keras.optimizers.SGD(0.0), BatchConfig(4, 1, count))
    for part in np.split(inputs[: 4 * count], count):
        keras.remat(lambda x: layer(x, training=True))(
            keras.ops.array(part)
        ).square().sum().backward()
        optimizer.apply([x.value.grad for x in layer.trainable_weights], layer.trainable_weights)
    seen = inputs[: 4 * count]
    np.testing.assert_allclose(
        layer.get_weights()[2:], [seen.mean(0) / 2, (seen.var(0) + 1) / 2], 1e-5
    )


def test_the_state_dict_stays_as_it_is():
    model = network(Case())
    before = list(model.state_dict())
    prepare(model, "sgd", BatchConfig(4, 1, 2))
    assert list(model.state_dict()) == before


def test_replicas_are_refused():
    with pytest.raises(ValueError, match=r"torch\.distributed"):
        fit(prepared(Case(count=2), replicas=2), *Case().data())


def test_an_optimizer_of_pytorchs_own_is_refused():
    model = network(Case())
    with pytest.raises(TypeError, match=r"torch\.optim"):
        prepare(model, torch.optim.SGD(model.parameters()), BatchConfig(4, 1, 2))


def test_stateless_apply_is_refused():
    with pytest.raises(ValueError, match="Call apply"):
        prepared(Case()).optimizer.stateless_apply([], [], [])


def test_recalibration_from_a_data_loader():
    model, data = keras.Sequential([keras.Input((3,)), Norm()]), Case().data()
    recalibrate(model, torch.utils.data.DataLoader(list(zip(*data)), batch_size=5))
    np.testing.assert_allclose(model.get_weights()[2:], [data[0].mean(0), data[0].var(0)], 1e-5)


def test_torchs_own_optimizer_is_refused_for_a_prepared_model_only():
    torch.optim.SGD(network(Case()).parameters(), 0.1).step()
    with pytest.raises(ValueError, match="statistics of a prepared model unmoved"):
        torch.optim.SGD(prepared(Case()).parameters(), 0.1).step()


def test_a_wrapped_batch_norm_of_torchs_gets_a_warning():
    wrapped = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3))
    with pytest.warns(UserWarning, match="not pooled"):
        prepare(keras.Sequential([keras.Input((3,)), wrapped]), "sgd", BatchConfig(4, 1, 2))
