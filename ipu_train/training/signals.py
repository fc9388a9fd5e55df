"""Turning Ctrl-C and SIGTERM into a request to save and stop between two updates."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any


class Interrupted(KeyboardInterrupt):
    """It stops a program's loop over runs as Ctrl-C would.

    `signal_number` is None on a worker that stops because another was asked to.
    """

    def __init__(self, signal_number: int | None, update: int) -> None:
        super().__init__(
            f"Stopped and saved after update {update}. The same command resumes the run."
        )
        self.exit_status = 128 + (signal_number or signal.SIGTERM)


class StopRequest(contextlib.ExitStack):
    """While open, notes the first signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        super().__init__()
        self.signal: int | None = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: Any) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
