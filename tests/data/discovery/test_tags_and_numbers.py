"""Tables of tags and of numbers, and which task `auto` takes a table for."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from ipu_train.data.holdout import hold_out
from ipu_train.data.inspection import inspect_folder
from ipu_train.data.lineage import Lineage
from ipu_train.errors import UserError
from ipu_train.runs.data_record import DataRecord
from ipu_train.tasks import task_from_mapping
from ipu_train.tasks.reading.base import Cells
from ipu_train.tasks.reading.choice import possible_tasks
from tests.commands import settings_of
from tests.folders import labelled, load, table, write

CLASSES, TAGS, NUMBERS = "single-label", "multi-label", "regression"
GENRES = [["Drama", "Crime"], ["Drama"], ["Comedy", "Drama"], ["Crime"], ["Comedy"]]
_generator = np.random.default_rng(0)
PRICES = (_generator.lognormal(13, 0.6, 60) // 500 * 500).astype(int)
AGES = _generator.normal(45, 15, 900).clip(1, 90).astype(int)


def rows(titles, *cells, path="data/labels.csv", first=0):
    """Writes an image for each row of `cells`, and their table."""
    names = [f"i{first + n:02}.png" for n in range(len(cells))]
    write(*(f"data/{name}" for name in names))
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file", *titles.split(",")])
        for name, row in zip(names, cells):
            writer.writerow([name, *row] if isinstance(row, tuple) else [name, row])


def targets(data):
    """The targets in the order of the images' names."""
    return data.targets[sorted(range(len(data)), key=data.name)].tolist()


def read(**options):
    data = load(**options)
    return data.task.name, list(data.classes), targets(data)


GENRES_READ = (
    TAGS,
    ["Comedy", "Crime", "Drama"],
    [[0, 1, 1], [0, 0, 1], [1, 0, 1], [0, 1, 0], [1, 0, 0]],
)


@pytest.mark.parametrize(
    ("title", "cells", "tasks"),
    [
        ("price", PRICES, [NUMBERS]),
        ("target", PRICES, [NUMBERS]),
        ("Kaufpreis", np.repeat(PRICES, 4), [NUMBERS]),
        ("age", AGES, [NUMBERS]),
        ("count", np.arange(90) % 30, [NUMBERS]),
        ("label", [0, 0.33, 0.67, 1] * 9, [NUMBERS]),
        ("label", ["0", "0,33", "0,67", "1"] * 9, [NUMBERS]),
        ("label", np.arange(2000) % 1000, [CLASSES]),
        ("label", _generator.integers(0, 1000, 1500), [CLASSES]),
        ("label", np.repeat(_generator.choice(1000, 100, False), 3), [CLASSES]),
        ("sign", np.arange(200) % 43, [CLASSES]),
        ("category_id", np.repeat(PRICES, 3), [CLASSES]),
        ("banknote", [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000] * 9, [CLASSES]),
        ("target", [3, 17, 45, 102, 230, 377, 512, 640, 801, 955, 1203] * 9, [CLASSES]),
        ("gleason", ["3+3", "3+4", "4+3", "4+4"], [CLASSES]),
        ("label", ["cat", "dog", "cat/dog"], [CLASSES]),
        ("tags", ["cat", "dog", "cat/dog"], [TAGS]),
        ("label", ["cat", "dog", "cat, dog", "", "cat"], [TAGS, CLASSES]),
        ("area", [f"about {x}" for x in PRICES], [NUMBERS]),
        ("level", np.arange(50) % 5, [CLASSES]),
        ("score", np.arange(50) % 5, [CLASSES]),
        ("label", ["$1", "$5", "$20", "$100"] * 5, [CLASSES]),
        ("label", ["40x", "100x", "400x"], [CLASSES]),
        ("label", [f"{x:05}" for x in range(0, 900, 30)], [CLASSES]),
        ("label", ["golden retriever", "labrador retriever", "pug"], [CLASSES]),
        ("label", ["shirt, red", "shirt, blue", "dress, red", "dress, blue"], [CLASSES]),
        ("label", ["A+", "A-", "B+", "AB+"], [CLASSES]),
        ("label", ["cat;dog", "dog;fox", "cat;fox;owl"], [TAGS]),
        ("Target", ["16 0", "7 1 0", "5", "1", "0", "7 1", "0 1", "7", "16"], [TAGS]),
        ("Pawpularity", AGES, [NUMBERS, CLASSES]),
        ("label", PRICES, [NUMBERS, CLASSES]),
        ("class", ["1.1", "1.2", "2.1"], [NUMBERS, CLASSES]),
        ("label", ["1", "2", "5", "1,5", "2,5"], [TAGS, NUMBERS]),
        ("label", [*"abcdefghi", "orange", "juice", "orange juice"], [TAGS, CLASSES]),
    ],
)
def test_the_tasks_that_a_column_could_be_for(title, cells, tasks):
    found = possible_tasks(Cells.of({title: list(map(str, cells))}))
    assert [task.name for task in found] == tasks


def test_a_table_for_two_tasks_is_refused_until_one_is_named():
    rows("class", "1.1", "1.2", "2.5")
    with pytest.raises(UserError, match=r"--task regression .* --task single-label"):
        load()
    assert read(task=CLASSES) == (CLASSES, ["1.1", "1.2", "2.5"], [0, 1, 2])
    assert read(task=NUMBERS)[2] == np.float32([[1.1], [1.2], [2.5]]).tolist()


def test_a_task_picks_between_a_column_of_fractions_and_one_of_names():
    write("data/images/{a,b,c,d}.png")
    table("a.png  0.0  mono / b.png  0.3333  poly / c.png  0.6667  mono / d.png  1.0  poly")
    with pytest.raises(UserError, match="--task regression or single-label"):
        load()
    assert np.ravel(read(task=NUMBERS)[2]) == pytest.approx([0, 0.3333, 0.6667, 1])
    assert read(task=CLASSES)[1] == ["mono", "poly"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["$1,200", "$35,500", "$2,345"], [1200, 35500, 2345]),
        (["1 200,50", "950", "1\xa0000\xa0000"], [1200.5, 950, 1e6]),
        (["1.200,50 €", "3.400 €", "-12,5 €"], [1200.5, 3400, -12.5]),
        (["12.5%", "7 %", "0", "100%"], [12.5, 7, 0, 100]),
        (["1,200", "950", "12,345"], [1200, 950, 12345]),
        (["1,234", "1,234,567", "12,34,567"], [1234, 1234567, 1234567]),
        (["1.234", "2.5", "\u22123e2", ".5"], [1.234, 2.5, -300, 0.5]),
        (["1.234", "5.678", "3"], [1.234, 5.678, 3]),
        (["1'200.5", "", "NA", "-", "n/a", "30"], [1200.5, 30]),
        (["12.5 kg", "7 kg"], [12.5, 7]),
    ],
)
def test_numbers_as_people_type_them(cells, values):
    rows("price", *cells)
    assert read() == (NUMBERS, ["price"], np.float32(values)[:, None].tolist())


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,234", "5,678"], "line 2: '1,234' could be 1.234 or 1234"),
        (["950", "1.200", "35.500"], "line 3: '1.200' could be 1.2 or 1200"),
        (["250.000", "310.500"], "line 2: '250.000' could be 250 or 250000"),
        (["1.5", "2,5"], "line 3: '2,5' has another decimal sign than '1.5'"),
        (["12.5%", "0.5"], "line 3: '0.5' has another unit"),
        (["$1.5", "€2.5"], "line 3: '€2.5' has another unit"),
        (["1.5", "2.5", "call us", "3.5", "4.5"], "line 4: 'call us' is not a number"),
    ],
)
def test_an_unclear_number_is_refused_with_its_line(cells, message):
    rows("price", *cells)
    with pytest.raises(UserError, match=message):
        load()


def test_two_splits_in_different_currencies_are_refused():
    rows("price", "$1.5", "$2.5", "$4.5", path="data/train.csv")
    rows("price", "€1.5", "€2.5", path="data/val.csv", first=3)
    with pytest.raises(UserError, match=r"val\.csv, line 2: price is in € here, but in \$"):
        load()


def test_a_stored_model_is_scored_only_in_its_own_currency_or_in_plain_numbers():
    def in_currency(sign):
        rows("price", *(f"{sign}{x}" for x in (1.5, 2.5, 4.5)))
        return load()

    trained = in_currency("$")
    stored = trained.task.in_units(trained.provenance.units, trained.classes).to_mapping()
    task = task_from_mapping(json.loads(json.dumps(stored)))
    in_currency("$").check_units(task)
    in_currency("").check_units(task)
    with pytest.raises(UserError, match=r"gives price in €, but .* trained on values in \$"):
        in_currency("€").check_units(task)


@pytest.mark.parametrize(
    "spell",
    [*(x.join for x in (" ", ",", ", ", ";", "|")), str, json.dumps, lambda x: str(np.array(x))],
)
def test_tags_in_a_cell(spell):
    rows("Genre", *map(spell, GENRES))
    assert read() == GENRES_READ


def test_genres_beside_their_columns():
    marks = GENRES_READ[2]
    cells = [(str(x), *y, 0) for x, y in zip(GENRES, marks)]
    rows("Genre,Comedy,Crime,Drama,N/A", *cells, ("['N/A']", 0, 0, 0, 1))
    assert read() == read(label_column="Genre") == GENRES_READ
    two = [*(x[1:] for x in marks), [0, 0]]
    assert read(label_column="Drama, Crime") == (TAGS, ["Crime", "Drama"], two)
    assert not any(x.column for x in load().provenance.subjects)


class DataFrame:
    """Writes its lists as pandas does."""

    index = type("Index", (), {"name": None})

    def to_csv(self, buffer, index):
        lines = ([f"i{n:02}.png", x] for n, x in enumerate(GENRES))
        csv.writer(buffer).writerows([["file", "genres"], *lines])


def test_lists_from_a_program_or_json():
    records = [{"file": f"i{n:02}.png", "genres": x} for n, x in enumerate(GENRES)]
    write(*(f"data/{x['file']}" for x in records))
    assert read(labels=records) == read(labels=DataFrame()) == GENRES_READ
    Path("data/labels.json").write_text(json.dumps(records))
    assert read() == GENRES_READ


def test_lists_of_numbers_are_columns():
    rows("label", "[0, 1, 1]", "[1. 0. 0.]")
    assert read()[::2] == (TAGS, [[0, 1, 1], [1, 0, 0]])
    rows("label", "[0.5, 2]", "[1.5, -3]")
    assert read()[::2] == (NUMBERS, [[0.5, 2], [1.5, -3]])


def test_healthy_leaves_are_examples_also_if_none_has_two_diseases():
    rows("rust,scab", (1, 0), (0, 1), (0, 0), ("", ""), ("NA", 1))
    assert read() == (TAGS, ["rust", "scab"], [[1, 0], [0, 1], [0, 0]])
    rows("rust,scab", (1, 0), (0, 1), ("", ""))
    assert read() == (CLASSES, ["rust", "scab"], [0, 1])
    rows("rust,scab", ("x", ""), ("", "x"), ("", ""))
    with pytest.raises(UserError, match="--task multi-label"):
        load()


def test_tags_may_be_named_as_subjects_and_splits_are():
    marks = [(1, 1, 0), (0, 0, 1), (1, 0, 0), (1, 0, 1)]
    rows("car,person,train", *marks)
    assert read() == (TAGS, ["car", "person", "train"], list(map(list, marks)))
    assert not load().is_split


def test_marks_beside_another_column_need_a_word():
    rows("site,rust,scab", ("north", 1, 1), ("south", 0, 0))
    with pytest.raises(UserError, match="--task multi-label"):
        load()
    assert read(task=TAGS) == (TAGS, ["rust", "scab"], [[1, 1], [0, 0]])


def test_a_column_with_an_odd_mark_is_neither_dropped_nor_read_as_names():
    rows("a,b,c", (1, 1, 0), (0, 0, 1), (1, 0, -1), (0, 1, 0))
    for options in ({}, {"task": TAGS}, {"task": TAGS, "label_column": "b,c"}):
        with pytest.raises(UserError, match="line 4: '-1' in column c is neither 0 nor 1"):
            load(**options)
    rows("a,b", (1, 1), (-1, 1), (-1, -1))
    assert read(label_column="a,b") == (TAGS, ["a", "b"], [[1, 1], [0, 1], [0, 0]])


def test_a_one_hot_class_that_training_lacks_is_refused():
    rows("cat,dog", (1, 0), (0, 1), path="data/train.csv")
    rows("cat,dog,fox", (1, 0, 0), (0, 0, 1), path="data/val.csv", first=50)
    with pytest.raises(UserError, match="no class fox"):
        load()


def test_an_empty_cell_has_no_tag_unless_its_whole_split_is_empty():
    cells = [("a|b", "train"), ("", "train"), ("NA", "train"), ("", "test"), ("", "test")]
    rows("tags,split", *cells)
    assert read() == (TAGS, ["a", "b"], [[1, 1], [0, 0]])
    rows("tags", "['a', 'b']", "[]", "")
    assert read() == (TAGS, ["a", "b"], [[1, 1], [0, 0]])


def test_the_separator_settles_spaces():
    rows("label", "red fox", "red deer", "owl")
    with pytest.raises(UserError, match="--tag-separator space"):
        load(task=TAGS)
    assert read(tag_separator=" ")[1] == ["deer", "fox", "owl", "red"]
    assert read(tag_separator=",")[:2] == (TAGS, ["owl", "red deer", "red fox"])


def test_a_row_for_each_tag():
    write("data/{a,b}.png")
    table("file,label / a.png,cat / a.png,dog / b.png,dog / a.png,owl")
    with pytest.raises(UserError, match=r"line 3: .* --task multi-label"):
        load()
    assert read(task=TAGS) == (TAGS, ["cat", "dog", "owl"], [[1, 1, 1], [0, 1, 0]])


def test_several_columns_of_numbers_and_a_header_with_a_comma():
    write("data/{a,b}.png")
    table('file,width,height,"price, net" / a.png,1,20,3.5 / b.png,2,30,4.5')
    assert read(label_column="height,width") == (NUMBERS, ["height", "width"], [[20, 1], [30, 2]])
    assert read(label_column="price, net") == (NUMBERS, ["price, net"], [[3.5], [4.5]])
    with pytest.raises(UserError, match="no column is named depth"):
        load(label_column="height,depth")


@pytest.mark.parametrize(
    ("title", "train", "scored", "expected"),
    [
        ("label", ["a b", "a", "b", "c"], ["a c", "b"], [[1, 0, 1], [0, 1, 0]]),
        ("a,b", [(1, 1), (0, 1)], [(1, 0), (0, 1)], [[1, 0], [0, 1]]),
        ("score", [0.5, 1.5], [1, 2], [[1], [2]]),
    ],
)
def test_scored_tables_are_read_for_the_training_task(title, train, scored, expected):
    rows(title, *train, path="data/train.csv")
    rows(title, *scored, path="data/val.csv", first=50)
    data = load()
    assert targets(data.validation) == expected
    assert targets(load(known=data.classes, task=data.task.name).validation) == expected


def test_a_model_is_scored_on_its_own_columns():
    rows("age,price", (30, 1.5), (40, 2.5))
    assert read(known=["price"], task=NUMBERS) == (NUMBERS, ["price"], [[1.5], [2.5]])
    rows("age", 30.5, 40)
    with pytest.raises(UserError, match="no column age"):
        load(known=["price"], task=NUMBERS)
    rows("a,b", (1, 1), (0, 1))
    with pytest.raises(UserError, match="has no column c"):
        load(known=["a", "b", "c"], task=TAGS)


def test_class_folders_stay_beside_numbers_unless_the_task_asks_for_those():
    write("data/{cat/a,cat/b,dog/c,dog/d}.png")
    table("file,weight / a,1.5 / b,2.5 / c,7 / d,9")
    assert read() == read(task=CLASSES) == (CLASSES, ["cat", "dog"], [0, 0, 1, 1])
    assert read(task=NUMBERS) == (NUMBERS, ["weight"], [[1.5], [2.5], [7], [9]])


def test_folders_may_name_numbers():
    write("data/{21,35}/a.png", "other/{cat,dog}/a.png")
    assert read(task=NUMBERS)[::2] == (NUMBERS, [[21], [35]])
    with pytest.raises(UserError, match="one class an image, but the task is regression"):
        load("other", task=NUMBERS)


@pytest.mark.parametrize(
    ("title", "cells", "task"),
    [
        ("label", ["split|group", "=x", "path", "tea set", ""], TAGS),
        ("label", ["a", "b"], TAGS),
        ("width", [-1, 2, 3], NUMBERS),
        ("price", [1.234, 1e-7, 1234567.9, -2.5], NUMBERS),
        ("price", [1.25, 1.255, 3], NUMBERS),
        ("label", [0.5, 1.5], CLASSES),
    ],
)
def test_inspects_table_reads_back(title, cells, task):
    rows(title, *cells * 5)
    options = {"task": task, "label_column": title}
    settings = settings_of(dataset="folder", dataset_path="data", **options).data
    assert f"Task: {task}." in inspect_folder(settings, output=Path("out.csv"))
    assert read(labels="out.csv") == read(**options)
    assert labelled(load(labels="out.csv")) == labelled(hold_out(load(**options), 0.2))


def test_a_subset_and_a_record_keep_the_strata_and_an_edit_changes_the_fingerprint():
    rows("price", *PRICES)
    found = load()
    data = hold_out(found, 0.2)
    assert np.bincount(data.validation.labels).tolist() == [4, 4, 4]
    stored = DataRecord.from_bytes(DataRecord.of(data, Lineage()).to_bytes(), data.classes).examples
    assert (stored.task, stored.fingerprint()) == (data.task, data.fingerprint())
    assert stored.validation.labels.tolist() == data.validation.labels.tolist()
    assert found.subset(np.arange(60)[::-1]).fingerprint() == found.fingerprint()
    text = Path("data/labels.csv").read_text()
    Path("data/labels.csv").write_text(text.replace(f",{PRICES[0]}", f",{PRICES[0]}.5"))
    assert load().fingerprint() != found.fingerprint()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["Rs. 237", "Rs. 1,200.5"], [237, 1200.5]),
        (["1050 sq ft", "900 sq ft"], [1050, 900]),
        (["($51.5)", "$3"], [-51.5, 3]),
        (["1 year", "5 years"], [1, 5]),
    ],
)
def test_amounts_with_words_or_brackets(cells, values):
    rows("amount", *cells)
    assert np.ravel(read(task=NUMBERS)[2]).tolist() == values


def test_amounts_that_cannot_be_read_do_not_become_classes():
    rows("price", *(f"about {x}" for x in PRICES))
    with pytest.raises(UserError, match=r"line 2: 'about \d+' is not a number"):
        load(label_column="price")


def test_lists_of_whole_numbers_that_do_not_recur_are_no_tags():
    boxes = [[34, 145, 195], [7, 16, 90], [50, 61, 72]]
    rows("box", *map(str, boxes))
    assert read(label_column="box")[::2] == (NUMBERS, boxes)


def test_an_empty_cell_is_unknown_in_a_column_that_has_zeros():
    rows("cat,dog", (1, 1), (0, ""), ("", 1), (1, ""))
    assert read()[2] == [[1, 1], [0, 0], [1, 0]]


def test_a_rare_tag_that_no_training_image_has_is_left_out_of_the_scores():
    trained = [("cat|dog", "train"), ("cat", "train"), ("dog", "train")]
    rows("tags,split", *trained, ("cat|dog|zebra", "val"), ("cat", "val"), ("dog", "val"))
    data = load()
    assert targets(data.validation) == [[1, 1], [1, 0], [0, 1]]
    assert "No training image has zebra" in data.provenance.warnings[0]


def test_photos_that_share_a_price_and_a_column_stay_together_though_they_look_unlike():
    rows("house,rooms,price", *((n // 2, n // 2 % 4, PRICES[n // 2]) for n in range(80)))
    data = hold_out(load(label_column="price"), 0.2)
    trained, scored = (
        {int(Path(x.name(n)).stem[1:]) // 2 for n in range(len(x))}
        for x in (data.train, data.validation)
    )
    assert (len(trained), len(scored)) == (32, 8)


def test_a_column_that_repeats_the_value_is_no_subject():
    rows("copy,price", *((PRICES[n // 2],) * 2 for n in range(80)))
    data = hold_out(load(label_column="price"), 0.2)
    assert len(set(data.groups.tolist())) == 80
