"""The SDK's `fit` and `predict`: its order of calls to the optimizer, and its constraints."""

import itertools

import numpy as np
import tensorflow as tf

from tests.ipu_double.config import machine, running_on_ipu_model
from tests.ipu_double.model_options import ModelOptions, PipelineSchedule

_UNSUPPORTED_DTYPES = {tf.string, tf.bfloat16, tf.float64}


class ModelExecution(ModelOptions):
    def fit(self, x, epochs=1, steps_per_epoch=None, callbacks=(), verbose=0):
        options = self.sdk.pipelining if self.sdk.stages else self.sdk.accumulation
        self._check_training(options.get("count"))
        count, replicas = options.get("count") or 1, self._replicas()
        steps = self._steps_per_replica(x, steps_per_epoch, replicas)
        if int(self._steps_per_execution) % count:
            raise RuntimeError("steps_per_execution must be a multiple of the accumulation count.")
        machine.fitted.append(self)

        variables, strategy = self.trainable_weights, self.distribute_strategy
        dtype_of = options.get("gradient_accumulation_dtype") or options.get("dtype")
        dtypes = [dtype_of(v) if callable(dtype_of) else dtype_of or v.dtype for v in variables]
        micro_step = _compiled(self._micro_step, x.element_spec)
        if self.sdk.stages and _writes_variables(micro_step):
            raise RuntimeError("A pipeline stage writes a variable, which is undefined.")

        def update(gradients_by_replica):
            def apply(gradients):
                self.optimizer.apply_gradients(zip(gradients, variables))

            strategy.extended.run_on_replicas(apply, gradients_by_replica)

        specs = [tf.TensorSpec(v.shape, dtype) for v, dtype in zip(variables, dtypes)]
        with tf.init_scope():
            self.optimizer._create_all_weights(variables)
        update = _compiled(update, [specs] * replicas)

        batches, self.stop_training = iter(x), False
        for epoch in range(epochs):
            logs = []
            for _ in range(steps // count):
                totals = [[tf.zeros(s.shape, s.dtype) for s in specs] for _ in range(replicas)]
                for step, replica in itertools.product(range(count), range(replicas)):
                    gradients, metrics = micro_step(next(batches))
                    totals[replica] = self._accumulated(totals[replica], gradients, step, count)
                    if replica == replicas - 1 or self.sdk.metric_reduction == "MEAN":
                        logs.append(metrics)
                update(totals)
            means = {name: float(np.mean([entry[name] for entry in logs])) for name in logs[0]}
            for callback in callbacks:
                callback.on_epoch_end(epoch, means)
            if self.stop_training:
                return

    def predict(self, x, steps=None):
        replicas = self._replicas()
        steps = self._steps_per_replica(x, steps, replicas) * replicas
        sequential = self.sdk.pipelining.get("pipeline_schedule") == PipelineSchedule.Sequential
        if self.sdk.stages and not sequential and int(self._steps_per_execution) % self._stages():
            raise RuntimeError("steps_per_execution must be a multiple of the stages.")
        forward = _compiled(lambda images: self(images, training=False), x.element_spec)
        return np.concatenate([forward(images).numpy() for images in x.take(steps)])

    def _micro_step(self, batch):
        def on_replica(inputs, labels):
            outputs = self(inputs, training=True)
            labels = labels[:, None] if labels.shape.rank == 1 else labels
            # Without a tape, and divided by the replicas that the strategy knows of.
            losses = tf.cast(tf.keras.losses.get(self.loss)(labels, outputs), tf.float32)
            loss = tf.reduce_mean(losses)
            share = loss / self.distribute_strategy.num_replicas_in_sync
            gradients = self.optimizer.get_gradients(share, self.trainable_weights)
            if any(gradient is None for gradient in gradients):
                raise ValueError("A variable has no gradient.")
            metrics = self.compiled_metrics._user_metrics or ()
            scores = {m.__name__: tf.reduce_mean(m(labels, outputs)) for m in metrics}
            return gradients, {"loss": loss, **scores}

        return self.distribute_strategy.run(on_replica, batch)

    def _accumulated(self, totals, gradients, step, count):
        keep, take = {
            "sum": (1, 1),
            "mean": (1, 1 / count),
            "running_mean": (step / (step + 1), 1 / (step + 1)),
        }[self.sdk.reduction]
        return [keep * t + take * tf.cast(g, t.dtype) for t, g in zip(totals, gradients)]

    def _check_training(self, count):
        kind = type(self.optimizer)
        if (self.sdk.stages or (count or 1) > 1) and kind.minimize != kind.__bases__[0].minimize:
            raise ValueError("The optimizer overrides minimize.")
        if self._run_eagerly or type(self).train_step is not tf.keras.Model.train_step:
            raise RuntimeError("Neither run_eagerly nor a custom train_step is supported.")
        if not self.sdk.stages:
            return
        if count is None:
            raise ValueError("A pipeline needs an accumulation count.")
        schedule = self.sdk.pipelining.get("pipeline_schedule") or PipelineSchedule.Grouped
        stages = self._stages()
        if count % {"Grouped": 2 * stages, "Interleaved": stages, "Sequential": 1}[schedule.name]:
            raise RuntimeError(f"{schedule.name} cannot accumulate {count} over {stages} stages.")
        if schedule == PipelineSchedule.Interleaved and len(set(self._devices())) < stages:
            raise NotImplementedError("Interleaved cannot put two stages on one IPU.")
        for name, value in self.sdk.pipelining.items():
            if name.endswith("stages_poplar_options") and value and len(value) != stages:
                raise ValueError(f"{name} needs an entry for each stage.")

    def _stages(self):
        return len(set(self.sdk.stages.values())) or 1

    def _devices(self):
        devices = self.sdk.stages and self.sdk.pipelining.get("device_mapping")
        if devices and len(devices) != self._stages():
            raise ValueError("device_mapping needs an entry for each stage.")
        return devices or range(self._stages())

    def _replicas(self):
        replicas, remainder = divmod(machine.ipus, 1 << max(self._devices()).bit_length())
        if remainder or not replicas or (replicas > 1 and running_on_ipu_model()):
            raise RuntimeError(f"The model does not fit the {machine.ipus} configured IPUs.")
        return replicas

    def _steps_per_replica(self, dataset, steps, replicas):
        if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(dataset.element_spec)):
            raise ValueError("The dataset's shapes must be fully defined.")
        if steps is None and dataset.cardinality() < 0:
            raise ValueError("A dataset of unknown length needs a step count.")
        steps = (len(dataset) if steps is None else steps) // replicas
        if not steps or steps % int(self._steps_per_execution):
            raise ValueError("The steps per replica must be a multiple of steps_per_execution.")
        return steps


def _compiled(function, specs):
    """Traces `function`, and refuses what Poplar cannot compile."""
    traced = tf.function(function, autograph=False).get_concrete_function(specs)
    for node in _nodes(traced):
        dtypes = {tf.as_dtype(value.type) for value in node.attr.values() if value.HasField("type")}
        if dtypes & _UNSUPPORTED_DTYPES:
            raise TypeError(f"An IPU cannot run {node.name}, which has {dtypes}.")
    return traced


def _writes_variables(traced):
    return any(node.op.startswith("Assign") for node in _nodes(traced))


def _nodes(traced):
    graph = traced.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
