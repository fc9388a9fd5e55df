"""Choosing a pipeline's splits, and estimating its memory."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from ipu_train import build_model
from ipu_train.runtime.balancing import _least_worst, plan_stages
from tests.commands import final_state, settings_of, short_run
from tests.support import assert_all_close


def chosen_splits(log):
    return yaml.safe_load(re.search(r"^pipeline-splits: .*", log, re.M)[0])["pipeline-splits"]


@pytest.mark.parametrize("seed", range(20))
def test_the_search_finds_what_trying_every_split_does(seed):
    generator = np.random.default_rng(seed)
    stages, borders = generator.integers(2, 5), generator.integers(6, 10)
    costs = list(generator.uniform(1, 9, (stages, borders, borders)))

    def worst(inner):
        edges = [0, *inner, borders - 1]
        return max(cost[a, b] for cost, a, b in zip(costs, edges, edges[1:]))

    least, found = _least_worst(costs)
    assert found == sorted(set(found))
    every = itertools.combinations(range(1, borders - 1), stages - 1)
    assert least == worst(found) == min(map(worst, every))


@pytest.mark.slow_on_keras_3
def test_the_logged_line_is_a_recipe_for_the_same_balanced_run(cli):
    options = {"model_name": "cifar_resnet8", "num_epochs": 1, "recomputation": True}
    options.update(global_batch_size=24, weight_updates_per_epoch=1)
    log = cli.train(**options, pipeline_stages=3).err
    shares = list(map(int, re.findall(r"about (\d+)% of the compute", log)))
    assert len(shares) == 3
    assert max(shares) <= 45
    again = cli.train(**options, pipeline_splits=chosen_splits(log), run_dir="again").err
    assert re.findall("Stage .*", again) == re.findall("Stage .*", log)
    assert_all_close(final_state("again"), final_state(), 0)
    assert "would need" not in log


def test_asking_for_one_stage_gives_the_estimate(cli):
    Path("file").touch()  # No run directory can be made in it, so nothing is trained.
    asked, unasked = (cli(*short_run(pipeline_stages=n, run_dir="file/run")).err for n in (1, None))
    assert re.search(r"Stage 0 on IPU 0, .* about 100% of the compute, and [\d.]+ MiB", asked)
    assert "Stage 0" not in unasked


def test_stages_that_share_an_ipu_get_a_smaller_share_each():
    model = build_model("cifar_resnet20", (32, 32, 3), 10)

    def multiplications(mapping):
        options = {"pipeline_stages": 3, "device_mapping": mapping, "micro_batch_size": 16}
        settings = settings_of(**options, pipeline_schedule="Sequential", device="cpu").runtime
        by_stage = [
            sum(
                np.prod(x.kernel.shape) * np.prod(x.output.shape[1:-1])
                for x in stage.layers
                if hasattr(x, "kernel")
            )
            for stage in plan_stages(model, settings, None)
        ]
        return np.divide(by_stage, sum(by_stage))

    alone, shared = multiplications([0, 1, 2]), multiplications([0, 1, 0])
    assert shared[0] < alone[0]
    assert shared[2] < alone[2]
    assert shared[1] > max(shared[0], shared[2])


def test_a_stage_too_large_for_an_ipu_gets_a_warning(cli):
    options = {"image_size": 96, "micro_batch_size": 1024, "global_batch_size": 4096}
    Path("file").touch()  # No run directory can be made in it, so nothing is trained.
    outcome = cli(*short_run(**options, pipeline_stages=2, run_dir="file/run"))
    assert re.search(r"warning: Stage (\d) would need about \d+ MiB on IPU \1", outcome.err)


def test_stages_and_splits_displace_each_other(cli):
    recipe = ["--config", "ipu_imagenet_resnet50_pod16_lars"]
    options = cli.options(*recipe, "--pipeline-stages", 2, "--dbn-replica-group-size", 1)
    assert (options["pipeline-splits"], options["device-mapping"]) == ([], [])
    assert cli.options(*recipe, "--pipeline-stages", 7)["device-mapping"] == [0] * 7
    assert not cli.options(*recipe, "--pipeline-stages", 1)["recomputation"]
    cli(*recipe, "--pipeline-stages", 2, "--pipeline-splits", "a").refused("only one")
    too_many = {"pipeline_stages": 30, "pipeline_schedule": "Sequential"}
    cli(*short_run(**too_many)).refused("at most 11")
