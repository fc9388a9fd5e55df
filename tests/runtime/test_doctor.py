"""`ipu-train doctor`, and the run of the tests that use an IPU."""

import os
import re
import subprocess
import sys

import pytest
import tensorflow as tf

from ipu_train.runtime import doctor
from ipu_train.runtime.objective import Objective
from tests import deadlines
from tests.places import ROOT


def verdicts(outcome):
    return dict(re.findall(r"(?m)^\| (\w.*?) +\| (passed|FAILED|skipped)", outcome.out))


def only(monkeypatch, *names):
    monkeypatch.setattr(doctor, "CHECKS", [x for x in doctor.CHECKS if x.name in names])


@pytest.mark.slow
def test_a_cpu_passes_and_no_file_is_left(cli):
    outcome = cli.ok("doctor", "--device", "cpu")
    assert list(verdicts(outcome)) == [x.name for x in doctor.CHECKS]
    assert list(verdicts(outcome).values()).count("passed") >= 7
    assert tf.__version__ in outcome.out
    assert not os.listdir()


def test_ipus_pass(cli, device):
    found = verdicts(cli.ok("doctor", "--device", device))
    rows = ("plain", "accumulated", "float16", "pure float16", "transformer")
    assert {found[x] for x in rows} == {"passed"}


def test_a_layer_norm_that_stays_in_float16_fails_its_row(cli, machine, monkeypatch):
    only(monkeypatch, "transformer")
    monkeypatch.setattr("ipu_train.runtime.ipu.models.widen_layer_norms", lambda _: None)
    monkeypatch.setattr("ipu_train.optimizers.wrappers.widen_layer_norms", lambda _: None)
    outcome = cli("doctor", "--device", "ipu")
    assert verdicts(outcome) == {"transformer": "FAILED"}
    assert "the largest error is in" in outcome.out


def test_a_wrong_update_fails_the_row_that_has_it(cli, monkeypatch):
    only(monkeypatch, "plain", "replicas")
    losses = Objective.losses
    open_devices = doctor.open_devices

    def with_a_fault_on_replicas(settings):
        scale = 1.01 if settings.batch.num_replicas > 1 else 1
        monkeypatch.setattr(Objective, "losses", lambda *x: scale * losses(*x))
        return open_devices(settings)

    monkeypatch.setattr(doctor, "open_devices", with_a_fault_on_replicas)
    outcome = cli("doctor", "--device", "cpu")
    assert (outcome.status, verdicts(outcome)) == (1, {"plain": "passed", "replicas": "FAILED"})
    assert "failed: replicas." in outcome.err


def test_an_error_fails_its_row_and_the_others_still_run(cli, machine, monkeypatch):
    only(monkeypatch, "plain", "replicas", "pipelined")
    machine.attached_ipus = 1
    monkeypatch.setattr(Objective, "losses", lambda *_: 1 / 0)
    outcome = cli("doctor")
    assert verdicts(outcome) == {"plain": "FAILED", "replicas": "skipped", "pipelined": "skipped"}
    assert all(x in outcome.out for x in ("Device: 1 IPU", "ZeroDivisionError", "needs two"))


def test_a_missing_device_is_named_below_the_versions(cli, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: [])
    outcome = cli("doctor", "--device", "gpu")
    outcome.refused("sees no GPU")
    assert "Python 3." in outcome.out


def test_missing_and_busy_ipus_are_named(cli, machine):
    machine.busy = True
    assert "Too few IPUs are free" in cli("doctor", "--device", "ipu").err
    machine.attached_ipus = 0
    cli("doctor", "--device", "ipu").refused("No IPU is attached")


def test_the_hardware_run_takes_the_ipu_tests_alone_and_skips_for_too_few_ipus(machine):
    plugins = ["-p", "tests.ipu_double.plugin", "-p", "xdist", "-n", "2", "-p", "no:cacheprovider"]
    chosen = ["tests/api/test_on_ipus.py", "-m", "ipu", "-k", "fit_and_evaluate or graphcores"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *plugins, "--device", "ipu", *chosen],
        cwd=ROOT,
        env={**os.environ, "DOUBLE_IPUS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        timeout=deadlines.SECONDS,
    )
    for words in ("Poplar SDK: ", "IPU tests: 1 IPU", "needs 2 IPUs", "1 passed, 1 skipped"):
        assert words in result.stdout, result.stdout
    assert "workers" not in result.stdout
