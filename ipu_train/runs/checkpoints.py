"""Checkpoints: NumPy archives of named arrays, with a JSON header. Nothing in them is pickled."""

from __future__ import annotations

import io
import json
import logging
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable

from ipu_train.errors import UserError
from ipu_train.files import replacing
from ipu_train.lazy import np

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KEEP_LAST = 3
_NAME = re.compile(r"update-(\d+)\.npz")


class DamagedCheckpointError(UserError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    """`architecture` is `Architecture.to_mapping()`, and `state` is `Runtime.state()`.

    `update` is the data position, and `history` is the trainer's.
    """

    architecture: dict[str, Any]
    update: int
    epoch: float
    history: dict[str, Any]
    state: dict[str, np.ndarray]

    @property
    def weights(self) -> dict[str, np.ndarray]:
        prefix = "weights/"
        return {k[len(prefix) :]: v for k, v in self.state.items() if k.startswith(prefix)}

    def to_bytes(self) -> bytes:
        header = {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "update": self.update,
            "epoch": self.epoch,
            "history": self.history,
        }
        arrays: dict[str, Any] = dict(self.state)
        arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, name: object) -> Checkpoint:
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                # Reading each member to its end checks its CRC.
                state = {
                    member[: -len(".npy")]: np.load(
                        io.BytesIO(archive.read(member)), allow_pickle=False
                    )
                    for member in archive.namelist()
                }
            header = json.loads(state.pop("header").tobytes())
            version = int(header["format_version"])
            if version <= FORMAT_VERSION:
                architecture = dict(header["architecture"])
                return cls(
                    architecture, header["update"], header["epoch"], header["history"], state
                )
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            KeyError,
            OSError,
            TypeError,
            ValueError,
            RuntimeError,
        ):
            raise DamagedCheckpointError(f"{name} is damaged, or not a checkpoint.") from None
        raise newer_format(name, version)

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        return cls.from_bytes(path.read_bytes(), path)

    def write(self, folders: Iterable[Path]) -> None:
        data = self.to_bytes()
        for folder in folders:
            with replacing(path_in(folder, self.update)) as partial:
                partial.write_bytes(data)


def newer_format(name: object, version: int) -> UserError:
    return UserError(
        f"{name} has format version {version}, from a newer ipu-train. Upgrade to open it."
    )


def path_in(folder: Path, update: int) -> Path:
    return folder / f"update-{update:08d}.npz"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By update, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("update-*.npz"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest_whole(folder: Path) -> Checkpoint | None:
    for path in reversed(list_checkpoints(folder).values()):
        try:
            return Checkpoint.read(path)
        except DamagedCheckpointError:
            log.warning("%s is cut short or damaged; going back to the checkpoint before.", path)
    return None


def prune(folder: Path, latest: int, best: int | None) -> None:
    earlier = [
        (update, path) for update, path in list_checkpoints(folder).items() if update <= latest
    ]
    for update, path in earlier[:-KEEP_LAST]:
        if update != best:
            path.unlink()
