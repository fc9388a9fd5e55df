"""What `ipu_train.compat` assumes of Keras and TensorFlow beyond their public APIs."""

import inspect

import numpy as np
import tensorflow as tf

from ipu_train import compat
from ipu_train.compat import backend, keras, keras_api, optimizer_api
from ipu_train.compat.common import inert_loss_scale_optimizer
from tests.support import needs_keras_2, needs_keras_3, two_replicas, variable

Optimizer, Scaler = keras.optimizers.Optimizer, keras.mixed_precision.LossScaleOptimizer


def test_all_layers_reaches_nested_ones_once():
    dense = keras.layers.Dense(2)
    outer = keras.Sequential([keras.Sequential([dense]), keras.layers.TimeDistributed(dense)])
    assert [x for x in compat.all_layers(outer) if isinstance(x, keras.layers.Dense)] == [dense]


def test_own_trainable_flag_is_not_passed_down():
    model = keras.Sequential([keras.layers.Dense(2)])
    keras_api.set_own_trainable(model, False)
    assert (model.trainable, model.layers[0].trainable) == (False, True)


def test_loop_bodies_are_recognized():
    seen = []

    def body(i):
        seen.append(compat.in_loop_body(compat.current_graph()))
        return [i + 1]

    tf.function(lambda: tf.while_loop(lambda i: i < 2, body, body(tf.constant(0))))()
    assert seen[:2] == [False, True]


def test_recomputation_is_recognized():
    seen, x = [], tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(lambda x: seen.append(backend.is_recomputing()) or x * x)(x)
    tape.gradient(y, x)
    assert seen == [False, True]


def test_the_copies_of_a_mirrored_variable_share_its_key():
    with two_replicas().scope():
        first, second = tf.Variable(0.0), tf.Variable(0.0)
    assert len({keras_api.variable_key(x) for x in (first, *first.values)}) == 1
    assert keras_api.variable_key(first) != keras_api.variable_key(second)


def test_the_inert_scaler_keeps_nothing_of_the_real_one():
    inert = inert_loss_scale_optimizer()
    for name, value in vars(Scaler).items():
        if inspect.isfunction(value):
            assert getattr(inert, name, None) is getattr(Optimizer, name, None)


def test_a_live_config_holds_the_schedule_itself_and_leaves_it_in_place():
    schedule = keras.optimizers.schedules.CosineDecay(1.0, 2)
    optimizer = keras.optimizers.SGD(schedule)
    assert optimizer_api.live_config(optimizer)["learning_rate"] is schedule
    assert optimizer.get_config()["learning_rate"]["class_name"] == "CosineDecay"


@needs_keras_3
def test_keras_3_hooks():
    assert "_all_reduce_sum_gradients" in inspect.getsource(Optimizer._backend_update_step)
    assert "_distributed_tf_update_step" in inspect.getsource(Optimizer._backend_update_step)
    assert "inner_optimizer.loss_scale_factor = None" in inspect.getsource(Scaler.__init__)
    assert tf.function(keras_api.fused_batch_norm_is_stable)()
    assert not tf.function(keras_api.fused_batch_norm_is_stable, jit_compile=True)()


@needs_keras_2
def test_keras_2_hooks():
    assert "_transform_loss" in inspect.getsource(Optimizer._compute_gradients)
    assert "_transform_gradients" in inspect.getsource(Optimizer.apply_gradients)
    assert "_create_all_weights" in inspect.getsource(Optimizer.apply_gradients)
    assert "_is_wrapped_by_loss_scale_optimizer" in inspect.getsource(Scaler.__init__)


def test_graph_nodes_come_in_order_with_each_call_of_a_shared_layer():
    shared, inputs = keras.layers.Dense(3), keras.Input((3,))
    model = keras.Model(inputs, keras.layers.Add()([shared(shared(inputs)), inputs]))
    first, second, last = keras_api.graph_nodes(model)
    assert (first.operation, second.operation) == (shared, shared)
    assert second.args[0] is second.inputs[0] is first.outputs[0]
    assert last.outputs[0] is model.outputs[0]


def test_a_layer_norm_can_do_without_the_fused_batch_norm():
    layer = keras.layers.LayerNormalization()
    layer.build((None, 3))
    keras_api.avoid_fused_batch_norm(layer)
    graph = tf.function(lambda x: layer(x)).get_concrete_function(tf.ones((2, 3))).graph
    assert not [op for op in graph.get_operations() if "FusedBatchNorm" in op.type]


def test_a_recording_tape_is_recognized():
    with tf.GradientTape():
        assert backend.is_differentiating()
    assert not backend.is_differentiating()


def test_an_export_is_recognized(tmp_path):
    seen, module = [], tf.Module()
    module.run = tf.function(lambda: seen.append(keras_api.calls_leave_no_trace()), [])
    tf.saved_model.save(module, str(tmp_path))
    assert (seen, keras_api.calls_leave_no_trace()) == ([True], False)


def test_an_optimizer_is_told_of_the_model_that_is_being_loaded(tmp_path):
    seen = []

    class Spy(keras.optimizers.SGD):
        @classmethod
        def from_config(cls, config, custom_objects=None):
            seen.append(compat.model_being_loaded())
            return cls()

    model, path = (
        keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
        tmp_path / keras_api.MODEL_FILE,
    )
    model.compile(Spy(), "mse")
    model.save(str(path))
    assert seen == [keras.models.load_model(str(path), {"Spy": Spy})]
    assert compat.model_being_loaded() is None


def test_a_constraint_can_be_given_to_a_variable_that_exists():
    layer, constraint = keras.layers.Dense(1), keras.constraints.NonNeg()
    with two_replicas().scope():
        layer.build((None, 1))
    keras_api.set_constraint(layer.bias, constraint)
    assert layer.bias.constraint is constraint


def test_an_optimizer_tells_which_variables_it_has_state_for():
    optimizer, weights = keras.optimizers.SGD(0.1, 0.9), [variable(np.ones(2)) for _ in range(2)]
    assert optimizer_api.trained_keys(optimizer) == []
    optimizer.apply_gradients([(tf.ones(2), x) for x in weights])
    assert optimizer_api.trained_keys(optimizer) == [keras_api.variable_key(x) for x in weights]


def test_an_optimizers_bookkeeping_is_not_taken_for_settings():
    optimizer, weight = keras.optimizers.SGD(0.1, 0.9), variable(np.ones(2))
    before = optimizer_api.settings_outside_config(optimizer)
    optimizer.apply_gradients([(tf.ones(2), weight)])
    after = optimizer_api.settings_outside_config(optimizer)
    assert after.keys() - before.keys() <= {"momentums"}
    assert all(after[name] is value for name, value in before.items())


def test_tensorflow_ships_the_schema_of_a_litert_file():
    from tensorflow.lite.python import schema_py_generated as schema

    assert {"metadata", "buffers", "subgraphs"} <= set(vars(schema.ModelT()))
    assert {"name", "buffer"} == set(vars(schema.MetadataT()))
