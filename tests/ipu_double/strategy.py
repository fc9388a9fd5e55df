"""The SDK's strategies. All replicas share one set of variables, and take turns on the CPU."""

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, one_device_strategy

from tests.ipu_double.config import machine


class _WaitForOthersError(Exception):
    pass


class _Extended(one_device_strategy.OneDeviceExtended):
    """Sums over replicas, by running each only as far as the next collective."""

    def __init__(self, strategy, replicas_in_sync):
        super().__init__(strategy, "/device:CPU:0")
        self._replicas_in_sync = replicas_in_sync
        self._finished, self._offered, self._position = [], None, 0

    @property
    def _num_replicas_in_sync(self):
        return self._replicas_in_sync

    def run_on_replicas(self, function, arguments_by_replica):
        """The variables get the last replica's update, which follows all the collectives."""
        self._finished = []
        try:
            while True:
                self._offered = []
                for arguments in arguments_by_replica:
                    self._position = 0
                    try:
                        return self._container_strategy().run(function, (arguments,))
                    except _WaitForOthersError:
                        continue
                self._finished.append(self._offered)
        finally:
            self._offered = None

    def _batch_reduce_to(self, reduce_op, value_destination_pairs, options):
        values = [value for value, _ in value_destination_pairs]
        if self._offered is None:  # On the host, or a single replica.
            return values
        if self._position == len(self._finished):
            self._offered.append(values)
            raise _WaitForOthersError
        offered = self._finished[self._position]
        self._position += 1
        divisor = {"SUM": 1, "MEAN": len(offered)}[reduce_op.value]
        return [tf.add_n(list(copies)) / divisor for copies in zip(*offered)]

    def _reduce_to(self, reduce_op, value, destinations, options):
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]


class IPUStrategyV1(distribute_lib.StrategyV1):
    def __init__(
        self,
        ipu_device="/device:IPU:0",
        cpu_device="/device:CPU:0",
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_Extended(self, replicas_in_sync=1))


class PopDistStrategy(distribute_lib.StrategyV1):
    def __init__(
        self,
        ipu_device="/device:IPU:0",
        add_ipu_cross_replica_reductions=True,
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_Extended(self, replicas_in_sync=machine.poprun[0]))


def set_ipu_config(config, ipus_per_replica=None, configure_device=True):
    if ipus_per_replica != machine.poprun[1]:
        raise RuntimeError("The IPUs per replica differ from poprun's.")
    config.auto_select_ipus = machine.poprun[0] * ipus_per_replica


def allreduce(value, reduce_op, tensor_name=None):
    """Over the instances, of which the double has one."""
    if not isinstance(reduce_op, tf.distribute.ReduceOp):
        raise TypeError(f"Not a ReduceOp: {reduce_op!r}")
    return tf.convert_to_tensor(value)
