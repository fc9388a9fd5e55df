"""Checkpoints: NumPy archives of named arrays, with a JSON header. Nothing in them is pickled."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import re
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Container, Iterable, Iterator

from ipu_train.errors import RunError, UserError
from ipu_train.files import check_unpacked_size, write_bytes
from ipu_train.lazy import np
from ipu_train.runs import formats
from ipu_train.runs.legacy.headers import upgraded_header

log = logging.getLogger(__name__)

# So many are kept to fall back on: by a run that goes on, by a finished one, and by either if they
# are so small that they cost nothing.
_KEPT_MIDWAY = 2
_KEPT_AT_THE_END = 1
_KEPT_IF_SMALL = 3
_SMALL_BYTES = 2 << 20
# Just the names that `path_in` gives. A file such as update-1.npz is the user's.
NAME = re.compile(r"update-(\d{8}|[1-9]\d{8,})\.npz")
_HEADER = "header.npy"
_DAMAGE = (*formats.ARCHIVE_ERRORS, zlib.error, TypeError, RuntimeError, MemoryError)


class DamagedCheckpointError(UserError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is damaged, or not a checkpoint.")


@dataclass(frozen=True)
class Checkpoint:
    """A run's variables after an update, with what it takes to go on from there.

    `architecture` is `Architecture.to_mapping()`, `state` is `Runtime.state()` and `history` is the
    trainer's. `run_id` and `run_path` are those of the run that wrote it, if that has an id.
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
        """The weights to use. The group `averaged` has those that training does not go on with."""
        return {**self.arrays_in("weights"), **self.arrays_in("averaged")}

    def weights_only(self) -> Checkpoint:
        return replace(self, state={f"weights/{name}": x for name, x in self.weights.items()})

    def arrays_in(self, group: str) -> dict[str, np.ndarray]:
        prefix = f"{group}/"
        return {k[len(prefix) :]: v for k, v in self.state.items() if k.startswith(prefix)}

    def to_bytes(self) -> bytes:
        header = {
            "format_version": formats.FORMAT_VERSION,
            "architecture": self.architecture,
            "update": self.update,
            "epoch": self.epoch,
            "history": self.history,
            "run_id": self.run_id,
            "run_path": self.run_path,
        }
        text = np.frombuffer(json.dumps(header).encode(), np.uint8)
        return formats.as_archive({**self.state, "header": text})

    @classmethod
    def from_bytes(cls, data: bytes, name: object) -> Checkpoint:
        with _opened(io.BytesIO(data), len(data), name) as archive:
            header = _header(archive)
            formats.check_version(name, header["format_version"])
            members = (x for x in archive.namelist() if x != _HEADER)
            state = {member[: -len(".npy")]: _array(archive, member) for member in members}
            return cls(
                architecture=header["architecture"],
                update=header["update"],
                epoch=header["epoch"],
                history=header["history"],
                state=state,
                run_id=header.get("run_id"),
                run_path=header.get("run_path"),
            )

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
            write_bytes(path, data)


def read_header(path: Path) -> dict[str, Any]:
    with _opened(path, path.stat().st_size if path.exists() else 0, path) as archive:
        return _header(archive)


@contextlib.contextmanager
def _opened(file: Path | io.BytesIO, size: int, name: object) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            check_unpacked_size(name, size, {x.filename: x.file_size for x in archive.infolist()})
            yield archive
    except UserError:
        raise
    except _DAMAGE:
        raise DamagedCheckpointError(name) from None


def _header(archive: zipfile.ZipFile) -> dict[str, Any]:
    header = dict(json.loads(_array(archive, _HEADER).tobytes()))
    return upgraded_header({**header, "architecture": dict(header["architecture"])})


def _array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    # Reading a member to its end checks its CRC.
    return np.load(io.BytesIO(archive.read(member)), allow_pickle=False)


def is_another_runs(path: Path, run_id: str | None, trusts_unmarked: bool = True) -> bool:
    """Whether another run wrote a checkpoint. A damaged one, or one without an id, is unmarked."""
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


def path_in(folder: Path, update: int) -> Path:
    return folder / f"update-{update:08d}.npz"


def list_checkpoints(folder: Path) -> dict[int, Path]:
    """Returns the checkpoints in a folder by their update, oldest first."""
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


def to_resume_from(folder: Path, run_id: str | None) -> Checkpoint | None:
    """Reads the newest whole checkpoint, if it can be resumed. Refuses strays in its way."""
    if foreign := of_other_runs(folder, run_id):
        raise UserError(
            f"{foreign[0]} is another run's checkpoint. Move it out of this run's folder."
        )
    newest = newest_whole(folder)
    for update, path in list_checkpoints(folder).items():
        if update > (newest.update if newest else 0) and is_renamed(path, update):
            raise UserError(f"{path} is a copy of another checkpoint. Give it another name.")
    return newest if newest and newest.arrays_in("optimizer") else None


def prune(folder: Path, run_id: str | None, latest: int, best: int | None, is_over: bool) -> None:
    """Deletes all but the last few and the best, which loses its slots once the run `is_over`."""
    written = [x for x in _written_by(run_id, folder).items() if x[0] <= latest]
    is_small = all(path.stat().st_size <= _SMALL_BYTES for _, path in written)
    kept = _KEPT_IF_SMALL if is_small else _KEPT_AT_THE_END if is_over else _KEPT_MIDWAY
    for update, path in written[:-kept]:
        if update != best:
            path.unlink()
        elif is_over and not is_small:
            with contextlib.suppress(DamagedCheckpointError):
                Checkpoint.read(path).weights_only().write([folder])


def delete(folder: Path, run_id: str | None) -> None:
    for path in _written_by(run_id, folder).values():
        path.unlink()


def _written_by(run_id: str | None, folder: Path) -> dict[int, Path]:
    """Lists the checkpoints that the run wrote, under the names that it gave them."""
    written = {}
    for update, path in list_checkpoints(folder).items():
        with contextlib.suppress(DamagedCheckpointError):
            header = read_header(path)
            if (header.get("run_id"), header.get("update")) == (run_id, update):
                written[update] = path
    return written
