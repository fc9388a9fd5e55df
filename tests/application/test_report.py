"""The page that a run leaves in `report.html`."""

from pathlib import Path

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
    assert "<td>&#34;&gt;&lt;i&gt;</td><td>2</td>" in page()
    assert "<td>{{ 6 * 7 }}</td><td>2</td>" in page()
    assert f"<b>{summary()['validation_accuracy']:.2%}</b>accuracy on 4 images" in page()


def test_a_run_without_validation_has_no_class_sections(cli):
    cli.train(num_epochs=1)
    assert "The model was not validated." in page()
    assert "3 weight updates" in page()
    headings = [part.partition("</h2>")[0] for part in page().split("<h2>")[1:]]
    assert headings == ["Data", "Options"]
