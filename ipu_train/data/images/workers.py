"""Running a function on every core, in Python processes of our own.

Decoding a small image holds Python's lock, so threads do not help. `multiprocessing` would fork
TensorFlow's threads, or run the user's script again.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Generator, Iterable, TypeVar

from ipu_train.errors import RunError

Task = TypeVar("Task")
Answer = TypeVar("Answer")

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.serve()"


class WorkerDiedError(RunError):
    def __init__(self) -> None:
        super().__init__("A process that decodes images has died, as it does without memory.")


class Worker:
    """A process that takes one task at a time. It ends when we close its input, or die."""

    def __init__(self) -> None:
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C lets a run finish its update, which needs its images. The flag is for Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert process.stdin and process.stdout
        self._tasks, self._results = process.stdin, process.stdout

    def call(self, function: Callable[[Task], Answer], task: Task) -> Answer:
        try:
            pickle.dump((function, task), self._tasks)
            self._tasks.flush()
            result, error = pickle.load(self._results)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerDiedError from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self._process.communicate()


def mapped(
    function: Callable[[Task], Answer], tasks: Iterable[Task], cores: int, in_processes: bool
) -> Generator[Answer, None, None]:
    """Maps `function` over `tasks` on threads or in processes, a little ahead of the reader."""
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def call_worker(task: Task) -> Answer:
        worker = idle.get()
        try:
            return worker.call(function, task)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(cores if in_processes else 0):
            idle.put(stack.enter_context(contextlib.closing(Worker())))
        threads = stack.enter_context(ThreadPoolExecutor(cores))
        pending: collections.deque[Future[Answer]] = collections.deque()
        for task in tasks:
            pending.append(threads.submit(call_worker if in_processes else function, task))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def serve() -> None:
    """The main loop of a worker."""
    with contextlib.suppress(EOFError):
        while True:
            function, task = pickle.load(sys.stdin.buffer)
            try:
                answer = function(task), None
            except Exception as error:
                answer = None, error  # type: ignore[assignment]
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
