"""Fetching a data set's files from its home, checked against their published checksums."""

from __future__ import annotations

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import Collection, Mapping

from tqdm import tqdm

from ipu_train.files import replacing

_TIMEOUT_SECONDS = 20
_CHUNK_BYTES = 1 << 16


class DownloadError(Exception):
    pass


def download(md5_by_url: Mapping[str, str], folder: Path, members: Collection[str]) -> None:
    """Puts the files in `folder`, or of an archive its `members`, once all have arrived whole."""
    with tempfile.TemporaryDirectory() as scratch:
        fetched = [_fetch(url, md5, Path(scratch)) for url, md5 in md5_by_url.items()]
        for path in fetched:
            if path.name.endswith(".tar.gz"):
                _unpack(path, folder, members)
            else:
                with replacing(folder / path.name) as partial:
                    shutil.copyfile(path, partial)


def _fetch(url: str, md5: str, folder: Path) -> Path:
    path, digest = folder / url.rpartition("/")[2], hashlib.md5()
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply:
            total = int(reply.headers.get("Content-Length", 0)) or None
            bar = tqdm(desc=path.name, total=total, unit="B", unit_scale=True, disable=None)
            with bar, path.open("wb") as file:
                while chunk := reply.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    bar.update(file.write(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"{url}: {getattr(error, 'reason', error)}") from None
    if digest.hexdigest() != md5:
        raise DownloadError(f"{url} has the checksum {digest.hexdigest()}, not {md5}")
    return path


def _unpack(archive: Path, folder: Path, members: Collection[str]) -> None:
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.rpartition("/")[2]
            source = tar.extractfile(member) if name in members else None
            if source is not None:
                with replacing(folder / name) as partial, partial.open("wb") as target:
                    shutil.copyfileobj(source, target)
