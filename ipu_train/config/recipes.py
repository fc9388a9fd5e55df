"""Finding a recipe, and reading it and those it extends into option values."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Dict, Mapping

import yaml

from ipu_train.config.option import canonical_name
from ipu_train.config.yaml_text import Document
from ipu_train.errors import UserError, suggestion

MAX_EXTENDS = 16
# Graphcore's scripts name a recipe of this file without naming the file.
_COLLECTION = "configs.yml"

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries the checkout's `configs/` inside the package.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclass(frozen=True)
class Given:
    """An option's value as written, and where."""

    raw: object
    where: str


# One recipe's or one command line's values, by option.
Overrides = Dict[str, Given]


def from_python(options: Mapping[str, object], where: str) -> Overrides:
    """Turns keyword arguments into the text that a recipe would hold. `Given` values stay."""
    overrides: Overrides = {}
    for keyword, value in options.items():
        name = canonical_name(keyword)
        if name in overrides:
            raise UserError(f"{where}: {name} is given twice.")
        overrides[name] = value if isinstance(value, Given) else Given(as_text(value), where)
    return overrides


def as_text(value: object) -> object:
    value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers.
    if isinstance(value, Mapping):
        return {str(key): as_text(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [as_text(item) for item in value]
    if value is None or callable(value) or hasattr(value, "to_csv"):
        return value
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yml"))}


def describe_recipes(collection: Path | None) -> dict[str, str]:
    """Each recipe's name, with the first line of its heading if it is one of ours."""
    if collection is not None:
        document = Document.read(collection)
        return dict.fromkeys(document.mapping(document.root) if document.root else (), "")
    ours = {
        name: path.read_text("utf-8").partition("\n")[0].lstrip("# ")
        for name, path in shipped_recipes().items()
    }
    return {**{name: f"In {path}" for name, path in _collected_recipes().items()}, **ours}


def _collected_recipes() -> dict[str, Path]:
    """The recipes of a `configs.yml` in the working directory, or else beside `train.py`."""
    paths = (_PACKAGE.parent / _COLLECTION, Path(_COLLECTION))
    return {name: path for path in paths if path.is_file() for name in describe_recipes(path)}


def read_recipe(name: str, collection: Path | None = None) -> list[Overrides]:
    """The values of the recipe and of those that it extends, weakest first."""
    overrides: list[Overrides] = []
    chain: list[tuple[Path, str | None]] = []
    folder, asked_by = Path(), "--config"
    while True:
        path, key = _locate(name, collection, folder, asked_by, chain)
        if (path.resolve(), key) in chain:
            raise UserError(f"{asked_by}: the recipes extend each other in a circle, at {name}.")
        if len(chain) > MAX_EXTENDS:
            raise UserError(f"{asked_by}: extends goes through more than {MAX_EXTENDS} recipes.")
        chain.append((path.resolve(), key))
        own = _read_overrides(path, key)
        parents = [values.pop("extends") for values in own if "extends" in values]
        overrides = own + overrides
        if not parents:
            return overrides
        if not isinstance(parents[-1].raw, str):
            raise UserError(f"{parents[-1].where}: extends takes the name or file of one recipe.")
        name, folder, asked_by = parents[-1].raw.strip(), path.parent, parents[-1].where
        collection = path if key else None


def _locate(
    name: str,
    collection: Path | None,
    folder: Path,
    asked_by: str,
    chain: list[tuple[Path, str | None]],
) -> tuple[Path, str | None]:
    known = describe_recipes(collection) if collection else {}
    if collection and name in known:
        return collection, name
    if chain or not collection:
        known = {**known, **dict.fromkeys(shipped_recipes(), "")}
        given = folder / Path(name).expanduser()
        # A sibling may be named without its suffix, but `quickstart.yml` may extend our quickstart.
        siblings = [Path(f"{given}{suffix}") for suffix in (".yml", ".yaml")] if chain else []
        siblings = [path for path in siblings if (path.resolve(), None) != chain[-1]]
        for path in (given, *siblings, shipped_recipes().get(name)):
            if path is not None and path.exists() and not path.is_dir():
                return path, None
    if not (chain or collection):
        collected = _collected_recipes()
        if name in collected:
            return collected[name], name
        known = {**known, **dict.fromkeys(collected, "")}
    place = f"in {collection}" if collection else "or file"
    raise UserError(
        f"{asked_by}: there is no recipe {place} named {name}.{suggestion(name, known)} "
        "--list-configs shows the recipes."
    )


def _read_overrides(path: Path, key: str | None) -> list[Overrides]:
    document = Document.read(path)
    if document.root is None:
        raise UserError(f"{path} is empty. A recipe has lines such as `micro-batch-size: 8`.")
    node: yaml.Node = document.mapping(document.root)[key].node if key else document.root
    return [
        {name: Given(document.plain(entry.node), entry.where) for name, entry in values.items()}
        for values in document.entries(node, canonical_name)
    ]
