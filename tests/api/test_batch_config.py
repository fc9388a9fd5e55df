import dataclasses

import pytest

from ipu_train import BatchConfig


def test_either_size_gives_the_other():
    assert BatchConfig(8, 2, 16) == BatchConfig(8, 2, global_batch_size=256)
    assert BatchConfig(8, 2, 16).global_batch_size == 256
    assert BatchConfig(8, 2, 16).num_micro_batches_per_weight_update == 32


@pytest.mark.parametrize(("asked", "used"), [(1, 16), (23, 16), (24, 32), (41, 48)])
def test_rounds_to_the_nearest_count_with_a_warning(asked, used):
    with pytest.warns(UserWarning, match=f"using {used}"):
        assert BatchConfig(8, 2, global_batch_size=asked).global_batch_size == used


@pytest.mark.parametrize("sizes", [{}, {"gradient_accumulation_count": 2, "global_batch_size": 2}])
def test_takes_exactly_one_size(sizes):
    with pytest.raises(ValueError, match="exactly one"):
        BatchConfig(**sizes)


@pytest.mark.parametrize("value", [0, -1, 1.5, True, "2"])
@pytest.mark.parametrize(
    "name", ["micro_batch_size", "num_replicas", "gradient_accumulation_count"]
)
def test_names_a_bad_value(name, value):
    with pytest.raises(ValueError, match=name):
        BatchConfig(**{"gradient_accumulation_count": 1, name: value})


def test_an_epoch_is_whole_updates():
    assert BatchConfig(2, 2, 3).get_num_micro_batches_per_epoch(35) == 12
    with pytest.raises(ValueError, match="global_batch_size"):
        BatchConfig(2, 2, 3).get_num_micro_batches_per_epoch(11)


def test_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        BatchConfig(1, 1, 1).num_replicas = 2
