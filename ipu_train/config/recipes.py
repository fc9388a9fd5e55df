"""Finding a recipe, and reading it and those it extends into layers of option values."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict

import yaml

from ipu_train.config.option import canonical_name
from ipu_train.config.yaml_text import Document
from ipu_train.errors import UserError, suggestion

MAX_EXTENDS = 16

_PACKAGE = Path(__file__).resolve().parents[1]
# The wheel carries the checkout's `configs/` inside the package.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclass(frozen=True)
class Given:
    """An option's value as written, and where."""

    raw: Any
    where: str


Layer = Dict[str, Given]


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yml"))}


def describe_recipes(collection: Path | None) -> dict[str, str]:
    """Each recipe's name, with the first line of its heading if it is one of ours."""
    if collection is not None:
        document = Document.read(collection)
        return dict.fromkeys(document.mapping(document.root) if document.root else (), "")
    return {
        name: path.read_text("utf-8").partition("\n")[0].lstrip("# ")
        for name, path in shipped_recipes().items()
    }


def read_recipe(name: str, collection: Path | None = None) -> list[Layer]:
    """The recipe's layers, weakest first."""
    layers: list[Layer] = []
    chain: list[tuple[Path, str | None]] = []
    folder, asked_by = Path(), "--config"
    while True:
        path, key = _locate(name, collection, folder, asked_by, chain)
        if (path.resolve(), key) in chain:
            raise UserError(f"{asked_by}: the recipes extend each other in a circle, at {name}.")
        if len(chain) > MAX_EXTENDS:
            raise UserError(f"{asked_by}: extends goes through more than {MAX_EXTENDS} recipes.")
        chain.append((path.resolve(), key))
        own = _read_layers(path, key)
        parents = [layer.pop("extends") for layer in own if "extends" in layer]
        layers = own + layers
        if not parents:
            return layers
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
    place = f"in {collection}" if collection else "or file"
    raise UserError(
        f"{asked_by}: there is no recipe {place} named {name}.{suggestion(name, known)} "
        "--list-configs shows the recipes."
    )


def _read_layers(path: Path, key: str | None) -> list[Layer]:
    document = Document.read(path)
    if document.root is None:
        raise UserError(f"{path} is empty. A recipe has lines such as `micro-batch-size: 8`.")
    node: yaml.Node = document.mapping(document.root)[key].node if key else document.root
    return [
        {name: Given(document.plain(entry.node), entry.where) for name, entry in layer.items()}
        for layer in document.entries(node, canonical_name)
    ]
