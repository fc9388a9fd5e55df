"""The run directory's lock ends with its process, whatever the file system can do."""

import errno
import fcntl
import os

import pytest

from ipu_train.errors import UserError
from ipu_train.runs.lock import lock_folder


def test_a_folder_is_locked_until_its_lock_is_closed(tmp_path):
    with lock_folder(tmp_path), pytest.raises(UserError, match="in use by another process"):
        lock_folder(tmp_path)
    lock_folder(tmp_path).close()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_run_killed_on_another_host_is_not_in_the_way(
    tmp_path, monkeypatch, caplog, number
):
    def unsupported(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / ".lock").write_text("4242\nanother-host\n")
    with lock_folder(tmp_path):
        assert "has no locks" in caplog.text
