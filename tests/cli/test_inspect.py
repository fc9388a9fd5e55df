"""`inspect` says of a folder what a run's log does."""

from pathlib import Path

from tests.commands import run_python
from tests.folders import write


def test_the_log_and_inspect_say_what_was_understood(cli):
    write("data/train/cat/{1,2,3,4,5}.png", "data/train/dog/{1,2}.png", "data/test/{1,2,3}.png")
    Path("data/train/cat/6.png").write_bytes(Path("data/train/cat/1.png").read_bytes())
    Path("data/train/dog/scan.dcm").touch()
    said = [
        "2 classes: cat, dog.",
        "Training: 6 images (1 to 5 a class) from data/train.",
        "Validation: 2 images (1 a class) from data/train, held out.",
        "Grouped by exact copies: 2 images in 1 group, such as data/train/cat/1.png and "
        "data/train/cat/6.png.",
        "Skipped 3 files: in data/test, where nothing gives them a class.",
        "Skipped 1 file: in DICOM, which is not read.",
    ]
    options = {"global_batch_size": 4, "num_epochs": 1, "validation": True}
    log = cli.train(dataset="folder", dataset_path="data", **options).err
    code = "import sys; from ipu_train import cli; assert not cli.main(['inspect', 'data'])"
    shown = run_python(f"{code}; assert 'tensorflow' not in sys.modules")
    assert shown.splitlines()[:6] == said
    assert "\n".join(said) in log
    for line in ("cat has 5.0 times", "Sizes: all 4 x 4", "cat/1.png = data/train/cat/6.png"):
        assert line in shown
    cli("inspect", "data", "--num-epochs=1").refused("does not take")
