"""Each of Graphcore's recipes takes a weight update, emulated and through the double."""

import pytest
import yaml

from ipu_train.compat.common import KERAS_3
from tests.commands import flags, summary
from tests.support import SHARED, needs_shared

pytestmark = needs_shared

COLLECTION = SHARED / "reference" / "configs.yml"
RECIPES = yaml.safe_load(COLLECTION.read_text()) if COLLECTION.is_file() else {}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("resnet")])
def test_takes_an_update(cli, name):
    recipe = RECIPES[name]
    shrunk = flags(
        config_path=COLLECTION,
        config=name,
        device="cpu" if KERAS_3 else "ipu",
        synthetic_data="host",
        image_size=8,
        # Batch norm over two values gives huge gradients, and the double's float16 cannot saturate.
        micro_batch_size=2 if KERAS_3 else 8,
        num_replicas=min(recipe.get("num-replicas", 1), 2),
        gradient_accumulation_count=8 if recipe.get("pipeline-schedule") == "Grouped" else 1,
        num_epochs=1,
        weight_updates_per_epoch=1,
        validation=False,
        recalibrate_batches=0,
        ckpts_per_epoch=0,
        run_dir="run",
    )
    cli.ok(*shrunk)
    assert (summary()["weight_updates"], summary()["skipped_updates"]) == (1, 0)
