"""Reading an image file as a viewer shows it, for training and prediction alike."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import threading
from typing import IO, Mapping, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from ipu_train.data.images.decoding import Decoding
from ipu_train.data.images.formats import UnreadableError, open_image
from ipu_train.data.images.pixel_range import Levels, PixelRange, levels_of, to_8_bits
from ipu_train.data.images.workers import Worker, WorkerDiedError
from ipu_train.errors import UserError
from ipu_train.runs.data_record import digest

log = logging.getLogger(__name__)

_MOST_NAMED = 200
_TOO_LARGE_FOR_PILLOW = (Image.DecompressionBombError, Image.DecompressionBombWarning)
_NO_MEMORY = "it is too large for the memory that is free. Save it at a smaller size"
# Averaging blocks down to this many times the wanted size changes the result very little.
_REDUCING_GAP = 3
_one_huge_image = threading.Lock()


class Picture(NamedTuple):
    """An image upright, in sRGB and on white, with what is known of its file.

    `size` is the stored one. `kind` is Pillow's name of the format, or `mended` for a cut JPEG.
    """

    image: Image.Image
    digest: int
    pixel_digest: int
    size: tuple[int, int]
    levels: Levels
    kind: str
    squeezed: Image.Image | None

    @property
    def pixels(self) -> np.ndarray:
        return np.atleast_3d(np.asarray(self.squeezed or self.image))


def read_picture(path: str, decoding: Decoding) -> Picture:
    """Decodes a file, or raises `UnreadableError`."""
    if not os.path.isfile(path) and os.path.exists(path):
        raise UnreadableError("not a regular file")
    try:
        return _decode(path, decoding)
    except _TOO_LARGE_FOR_PILLOW:
        pass
    # Pillow's limit is lower than ours, and is a global that the user's program may rely on.
    try:
        with _one_huge_image, contextlib.closing(Worker()) as worker:
            return worker.call(_decode_past_pillows_limit, (path, decoding))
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
    message = "\n  ".join([f"{len(problems)} file(s) cannot be read as images:", *lines])
    if not skip:
        raise UserError(f"{message}\nRepair or remove them, or pass --skip-unreadable.")
    log.warning("%s\nThey are left out.", message)


def _decode(path: str, decoding: Decoding) -> Picture:
    side = decoding.shorter_side
    try:
        with open(path, "rb") as file:
            image, size, values = open_image(file, decoding.rough_side, decoding.is_direct)
            kind = "mended" if "was_mended" in image.info else str(image.format)
            levels = Levels() if values is None else levels_of(values)
            if values is not None:
                image = _narrowed(image, values, decoding.range_for(levels))
            if decoding.is_direct and decoding.rough_side:
                image = _averaged(image, min(image.size) // (_REDUCING_GAP * decoding.rough_side))
            shown, file_digest = as_shown(image), _file_digest(file)
    except _TOO_LARGE_FOR_PILLOW:
        raise
    except MemoryError:
        raise UnreadableError(_NO_MEMORY) from None
    except Exception as error:  # Pillow's parsers fail on a damaged header in many ways.
        raise UnreadableError(getattr(error, "strerror", None) or str(error).strip()) from None
    squeezed = None
    if side and side < min(shown.size):
        squeezed = _squeezed(shown, decoding)
        width, height = (round(x * (side / min(shown.size))) for x in shown.size)
        shown = shown.resize((width, height), Image.Resampling.LANCZOS, None, _REDUCING_GAP)
    shown = shown if decoding.channels == 3 else shown.convert("L")
    content = shown.tobytes() if values is None else np.ascontiguousarray(values, np.float32)
    rows = shown.height if values is None else len(values)
    pixel_digest = digest([b"%d" % rows, content])
    return Picture(shown, file_digest, pixel_digest, size, levels, kind, squeezed)


def _decode_past_pillows_limit(task: tuple[str, Decoding]) -> Picture:
    Image.MAX_IMAGE_PIXELS = None
    picture = _decode(*task)
    return picture._replace(image=picture.image.copy())


def _squeezed(image: Image.Image, decoding: Decoding) -> Image.Image | None:
    size = decoding.input_size
    if not (decoding.squeezes and size):
        return None
    narrowed = image.resize((size, image.height), Image.Resampling.BILINEAR)
    return narrowed.resize((size, size), Image.Resampling.BILINEAR)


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
