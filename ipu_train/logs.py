"""Showing our log lines on stderr, above the progress bar."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Iterator

log = logging.getLogger("ipu_train")

# Each control character's picture, or a replacement mark for those that have none.
_SHOWN = {
    **{code: 0x2400 + code for code in range(32) if chr(code) not in "\t\n"},
    **dict.fromkeys([*range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0xD800, 0xE000)], 0xFFFD),
}


def printable(text: str) -> str:
    """Replaces each character that a terminal would obey with a picture of it."""
    return text if text.isprintable() else text.translate(_SHOWN)


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        tqdm.write(prefix + printable(record.getMessage()), sys.stderr)


def _is_not_about_retracing(record: logging.LogRecord) -> bool:
    """Filters a false warning, which TensorFlow gives for several runs in one process."""
    return "triggered tf.function retracing" not in str(record.msg)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Shows our log on stderr, unless the program has given our logger its own handler or level."""
    with contextlib.ExitStack() as stack:
        if not log.handlers:
            handler = _AboveProgressBar()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(setattr, log, "propagate", log.propagate)
            log.propagate = False
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
            stack.callback(log.setLevel, logging.NOTSET)
        tensorflow = logging.getLogger("tensorflow")
        tensorflow.addFilter(_is_not_about_retracing)
        stack.callback(tensorflow.removeFilter, _is_not_about_retracing)
        yield


@contextlib.contextmanager
def silenced_stderr() -> Iterator[None]:
    """Silences stderr, also for C++ code, which writes straight to the file descriptor."""
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(stderr, 2)
        os.close(stderr)
