"""Refusing a folder whose images are, in part, in files that are not read: DICOM and Parquet."""

from __future__ import annotations

import collections
import os
import re
import shlex
from typing import Sequence

from ipu_train.data.discovery.names import DICOM_SUFFIXES, accompanies_data, is_container, stem
from ipu_train.data.discovery.walking import Tree
from ipu_train.errors import UserError, counted
from ipu_train.tasks.reading.spelling import words

# Up to this share of the images, such files may be strays.
_NEGLIGIBLE = 0.05
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
# How a Parquet file's footer names the field that holds an image's file.
_FIELD_OF_BYTES = b"\x18\x05bytes"
_FILE_NAME = re.compile(rb"[\w.-]{1,255}\.(?:png|jpe?g)", re.IGNORECASE)
_MOST_FOOTER_BYTES = 16 << 20
_UNPACK_PARQUET = """\
import datasets, pathlib
root, folder = pathlib.Path({root!r}), pathlib.Path("FOLDER")
folder.mkdir()
for file in root.rglob("*.parquet"):
    rows = datasets.Dataset.from_parquet(str(file))
    table, name = rows.to_pandas(), "-".join(file.relative_to(root).parts)[:-8]
    for column, kind in rows.features.items():
        if isinstance(kind, datasets.ClassLabel):
            table[column] = table[column].map(dict(enumerate(kind.names)))
        elif isinstance(kind, datasets.Image):
            for n, image in enumerate(table[column]):
                (folder / f"{{name}}-{{column}}{{n}}.png").write_bytes(image["bytes"])
            table[column] = [f"{{name}}-{{column}}{{n}}.png" for n in table.index]
    table.to_csv(folder / f"{{name}}.csv", index=False)
"""


def refuse_unread_images(tree: Tree, by_folders: bool) -> None:
    """Refuses such files unless they are strays or twins. The classes may be `by_folders`."""
    dicoms = _without_twins(tree, by_folders)
    if dicoms and not _are_strays(dicoms, tree):
        suffixes = {os.path.splitext(x)[1].lower() for x in dicoms}
        has_one = len(suffixes) == 1 and suffixes <= set(DICOM_SUFFIXES)
        which = f"-iname '*{min(suffixes)}'" if has_one else "! -iname '*.png'"
        root = shlex.quote(os.path.abspath(tree.root.path))
        raise UserError(
            f"{counted(len(dicoms), 'file is', 'files are')} DICOM, which is not read, such as "
            f"{dicoms[0]}. Move them out of the folder, or write a PNG beside each with DCMTK "
            "(apt install dcmtk):\n"
            f"  find -L {root} -type f {which} -exec dcmj2pnm +on +Wm {{}} {{}}.png \\;"
        )
    shards = [x for x in tree.unread_tables if x.lower().endswith(".parquet") and _has_images(x)]
    if shards and not _add_nothing(shards, tree):
        raise UserError(
            f"{shards[0]} holds images in Parquet, which is not read. If they are unpacked "
            "already, move the Parquet files out of the folder. Otherwise run this in an "
            "environment with `pip install datasets`, and give FOLDER as --dataset-path:\n\n"
            + _UNPACK_PARQUET.format(root=tree.root.path)
        )


def _without_twins(tree: Tree, by_folders: bool) -> list[str]:
    """Lists the DICOM files that have no image of their name in a folder like theirs."""
    if not tree.dicoms:
        return []

    def key(folder: str, name: str) -> tuple[str, ...]:
        place = words(os.path.basename(folder)) if by_folders else []
        own = (x for x in place if not is_container(x) and not x.startswith(("dicom", "dcm")))
        return stem(name) if name.lower().endswith(DICOM_SUFFIXES) else name, *own

    images = collections.Counter(key(os.path.dirname(x), stem(x)) for x in tree.root.all_images())
    alone = []
    for path in tree.dicoms:
        twin = key(*os.path.split(path))
        images[twin] -= 1
        if images[twin] < 0:
            alone.append(path)
    return alone


def _are_strays(paths: Sequence[str], tree: Tree) -> bool:
    """Whether the files are few, and outnumber the images in no folder that could be a class."""
    counts = collections.Counter(map(os.path.dirname, paths))
    folders = (x for x in tree.root.and_below() if x.path in counts)
    are_among_images = all(counts[x.path] < x.count or accompanies_data(x.name) for x in folders)
    return are_among_images and len(paths) <= max(1, _NEGLIGIBLE * tree.root.count)


def _has_images(path: str) -> bool:
    footer = _footer(path)
    return _FIELD_OF_BYTES in footer if footer else bool(_SHARD.search(stem(path)))


def _add_nothing(shards: Sequence[str], tree: Tree) -> bool:
    """Whether the shards are small beside the images, or are those images again."""
    images = tree.root.all_images()
    packed = sum(map(os.path.getsize, shards))
    unpacked = sum(map(os.path.getsize, filter(os.path.exists, images)))
    # A footer has the least and the greatest value of each column, and so some images' names.
    named = {x.decode() for shard in shards for x in _FILE_NAME.findall(_footer(shard))}
    are_twins = named and named <= set(map(os.path.basename, images)) and unpacked > packed / 2
    return bool(are_twins) or packed < _NEGLIGIBLE * unpacked


def _footer(path: str) -> bytes:
    """Reads a Parquet file's description of its columns, or nothing if it is no such file."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        file.seek(max(size - 8, 0))
        end = file.read()
        length = int.from_bytes(end[:4], "little")
        if end[4:] != b"PAR1" or length > size - 8:
            return b""
        file.seek(size - 8 - length)
        return file.read(min(length, _MOST_FOOTER_BYTES))
