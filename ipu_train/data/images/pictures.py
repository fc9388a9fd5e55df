"""Reading an image file as a viewer shows it, for training and prediction alike."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import pickle
import subprocess
import sys
from typing import IO, Mapping, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps

from ipu_train.data.images.formats import UnreadableError, open_image
from ipu_train.data.images.pixel_range import Levels, PixelRange, levels_of, to_8_bits
from ipu_train.errors import UserError
from ipu_train.runs.data_record import digest

log = logging.getLogger(__name__)

_LARGE_SIDE = 1024
_MOST_NAMED = 200
_TOO_LARGE_FOR_PILLOW = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_READ_BY_FORMAT_1 = ("JPEG", "MPO", "PNG", "WEBP", "BMP", "GIF", "TIFF")


class Facts(NamedTuple):
    """What is known of an image once it is read."""

    digest: int
    pixel_digest: int
    size: tuple[int, int]
    levels: Levels
    format_1_read_it: bool


class Picture(NamedTuple):
    """`pixels` are upright sRGB on white, reduced at once if it is a large photograph."""

    pixels: np.ndarray
    facts: Facts


def read_picture(
    path: str, input_size: int, channels: int = 3, pixel_range: PixelRange | None = None
) -> Picture:
    if os.path.exists(path) and not os.path.isfile(path):
        raise UnreadableError("not a regular file")
    arguments = (path, least_side(input_size), channels, pixel_range)
    try:
        return _decode(*arguments)
    except _TOO_LARGE_FOR_PILLOW:
        return _decode_in_child_process(arguments)


def least_side(input_size: int) -> int:
    """What the shorter side of a large photograph is reduced to as it is read."""
    return max(2 * input_size, _LARGE_SIDE)


def as_shown(image: Image.Image) -> Image.Image:
    """An 8-bit image upright, in sRGB and on white."""
    profile = image.info.get("icc_profile")
    with contextlib.suppress(Exception):  # A viewer shows an image whose EXIF is damaged, too.
        image = ImageOps.exif_transpose(image) or image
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


def report_unreadable(problems: Mapping[str, str], skip: bool) -> None:
    """Names the files with their problems: in an error, or in a warning if they may be skipped."""
    if not problems:
        return
    lines = [f"{path}: {problem}" for path, problem in problems.items()]
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED:,} more"]
    message = "\n  ".join([f"{len(problems)} file(s) cannot be read as images:", *lines])
    if not skip:
        raise UserError(f"{message}\nRepair or remove them, or pass --skip-unreadable.")
    log.warning("%s\nThey are left out.", message)


def _decode(path: str, side: int, channels: int, pixel_range: PixelRange | None) -> Picture:
    try:
        with open(path, "rb") as file:
            image, size, values = open_image(file, side)
            is_old = image.format in _READ_BY_FORMAT_1 and "was_mended" not in image.info
            shown = as_shown(image if values is None else _narrowed(image, values, pixel_range))
            file_digest = _file_digest(file)
    except _TOO_LARGE_FOR_PILLOW:
        raise
    except Exception as error:  # Pillow's parsers fail on a damaged header in many ways.
        raise UnreadableError(getattr(error, "strerror", None) or str(error).strip()) from None
    shrink = side / min(shown.size)
    if shrink < 1:
        reduced = (round(shown.width * shrink), round(shown.height * shrink))
        shown = shown.resize(reduced, Image.Resampling.LANCZOS, reducing_gap=3)
    pixels = np.asarray(shown if channels == 3 else shown.convert("L"))
    content = pixels if values is None else np.ascontiguousarray(values, np.float32)
    lost_bits = bool(image.info.get("lost_bits"))
    levels = Levels(lost_bits=lost_bits) if values is None else levels_of(values)
    facts = Facts(file_digest, digest([b"%d" % len(content), content]), size, levels, is_old)
    return Picture(pixels.reshape(-1, shown.width, channels), facts)


def _file_digest(file: IO[bytes]) -> int:
    file.seek(0)
    return digest(iter(lambda: file.read(1 << 16), b""))


def _narrowed(image: Image.Image, values: np.ndarray, bounds: PixelRange | None) -> Image.Image:
    narrow = Image.fromarray(to_8_bits(values, bounds))
    if image.mode == "RGBA":
        narrow.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        is_opaque = (np.atleast_3d(values) != image.info["transparency"]).any(-1)
        narrow.putalpha(Image.fromarray(is_opaque))
    # Pillow has turned a TIFF upright by now.
    kept = ("icc_profile", *["exif"] * (image.format != "TIFF"))
    narrow.info = {key: image.info[key] for key in kept if key in image.info}
    return narrow


def _decode_in_child_process(arguments: tuple[object, ...]) -> Picture:
    """Decodes an image over Pillow's size limit, which is lower than ours.

    That limit is a global of the user's process, and the TIFF, WebP and GIF decoders check it
    themselves, so only another process can lift it without affecting other threads.
    """
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._child_main()"
    child = subprocess.run(
        [sys.executable, "-c", code, *map(str, sys.path)],
        input=pickle.dumps(arguments),
        capture_output=True,
        start_new_session=True,  # Ctrl-C lets a run finish its update, which needs the image.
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


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return image.convert("RGB")
