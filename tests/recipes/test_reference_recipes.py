"""Each of Graphcore's recipes takes a weight update, emulated and through the double."""

import pytest
import yaml

from ipu_train.compat.common import KERAS_3
from tests.commands import flags, summary
from tests.support import SHARED, needs_shared
from tests.thinning import thin_resnets

pytestmark = needs_shared

COLLECTION = SHARED / "reference" / "configs.yml"
RECIPES = yaml.safe_load(COLLECTION.read_text()) if COLLECTION.is_file() else {}
# The depth decides the time. This recipe's network stays whole, in pure float16.
WHOLE = "resnet50_infer_test"


def distinct_recipes():
    """One of each set that differs only in the sizes that the test replaces."""
    sizes = {"micro-batch-size": None, "global-batch-size": None}
    found = {
        yaml.safe_dump({**recipe, **sizes, "num-replicas": replicas_of(recipe)}): name
        for name, recipe in RECIPES.items()
        if name.startswith("resnet")
    }
    return list(found.values())


def replicas_of(recipe):
    return min(recipe.get("num-replicas", 1), 2)


def blocks_to_keep(splits):
    """Those at which the pipeline is split, and the first."""
    return lambda block: block == "conv2_block1" or any(x.startswith(f"{block}_") for x in splits)


@pytest.mark.slow
@pytest.mark.parametrize("name", distinct_recipes())
def test_takes_an_update(cli, monkeypatch, name):
    recipe = RECIPES[name]
    if name != WHOLE:
        thin_resnets(monkeypatch, blocks_to_keep(recipe.get("pipeline-splits", ())))
    shrunk = flags(
        config_path=COLLECTION,
        config=name,
        device="cpu" if KERAS_3 else "ipu",
        synthetic_data="host",
        image_size=8,
        # Batch norm over two values gives huge gradients, and the double's float16 cannot saturate.
        micro_batch_size=2 if KERAS_3 else 8,
        num_replicas=replicas_of(recipe),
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
