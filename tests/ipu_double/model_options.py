"""The setters that a model gains in an IPU strategy's scope, and the SDK's layers."""

import enum

import tensorflow as tf

from tests.ipu_double.backend import STAND_IN

PipelineSchedule = enum.IntEnum("PipelineSchedule", "Grouped Interleaved Sequential", start=0)
Reduction = enum.Enum("Reduction", "SUM MEAN RUNNING_MEAN")

ACCEPTED_KEYWORDS = {
    "set_gradient_accumulation_options": """offload_weight_update_variables
        replicated_optimizer_state_sharding dtype name""".split(),
    "set_pipelining_options": """gradient_accumulation_dtype
        gradient_accumulation_for_captured_grads
        pipeline_schedule recomputation_mode forward_propagation_stages_poplar_options
        backward_propagation_stages_poplar_options weight_update_poplar_options
        offload_weight_update_variables replicated_optimizer_state_sharding offload_activations
        offload_gradient_accumulation_buffers replicated_weight_sharding offload_weights
        continuous_weight_updates accumulate_outfeed_dtype name""".split(),
    "set_infeed_queue_options": ["device_ordinal", "prefetch_depth", "optimise_latency"],
}


class PipelineStageOptions:
    def __init__(self, convolution_options=None, matmul_options=None, slice_options=None):
        for options in (convolution_options, matmul_options, slice_options):
            if not all(type(value) is str for value in (options or {}).values()):
                raise TypeError("Poplar options take only strings.")
        self.convolution_options, self.matmul_options = convolution_options, matmul_options


class StageAssignment:
    """For one call of a layer."""

    __slots__ = ("layer", "node_index", "pipeline_stage")
    is_nested_model = False

    def __init__(self, layer, node_index, pipeline_stage=None):
        self.layer, self.node_index, self.pipeline_stage = layer, node_index, pipeline_stage

    @property
    def node(self):
        return self.layer.inbound_nodes[self.node_index]


class Recorded:
    """A plain object, which Keras leaves untracked."""

    def __init__(self):
        self.reduction = Reduction.SUM
        self.accumulation, self.pipelining, self.infeed, self.stages = {}, {}, {}, {}
        self.assignments = []
        self.metric_reduction = "NONE"


class ModelOptions:
    """A setter keeps what it is given None for, but always resets the reduction and keywords."""

    # The SDK's private names, which `ipu_train.compat.poplar` reads.
    _gradient_accumulation_reduction_method = property(lambda self: self.sdk.reduction)
    _gradient_accumulation_steps_per_replica = property(lambda x: x.sdk.accumulation.get("count"))
    _pipelining_gradient_accumulation_steps_per_replica = property(
        lambda self: self.sdk.pipelining.get("count")
    )

    def _is_pipelined(self):
        return bool(self.sdk.stages)

    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica=None,
        gradient_accumulation_reduction_method="sum",
        use_v2_gradient_accumulation_optimizer=False,
        **gradient_accumulation_optimizer_kwargs,
    ):
        if use_v2_gradient_accumulation_optimizer:
            raise NotImplementedError("This route bypasses the optimizer's own hooks.")
        self.sdk.reduction = _reduction(gradient_accumulation_reduction_method)
        self.sdk.accumulation = {
            "count": _count(gradient_accumulation_steps_per_replica)
            or self.sdk.accumulation.get("count"),
            **_checked("set_gradient_accumulation_options", gradient_accumulation_optimizer_kwargs),
        }

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica=None,
        device_mapping=None,
        accumulate_outfeed=None,
        gradient_accumulation_reduction_method="sum",
        **pipelining_kwargs,
    ):
        if device_mapping is not None and (
            type(device_mapping) is not list or not all(type(x) is int for x in device_mapping)
        ):
            raise ValueError("device_mapping takes a list of integers.")
        if not isinstance(
            pipelining_kwargs.get("pipeline_schedule"), (PipelineSchedule, type(None))
        ):
            raise TypeError("pipeline_schedule takes a PipelineSchedule.")
        self.sdk.reduction = _reduction(gradient_accumulation_reduction_method)
        given = {
            "count": _count(gradient_accumulation_steps_per_replica),
            "device_mapping": device_mapping,
            "accumulate_outfeed": accumulate_outfeed,
        }
        self.sdk.pipelining = {
            **{k: self.sdk.pipelining.get(k) if v is None else v for k, v in given.items()},
            **_checked("set_pipelining_options", pipelining_kwargs),
        }

    def set_infeed_queue_options(self, **kwargs):
        self.sdk.infeed = _checked("set_infeed_queue_options", kwargs)

    def set_replication_options(self, replicated_metric_reduction_method="NONE"):
        if replicated_metric_reduction_method.upper() not in ("NONE", "LIST", "SUM", "MEAN"):
            raise ValueError(f"Unknown method {replicated_metric_reduction_method}.")
        self.sdk.metric_reduction = replicated_metric_reduction_method.upper()

    def get_pipeline_stage_assignment(self):
        nodes = [x for _, xs in sorted(self._nodes_by_depth.items(), reverse=True) for x in xs]
        unassigned = [
            StageAssignment(x.layer, x.layer.inbound_nodes.index(x))
            for x in nodes
            if not x.is_input
        ]
        return list(self.sdk.assignments) or unassigned

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment):
        if len(pipeline_stage_assignment) != len(self.get_pipeline_stage_assignment()):
            raise ValueError("Each call of a layer needs an assignment.")
        made_in = {}
        for assignment in pipeline_stage_assignment:
            name, stage = assignment.layer.name, assignment.pipeline_stage
            if isinstance(assignment.layer, tf.keras.Model):
                raise NotImplementedError("The double has no assignments for nested models.")
            if type(stage) is not int:
                raise ValueError(f"Layer {name} has no stage.")
            if any(made_in.get(id(x), 0) > stage for x in assignment.node.keras_inputs):
                raise ValueError(f"Layer {name} depends on a later stage.")
            made_in.update({id(x): stage for x in tf.nest.flatten(assignment.node.outputs)})
        if set(made_in.values()) != set(range(max(max(made_in.values()) + 1, 2))):
            raise ValueError("A pipeline needs two or more stages, none of them empty.")
        self.sdk.assignments = list(pipeline_stage_assignment)
        self.sdk.stages = {x.layer.name: x.pipeline_stage for x in pipeline_stage_assignment}


def _checked(setter, keywords):
    for keyword in set(keywords) - set(ACCEPTED_KEYWORDS[setter]):
        raise ValueError(f"{setter} does not take {keyword}.")
    return keywords


def _reduction(method):
    if method.upper() not in Reduction.__members__:
        raise ValueError(f"Unknown reduction method {method}.")
    return Reduction[method.upper()]


def _count(count):
    if count is not None and (type(count) is not int or count < 1):
        raise ValueError(f"Not an accumulation count: {count!r}")
    return count


class GroupNormalization(tf.keras.layers.Layer):
    """With the SDK's surprising defaults: strided groups, and Glorot for both initializers."""

    def __init__(
        self,
        groups=2,
        channels_axis=-1,
        center=True,
        scale=True,
        epsilon=0.001,
        beta_initializer=None,
        gamma_initializer=None,
        strided_channel_grouping=True,
        trainable=True,
        **kwargs,
    ):
        super().__init__(trainable=trainable, **kwargs)
        self._groups, self._epsilon, self._strided = groups, epsilon, strided_channel_grouping
        self._initializers = {"gamma": gamma_initializer, "beta": beta_initializer}

    def build(self, input_shape):
        for name, initializer in self._initializers.items():
            setattr(self, name, self.add_weight(name, input_shape[-1:], initializer=initializer))

    def call(self, inputs, training=None):
        with tf.name_scope(STAND_IN):
            return self._normalized(inputs)

    def _normalized(self, inputs):
        channels = inputs.shape[-1]
        order = tf.range(channels)
        group = order % self._groups if self._strided else order // (channels // self._groups)
        same_group = tf.cast(group[:, None] == group, tf.float32) * self._groups / channels

        def group_mean(values):
            return (tf.reduce_mean(values, [1, 2]) @ same_group)[:, None, None]

        centred = tf.cast(inputs, tf.float32) - group_mean(tf.cast(inputs, tf.float32))
        normalized = centred * tf.math.rsqrt(group_mean(centred**2) + self._epsilon)
        return tf.cast(normalized, inputs.dtype) * self.gamma + self.beta
