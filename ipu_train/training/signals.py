"""Turning Ctrl-C, SIGTERM and their kin into a request to save and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Iterator

# Schedulers send these ahead of a time limit, and a closed terminal sends the first.
# Windows has only the last, for Ctrl-Break.
_NAMES = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGQUIT", "SIGBREAK")
_WARNINGS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    """Raised once a run has saved and stopped. It ends a program's loop over runs, as Ctrl-C does.

    `signal_number` is None on a worker that stops because another was asked to.
    """

    def __init__(self, signal_number: int | None, update: int) -> None:
        super().__init__(
            f"Stopped and saved after update {update}. The same command resumes the run."
        )
        self.exit_status = 128 + (signal_number or signal.SIGTERM)


class Abandoned(BaseException):
    """Ends work that a resumed run can do again."""


class StopRequest(contextlib.ExitStack):
    """While open, notes the first signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        super().__init__()
        self.signal: int | None = None
        self._abandons = False

    def __enter__(self) -> StopRequest:
        if threading.current_thread() is threading.main_thread():
            # `nohup`, or the program that calls us, may have its own use for the others.
            unclaimed = [x for x in _WARNINGS if signal.getsignal(x) is signal.SIG_DFL]
            for number in (signal.SIGINT, signal.SIGTERM, *unclaimed):
                self.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Inside, a signal raises `Abandoned` without waiting."""
        try:
            self._abandons = True
            if self.signal is not None:
                raise Abandoned
            yield
        finally:
            self._abandons = False

    def _note(self, number: int, _: object) -> None:
        if self.signal is not None and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
        if self._abandons:
            self._abandons = False
            raise Abandoned
