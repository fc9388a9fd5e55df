"""The processes of one job, and the little they tell each other outside a weight update."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Callable, TypeVar

import numpy as np
import tensorflow as tf

from ipu_train.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """This worker's place among all. `add` sums a float32 or int32 vector, and all must call it."""

    index: int = 0
    size: int = 1
    add: Callable[[np.ndarray], np.ndarray] = lambda values: values

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def any(self, flag: bool) -> bool:
        return bool(self.add(np.array([flag], np.int32))[0])

    def broadcast(self, data: bytes, source: int = 0) -> bytes:
        """The bytes that worker `source` passes."""
        if self.size == 1:
            return data
        data = data if self.index == source else b""
        length = int(self.add(np.array([len(data)], np.int32))[0])
        words = np.frombuffer(data.ljust(length + 4 - length % 4, b"\0"), np.int32)
        return self.add(words).tobytes()[:length]

    def share(self, value: T, source: int = 0) -> T:
        """Returns the value that worker `source` passes, which must be made of JSON's types."""
        return json.loads(self.broadcast(json.dumps(value).encode(), source))


def configured_workers() -> int:
    """How many processes `TF_CONFIG` describes."""
    text = os.environ.get("TF_CONFIG", "").strip() or "{}"
    try:
        config = json.loads(text)
        jobs = config.get("cluster", {})
        workers = sum(len(addresses) for addresses in jobs.values())
        if workers > 1:
            task = config["task"]
            valid = 0 <= int(task["index"]) < len(jobs[task["type"]])
            if not valid or set(jobs) - {"chief", "worker"}:
                raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG must be JSON like {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": '
            '{"type": "worker", "index": 0}}, with no jobs but worker and chief.'
        ) from None
    return max(workers, 1)


def cluster_of(strategy: tf.distribute.MultiWorkerMirroredStrategy) -> Cluster:
    resolver = strategy.cluster_resolver
    chiefs = len(resolver.cluster_spec().as_dict().get("chief", ()))
    index = resolver.task_id + (chiefs if resolver.task_type == "worker" else 0)
    local_replicas = len(strategy.extended.worker_devices)

    def add(values: np.ndarray) -> np.ndarray:
        def contribution(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            speaks = context.replica_id_in_sync_group % local_replicas == 0
            # GPUs reduce no int32, and float64 holds every one exactly.
            return tf.constant(values if speaks else np.zeros_like(values), tf.float64)

        spread = strategy.experimental_distribute_values_from_function(contribution)
        return strategy.reduce("sum", spread, axis=None).numpy().astype(values.dtype)

    return Cluster(index, strategy.num_replicas_in_sync // local_replicas, add)


def on_every_worker(cluster: Cluster, action: Callable[[], T]) -> T:
    """Runs `action`. A user's mistake on any worker stops them all, with its message."""
    problem = ""
    try:
        result = action()
    except UserError as error:
        if cluster.size == 1:
            raise
        problem = str(error)
    if cluster.any(bool(problem)):
        for worker in range(cluster.size):
            reported = cluster.share(problem, worker)
            if reported:
                raise UserError(f"On worker {worker}: {reported}")
    return result
