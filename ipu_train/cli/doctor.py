"""`ipu-train doctor`."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from typing import Iterator, Sequence

from ipu_train.cli.parser import FlagParser
from ipu_train.config.resolve import resolve
from ipu_train.errors import RunError
from ipu_train.kernels import build
from ipu_train.logs import log
from ipu_train.runtime.host import software_versions, start_tensorflow
from ipu_train.runtime.settings import RuntimeSettings

_ROW = "| {:13} | {:7} | {:>7} | {:>7} |"


def main(argv: Sequence[str]) -> None:
    parser = FlagParser(
        "doctor",
        usage="%(prog)s [--device NAME]",
        description="Trains a tiny network in each way that the device offers, and compares the\n"
        "results with stock Keras on the CPU. The output can be pasted into a bug report.",
        epilog="example:\n  ipu-train doctor --device ipu",
    )
    parser.add_option("device", "auto, ipu, ipu-model, gpu or cpu.", "NAME")
    settings = resolve(RuntimeSettings, [parser.parse(argv)[1]])
    print(*software_versions(), sep="\n", flush=True)
    log.setLevel(logging.WARNING)
    with build.leaving_the_cache_alone(), _temporary_settings_folders():
        start_tensorflow(settings)
        from ipu_train.runtime import doctor

        machine = doctor.find_machine(settings.device)
        print(f"Device: {machine.description}\n")
        print(
            _ROW.format("Check", "Result", "Error", "Limit"),
            _ROW.format(*["---"] * 4),
            sep="\n",
        )
        results = []
        for check in doctor.CHECKS:
            results.append(doctor.run_check(check, machine))
            _, status, error, _ = results[-1]
            figures = ("", "") if error is None else (f"{error:.1e}", f"{check.limit:.0e}")
            print(_ROW.format(check.name, status, *figures), flush=True)
    print("", *(f"- {x.name}: {x.note}" for x in results if x.note), sep="\n")
    failed = [x.name for x in results if x.status == "FAILED"]
    if failed:
        raise RunError(f"These checks failed: {', '.join(failed)}. Please report the output above.")
    print("Every check that ran has passed.")


@contextlib.contextmanager
def _temporary_settings_folders() -> Iterator[None]:
    """Keeps Keras and Matplotlib from writing to the home folder as they are imported."""
    unset = {"KERAS_HOME", "MPLCONFIGDIR"} - set(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(dict.fromkeys(unset, folder))
        try:
            yield
        finally:
            for name in unset:
                del os.environ[name]
