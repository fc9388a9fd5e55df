"""Compiling the kernels, and doing without them."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from ipu_train.compat.common import KERAS_3
from ipu_train.kernels import build
from tests import deadlines
from tests.commands import short_run
from tests.support import needs_keras_3


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Names a shell script in CXX, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        build, "in_background", functools.lru_cache(build.in_background.__wrapped__)
    )

    def install(script, version=1):
        path = tmp_path / "my compiler"
        path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n{script}\n')
        path.chmod(0o755)
        monkeypatch.setenv("CXX", f"'{path}'")
        return path

    return install


WRITES_ITS_OUTPUT = 'for last; do :; done; echo built > "$last"; echo >> "$0.calls"'


@needs_keras_3
def test_without_a_compiler_auto_falls_back_and_native_refuses(cli, compiler):
    compiler("").unlink()
    assert "warning: Using TensorFlow's slower kernels" in cli.train(num_epochs=1).err
    cli(*short_run(cpu_kernels="native", run_dir="other")).refused("install g++")
    assert not Path("other").exists()


def test_auto_leaves_the_sdks_tensorflow_its_own_kernels():
    assert build.wanted("auto") is KERAS_3


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'x.h:1: error: no OpenMP' >&2; echo note >&2; exit 1", "error: no OpenMP"),
        (WRITES_ITS_OUTPUT, "file too short"),
    ],
)
def test_a_failed_build_names_its_cause(cli, compiler, script, message):
    compiler(script)
    cli(*short_run(cpu_kernels="native")).refused(message)
    assert not list(Path("cache/ipu-train").glob(".partial*"))


def test_kernels_are_compiled_once_for_each_kind_of_cpu_and_compiler(compiler, monkeypatch):
    calls = Path(f"{compiler(WRITES_ITS_OUTPUT)}.calls")
    first, count = build.library(), len(calls.read_text())
    assert (build.library(), len(calls.read_text())) == (first, count)
    compiler(WRITES_ITS_OUTPUT, version=2)
    upgraded = build.library()
    monkeypatch.setattr(build, "cpu_flags", lambda: {"another"})
    assert len({first, upgraded, build.library()}) == 3


def test_the_library_exports_no_symbol():
    command = ["nm", "--dynamic", "--defined-only", build.library()]
    assert subprocess.check_output(command, text=True, timeout=deadlines.SECONDS) == ""


@needs_keras_3
def test_on_macos_one_quiet_line_says_that_they_do_not_apply(cli, compiler, monkeypatch):
    monkeypatch.setattr(build, "sys", Mock(platform="darwin", version_info=sys.version_info))
    lines = cli.train(num_epochs=1, validation=True, recalibrate_batches=1).err.splitlines()
    assert [line for line in lines if "kernels" in line] == [
        "Using TensorFlow's CPU kernels. Ours do not apply here: they are written for Linux."
    ]


def test_an_unwritable_cache_is_done_without(compiler):
    compiler(WRITES_ITS_OUTPUT)
    Path(os.environ["XDG_CACHE_HOME"]).write_text("a file")
    assert build.library().read_bytes().startswith(b"built\n")
