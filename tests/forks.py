"""Running code in a new process that has TensorFlow loaded already, which saves seconds.

Each is a fork of one process that has loaded neither `ipu_train` nor any model. A test of what
happens as TensorFlow loads needs `commands.run_python` or `commands.start_process` instead.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from tests import deadlines

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])


def start_fork(code, *argv, output):
    """Starts `code` in the working directory, and sends what it prints to the file `output`."""
    arguments = code, list(map(str, argv)), dict(os.environ), str(output)
    process = _CONTEXT.Process(target=_execute, args=arguments, daemon=True)
    process.start()
    return process


def run_fork(code, *argv):
    """Runs `code` to its end, and returns what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "output")
        process = start_fork(code, *argv, output=output)
        process.join(deadlines.SECONDS)
        if process.is_alive():
            process.kill()
            raise TimeoutError(errors_beside(output))
        assert process.exitcode == 0, errors_beside(output)
        return output.read_text("utf-8")


def errors_beside(output):
    """What the process that printed to `output` wrote to stderr."""
    return Path(f"{output}.err").read_text("utf-8")


def _execute(code, argv, environment, output):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in ((1, output), (2, f"{output}.err")):
        with open(path, "wb") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = argv
    exec(code, {"__name__": "__main__"})
