"""The choice of held-out images and folds, and that a next run keeps it."""

import os
from dataclasses import replace

import numpy as np
import pytest

from ipu_train.data import splitting
from ipu_train.data.discovery.names import TRAIN
from ipu_train.data.examples import SELECTION, Examples
from ipu_train.data.holdout import with_selection
from ipu_train.data.images.base import Images
from tests.folders import labelled, table
from tests.subjects import assert_held_out_whole, split, write_subjects


def table_of(labels, groups, strata=None, seed=0):
    digests = np.random.default_rng(seed).integers(0, 2**63, len(labels), np.uint64)
    examples = Examples.of("abcd", Images(digests), labels, [TRAIN] * len(labels), {TRAIN: ""})
    strata = examples.strata if strata is None else np.array(strata)
    return replace(examples, groups=np.array(groups), strata=strata)


def mixed_patients(seed):
    """Patients of uneven sizes, whose images have several labels, and one of three cameras."""
    generator = np.random.default_rng(seed)
    groups = np.repeat(np.arange(120), generator.integers(1, 8, 120))
    labels = np.where(generator.random(len(groups)) < 0.7, groups % 3, groups // 3 % 3)
    return table_of(labels, groups, groups // 9 % 3, seed)


@pytest.mark.parametrize("seed", range(10))
def test_whole_groups_give_each_class_and_stratum_its_share(seed):
    examples = mixed_patients(seed)
    chosen = splitting.held_out(examples, 0.2)
    assert set(examples.groups[chosen]).isdisjoint(examples.groups[~chosen])
    shares = np.bincount(examples.labels, chosen) / np.bincount(examples.labels)
    assert shares == pytest.approx(0.2, abs=0.02)
    cells = 3 * examples.labels + examples.strata
    assert np.bincount(cells, chosen) / np.bincount(cells) == pytest.approx(0.2, abs=0.1)


@pytest.mark.parametrize("seed", range(10))
def test_folds_keep_groups_whole_and_classes_even(seed):
    examples = mixed_patients(seed)
    folds = splitting.folds(examples, 5)
    assert all(len(set(folds[examples.groups == x])) == 1 for x in set(examples.groups))
    counts = np.bincount(examples.labels * 5 + folds).reshape(3, 5)
    assert np.ptp(counts, axis=1).max() <= 5
    assert np.bincount((3 * examples.labels + examples.strata) * 5 + folds).min() > 0


def test_the_order_of_the_rows_has_no_say():
    examples = mixed_patients(0)
    order = np.random.default_rng(0).permutation(len(examples))
    shuffled = examples.subset(order)
    assert (splitting.held_out(shuffled, 0.2) == splitting.held_out(examples, 0.2)[order]).all()
    assert (splitting.folds(shuffled, 5) == splitting.folds(examples, 5)[order]).all()


def test_a_class_of_one_group_is_never_cut():
    examples = table_of([0] * 10 + [1] * 10, [*range(10), *[10] * 10])
    assert np.bincount(examples.labels, splitting.held_out(examples, 0.2)).tolist() == [2, 0]
    assert len(set(splitting.folds(examples, 5)[10:])) == 1


def test_a_class_of_two_groups_holds_out_the_smaller():
    examples = table_of([0] * 20, [0] * 8 + [1] * 12)
    assert splitting.held_out(examples, 0.2).tolist() == [True] * 8 + [False] * 12


def test_the_images_that_decide_the_stop_are_whole_groups_of_the_training_images():
    examples = with_selection(mixed_patients(0), 0.3)
    selection = examples.of_split(SELECTION)
    assert len(selection) == pytest.approx(0.3 * len(examples), abs=5)
    assert set(selection.groups).isdisjoint(examples.train.groups)


@pytest.mark.parametrize(
    ("form", "count"), [("{0}.png", 1), ("p{0}_{1}.png", 4), ("IMG_{2:04}.png", 4), ("{2}.png", 2)]
)
def test_corrected_labels_and_new_images_leave_the_old_images_on_their_sides(form, count):
    def name_of(s, v):
        return form.format(s, v, count * s + v)

    def write_table(owners, flipped=()):
        rows = (f"{path},{'ab'[(s + (path in flipped)) % 2]}" for path, s in owners.items())
        table(" / ".join(["file,label", *rows]))

    subjects = 120 // count
    owners = write_subjects(name_of, subjects, count)
    write_table(owners)
    first = split()
    before = [set(side) for side in labelled(first)]
    added = write_subjects(
        lambda s, v: name_of(s + subjects, v), 20 // count, count, first_seed=500
    )
    owners.update({path: subject + subjects for path, subject in added.items()})
    write_table(owners, flipped=[*sorted(before[0])[::40], *sorted(before[1])[::12]])
    second = split(previous=first)
    after = [set(side) for side in labelled(second)]
    assert before[0] < after[0] and before[1] <= after[1]
    assert_held_out_whole(second, owners)


def test_subjects_that_are_found_later_overrule_the_sides_of_the_run_before():
    owners = write_subjects(lambda s, v: f"{'ab'[s % 2]}/p{s}_{v}.png")
    examples = split(previous=split(group_column="none"))
    assert_held_out_whole(examples, owners)
    assert "on another side than in the last run" in examples.provenance.notes[-1]


def test_new_images_are_held_out_once_all_the_old_ones_are_gone():
    write_subjects(lambda s, v: f"{'ab'[s % 2]}/{s}.png", 20, 1)
    first = split()
    for path in labelled(first)[1]:
        os.remove(f"data/{path}")
    assert len(split(previous=first).validation) == 4
