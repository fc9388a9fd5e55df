"""Opening a model in ONNX Runtime. This loads no TensorFlow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ipu_train.cpu import usable_cores

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_ERRORS_ONLY = 3


def open_session(model: Path | bytes, keeps_memory: bool = True) -> InferenceSession:
    """Loads a model on the CPU. Without `keeps_memory`, it frees its buffers after each run."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    options.log_severity_level = _ERRORS_ONLY
    options.enable_cpu_mem_arena = keeps_memory
    # A thread that spins between two batches would take its core from the decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
