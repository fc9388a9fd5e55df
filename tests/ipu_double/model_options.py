"""The setters that a model gains in an IPU strategy's scope, and the SDK's layers."""

import enum

import tensorflow as tf

PipelineSchedule = enum.IntEnum("PipelineSchedule", "Grouped Interleaved Sequential", start=0)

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
    __slots__ = ("layer", "pipeline_stage")

    def __init__(self, layer):
        self.layer, self.pipeline_stage = layer, None


class Recorded:
    """A plain object, which Keras leaves untracked."""

    def __init__(self):
        self.reduction = "sum"
        self.accumulation, self.pipelining, self.infeed, self.stages = {}, {}, {}, {}
        self.metric_reduction = "NONE"


class ModelOptions:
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
            "count": _count(gradient_accumulation_steps_per_replica),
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
        if device_mapping is not None and not all(type(x) is int for x in device_mapping):
            raise ValueError("device_mapping takes a list of integers.")
        if not isinstance(
            pipelining_kwargs.get("pipeline_schedule"), (PipelineSchedule, type(None))
        ):
            raise TypeError("pipeline_schedule takes a PipelineSchedule.")
        self.sdk.reduction = _reduction(gradient_accumulation_reduction_method)
        self.sdk.pipelining = {
            "count": _count(gradient_accumulation_steps_per_replica),
            "device_mapping": device_mapping,
            "accumulate_outfeed": accumulate_outfeed,
            **_checked("set_pipelining_options", pipelining_kwargs),
        }

    def set_infeed_queue_options(self, **kwargs):
        self.sdk.infeed = _checked("set_infeed_queue_options", kwargs)

    def set_replication_options(self, replicated_metric_reduction_method="NONE"):
        if replicated_metric_reduction_method.upper() not in ("NONE", "LIST", "SUM", "MEAN"):
            raise ValueError(f"Unknown method {replicated_metric_reduction_method}.")
        self.sdk.metric_reduction = replicated_metric_reduction_method.upper()

    def get_pipeline_stage_assignment(self):
        return [StageAssignment(layer) for layer in self._computing_layers()]

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment):
        stages = {x.layer.name: x.pipeline_stage for x in pipeline_stage_assignment}
        for layer in self._computing_layers():
            if type(stages.get(layer.name)) is not int:
                raise ValueError(f"Layer {layer.name} has no stage.")
            for source in tf.nest.flatten(layer.inbound_nodes[0].inbound_layers):
                if stages.get(source.name, 0) > stages[layer.name]:
                    raise ValueError(f"Layer {layer.name} depends on a later stage.")
        if set(stages.values()) != set(range(max(max(stages.values()) + 1, 2))):
            raise ValueError("A pipeline needs two or more stages, none of them empty.")
        self.sdk.stages = stages

    def _computing_layers(self):
        return [x for x in self.layers if not isinstance(x, tf.keras.layers.InputLayer)]


def _checked(setter, keywords):
    for keyword in set(keywords) - set(ACCEPTED_KEYWORDS[setter]):
        raise ValueError(f"{setter} does not take {keyword}.")
    return keywords


def _reduction(method):
    if method.lower() not in ("sum", "mean", "running_mean"):
        raise ValueError(f"Unknown reduction method {method}.")
    return method.lower()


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
        channels = inputs.shape[-1]
        order = tf.range(channels)
        group = order % self._groups if self._strided else order // (channels // self._groups)
        same_group = tf.cast(group[:, None] == group, tf.float32) * self._groups / channels

        def group_mean(values):
            return (tf.reduce_mean(values, [1, 2]) @ same_group)[:, None, None]

        centred = tf.cast(inputs, tf.float32) - group_mean(tf.cast(inputs, tf.float32))
        normalized = centred * tf.math.rsqrt(group_mean(centred**2) + self._epsilon)
        return tf.cast(normalized, inputs.dtype) * self.gamma + self.beta
