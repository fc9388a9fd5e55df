"""A run without what only Unix has. Nothing here runs on Windows itself."""

import pytest

from tests.commands import final_state, run_python, short_run, write_pictures

WITHOUT_UNIX = """
import os, signal, sys
import tensorflow  # Its Linux build may use what it likes.

for name in ("fcntl", "resource", "termios", "pwd", "grp", "filelock"):
    sys.modules[name] = None
for name in [x for x in sys.modules if x.startswith("filelock")]:
    del sys.modules[name]
on_windows = "ABRT FPE ILL INT SEGV TERM _DFL _IGN".split()
for name in [x for x in vars(signal) if x.startswith("SIG") and x[3:] not in on_windows]:
    delattr(signal, name)
for name in "pread pwrite sched_getaffinity fork getuid geteuid killpg sysconf uname".split():
    delattr(os, name)

from ipu_train import cli
from ipu_train.kernels import build
from ipu_train.training.progress import ProgressDisplay

build.sys = type("Windows", (), {"platform": "win32", "version_info": sys.version_info})
ProgressDisplay.show = lambda _, update, *__: update == 2 and signal.raise_signal(signal.SIGINT)
print(cli.main(sys.argv[1:]), cli.main(sys.argv[1:]))
"""


@pytest.mark.slow_on_keras_3
def test_a_run_trains_is_stopped_and_resumes(tmp_path):
    write_pictures(tmp_path / "data")
    flags = short_run(dataset="folder", dataset_path=tmp_path / "data", run_dir=tmp_path / "run")
    assert run_python(WITHOUT_UNIX, *flags).endswith("130 0\n")
    assert final_state(tmp_path / "run")["optimizer/iterations"] == 6
