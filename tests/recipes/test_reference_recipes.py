"""Each of Graphcore's recipes takes a weight update, emulated and through the double."""

import pytest
import yaml

from ipu_train.compat.common import KERAS_3
from ipu_train.model.families import cifar_resnet, resnet
from tests.commands import flags, summary
from tests.support import SHARED, needs_shared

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


def leave_out_repeated_blocks(monkeypatch, splits):
    """Keeps the first block of each stage, and those at which the pipeline is split."""

    def thinned(block):
        def build(factory, x, name, *args):
            is_kept = name.endswith("_block1") or any(s.startswith(f"{name}_") for s in splits)
            return block(factory, x, name, *args) if is_kept else x

        return build

    monkeypatch.setattr(resnet, "_block", thinned(resnet._block))
    monkeypatch.setattr(cifar_resnet, "_cifar_block", thinned(cifar_resnet._cifar_block))


def with_length(name):
    """Of the recipes for ResNet-50, the slow tests take one with a pipeline and one with LARS."""
    is_repeat = name.startswith("resnet50") and not name.endswith(("8k_bn_pipeline", "pod16_lars"))
    return pytest.param(name, marks=[pytest.mark.exhaustive] * is_repeat)


@pytest.mark.slow
@pytest.mark.parametrize("name", [with_length(name) for name in distinct_recipes()])
def test_takes_an_update(cli, monkeypatch, name):
    recipe = RECIPES[name]
    if name != WHOLE:
        leave_out_repeated_blocks(monkeypatch, recipe.get("pipeline-splits", ()))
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
