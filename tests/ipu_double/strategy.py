"""The SDK's strategies. An instance's replicas share one set of variables, and take turns."""

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, mirrored_strategy, one_device_strategy

from tests.ipu_double.backend import STAND_IN
from tests.ipu_double.config import machine

_CPU = "/device:CPU:0"


class _WaitForOthersError(Exception):
    pass


class _TakingTurns:
    """Sums over replicas, by running each only as far as the next collective."""

    _offered = None

    def run_on_replicas(self, function, arguments_by_replica):
        """The variables get the last replica's update, which follows all the collectives."""
        self._sums = []
        try:
            while True:
                self._offered = []
                for arguments in arguments_by_replica:
                    self._position = 0
                    before = [variable.read_value() for variable in self._created]
                    start = len(tf.compat.v1.get_default_graph().get_operations())
                    try:
                        return self._container_strategy().run(function, (arguments,))
                    except _WaitForOthersError:
                        self._undo_writes(start, before)
                self._sums.append([_total(copies) for copies in zip(*self._offered)])
        finally:
            self._offered = None

    def _undo_writes(self, start, before):
        graph = tf.compat.v1.get_default_graph()
        operations = graph.get_operations()[start:]
        written = {op.inputs[0].ref() for op in operations if op.type.startswith("Assign")}
        for variable, value in zip(self._created, before):
            if graph.capture(variable.handle).ref() in written:
                variable.assign(value)

    def _create_variable(self, next_creator, **kwargs):
        def recording(**kwargs):
            self._created.append(next_creator(**kwargs))
            return self._created[-1]

        return super()._create_variable(recording, **kwargs)

    def _call_for_each_replica(self, fn, args, kwargs):
        with distribute_lib.ReplicaContext(self._container_strategy(), replica_id_in_sync_group=0):
            return fn(*args, **kwargs)

    def _batch_reduce_to(self, reduce_op, value_destination_pairs, options):
        values = [value for value, _ in value_destination_pairs]
        if self._offered is None:  # On the host, or a single replica.
            return values
        if self._position == len(self._sums):
            self._offered.append(values)
            raise _WaitForOthersError
        self._position += 1
        if reduce_op.value != "SUM":
            raise NotImplementedError("The double only sums.")
        return self._sums[self._position - 1]

    def _reduce_to(self, reduce_op, value, destinations, options):
        return self._batch_reduce_to(reduce_op, [(value, destinations)], options)[0]


def _total(copies):
    with tf.name_scope(STAND_IN):
        total = tf.add_n(list(copies))
        if machine.instances.count == 1:
            return total
        return tf.reshape(
            tf.numpy_function(machine.instances.add, [total], total.dtype), total.shape
        )


class _IpuExtended(_TakingTurns, one_device_strategy.OneDeviceExtended):
    def __init__(self, strategy):
        super().__init__(strategy, _CPU)
        self._created = []


class _PopDistExtended(_TakingTurns, mirrored_strategy.MirroredExtended):
    """Its variables are mirrored, and each one's first value is broadcast from instance 0."""

    def __init__(self, strategy):
        super().__init__(strategy, [_CPU], tf.distribute.ReductionToOneDevice())
        self._created = []

    @property
    def _num_replicas_in_sync(self):
        return machine.poprun[0]

    def _get_variable_creator_initial_value(self, replica_id, device, primary_var, **kwargs):
        def broadcast():
            value = kwargs["initial_value"]
            value = tf.convert_to_tensor(value() if callable(value) else value, kwargs.get("dtype"))
            return tf.constant(machine.instances.broadcast(value.numpy()))

        return broadcast


class IPUStrategyV1(distribute_lib.StrategyV1):
    def __init__(
        self,
        ipu_device="/device:IPU:0",
        cpu_device="/device:CPU:0",
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_IpuExtended(self))

    def run(self, fn, args=(), kwargs=None, options=None):
        if tf.executing_eagerly() and not hasattr(fn, "get_concrete_function"):
            raise ValueError("An IPU runs only a tf.function.")
        return super().run(fn, args, kwargs, options)


class PopDistStrategy(distribute_lib.StrategyV1):
    _collective_key_base = 0

    def __init__(
        self,
        ipu_device="/device:IPU:0",
        add_ipu_cross_replica_reductions=True,
        enable_dataset_iterators=True,
        enable_keras_extensions=True,
    ):
        super().__init__(_PopDistExtended(self))


def in_ipu_scope():
    return isinstance(tf.distribute.get_strategy(), (IPUStrategyV1, PopDistStrategy))


def set_ipu_config(config, ipus_per_replica=None, configure_device=True):
    if ipus_per_replica != machine.poprun[1]:
        raise RuntimeError("The IPUs per replica differ from poprun's.")
    config.auto_select_ipus = machine.poprun[0] * ipus_per_replica


def allreduce(value, reduce_op, tensor_name=None):
    """Over the instances, on the host."""
    if reduce_op is not tf.distribute.ReduceOp.SUM:
        raise TypeError(f"Expected ReduceOp.SUM, not {reduce_op!r}.")
    return tf.constant(machine.instances.add(value.numpy()))
