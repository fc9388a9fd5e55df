import importlib
import zipfile

import pytest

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


def test_the_wheel_installs_one_name_with_its_recipes_and_sample(tmp_path, monkeypatch):
    backend = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / backend.build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    installed = {name.partition("/")[0] for name in names}
    assert installed == {"ipu_train", f"ipu_train-{ipu_train.__version__}.dist-info"}
    assert sum(name.endswith("-ubyte.gz") for name in names) == 4
    kernels = (ROOT / "ipu_train/runtime/native").glob("*.[hc]*")
    assert {str(path.relative_to(ROOT)) for path in kernels} < set(names)
    monkeypatch.chdir(tmp_path)
    listing = run_python(
        "from ipu_train.cli import run; run()", "--list-configs", PYTHONPATH=str(tmp_path / "site")
    )
    assert len(listing.splitlines()) == len(list((ROOT / "configs").iterdir()))
