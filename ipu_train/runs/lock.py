"""The lock that keeps a second process out of a run directory.

Only a lock that the system holds will do, because it ends with its process. A marker file would
outlive a killed run, and no other host could tell that it is stale.
"""

from __future__ import annotations

import contextlib
import errno
import logging
from pathlib import Path
from typing import Iterator

import filelock

from ipu_train.errors import UserError
from ipu_train.files import reporting_write_errors

log = logging.getLogger(__name__)

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def lock_folder(folder: Path) -> contextlib.ExitStack:
    """Locks a folder until the result is closed, or refuses one that another process has locked."""
    held = contextlib.ExitStack()
    with reporting_write_errors(folder):
        try:
            held.enter_context(_system_lock(folder.absolute() / ".lock"))
        except (BlockingIOError, filelock.Timeout):
            raise UserError(
                f"{folder} is in use by another process. Wait for it, or use another --run-dir."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            log.warning("This file system has no locks: keep other runs out of %s.", folder)
    return held


@contextlib.contextmanager
def _system_lock(path: Path) -> Iterator[None]:
    try:
        import fcntl
    except ImportError:  # Windows
        with filelock.FileLock(path, timeout=0, thread_local=False):
            yield
        return
    # Where flock fails, filelock falls back on a marker file, or reports the lock as taken.
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked process may still have the file open.
