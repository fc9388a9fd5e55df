"""The SDK's `fit`, `evaluate`, `predict` and export: the order of calls, and the constraints."""

import itertools
import os

import numpy as np
import tensorflow as tf

from tests.ipu_double.backend import compiled
from tests.ipu_double.config import has_flag, machine, running_on_ipu_model
from tests.ipu_double.model_options import ModelOptions, PipelineSchedule, Reduction


class ModelExecution(ModelOptions):
    def fit(self, x, epochs=1, steps_per_epoch=None, callbacks=(), verbose=0):
        options = self.sdk.pipelining if self.sdk.stages else self.sdk.accumulation
        self._check_training(options.get("count"))
        count, replicas = options.get("count") or 1, self._replicas()
        steps, per_execution = self._steps(x, steps_per_epoch, replicas)
        if per_execution % count:
            raise RuntimeError("steps_per_execution must be a multiple of the accumulation count.")
        machine.fitted.append(self)

        variables, strategy = self.trainable_weights, self.distribute_strategy
        dtype_of = options.get("gradient_accumulation_dtype") or options.get("dtype")
        dtypes = [dtype_of(v) if callable(dtype_of) else dtype_of or v.dtype for v in variables]
        micro_step = compiled(self._micro_step, x.element_spec)

        def update(gradients_by_replica):
            def apply(gradients):
                self.optimizer.apply_gradients(list(zip(gradients, variables)))

            strategy.extended.run_on_replicas(apply, gradients_by_replica)

        specs = [tf.TensorSpec(v.shape, dtype) for v, dtype in zip(variables, dtypes)]
        update = compiled(update, [specs] * replicas)

        batches, self.stop_training = x.on_host(), False
        for epoch in range(epochs):
            losses = [[] for _ in range(replicas)]
            batches = x.on_host() if steps_per_epoch is None else batches
            for _ in range(steps // count):
                totals = [[tf.zeros(s.shape, s.dtype) for s in specs] for _ in range(replicas)]
                for step, replica in itertools.product(range(count), range(replicas)):
                    gradients, loss = micro_step(next(batches))
                    totals[replica] = self._accumulated(totals[replica], gradients, step, count)
                    losses[replica].append(float(loss))
                update(totals)
            for callback in callbacks:
                callback.on_epoch_end(epoch, {"loss": self._logged(losses, count)})
            if self.stop_training:
                return

    def evaluate(self, x, verbose=0, steps=None):
        replicas, batches = self._inference_steps(x, steps)
        step = compiled(lambda batch: self._loss(*batch, training=False), x.element_spec)
        losses = [float(step(batch)) for batch in batches]
        return self._logged([losses[replica::replicas] for replica in range(replicas)], 1)

    def predict(self, x, steps=None):
        replicas, batches = self._inference_steps(x, steps)
        forward = compiled(lambda images: self(images, training=False), x.element_spec)
        outputs = np.concatenate([forward(images).numpy() for images in batches])
        if has_flag("use_synthetic_data"):
            return np.zeros_like(outputs[: len(outputs) // replicas])
        return outputs

    def export_for_ipu_serving(
        self,
        export_dir,
        batch_size=None,
        output_names=None,
        preprocessing_step=None,
        preprocessing_step_signature=None,
        postprocessing_step=None,
        postprocessing_step_signature=None,
        purge_export_dir=False,
    ):
        """In place of a compiled program, the SavedModel holds the model's graph."""
        if os.path.isdir(export_dir) and os.listdir(export_dir):
            raise ValueError(f"{export_dir} is not empty.")
        if self._replicas() != 1:
            raise ValueError("A served program has one replica.")
        self._check_inference_pipeline(int(self._steps_per_execution.numpy()))
        spec = tf.TensorSpec([batch_size, *self.input.shape[1:]], self.input.dtype)
        if not spec.shape.is_fully_defined():
            raise ValueError("The batch size must be known.")
        program = compiled(lambda images: self(images, training=False), spec)
        machine.exported.append(self)

        def serve(images):
            inputs = preprocessing_step(images)
            if (inputs.shape, inputs.dtype) != (spec.shape, spec.dtype):
                raise ValueError("The preprocessing step's output is not the model's input.")
            outputs = program(inputs)
            (expected,) = postprocessing_step_signature
            if (outputs.shape, outputs.dtype) != (expected.shape, expected.dtype):
                raise ValueError("The model's output is not the postprocessing step's input.")
            results = tf.nest.flatten(postprocessing_step(outputs))
            names = tf.nest.flatten(output_names)
            if len(names) != len(results):
                raise ValueError("Each output needs one name.")
            return dict(zip(names, results))

        module = tf.Module()
        module.weights, module.serve = (
            self.weights,
            tf.function(serve, preprocessing_step_signature),
        )
        tf.saved_model.save(module, export_dir, module.serve)

    def _loss(self, inputs, labels, training):
        outputs = self(inputs, training=training)
        labels = labels[:, None] if labels.shape.rank == 1 else labels
        losses = tf.cast(tf.keras.losses.get(self.loss)(labels, outputs), tf.float32)
        return tf.reduce_mean(losses) + sum(tf.cast(x, tf.float32) for x in self.losses)

    def _micro_step(self, batch):
        def on_replica(inputs, labels):
            graph = tf.compat.v1.get_default_graph()
            loss = self._loss(inputs, labels, training=True)
            forward_ops = graph.get_operations()
            # Without a tape, and divided by the replicas that the strategy knows of.
            share = loss / self.distribute_strategy.num_replicas_in_sync
            gradients = self.optimizer.get_gradients(share, self.trainable_weights)
            if any(gradient is None for gradient in gradients):
                raise ValueError("A variable has no gradient.")
            if self.sdk.stages:
                _check_stages(forward_ops, graph.get_operations()[len(forward_ops) :])
            if self.sdk.reduction is not Reduction.SUM:
                gradients = [tf.add_n(_addends(gradient)) for gradient in gradients]
            return gradients, loss

        return self.distribute_strategy.run(on_replica, batch)

    def _accumulated(self, totals, gradients, step, count):
        keep, take = {
            Reduction.SUM: (1, 1),
            Reduction.MEAN: (1, 1 / count),
            Reduction.RUNNING_MEAN: (step / (step + 1), 1 / (step + 1)),
        }[self.sdk.reduction]
        return [keep * t + take * tf.cast(g, t.dtype) for t, g in zip(totals, gradients)]

    def _logged(self, losses_by_replica, count):
        """Each micro-batch sends its replica's running mean, and the host keeps the last."""
        if has_flag("use_synthetic_data"):
            return 0.0
        running = np.cumsum(losses_by_replica, 1) / np.arange(1, len(losses_by_replica[0]) + 1)
        if self.sdk.stages:
            kept = count if self.sdk.pipelining.get("accumulate_outfeed") else 1
            return running[-1, -kept:].mean()
        return running[:, -1].mean() if self.sdk.metric_reduction == "MEAN" else running[-1, -1]

    def _check_training(self, count):
        if self.sdk.stages or (count or 1) > 1:
            _check_optimizer(self.optimizer)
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
        self._check_stage_options()
        ipus_of = {}
        for assignment in self.sdk.assignments:
            layer, stage = assignment.layer, assignment.pipeline_stage
            if layer.activity_regularizer and stage < stages - 1:
                raise ValueError("The loss would capture a tensor of an earlier stage.")
            ipu = self._devices()[stage]
            # The last stage computes the loss, and so reads each regularized weight.
            regularized = any(x._callable_losses for x in layer._flatten_layers())
            if regularized and ipu != self._devices()[-1]:
                raise RuntimeError(f"The loss uses the weights of {layer.name} on another IPU.")
            if layer.weights and ipus_of.setdefault(layer.name, ipu) != ipu:
                raise RuntimeError(f"The weights of {layer.name} are used on two IPUs.")

    def _check_stage_options(self):
        for name, value in self.sdk.pipelining.items():
            if name.endswith("stages_poplar_options") and value and len(value) != self._stages():
                raise ValueError(f"{name} needs an entry for each stage.")

    def _inference_steps(self, dataset, steps):
        replicas = self._replicas()
        steps, per_execution = self._steps(dataset, steps, replicas)
        self._check_inference_pipeline(per_execution)
        return replicas, dataset.take(steps * replicas).on_host()

    def _check_inference_pipeline(self, per_execution):
        if self.sdk.stages:
            _check_optimizer(self.optimizer)
            self._check_stage_options()
            schedule = self.sdk.pipelining.get("pipeline_schedule")
            if schedule != PipelineSchedule.Sequential and per_execution % self._stages():
                raise RuntimeError("steps_per_execution must be a multiple of the stages.")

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

    def _steps(self, dataset, steps, replicas):
        """The micro-batches of one replica in an epoch, and in an execution."""
        if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(dataset.element_spec)):
            raise ValueError("The dataset's shapes must be fully defined.")
        if steps is None and dataset.cardinality() < 0:
            raise ValueError("A dataset of unknown length needs a step count.")
        if not 0 < (self.sdk.infeed.get("prefetch_depth") or 3) <= 255:
            raise ValueError("prefetch_depth must be from 1 to 255.")
        steps = (len(dataset) if steps is None else steps) // replicas
        per_execution = min(int(self._steps_per_execution.numpy()), steps)
        if not steps or steps % per_execution:
            raise ValueError("The steps per replica must be a multiple of steps_per_execution.")
        return steps, per_execution


def _check_optimizer(optimizer):
    while isinstance(optimizer, tf.keras.mixed_precision.LossScaleOptimizer):
        optimizer = optimizer._optimizer
    if isinstance(optimizer, tf.keras.optimizers.Optimizer):
        kind, parent = type(optimizer).__mro__[:2]
        if kind.minimize != getattr(parent, "minimize", kind.minimize):
            raise ValueError("The optimizer overrides minimize.")


def _check_stages(forward_ops, later_ops):
    if any(op.type.startswith("Assign") for op in forward_ops):
        raise RuntimeError("A pipeline stage writes a variable, which is undefined.")
    for op in later_ops:
        if op.type == "ReadVariableOp" and op.name.startswith("gradients"):
            raise TypeError(f"The gradient of a stage cannot capture a variable, at {op.name}.")


def _addends(gradient):
    """A mean scales each term of a gradient's last sum by itself, and cannot broadcast them."""
    if gradient.op.type not in ("Add", "AddN", "AddV2", "Identity"):
        return [gradient]
    return [term for operand in gradient.op.inputs for term in _addends(operand)]
