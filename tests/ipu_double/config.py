"""`IPUConfig`, and the machine that it configures."""

import copy
import enum
import os
from dataclasses import dataclass, field

import tensorflow as tf

from tests.ipu_double.instances import Instances

SelectionOrder = enum.Enum("SelectionOrder", "AUTO ZIGZAG SNAKE HOOF")
DeviceConnectionType = enum.Enum("DeviceConnectionType", "ALWAYS ON_DEMAND PRE_COMPILE NEVER")
MergeRemoteBuffersBehaviour = enum.Enum(
    "MergeRemoteBuffersBehaviour", "NO_MERGING MERGE IF_BENEFICIAL"
)
SchedulingAlgorithm = enum.Enum(
    "SchedulingAlgorithm", "CHOOSE_BEST CLUSTERING POST_ORDER LOOK_AHEAD SHORTEST_PATH"
)
StochasticRoundingBehaviour = enum.Enum(
    "StochasticRoundingBehaviour", "OFF ON REPLICA_IDENTICAL_ONLY"
)

# An option takes values of exactly its default's type.
DEFAULTS = {
    "allow_recompute": False,
    "selection_order": SelectionOrder.AUTO,
    "serialization_output_folder": "",
    "compilation_poplar_options": {},
    "gcl_poplar_options": {},
    "auto_select_ipus": [],
    "select_ipus": [],
    "convolutions.poplar_options": {},
    "device_connection.type": DeviceConnectionType.ALWAYS,
    "device_connection.version": "",
    "device_connection.enable_remote_buffers": False,
    "slices.poplar_options": {},
    "experimental.always_rearrange_copies_on_the_host": False,
    "experimental.enable_remote_buffer_embedding": False,
    "experimental.enable_prng_stability": False,
    "experimental.multi_replica_distribution.process_index": 0,
    "experimental.multi_replica_distribution.process_count": 0,
    "floating_point_behaviour.inv": False,
    "floating_point_behaviour.div0": False,
    "floating_point_behaviour.oflo": False,
    "floating_point_behaviour.esr": StochasticRoundingBehaviour.OFF,
    "floating_point_behaviour.nanoo": False,
    "floating_point_behaviour.set_all": False,
    "io_tiles.num_io_tiles": 0,
    "io_tiles.place_ops_on_io_tiles": False,
    "io_tiles.available_memory_proportion": 0.9,
    "ipu_model.compile_ipu_code": True,
    "ipu_model.tiles_per_ipu": 0,
    "ipu_model.version": "ipu2",
    "matmuls.clear_pass_type": False,
    "matmuls.poplar_options": {},
    "norms.use_stable_statistics": False,
    "norms.experimental.distributed_batch_norm_replica_group_size": 1,
    "optimizations.math.fast": False,
    "optimizations.math.dot_strength": True,
    "optimizations.prefetch_data_streams": True,
    "optimizations.combine_embedding_lookups": False,
    "optimizations.combine_matmuls": False,
    "optimizations.enable_graph_outlining": True,
    "optimizations.merge_infeed_io_copies": True,
    "optimizations.maximum_cross_replica_sum_buffer_size": 0,
    "optimizations.maximum_reduce_scatter_buffer_size": 0,
    "optimizations.maximum_inter_ipu_copies_buffer_size": 0,
    "optimizations.maximum_send_recv_cluster_size": 0,
    "optimizations.maximum_reduce_many_buffer_size": 0,
    "optimizations.maximum_all_gather_buffer_size": 0,
    "optimizations.minimum_remote_tensor_size": 128,
    "optimizations.merge_remote_buffers": MergeRemoteBuffersBehaviour.IF_BENEFICIAL,
    "optimizations.enable_gather_simplifier": True,
    "optimizations.triangular_solve_expander_block_size": 0,
    "optimizations.cholesky_block_size": 0,
    "optimizations.enable_fast_math": False,
    "optimizations.enable_dynamic_slice_replacement": True,
    "pooling.poplar_options": {},
    "scheduling.algorithm": SchedulingAlgorithm.CHOOSE_BEST,
    "scheduling.maximum_scheduler_lookahead_depth": 5,
    "scheduling.maximum_scheduler_search_space_size": 64,
}
_DEVICE_COUNTS = ("auto_select_ipus", "select_ipus")


@dataclass
class Machine:
    """What is attached, how it was launched, and a record of what ran."""

    attached_ipus: int = 64
    busy: bool = False
    poprun: "tuple[int, int] | None" = None  # Replicas, and IPUs per replica.
    instances: Instances = field(default_factory=Instances)
    programs: list = field(default_factory=list)  # The nodes of each compiled function.
    exported: list = field(default_factory=list)
    configs: list = field(default_factory=list)
    fitted: list = field(default_factory=list)
    seed: "int | None" = None

    def reset(self):
        self.__init__()

    @property
    def ipus(self):
        """Those of this instance."""
        if not self.configs:
            raise RuntimeError("Configure the IPU system first.")
        return self.configs[-1]["auto_select_ipus"][0] // self.instances.count


machine = Machine()


class _Category:
    def __init__(self, values, prefix):
        vars(self).update(_values=values, _prefix=prefix)

    def __getattr__(self, name):
        path = self._prefix + name
        if path in self._values:
            return self._values[path]
        if any(option.startswith(f"{path}.") for option in DEFAULTS):
            return _Category(self._values, f"{path}.")
        raise AttributeError(path)

    def __setattr__(self, name, value):
        path = self._prefix + name
        if path not in DEFAULTS:
            raise ValueError(f"{path} is not an option of IPUConfig.")
        allowed = (int, list, tuple) if path in _DEVICE_COUNTS else (type(DEFAULTS[path]),)
        if type(value) not in allowed:
            raise TypeError(f"{path} takes {allowed}, not {value!r}.")
        self._values[path] = value


class IPUConfig(_Category):
    def __init__(self):
        super().__init__(copy.deepcopy(DEFAULTS), "")

    def configure_ipu_system(self, device="cpu"):
        values = self._values
        for path, options in values.items():
            if isinstance(options, dict) and not all(type(x) is str for x in options.values()):
                raise TypeError(f"{path} takes only strings.")
        if type(values["auto_select_ipus"]) is int:
            values["auto_select_ipus"] = [values["auto_select_ipus"]]
        (count,) = values["auto_select_ipus"]
        if values["device_connection.type"] is DeviceConnectionType.PRE_COMPILE:
            if not values["device_connection.version"] or not has_flag("executable_cache_path"):
                raise ValueError("PRE_COMPILE needs a version and an executable cache.")
        elif values["device_connection.type"] is DeviceConnectionType.NEVER:
            if not values["device_connection.version"]:
                raise ValueError("Without a connection, the chip's version must be given.")
        elif not running_on_ipu_model():
            if not machine.attached_ipus:
                raise tf.errors.InvalidArgumentError(None, None, "no devices were found")
            if count > machine.attached_ipus or count & (count - 1):
                raise tf.errors.FailedPreconditionError(None, None, f"No device has {count} IPUs.")
            if machine.busy and values["device_connection.type"] is DeviceConnectionType.ALWAYS:
                raise tf.errors.InternalError(None, None, "Could not find an available device.")
        machine.configs.append(copy.deepcopy(values))


def has_flag(name):
    return f"--{name}" in os.environ.get("TF_POPLAR_FLAGS", "")


def running_on_ipu_model():
    return has_flag("use_ipu_model")


def reset_ipu_seed(
    seed, device="/device:IPU:0", cpu_device="cpu", experimental_identical_replicas=False
):
    if type(seed) is not int or not 0 <= seed < 2**31:
        raise TypeError(f"Not a seed: {seed!r}")
    machine.seed = seed
