"""Reading a picture file as an image viewer shows it, for training and prediction alike."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np
from PIL import Image, ImageCms, ImageOps

from ipu_train.errors import UserError

log = logging.getLogger(__name__)

MAX_PIXELS = 250_000_000
_LARGE_SIDE = 1024
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
# Files with these suffixes must be readable. Others count as pictures only if they look like one.
_PICTURE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".heic", ".heif", ".avif"),
}
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_CLUTTER = {
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
    "lost+found",
}
_TOO_LARGE_FOR_PILLOW = (Image.DecompressionBombError, Image.DecompressionBombWarning)


class UnreadableError(Exception):
    pass


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without what operating systems and tools leave behind."""
    with os.scandir(folder) as entries:
        kept = [x for x in entries if not x.name.startswith(".") and x.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: entry.name)


def find_pictures(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """The pictures in a folder and below it, in order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real in _above:
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from find_pictures(Path(entry.path), _above | {real})
        elif os.path.splitext(entry.name)[1].lower() in _PICTURE_SUFFIXES or _looks_like_one(entry):
            yield entry.path


def read_picture(path: str, input_size: int, channels: int = 3) -> np.ndarray:
    """Upright sRGB or grey pixels on white, reduced at once if it is a large photograph."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UnreadableError("not a regular file")
    try:
        return _decode(path, input_size, channels)
    except _TOO_LARGE_FOR_PILLOW:
        return _decode_in_child_process(path, input_size, channels)


def report_unreadable(problems: Mapping[str, str], skip: bool) -> None:
    """Names every file with its problem: in an error, or in a warning if they may be skipped."""
    if not problems:
        return
    listing = "".join(f"\n  {path}: {problem}" for path, problem in problems.items())
    message = f"{len(problems)} file(s) cannot be read as pictures:{listing}"
    if not skip:
        raise UserError(f"{message}\nRepair or remove them, or pass --skip-unreadable.")
    log.warning("%s\nThey are left out.", message)


def _decode(path: str, input_size: int, channels: int) -> np.ndarray:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableError(
                    f"{image.width} x {image.height} is over {MAX_PIXELS:,} pixels"
                )
            bound = max(2 * input_size, _LARGE_SIDE)
            image.draft(None, (bound, bound))
            image.load()
            shown = _as_shown(image)
    except _TOO_LARGE_FOR_PILLOW:
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableError("not a JPEG, PNG, WebP, BMP, GIF or TIFF picture") from None
    except Exception as error:  # Pillow's parsers fail on a damaged header in many ways.
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None
    shrink = bound / min(shown.size)
    if shrink < 1:
        size = (round(shown.width * shrink), round(shown.height * shrink))
        shown = shown.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)
    return np.asarray(shown if channels == 3 else shown.convert("L")).reshape(
        -1, shown.width, channels
    )


def _decode_in_child_process(path: str, input_size: int, channels: int) -> np.ndarray:
    """Decodes a picture over Pillow's size limit, which is lower than ours.

    That limit is a global of the user's process, and the TIFF, WebP and GIF decoders check it
    themselves, so only another process can lift it without affecting other threads.
    """
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._child_main()"
    child = subprocess.run(
        [sys.executable, "-c", code, *map(str, sys.path)],
        input=pickle.dumps((path, input_size, channels)),
        capture_output=True,
        start_new_session=True,  # Ctrl-C lets a run finish its update, which needs the picture.
    )
    if child.returncode:
        raise UnreadableError(f"the process decoding it ended with status {child.returncode}")
    result = pickle.loads(child.stdout)
    if isinstance(result, UnreadableError):
        raise result
    return result


def _child_main() -> None:
    Image.MAX_IMAGE_PIXELS = None
    try:
        pickle.dump(_decode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except UnreadableError as error:
        pickle.dump(error, sys.stdout.buffer)


def _looks_like_one(entry: os.DirEntry[str]) -> bool:
    if not entry.is_file():
        return False
    with contextlib.suppress(OSError), open(entry.path, "rb") as file:
        start = file.read(12)
        is_bitmap = start.startswith(b"BM") and start[6:10] == bytes(4)
        return start.startswith(_SIGNATURES) or start[8:] == b"WEBP" or is_bitmap
    return False


def _as_shown(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    with contextlib.suppress(Exception):  # A viewer shows a picture whose EXIF is damaged, too.
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.clip(np.rint(values * (255 / white)), 0, 255).astype(np.uint8))
    opacity = None
    if ({"A", "a"} & set(image.getbands()) and image.mode != "LAB") or "transparency" in image.info:
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    colours = _in_srgb(
        image if image.mode in ("CMYK", "L", "LAB") else image.convert("RGB"), profile
    )
    if opacity is None:
        return colours
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), opacity)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return image.convert("RGB")
