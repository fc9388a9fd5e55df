"""Reading an image file as a viewer shows it, for training and prediction alike."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import re
import threading
from typing import IO, Iterator, Mapping, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from ipu_train.data.images.formats import UnreadableError
from ipu_train.data.images.pixel_range import Levels, PixelRange, levels_of, to_8_bits
from ipu_train.data.images.workers import Worker, WorkerDiedError
from ipu_train.data.preprocessing import REDUCING_GAP, Preprocessing
from ipu_train.digests import digest
from ipu_train.errors import UserError, counted

log = logging.getLogger(__name__)

_MOST_NAMED = 200
_TOO_LARGE_FOR_PILLOW = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_NO_MEMORY = "it is too large for the memory that is free. Save it at a smaller size"
_one_huge_image = threading.Lock()


class DecodedImage(NamedTuple):
    """An image upright, in sRGB and on white, with what is known of its file.

    Attributes:
        image: Only roughly reduced, so that it hardly depends on the model's input size.
        pixels: What `Preprocessing` goes on from.
        size: The stored width and height.
        kind: Pillow's name of the format, or `mended` for a cut JPEG.
        time: When it was taken, by EXIF, as the digits from the year to the second. Or 0.
    """

    image: Image.Image
    pixels: np.ndarray
    digest: int
    pixel_digest: int
    size: tuple[int, int]
    levels: Levels
    kind: str
    time: int


def read_image(
    path: str, preprocessing: Preprocessing, resizes: bool = False, stretches: bool = False
) -> DecodedImage:
    """Decodes a file, or raises `UnreadableError`.

    With `resizes`, a large image comes at the input size, which leaves no room to crop. With
    `stretches`, an image of over 8 bits is scaled by its own range, in place of the run's.
    """
    if not os.path.isfile(path) and os.path.exists(path):
        raise UnreadableError("not a regular file")
    try:
        return _decode(path, preprocessing, resizes, stretches)
    except _TOO_LARGE_FOR_PILLOW:
        pass
    # Pillow's limit is lower than ours, and is a global that the user's program may rely on.
    try:
        with _one_huge_image, contextlib.closing(Worker()) as worker:
            task = path, preprocessing, resizes, stretches
            return worker.call(_decode_past_pillows_limit, task)
    except WorkerDiedError:
        raise UnreadableError(_NO_MEMORY) from None


def as_shown(image: Image.Image) -> Image.Image:
    """Turns an 8-bit image upright, converts it to sRGB, and puts it on white."""
    profile = image.info.get("icc_profile")
    with contextlib.suppress(Exception):  # A viewer shows an image whose EXIF is damaged, too.
        if image.getexif().get(Tag.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image) or image
    opacity = None
    if _has_opacity(image):
        image = image.convert("RGBA")
        opacity = image.getchannel("A")
    is_plain = image.mode in ("RGB", "CMYK", "L", "LAB")
    colours = _in_srgb(image if is_plain else image.convert("RGB"), profile)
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
    message = "\n  ".join([f"{counted(len(problems), 'file')} cannot be read as images:", *lines])
    if not skip:
        raise UserError(f"{message}\nRepair or remove them, or pass --skip-unreadable.")
    log.warning("%s\nThey are left out.", message)


def _decode(
    path: str, preprocessing: Preprocessing, resizes: bool, stretches: bool
) -> DecodedImage:
    with _as_unreadable(), open(path, "rb") as file:
        image, size, values = preprocessing.open_image(file)
        kind = "mended" if "was_mended" in image.info else str(image.format)
        time = _time_taken(image)
        levels = Levels()
        if values is not None:
            levels = levels_of(values)
            is_stretched = stretches and levels.low < levels.high
            usual = preprocessing.range_for(levels.brightest, values.dtype.kind == "f")
            bounds = (levels.low, levels.high) if is_stretched else usual
            image = _narrowed(image, values, bounds)
        shown = as_shown(_averaged(image, preprocessing.averaging_factor(image.size)))
        file_digest = _file_digest(file)
    if (shown.width - shown.height) * (size[0] - size[1]) < 0:  # It has been turned upright.
        size = size[1], size[0]
    reduced = _reduced(shown, *preprocessing.decoded_size)
    is_large = reduced is not shown
    if preprocessing.channels == 1:
        reduced = reduced.convert("L")
    pixels = np.atleast_3d(np.asarray(reduced))
    content = pixels if values is None else np.ascontiguousarray(values, np.float32)
    pixel_digest = digest([b"%d" % len(content), content])
    if is_large and resizes and preprocessing.decoder_may_resize:
        pixels = _at_input_size(shown, preprocessing)
    return DecodedImage(shown, pixels, file_digest, pixel_digest, size, levels, kind, time)


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except _TOO_LARGE_FOR_PILLOW:
        raise
    except MemoryError:
        raise UnreadableError(_NO_MEMORY) from None
    except Exception as error:  # Pillow's parsers fail on a damaged header in many ways.
        raise UnreadableError(getattr(error, "strerror", None) or str(error).strip()) from None


def _decode_past_pillows_limit(task: tuple[str, Preprocessing, bool, bool]) -> DecodedImage:
    Image.MAX_IMAGE_PIXELS = None
    decoded = _decode(*task)
    return decoded._replace(image=decoded.image.copy())


def _time_taken(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 0
    with contextlib.suppress(Exception):  # It may be missing, or damaged in any way.
        exif = image.getexif()
        written = exif.get_ifd(IFD.Exif).get(Tag.DateTimeOriginal) or exif[Tag.DateTime]
        return int(re.sub(r"\D", "", written)[:14])
    return 0


def _reduced(image: Image.Image, height: int, width: int) -> Image.Image:
    """Shrinks an image until it just covers this size. A smaller one stays as it is."""
    scale = max(height / image.height, width / image.width)
    if scale >= 1:
        return image
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.LANCZOS, None, REDUCING_GAP)


def _at_input_size(image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    narrowed = image.resize((preprocessing.width, image.height), Image.Resampling.BILINEAR)
    resized = narrowed.resize(
        (preprocessing.width, preprocessing.height), Image.Resampling.BILINEAR
    )
    return np.asarray(resized)


def _averaged(image: Image.Image, factor: int) -> Image.Image:
    """Reduces a large image at once, since each later step would copy it."""
    if factor < 2:
        return image
    if _has_opacity(image) or image.mode in ("1", "P"):
        mode = "RGBA" if _has_opacity(image) else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return image.reduce(factor)


def _has_opacity(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "RGBa", "LA", "La", "PA") or "transparency" in image.info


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
    kept = ["icc_profile"] if image.format == "TIFF" else ["icc_profile", "exif"]
    narrow.info = {key: image.info[key] for key in kept if key in image.info}
    return narrow


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            target = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, target, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
