"""Which images `evaluate` scores, and in which groups."""

from dataclasses import replace

import numpy as np
import pytest

from ipu_train import UserError
from ipu_train.data import holdout
from ipu_train.data.examples import Examples
from ipu_train.data.images.base import Images
from ipu_train.data.lineage import Lineage
from ipu_train.results.onnx_scoring import without_trained
from ipu_train.results.scored_groups import with_scored_groups
from ipu_train.results.training_filter import TrainingFilter
from tests.folders import load, write


def digests(count, seed):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


class Numbered(Images):
    def name(self, index):
        return f"{index}.png"


def scored(own):
    return Examples.of("ab", Numbered(own, own), np.zeros(len(own)), ["validation"] * len(own))


def group_sizes(examples):
    return sorted(np.unique(examples.validation.groups, return_counts=True)[1])


def test_evaluate_takes_the_runs_groups_and_finds_those_of_new_images(tmp_path):
    write(tmp_path / "own/{a,b}/{p,q,r,s,t}_{1,2,3}.png", tmp_path / "new/{a,b}/{u,v}_{1,2}.png")
    pattern = {"group_pattern": r"([ab]/\w)_"}
    recorded = holdout.hold_out(load(tmp_path / "own", **pattern), 0.2)

    def sizes(found):
        examples = holdout.for_scoring(found, recorded, Lineage().after(recorded))
        return group_sizes(with_scored_groups(examples, recorded))

    assert sizes(load(tmp_path / "own", group_column="none")) == group_sizes(recorded) == [3, 3]
    assert sizes(load(tmp_path / "new", **pattern)) == [2, 2, 2, 2]


def test_a_filter_knows_every_digest_in_under_four_bytes_and_few_others():
    trained = digests(20_000, 0)
    text = TrainingFilter.of(trained).to_text()
    seen = TrainingFilter.from_text(text)
    assert len(text) < 4 * len(trained)
    assert seen.matches(trained).all()
    assert seen.false_match_rate < 1e-4
    assert seen.matches(digests(500_000, 1)).mean() == pytest.approx(seen.false_match_rate, 0.5)


def test_a_stored_filter_keeps_its_meaning():
    content = TrainingFilter.of(np.array([2**63 + 12345], np.uint64)).content
    state = 2**63 + 12345
    places = {(state * 0x9E3779B97F4A7C15**n % 2**64 >> 32) % 8192 for n in range(1, 15)}
    assert set(np.flatnonzero(np.unpackbits(np.frombuffer(content, np.uint8)))) == places


def test_an_export_scores_no_training_image_and_refuses_no_folder_for_false_matches():
    trained = digests(5_000, 0)
    seen = TrainingFilter.of(trained)
    mixed = scored(np.r_[digests(50_000, 1), trained[-1:]])
    kept, warnings = without_trained(mixed, seen, set(), "new")
    assert not kept.are_among(trained).any()
    assert len(kept) > 49_980
    assert "are not scored" in warnings[0]
    resaved = replace(scored(digests(10, 2)), pixel_digests=np.r_[digests(5, 3), trained[-5:]])
    with pytest.raises(UserError, match="trained on some of the images in new"):
        without_trained(resaved, seen, set(), "new")


def test_an_older_export_goes_by_its_sample_and_says_so():
    examples = scored(digests(10, 0))
    assert "Export its run again" in without_trained(examples, None, {1}, "new")[1][0]
    with pytest.raises(UserError, match="trained on some"):
        without_trained(examples, None, {int(examples.digests[3])}, "new")
