"""Checkpoints: NumPy archives of named arrays, with a JSON header. Nothing in them is pickled."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Container, Iterable

from ipu_train.errors import RunError, UserError
from ipu_train.files import replacing
from ipu_train.lazy import np

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
KEEP_LAST = 3
# Just the names that `path_in` gives. A file such as update-1.npz is the user's.
NAME = re.compile(r"update-(\d{8}|[1-9]\d{8,})\.npz")
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError),
    *(TypeError, ValueError, RuntimeError),
)


class DamagedCheckpointError(UserError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is damaged, or not a checkpoint.")


@dataclass(frozen=True)
class Checkpoint:
    """`architecture` is `Architecture.to_mapping()`, and `state` is `Runtime.state()`.

    `update` is the data position, and `history` is the trainer's. `run_id` and `run_path` are those
    of the run that wrote it, unless that began in format 1.
    """

    architecture: dict[str, Any]
    update: int
    epoch: float
    history: dict[str, Any]
    state: dict[str, np.ndarray]
    run_id: str | None = None
    run_path: str | None = None

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """Those to use: the averaged ones, if it has them."""
        return self.arrays_in("averaged") or self.arrays_in("weights")

    def arrays_in(self, group: str) -> dict[str, np.ndarray]:
        prefix = f"{group}/"
        return {k[len(prefix) :]: v for k, v in self.state.items() if k.startswith(prefix)}

    def to_bytes(self) -> bytes:
        header = {
            "format_version": FORMAT_VERSION,
            "architecture": self.architecture,
            "update": self.update,
            "epoch": self.epoch,
            "history": self.history,
            "run_id": self.run_id,
            "run_path": self.run_path,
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
                position = header["update"], header["epoch"], header["history"]
                run = header.get("run_id"), header.get("run_path")
                return cls(dict(header["architecture"]), *position, state, *run)
        except _DAMAGE:
            raise DamagedCheckpointError(name) from None
        raise newer_format(name, version)

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        return cls.from_bytes(path.read_bytes(), path)

    def write(self, folders: Iterable[Path]) -> None:
        data = self.to_bytes()
        for folder in folders:
            path = path_in(folder, self.update)
            if path.exists() and is_another_runs(path, self.run_id):
                raise RunError(f"Another run has written {path}. Give each run its own folder.")
            if is_renamed(path, self.update):
                raise RunError(f"{path} is a copy of another checkpoint. Give it another name.")
            with replacing(path) as partial:
                partial.write_bytes(data)


def read_header(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            stored = np.load(io.BytesIO(archive.read("header.npy")), allow_pickle=False)
        header = dict(json.loads(stored.tobytes()))
        return {**header, "architecture": dict(header["architecture"])}
    except _DAMAGE:
        raise DamagedCheckpointError(path) from None


def is_another_runs(path: Path, run_id: str | None, trusts_unmarked: bool = True) -> bool:
    """A damaged checkpoint, or one of format 1, is unmarked."""
    try:
        owner = read_header(path).get("run_id")
    except DamagedCheckpointError:
        return not trusts_unmarked
    return owner != run_id or (owner is None and not trusts_unmarked)


def is_renamed(path: Path, update: int) -> bool:
    """Whether a checkpoint has the name of an `update` that is not its own."""
    try:
        return read_header(path).get("update") != update
    except DamagedCheckpointError:
        return False


def of_other_runs(folder: Path, run_id: str | None, trusts_unmarked: bool = True) -> list[Path]:
    paths = list_checkpoints(folder).values()
    return [path for path in paths if is_another_runs(path, run_id, trusts_unmarked)]


def kept_folder(output_dir: str, worker: int) -> Path:
    """Where a worker writes for the option `checkpoint-output-dir`."""
    folder = Path(output_dir).expanduser()
    return folder / f"worker-{worker}" if worker else folder


def newer_format(name: object, version: int) -> UserError:
    return UserError(
        f"{name} has format version {version}, from a newer ipu-train. Upgrade to open it."
    )


def path_in(folder: Path, update: int) -> Path:
    return folder / f"update-{update:08d}.npz"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """By update, oldest first."""
    matches = ((NAME.fullmatch(path.name), path) for path in folder.glob("update-*.npz"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest_whole(folder: Path, passed_over: Container[Path] = ()) -> Checkpoint | None:
    for update, path in reversed(list_checkpoints(folder).items()):
        if path in passed_over or is_renamed(path, update):
            continue
        try:
            return Checkpoint.read(path)
        except DamagedCheckpointError:
            log.warning("%s is cut short or damaged; going back to the checkpoint before.", path)
    return None


def prune(folder: Path, run_id: str | None, latest: int, best: int | None) -> None:
    earlier = [x for x in _written_by(run_id, folder).items() if x[0] <= latest]
    for update, path in earlier[:-KEEP_LAST]:
        if update != best:
            path.unlink()


def delete(folder: Path, run_id: str | None) -> None:
    for path in _written_by(run_id, folder).values():
        path.unlink()


def _written_by(run_id: str | None, folder: Path) -> dict[int, Path]:
    """Those whose header shows that the run wrote them, under the name that they have."""
    written = {}
    for update, path in list_checkpoints(folder).items():
        with contextlib.suppress(DamagedCheckpointError):
            header = read_header(path)
            if (header.get("run_id"), header.get("update")) == (run_id, update):
                written[update] = path
    return written
