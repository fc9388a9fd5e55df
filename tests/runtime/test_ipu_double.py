"""The double against the SDK's recorded API, and its refusals."""

import inspect
import json

import pytest
import tensorflow as tf

from tests.ipu_double import MODULES, config, model_options, strategy
from tests.ipu_double.model_execution import ModelExecution
from tests.support import SHARED, examples, needs_keras_2, needs_shared, small_network

pytestmark = needs_keras_2


def signature(function):
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    named = [x for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    described = {
        "params": [x.name for x in named],
        "defaults": {x.name: x.default for x in named if x.default is not x.empty},
        "varkw": next((x.name for x in parameters if x.kind is x.VAR_KEYWORD), None),
    }
    return {key: value for key, value in described.items() if value or key == "params"}


@needs_shared
def test_the_double_matches_the_recorded_api():
    api = json.loads((SHARED / "ipu-sdk-api.json").read_text())
    defaults = {
        name: {"enum": str(x)} if hasattr(x, "name") else x for name, x in config.DEFAULTS.items()
    }
    assert defaults == {
        name: option["default"] for name, option in api["IPUConfig"]["options"].items()
    }

    recorded = {
        config.IPUConfig.configure_ipu_system: api["IPUConfig"]["methods"]["configure_ipu_system"],
        strategy.IPUStrategyV1.__init__: api["strategies"]["IPUStrategy"]["init"],
        strategy.PopDistStrategy.__init__: api["strategies"]["PopDistStrategy"]["init"],
        model_options.PipelineStageOptions.__init__: api["classes"]["PipelineStageOptions"]["init"],
        model_options.GroupNormalization.__init__: api["addons_layers"]["classes"][
            "GroupNormalization"
        ]["init"],
    }
    methods = api["keras_model_extensions"]["FunctionalExtension"]["methods"]
    recorded.update(
        {f: methods[name] for name, f in vars(model_options.ModelOptions).items() if name[0] != "_"}
    )
    export = ModelExecution.export_for_ipu_serving
    base = api["keras_model_extensions"]["KerasExtensionBase"]["methods"]
    recorded[export] = base[export.__name__]
    for module, members in MODULES.items():
        for name, member in members.items():
            if module.startswith("popdist"):
                assert f"{module}.{name}" in api["popdist_calls_observed"]
            elif inspect.isfunction(member):
                recorded[member] = api["modules"][module.rpartition(".")[2]]["functions"][name]
            elif hasattr(member, "__members__"):
                assert list(member.__members__) == api["enums"][name]["members"]
    assert {function: signature(function) for function in recorded} == recorded
    for setter, keywords in model_options.ACCEPTED_KEYWORDS.items():
        assert keywords == list(api["keras_model_extension_kwargs"][setter]["accepted"])


def test_the_config_refuses_unknown_names_and_inexact_types():
    with pytest.raises(ValueError, match="not an option"):
        config.IPUConfig().norms.stable = True
    with pytest.raises(TypeError):
        config.IPUConfig().io_tiles.available_memory_proportion = 1
    with pytest.raises(TypeError):
        config.IPUConfig().floating_point_behaviour.esr = True


def fit(
    steps_per_execution=4,
    steps_per_epoch=8,
    count=4,
    drop_remainder=True,
    features=tf.float32,
    optimizer=tf.keras.optimizers.SGD,
    **accumulation,
):
    ipus = config.IPUConfig()
    ipus.auto_select_ipus = 2
    ipus.configure_ipu_system()
    with strategy.IPUStrategyV1().scope():
        model = small_network(None)
        model.set_gradient_accumulation_options(count, **accumulation)
        model.compile(optimizer(1.0), "mse", steps_per_execution=steps_per_execution)
        before = model.get_weights()[0]
        dataset = tf.data.Dataset.from_tensor_slices(examples(2)).batch(2, drop_remainder).repeat()
        dataset = dataset.map(lambda x, y: (tf.cast(x, features), y))
        model.fit(dataset, steps_per_epoch=steps_per_epoch)
    return model.get_weights()[0] - before


@pytest.mark.usefixtures("machine")
def test_fit_sums_over_accumulation_by_default_and_always_over_replicas():
    model, (inputs, targets) = small_network(None), examples(2)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(inputs) - targets) ** 2)
    gradient = tape.gradient(loss, model.trainable_weights[0]).numpy()
    assert fit() == pytest.approx(-8 * gradient, abs=1e-5)
    assert fit(gradient_accumulation_reduction_method="running_mean") == pytest.approx(
        -2 * gradient, abs=1e-5
    )


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"count": 3}, "multiple of the accumulation count"),
        ({"steps_per_epoch": 12}, "multiple of steps_per_execution"),
        ({"drop_remainder": False}, "fully defined"),
        ({"gradient_accumulation_dtype": tf.float32}, "does not take"),
        ({"features": tf.float64}, "cannot run"),
        ({"optimizer": type("Own", (tf.keras.optimizers.SGD,), {"minimize": None})}, "minimize"),
    ],
)
def test_fit_refuses(changes, phrase):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=phrase):
        fit(**changes)
