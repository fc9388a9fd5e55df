"""The page that a run leaves in `report.html`."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ipu_train.model.architecture import Architecture
from ipu_train.results.report import ReportedRun, write_report
from ipu_train.results.report.gallery import heat_map_count
from ipu_train.tasks.single_label import SingleLabel
from tests.arrays import examples_of
from tests.commands import summary, write_pictures


def page():
    return Path("run/report.html").read_text("utf-8")


def test_every_value_is_escaped_and_none_is_taken_for_a_template(cli, monkeypatch):
    from ipu_train.results.report import charts

    monkeypatch.setattr(charts, "curves", lambda *_: '"><i>')
    classes = ['"><i>', "{{ 6 * 7 }}"]
    write_pictures(Path("data/train"), classes)
    write_pictures(Path("data/val"), classes, count=2)
    cli.train(dataset="folder", dataset_path="data", validation=True, wandb_run_name="<i>")
    assert "<i>" not in page()
    assert ">&#34;&gt;&lt;i&gt;</td><td>2</td>" in page()
    assert ">{{ 6 * 7 }}</td><td>2</td>" in page()
    assert f"<b>{summary()['validation_accuracy']:.2%}</b>accuracy on 4 images" in page()


def test_a_run_without_validation_has_no_class_sections(cli):
    cli.train(num_epochs=1)
    assert "The model was not validated." in page()
    assert "3 weight updates" in page()
    headings = [part.partition("</h2>")[0] for part in page().split("<h2>")[1:]]
    assert headings == ["Data", "Options"]


@pytest.mark.parametrize("count", [3, 21, 201])
def test_confusions_are_named_in_full_for_any_number_of_classes(tmp_path, count):
    classes = [f"A long prefix that all classes share, 車 {x}" for x in range(count)]
    labels, predicted = np.array([0, 0, 0, 1, 2]), np.array([0, 2, 2, 1, 1])
    evaluation = SingleLabel().evaluate(np.eye(count)[predicted], labels)
    scores = {**evaluation.scores(), "per_class": evaluation.per_class(classes), "device": "cpu"}
    scores.update(weight_updates=1, skipped_updates=0, images_per_second=1, precision="32.32")
    architecture = Architecture("toy_model", (4, 4, 1), classes, {}, "unit")
    images = examples_of(np.zeros((5, 4, 4, 1), np.uint8), labels, also_scored=True)
    files = SimpleNamespace(report=tmp_path / "report.html", metrics=tmp_path / "metrics.jsonl")
    files.read_manifest = lambda: SimpleNamespace(chosen_by="validation")
    write_report(
        files,
        ReportedRun(architecture, "data", images, {}, [], []),
        scores,
        [],
        evaluation,
    )
    rows = [
        re.findall("<td.*?>(.*?)</td>", x) for x in files.report.read_text("utf-8").split("<tr>")
    ]
    if count == 3:
        assert ["0", classes[0], "1", "", "2"] in rows
        assert ["2", classes[2], "", "1", ""] in rows
    else:
        assert rows.index([classes[0], classes[2], "2"]) < rows.index([classes[2], classes[1], "1"])


def test_a_larger_model_gets_fewer_heat_maps():
    assert [heat_map_count(x * 10**6) for x in (0, 25, 50, 1000)] == [24, 24, 12, 6]
