"""Downloading the files of one commit of a model on Hugging Face, into the hub's own cache."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import BinaryIO, Iterator, NamedTuple, Tuple

from ipu_train.errors import RunError, UserError
from ipu_train.files import replacing

log = logging.getLogger(__name__)

#: How the names of some tensors start, such as those of a text tower.
Prefixes = Tuple[str, ...]

CONFIG = "config.json"
NEEDS_EXTRA = 'Published weights need an extra: pip install ".[pretrained]" in the checkout.'
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CHUNK_BYTES = 16 << 20
# A safetensors file has its header's length in this many bytes, the header, and then the data.
_LENGTH_BYTES = 8


class UnreachableError(UserError):
    """A file is not in the cache, and the hub does not give it."""


class _Excerpt(NamedTuple):
    """A safetensors file that is made of a new `header` and a range of another file's bytes."""

    header: bytes
    start: int
    size: int


@dataclass(frozen=True)
class Repository:
    """A model on Hugging Face. `revision` is a commit's hash, so its files never change."""

    name: str
    revision: str

    @classmethod
    def at(cls, name: str, revision: str) -> Repository:
        """Finds the commit of a branch or tag, which offline is the one that was seen last."""
        if _COMMIT.fullmatch(revision):
            return cls(name, revision)
        client = _client()
        with _explaining_failures(name, revision, CONFIG):
            config = client.hf_hub_download(name, CONFIG, revision=revision)
            return cls(name, Path(config).parent.name)  # The cache has a folder for each commit.
        raise UserError(f"{name} has no {CONFIG}. Name a model of timm or transformers.")

    def local_file(self, file: str, skipped: Prefixes = ()) -> Path | None:
        """Finds a file in the cache, which may lack the `skipped` tensors."""
        cached = self._cached(file)
        if isinstance(cached, str):
            return Path(cached)
        excerpt = self._excerpt_path(file, skipped)
        return excerpt if excerpt.is_file() else None

    def fetch(self, file: str, skipped: Prefixes = ()) -> Path | None:
        """Downloads a file unless it is cached. Gives None if the model has no such file."""
        client = _client()
        path = self.local_file(file, skipped)
        if path or self._cached(file) is client._CACHED_NO_EXIST:
            return path
        with _explaining_failures(self.name, self.revision, file):
            if file.endswith(".safetensors"):
                return self._download_tensors(file, skipped)
            return self._download(file)
        return None

    def _cached(self, file: str) -> object:
        with _explaining_failures(self.name, self.revision, file):
            return _client().try_to_load_from_cache(self.name, file, revision=self.revision)

    def _excerpt_path(self, file: str, skipped: Prefixes) -> Path:
        folder = Path(_client().constants.HF_ASSETS_CACHE, "ipu-train", self.name, self.revision)
        return folder / f"without-{'-'.join(skipped)}-{file}"

    def _download(self, file: str) -> Path:
        return Path(_client().hf_hub_download(self.name, file, revision=self.revision))

    def _download_tensors(self, file: str, skipped: Prefixes) -> Path:
        client = _client()
        url = client.hf_hub_url(self.name, file, revision=self.revision)
        size = client.get_hf_file_metadata(url).size
        excerpt = self._download_excerpt(file, skipped) if skipped else None
        if excerpt:
            return excerpt
        self._announce(file, size)
        return self._download(file)

    def _download_excerpt(self, file: str, skipped: Prefixes) -> Path | None:
        """Downloads a file without the `skipped` tensors, if that leaves anything out."""
        hub = _client().HfFileSystem()
        with hub.open(f"{self.name}/{file}", revision=self.revision, cache_type="none") as remote:
            excerpt = _excerpt_of(remote, skipped)
            if excerpt is None:
                return None
            self._announce(f"the needed part of {file}", excerpt.size)
            path = self._excerpt_path(file, skipped)
            with replacing(path) as partial, partial.open("wb") as local:
                local.write(excerpt.header)
                local.writelines(self._chunks(file, remote, excerpt))
        return path

    def _chunks(self, file: str, remote: BinaryIO, excerpt: _Excerpt) -> Iterator[bytes]:
        """Reads an excerpt's data, with a progress bar like the client's own."""
        remote.seek(excerpt.start)
        progress = _client().utils.tqdm
        bar = progress(desc=file, total=excerpt.size, unit="B", unit_scale=True, disable=None)
        # A lost connection is an OSError, which the writer would take for a full disk.
        with bar, _explaining_failures(self.name, self.revision, file):
            for done in range(0, excerpt.size, _CHUNK_BYTES):
                chunk = _read_exactly(remote, min(_CHUNK_BYTES, excerpt.size - done))
                bar.update(len(chunk))
                yield chunk

    def _announce(self, what: str, size: int) -> None:
        log.info("Downloading %s of %s, once: %.0f MB.", what, self.name, size / 1e6)


def _excerpt_of(remote: BinaryIO, skipped: Prefixes) -> _Excerpt | None:
    """Finds the shortest range that holds all needed tensors. Gives None if that is all of them."""
    length = int.from_bytes(_read_exactly(remote, _LENGTH_BYTES), "little")
    tensors = json.loads(_read_exactly(remote, length))
    tensors.pop("__metadata__", None)
    needed = [x["data_offsets"] for name, x in tensors.items() if not name.startswith(skipped)]
    start, end = min(needed)[0], max(needed)[1]
    kept = {
        name: {**x, "data_offsets": [offset - start for offset in x["data_offsets"]]}
        for name, x in tensors.items()
        if start <= x["data_offsets"][0] and x["data_offsets"][1] <= end
    }
    if len(kept) == len(tensors):
        return None
    header = json.dumps(kept).encode()
    header += b" " * (-len(header) % 8)  # The format aligns its data so.
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    return _Excerpt(header, _LENGTH_BYTES + length + start, end - start)


def _read_exactly(remote: BinaryIO, size: int) -> bytes:
    data = remote.read(size)
    if len(data) != size:  # A mirror may ignore the range, and send the file from its start.
        raise EOFError(f"{len(data)} bytes came in place of {size}")
    return data


def _client() -> ModuleType:
    try:
        import huggingface_hub
        import huggingface_hub.constants
        import huggingface_hub.errors
        import huggingface_hub.utils
    except ImportError:
        raise UserError(NEEDS_EXTRA) from None
    return huggingface_hub


@contextlib.contextmanager
def _explaining_failures(name: str, revision: str, file: str) -> Iterator[None]:
    """Turns the client's errors into ours. If the model has no such file, it leaves the block."""
    errors = _client().errors
    try:
        yield
    except (RunError, UserError):
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no folder {name}, and Hugging Face shows no model of that name. Check its "
            "spelling. A private or gated model needs `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{name} has no revision {revision}. After the @, give a branch, a tag or a commit's "
            "hash from its page on Hugging Face."
        ) from None
    except Exception as error:  # The hub's errors share no base with its HTTP client's.
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if is_offline or not isinstance(error, errors.EntryNotFoundError):
            raise UnreachableError(
                f"Cannot download {file} of {name} from Hugging Face ({type(error).__name__}). "
                "Check the name and the connection. Without a network, run `hf download "
                f"{name} --revision {revision}` on another machine, and point HF_HOME at a copy "
                "of its ~/.cache/huggingface."
            ) from None
