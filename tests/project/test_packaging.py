import importlib
import re
import runpy
import sys
import zipfile

import pytest
from packaging.specifiers import SpecifierSet

import ipu_train
from tests.commands import run_python
from tests.support import ROOT


@pytest.mark.parametrize(
    "name", ["batch_config", "model", "normalization.batch_norm", "optimizers.loss_scale_optimizer"]
)
def test_the_root_modules_give_the_packages_own_objects(name):
    module = importlib.import_module(name)
    assert module.__all__
    assert all(getattr(module, each) is getattr(ipu_train, each) for each in module.__all__)


@pytest.mark.parametrize(
    ("minor", "supported"), [(7, False), (8, True), (9, False), (10, False), (11, True), (14, True)]
)
def test_pip_and_a_checkout_accept_the_same_pythons(monkeypatch, minor, supported):
    required = re.search('requires-python = "(.*)"', (ROOT / "pyproject.toml").read_text("utf-8"))
    assert (f"3.{minor}.1" in SpecifierSet(required[1])) == supported
    monkeypatch.delitem(sys.modules, "ipu_train.version")  # The package imports it.
    monkeypatch.setattr(sys, "version_info", (3, minor, 1))
    if supported:
        runpy.run_module("ipu_train.version")
    else:
        with pytest.raises(ImportError, match=rf"on Python 3\.{minor}\. Use Python 3\.11"):
            runpy.run_module("ipu_train.version")


def test_the_wheel_installs_one_name_with_its_recipes_and_sample(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    installed = {name.partition("/")[0] for name in names}
    assert installed == {"ipu_train", f"ipu_train-{ipu_train.__version__}.dist-info"}
    assert sum(name.endswith("-ubyte.gz") for name in names) == 4
    assert any(name.endswith("/report/report.html.jinja") for name in names)
    kernels = {str(x.relative_to(ROOT)) for x in (ROOT / "ipu_train/kernels").glob("*.[hc]*")}
    assert "ipu_train/kernels/ops.cc" in kernels and kernels < set(names)
    monkeypatch.chdir(tmp_path)
    listing = run_python(
        "from ipu_train.cli import run; run()", "--list-configs", PYTHONPATH=str(tmp_path / "site")
    )
    assert len(listing.splitlines()) == len(list((ROOT / "configs").iterdir()))
