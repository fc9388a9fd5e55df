"""What the names of folders, tables and columns say, as downloads spell them."""

from __future__ import annotations

import functools
import os
import re
from typing import NamedTuple

from ipu_train.tasks.reading.spelling import loosely, means_no_class, words

TRAIN = "training"
VALIDATION = "validation"
TEST = "test"
UNLABELLED = "unlabelled"
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

# Of two folders for one split, the one whose word comes first is taken.
_SPLIT_WORDS = {
    TRAIN: "train training trainval trn",
    VALIDATION: "val validation valid validate validating dev eval evaluation holdout heldout",
    TEST: "test testing",
    UNLABELLED: "pred predict prediction predictions inference unlabeled unlabelled",
}
_SPLIT_OF = {word: split for split, words in _SPLIT_WORDS.items() for word in words.split()}
_CONTAINERS = """set sets data dataset datasets image images img imgs picture pictures pics photo
    photos file files folder dir split all raw original resized processed label labels class classes
    jpg jpeg png jpegimages annotation annotations mask masks part batch fold shard archive
    input list lists""".split()
_GLUED = re.compile(f"({'|'.join(_SPLIT_OF)})(?:{'|'.join(_CONTAINERS)})?")
_ACCOMPANYING = frozenset(
    """doc docs documentation sample samples example examples asset assets figure figures preview
    previews papers readme thumbnails thumbs notebooks""".split()
)
_DERIVED = frozenset(
    """mask masks trimaps annotations segmentation segmentations gt groundtruth truth labels
    previews thumbnails thumbs""".split()
)
_IMAGE_TITLE = re.compile(
    r"(?:image|img|picture|photo|file|pic)?s?(?:file)?(?:id|name|path|code)?s?|fname"
)
_SUBJECTS = """patient lesion subject case study series exam scan slide specimen participant donor
    person individual animal writer speaker clip video sequence track session observation group"""
_SUBJECT_TITLE = re.compile(
    f"(?:{'|'.join(_SUBJECTS.split())})(?:instance)?(?:u?u?id|name|number|num|no|nb?r|(?:bar)?code|key)?"
    "|pid|mrn|subj"
)
_SPLIT_TITLES = frozenset("split subset partition set usage fold folds kfold cv".split())
_SPLIT_FILE = re.compile(r"partition|setid|train.*(?:test|val).*split|^(?:split|fold)s?$")


class SplitName(NamedTuple):
    """The split that a name tells, and the rest of the name, such as `seg` in `seg_train`."""

    split: str
    affix: tuple[str, ...]
    preference: int


@functools.lru_cache(maxsize=4096)
def split_name(name: str) -> SplitName | None:
    for parts in (words(name.lower()), words(name)):
        matches = [_GLUED.fullmatch(word) for word in parts]
        found = [match[1] for match in matches if match]
        splits = {_SPLIT_OF[word] for word in found}
        if len(splits) == 1 or splits == {TRAIN, VALIDATION}:
            rest = (word for word, match in zip(parts, matches) if not match)
            affix = tuple(x for x in rest if x not in _CONTAINERS and not x.isdigit())
            preference = list(_SPLIT_OF).index(found[0]) + len(_SPLIT_OF) * (len(parts) - 1)
            return SplitName(TRAIN if TRAIN in splits else splits.pop(), affix, preference)
    return None


def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else, such as `Training` or `val_images`."""
    found = split_name(name)
    return found.split if found and not found.affix else None


def stem(path: str) -> str:
    name = path[max(path.rfind("/"), path.rfind(os.sep)) + 1 :]
    return name.rpartition(".")[0] or name


def is_split_file(path: str) -> bool:
    """Whether a file's name says that it tells the split of every image."""
    return bool(_SPLIT_FILE.search(stem(path).lower()))


def named_split(path: str) -> str | None:
    """The one split that a file's name says that it holds."""
    named = split_name(stem(path))
    return named.split if named and not is_split_file(path) else None


def names_images(title: str) -> bool:
    return bool(title) and bool(_IMAGE_TITLE.fullmatch("".join(words(title))))


def names_files(title: str) -> bool:
    """Tells whether a column's title means images more surely than `id` or `name` does."""
    return names_images(title) and loosely(title).rstrip("s") not in ("id", "name", "code")


def names_subjects(title: str) -> bool:
    return bool(_SUBJECT_TITLE.fullmatch("".join(words(title))))


def names_ids(title: str) -> bool:
    """Tells whether a header is of the form `plant_id`."""
    return words(title)[1:][-1:] in (["id"], ["uid"], ["uuid"])


def names_splits(title: str) -> bool:
    return bool(_SPLIT_TITLES.intersection(words(title))) or {"train", "test"} <= set(words(title))


def header_key(title: str) -> str:
    """Reduces a header to a key that `patient_id`, `Patient ID` and `PATIENT` share."""
    key = "".join(words(title.casefold())) or title
    return re.sub(r"(?<=..)id$", "", key)


def suggests_subjects(title: str) -> bool:
    return names_subjects(title) or names_ids(title)


def is_container(name: str) -> bool:
    """Tells whether a name says only that images are inside, as `HAM_images_part_1` does."""
    parts = [word for word in words(name) if not word.isdigit()]
    generic = [word in _CONTAINERS and not word.startswith(("class", "label")) for word in parts]
    is_shard = parts[-1:] in (["part"], ["batch"], ["shard"], ["images"]) and name[-1].isdigit()
    return is_shard or (bool(parts) and all(generic) and parts not in (["mask"], ["raw"]))


def is_derived(name: str) -> bool:
    """Tells whether a folder's name is usual for images made from others, such as `masks`."""
    return not _DERIVED.isdisjoint(words(name))


def holds_no_class(folder_name: str) -> bool:
    """Tells whether a folder has the images that nobody labelled, as CVAT's `no_label` does."""
    return means_no_class(folder_name) or folder_name == "no_label"


def accompanies_data(name: str) -> bool:
    """Tells whether a folder's name is usual for a data set's illustrations, such as `docs`."""
    parts = set(words(name))
    return bool(parts & _ACCOMPANYING) and parts <= _ACCOMPANYING | set(_CONTAINERS)
