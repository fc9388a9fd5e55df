"""Reading YAML as people save it, with every scalar left as text and every key's line kept."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

import yaml

from ipu_train.errors import UserError
from ipu_train.files import decode_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


@dataclass(frozen=True)
class Entry:
    """The value of a key, and where it was written."""

    node: yaml.Node
    where: str


class Document:
    """One YAML document, expanded on demand and within limits."""

    def __init__(self, text: str, name: str) -> None:
        self._name = name
        self._values = 0
        text = text.replace("\ufeff", "").rstrip("\x1a")
        # YAML forbids tabs as separators, and editors and web pages leave no-break spaces.
        spaced = text.replace("\xa0", " ").expandtabs(4)
        try:
            self._check_nesting(spaced)
            documents = yaml.compose_all(_restore_quoted(spaced, text), yaml.SafeLoader)
            roots = [node for node in documents if node.tag != _NULL]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UserError(f"{name}, line {line}: not valid YAML: {error.problem}.") from None
        except yaml.YAMLError:
            raise UserError(f"{name} is not a text file; a recipe is YAML.") from None
        if len(roots) > 1:
            raise UserError(f"{self._where(roots[1])}: a second document starts; keep one a file.")
        self.root = roots[0] if roots else None

    @classmethod
    def read(cls, path: Path) -> Document:
        try:
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        if len(data) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a recipe.")
        return cls(decode_text(data, path), str(path))

    def entries(
        self, node: yaml.Node, normalize: Callable[[str], str] = str, depth: int = 0
    ) -> list[dict[str, Entry]]:
        """A mapping as layers, weakest first: what it merges with `<<`, then its own keys."""
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise UserError(f"{self._where(node)}: expected lines of the form `name: value`.")
        layers: list[dict[str, Entry]] = []
        own: dict[str, Entry] = {}
        for key, value in node.value:
            self._count(key, depth)
            if key.tag == _MERGE:
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in reversed(sources):
                    layers += self.entries(source, normalize, depth + 1)
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{self._where(key)}: a key must be a plain name.")
            name = normalize(key.value)
            if name in own:
                first = own[name].where.rsplit(", ", 1)[1]
                raise UserError(f"{self._where(key)}: {name} is given twice, first on {first}.")
            own[name] = Entry(value, self._where(key))
        return [*layers, own]

    def mapping(self, node: yaml.Node, depth: int = 0) -> dict[str, Entry]:
        layers = self.entries(node, depth=depth)
        return {name: entry for layer in layers for name, entry in layer.items()}

    def plain(self, node: yaml.Node, depth: int = 0) -> object:
        """Converts a node to text, None, and lists and mappings of them."""
        self._count(node, depth)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, depth + 1) for item in node.value]
        entries = self.mapping(node, depth)
        return {name: self.plain(entry.node, depth + 1) for name, entry in entries.items()}

    def _check_nesting(self, text: str) -> None:
        # Composing recurses, so this has to come first.
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH:
                raise UserError(f"{self._name} is nested more than {MAX_DEPTH} levels deep.")

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise UserError(f"{self._where(node)}: aliases nest more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES:
            raise UserError(f"{self._where(node)}: aliases expand to over {MAX_VALUES:,} values.")

    def _where(self, node: yaml.Node) -> str:
        return f"{self._name}, line {node.start_mark.line + 1}"


def parse_inline(text: str) -> object:
    document = Document(text, "the value")
    return None if document.root is None else document.plain(document.root)


def _restore_quoted(spaced: str, original: str) -> str:
    """Puts back the tabs and no-break spaces that `original` has inside quoted values."""
    if spaced == original:
        return spaced
    # The texts differ only in blanks, so their quotation marks pair up in order.
    here, there = ([x.start() for x in re.finditer("['\"]", text)] for text in (spaced, original))
    position = dict(zip(here, there))
    pieces, done = [], 0
    for token in yaml.scan(spaced, yaml.SafeLoader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            first, last = token.start_mark.index, token.end_mark.index - 1
            quoted = original[position[first] : position[last]]
            # A value's later lines are indented too.
            pieces += [spaced[done:first], re.sub("(?<=[\r\n])[ \t\xa0]+", " ", quoted)]
            done = last
    return "".join(pieces) + spaced[done:]
