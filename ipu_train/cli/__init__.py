"""The command line: a file for each command, which parses, calls the API and prints."""

from __future__ import annotations

import os
import sys
import warnings
from typing import NoReturn, Sequence

from ipu_train.cli import compare, doctor, evaluate, export, inspect, predict, train
from ipu_train.errors import RunError, UserError, suggestion
from ipu_train.logs import log, logging_to_stderr
from ipu_train.runtime.host import spare_keras_extras
from ipu_train.training.signals import Interrupted

COMMANDS = {
    "train": train,
    "inspect": inspect,
    "evaluate": evaluate,
    "predict": predict,
    "compare": compare,
    "export": export,
    "doctor": doctor,
}


def run() -> NoReturn:
    spare_keras_extras()
    status = main(sys.argv[1:])
    if "TF_CONFIG" in os.environ:
        # TensorFlow's own shutdown hangs or aborts once another worker is gone.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main(argv: Sequence[str]) -> int:
    """Runs a command, and returns its exit status: 2 for a mistake, 1 for a failed run."""
    with logging_to_stderr(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # Our own checks name what matters.
        warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
        try:
            name, *rest = argv if argv and not argv[0].startswith("-") else ("train", *argv)
            if name not in COMMANDS:
                hint = suggestion(name, COMMANDS) or " To train by a recipe, use --config NAME."
                raise UserError(f"Unknown command {name}; there are {', '.join(COMMANDS)}.{hint}")
            COMMANDS[name].main(rest)
        except (UserError, RunError) as error:
            log.error("%s", error)
            return 2 if isinstance(error, UserError) else 1
        except Interrupted as interruption:
            log.info("%s", interruption)
            return interruption.exit_status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return 141
    return 0
