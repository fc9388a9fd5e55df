"""The exports of labelling tools give their classes and splits with no option."""

import json
from pathlib import Path

import pytest

from ipu_train import UserError
from ipu_train.data.discovery.readers import tables
from tests.folders import counts, labelled, load, sides, table, write

# Each image's classes and split. The folders are cameras.
IMAGES = {
    "north/a.png": (["deer"], "training"),
    "north/b.png": (["red fox"], "training"),
    "south/c.png": (["deer"], "training"),
    "south/d.png": (["red fox"], "test"),
    "south/e.png": ([], "training"),
}
EXPECTED = [
    {"north/a.png": "deer", "north/b.png": "red fox", "south/c.png": "deer"},
    {"south/d.png": "red fox"},
]


def coco(images, **fields):
    names = sorted({x for classes, _ in images.values() for x in classes})
    boxes = [
        {"image_id": n, "category_id": names.index(x), "bbox": [box, 0, 2, 2]}
        for n, (classes, _) in enumerate(images.values())
        for x in classes
        for box in range(2)
    ]
    entries = [
        {"id": n, "file_name": path, "width": 4, "split": split}
        for n, (path, (_, split)) in enumerate(images.items())
    ]
    for name, values in fields.items():
        for entry, value in zip(entries, values):
            entry[name] = value
    categories = [{"id": n, "name": x} for n, x in enumerate(names)]
    content = {"annotations": boxes, "images": entries, "categories": categories}
    return "instances.json", json.dumps(content)


def label_studio(images):
    def answer(classes, **flags):
        result = {"from_name": "animal", "type": "choices", "value": {"choices": classes}}
        return {"result": [result] if classes else [], "was_cancelled": False, **flags}

    tasks = [
        {
            "id": n,
            "annotations": [answer(["boar"], was_cancelled=True), answer(classes)],
            "predictions": [answer(["boar"])],
            "data": {"split": split, "photo": f"/data/upload/1/8f3a91c2-{Path(path).name}"},
        }
        for n, (path, (classes, split)) in enumerate(images.items())
    ]
    return "project-1-at-2024-05-01.json", json.dumps(tasks)


def vertex_ai(images):
    lines = []
    for path, (classes, split) in images.items():
        line = {"imageGcsUri": f"gs://bucket/{path}"}
        annotations = [{"displayName": x, "annotationResourceLabels": {}} for x in classes]
        if len(classes) == 1:
            line["classificationAnnotation"] = annotations[0]
        elif classes:
            line["classificationAnnotations"] = annotations
        if path != "north/a.png":  # Its use is left open.
            line["dataItemResourceLabels"] = {"aiplatform.googleapis.com/ml_use": split}
        lines.append(json.dumps(line))
    return "data-00001-of-00001.jsonl", "\n".join(lines)


def cvat(images):
    text = '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta/>'
    for n, (path, (classes, split)) in enumerate(images.items()):
        tags = "".join(f'<tag label="{x}" source="manual"></tag>' for x in classes)
        text += f'<image id="{n}" name="{path}" subset="{split}"><box label="eye"/>{tags}</image>'
    return "annotations.xml", text + "</annotations>"


def edge_impulse(images):
    def label(classes):
        if len(classes) > 1:
            return {"type": "multi-label", "labels": [{"label": x} for x in classes]}
        return {"type": "label", "label": classes[0]} if classes else {"type": "unlabeled"}

    files = [
        {"path": path, "category": split.replace("test", "testing"), "label": label(classes)}
        for path, (classes, split) in images.items()
    ]
    return "info.labels", json.dumps({"version": 1, "files": files})


TOOLS = [coco, label_studio, vertex_ai, cvat, edge_impulse]


def export(tool, images, **fields):
    write(*(f"data/{path}" for path in images))
    name, text = tool(images, **fields)
    Path("data", name).write_text(text)
    return Path("data", name)


@pytest.mark.parametrize("tool", TOOLS)
def test_an_export_gives_the_classes_and_splits_beside_a_folder_for_each_camera(tool):
    path = export(tool, IMAGES)
    assert labelled(load()) == labelled(load(labels=path.name)) == EXPECTED
    assert labelled(load(known=["deer", "red fox"]))[1] == EXPECTED[1]
    assert load(folder_layout="classes").classes == ["north", "south"]


@pytest.mark.parametrize("tool", TOOLS)
def test_an_export_gives_the_classes_of_one_folder(tool):
    export(tool, {"images/a.png": (["deer"], "training"), "images/b.png": (["fox"], "training")})
    assert labelled(load()) == [{"images/a.png": "deer", "images/b.png": "fox"}, {}]


@pytest.mark.parametrize("tool", TOOLS)
def test_an_image_of_several_classes_makes_them_tags(tool):
    export(tool, {**IMAGES, "south/e.png": (["red fox", "deer"], "training")})
    data = load()
    assert data.task.name == "multi-label"
    assert labelled(data)[0]["south/e.png"] == "deer|red fox"
    assert labelled(data)[1] == EXPECTED[1]
    with pytest.raises(UserError, match="is several tags"):
        load(task="single-label")


def test_cocos_other_fields_are_columns():
    images = {**IMAGES, "south/f.png": (["deer"], "training")}
    export(coco, images, location=[1, 2, 3, 3, 4, 5], species=list("pqpqpp"))
    assert sides(group_column="location")[0] == {"north/a.png", "north/b.png", "south/f.png"}
    assert load(label_column="species").classes == ["p", "q"]


def test_cocos_images_may_come_after_long_annotations():
    path = export(coco, IMAGES)
    path.write_text(path.read_text().replace('"images"', " " * 300_000 + '"images"'))
    assert labelled(load()) == EXPECTED


@pytest.mark.parametrize("classes", [["lesion"] * 3, ["B", "B", "M"]])
def test_class_folders_stay_beside_boxes_that_say_nothing_else(classes):
    paths = ["benign/a.png", "benign/b.png", "malignant/c.png"]
    export(coco, {path: ([x], "training") for path, x in zip(paths, classes)})
    assert counts(load()) == (["benign", "malignant"], 3, 0)


def test_an_export_that_lacks_a_part_is_refused_by_its_name():
    path = export(coco, {"a.png": (["x"], "training"), "b.png": (["y"], "training")})
    path.write_text(path.read_text().replace('"category_id": 1', '"category_id": 7'))
    with pytest.raises(UserError, match="looks like COCO's JSON"):
        load()


def test_xml_may_declare_no_entities():
    path = export(cvat, {"a.png": (["&e;"], "training"), "b.png": (["y"], "training")})
    declared = '<!DOCTYPE annotations [<!ENTITY e "x">]><annotations>'
    path.write_text(path.read_text().replace("<annotations>", declared))
    with pytest.raises(UserError, match="DOCTYPE"):
        load()


@pytest.mark.parametrize("count", [2, 30])
def test_pascal_voc_is_refused_without_being_read(monkeypatch, count):
    monkeypatch.delattr(tables, "ImageIndex")
    for name in (f"{split}_{n}" for split in ("train", "test") for n in range(count)):
        write(f"data/{name}.png")
        table(f"<annotation><filename>{name}.png</filename></annotation>", f"data/{name}.xml")
    with pytest.raises(UserError, match="Pascal VOC"):
        load()


def test_cvats_folder_of_images_with_no_label_is_left_aside():
    write("data/{cat,dog,no_label}/a.png", "bottles/{label,no_label}/a.png")
    data = load()
    assert data.classes == ["cat", "dog"]
    assert data.provenance.skipped["in data/no_label, which is no class"] == 1
    assert load("bottles").classes == ["label", "no_label"]
