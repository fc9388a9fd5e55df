"""Reading a model's files from Hugging Face, or from a folder that is laid out the same way.

Only JSON and safetensors are read, and neither can hold code.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from ipu_train.errors import UserError
from ipu_train.model.spec import Weights

_WEIGHTS = "model.safetensors"
_NEEDS_EXTRA = 'Published weights need an extra: pip install ".[pretrained]" in the checkout.'


def read_json(source: str, name: str) -> dict[str, Any] | None:
    """Reads a JSON file of a folder or of `OWNER/NAME`. Gives None if there is no such file."""
    path = _fetch(source, name)
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        raise _damaged(path) from None


def read_tensors(source: str) -> Weights:
    """The model's weights, in float32."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
    except ImportError:
        raise UserError(_NEEDS_EXTRA) from None
    path = _fetch(source, _WEIGHTS)
    if path is None:
        raise UserError(
            f"{source} has no {_WEIGHTS}. Other formats are not read, since they can hold code. "
            "If you trust the model, load it with its own library and save it as one such file."
        )
    import tensorflow  # noqa: F401 (it teaches NumPy bfloat16)

    try:
        return {key: x.astype("float32", copy=False) for key, x in load_file(path).items()}
    except (OSError, SafetensorError):
        raise _damaged(path) from None


def _fetch(source: str, name: str) -> Path | None:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source):
        raise UserError(f"hf:{source} is neither a folder nor a name of the form hf:OWNER/NAME.")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise UserError(_NEEDS_EXTRA) from None
    try:
        return Path(hf_hub_download(source, name))
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no folder {source}, and Hugging Face shows no model of that name. Check its "
            "spelling. A private or gated model needs `hf auth login`."
        ) from None
    except Exception as error:  # The hub's errors share no base with its HTTP client's.
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_offline:
            return None
        raise UserError(
            f"Cannot download {name} of {source} from Hugging Face ({type(error).__name__}). Check "
            "the name and the connection. Without a network, fetch it on another machine, and "
            "point HF_HOME at a copy of that machine's cache."
        ) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path.resolve()} is cut off or damaged. Delete it, and download it again.")
