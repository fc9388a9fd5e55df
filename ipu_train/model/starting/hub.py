"""Reading a model's files from Hugging Face, or from a folder that is laid out the same way.

Only JSON and safetensors are read, and neither can hold code.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

from ipu_train.digests import digest
from ipu_train.errors import UserError
from ipu_train.model.spec import Weights
from ipu_train.model.starting.repository import CONFIG, NEEDS_EXTRA, Prefixes, Repository

_WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:@(\w[\w./-]*))?")


@dataclass(frozen=True)
class ModelFolder:
    """A model's files on this machine, with the methods of a `Repository`."""

    name: str
    revision = None

    def local_file(self, file: str, skipped: Prefixes = ()) -> Path | None:
        path = Path(self.name, file).expanduser()
        return path if path.is_file() else None

    fetch = local_file


def locate(source: str) -> ModelFolder | Repository:
    """Finds the files of a folder, or of `OWNER/NAME` with an optional `@REVISION`."""
    if Path(source).expanduser().is_dir():
        return ModelFolder(source)
    match = _HUB_NAME.fullmatch(source)
    if match is None:
        raise UserError(
            f"hf:{source} is neither a folder nor a name of the form hf:OWNER/NAME or "
            "hf:OWNER/NAME@REVISION."
        )
    return Repository.at(match[1], match[2] or "main")


def read_config(files: ModelFolder | Repository) -> dict[str, Any]:
    config = read_json(files, CONFIG)
    if config is None:
        raise UserError(f"{files.name} has no {CONFIG}. Name a model of timm or transformers.")
    return config


def read_json(files: ModelFolder | Repository, name: str) -> dict[str, Any] | None:
    """Reads one of a model's JSON files. Gives None if there is no such file."""
    path = files.fetch(name)
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        raise _damaged(path) from None


def read_tensors(files: ModelFolder | Repository, skipped: Prefixes = ()) -> Weights:
    """Reads a model's tensors in float32, but for those whose names start with a `skipped`."""
    tensors = {}
    for path in _weight_files(files, skipped):
        tensors.update(_read_safetensors(path, skipped))
    return tensors


def digest_of(tensors: Weights) -> str:
    chunks = (x for name in sorted(tensors) for x in (name.encode(), tensors[name].tobytes()))
    return f"{digest(chunks):016x}"


def _weight_files(files: ModelFolder | Repository, skipped: Prefixes) -> Sequence[Path]:
    """Fetches the model's one file of weights, or those of its shards that are needed."""
    # With an index at hand, the hub is not asked for a single file, which would fail offline.
    find = files.local_file if files.local_file(_SHARD_INDEX) else files.fetch
    single = find(_WEIGHTS, skipped)
    if single:
        return [single]
    index = read_json(files, _SHARD_INDEX)
    if index is None:
        raise UserError(
            f"{files.name} has no {_WEIGHTS}. Other formats are not read, since they can hold "
            "code. If you trust the model, load it with its own library and save it as "
            "safetensors. timm's save_for_hf does so with safe_serialization=True."
        )
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise UserError(f"The {_SHARD_INDEX} of {files.name} does not list files beside it.")
    needed = {shard for tensor, shard in shards.items() if not tensor.startswith(skipped)}
    return [_shard(files, name, skipped) for name in sorted(needed)]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name


def _shard(files: ModelFolder | Repository, name: str, skipped: Prefixes) -> Path:
    path = files.fetch(name, skipped)
    if path is None:
        raise UserError(f"{files.name} lacks {name}, which {_SHARD_INDEX} lists. Restore it.")
    return path


def _read_safetensors(path: Path, skipped: Prefixes) -> Weights:
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise UserError(NEEDS_EXTRA) from None
    import tensorflow  # noqa: F401 (it teaches NumPy bfloat16)

    try:
        with safe_open(path, "numpy") as file:
            names = [x for x in file.keys() if not x.startswith(skipped)]  # noqa: SIM118
            return {x: file.get_tensor(x).astype("float32", copy=False) for x in names}
    except (OSError, SafetensorError):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path.resolve()} is cut off or damaged. Delete it, and download it again.")
