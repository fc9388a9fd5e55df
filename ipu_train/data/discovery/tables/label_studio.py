"""Label Studio's full JSON: tasks, each with its `data` and its `annotations`."""

from __future__ import annotations

import collections
from typing import Any

from ipu_train.data.discovery.matching import has_image_suffix
from ipu_train.data.discovery.tables.exports import Record
from ipu_train.data.discovery.tables.sheets import SAMPLED_ROWS, Find
from ipu_train.errors import UserError

NAME = "Label Studio's JSON"


def fits(content: object) -> bool:
    task = content[0] if isinstance(content, list) and content else None
    return isinstance(task, dict) and isinstance(task.get("data"), dict) and "annotations" in task


def records(tasks: list[dict[str, Any]], find: Find) -> list[Record]:
    key = _image_key([x["data"] for x in tasks[:SAMPLED_ROWS]], find)
    answers = [_agreed_answers(task) for task in tasks]
    # Regions give the classes only where nothing was asked about the whole image.
    has_choices = any(choices for choices, _ in answers)
    return [
        Record(
            task["data"].get(key),
            choices if has_choices else regions,
            task["data"].get("split"),
            {name: x for name, x in task["data"].items() if name not in (key, "split")},
            is_finished=bool(_annotations(task)),
        )
        for task, (choices, regions) in zip(tasks, answers)
    ]


def _image_key(sample: list[dict[str, Any]], find: Find) -> str | None:
    """Finds the field that names the images, which each project calls as it likes."""
    texts = [(key, x) for data in sample for key, x in data.items() if isinstance(x, str)]
    scores: collections.Counter[str] = collections.Counter()
    for key, text in texts:
        scores[key] += bool(find(text)) + has_image_suffix(text)
    return max(scores, key=scores.__getitem__, default=None)


def _annotations(task: dict[str, Any]) -> list[dict[str, Any]]:
    annotations = [x for x in task.get("annotations", ()) if not x.get("was_cancelled")]
    return [x for x in annotations if x.get("ground_truth")] or annotations


def _agreed_answers(task: dict[str, Any]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Refuses annotations that differ, whose classes together would pass for several tags."""
    annotations = _annotations(task)
    choices, regions = _answers(annotations)
    for own, _ in (_answers([x]) for x in annotations):
        name = next((x for x in own if set(own[x]) != set(choices[x])), None)
        if name is not None:
            raise UserError(
                f"the annotations of task {task.get('id', task['data'])} disagree on {name}: "
                f"{' or '.join(sorted(set(choices[name])))}. Keep one, or mark it as ground truth."
            )
    return choices, regions


def _answers(
    annotations: list[dict[str, Any]],
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Gives the classes of the whole image, and those of its regions, by their control's name."""
    choices: dict[str, list[str]] = collections.defaultdict(list)
    regions: dict[str, list[str]] = collections.defaultdict(list)
    for result in (y for x in annotations for y in x["result"]):
        kind = result["type"]
        if kind == "choices":
            choices[result["from_name"]] += result["value"][kind]
        elif kind == "taxonomy":
            choices[result["from_name"]] += map("/".join, result["value"][kind])
        elif kind.endswith("labels"):
            regions[result["from_name"]] += result["value"].get(kind, ())
    return choices, regions
