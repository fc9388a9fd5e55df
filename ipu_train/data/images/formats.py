"""Which files are images, and opening each format with all the information that it holds."""

from __future__ import annotations

import contextlib
import io
import os
import re
from typing import IO, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from ipu_train.data.images import bit_depth

MAX_PIXELS = 250_000_000

# Not EPS, for which Pillow would start Ghostscript.
_FORMATS = "JPEG PNG WEBP BMP GIF TIFF AVIF PPM JPEG2000 ICO PCX PSD QOI SGI DDS SUN".split()
# Files with these suffixes must be readable. Others count as images only if they look like one.
SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .pjpeg .mpo .png .apng .webp .bmp .dib .gif .tif .tiff .heic .heif .hif
    .avif .ppm .pgm .pbm .pnm .pfm .jp2 .j2k .jpx .jpf .tga .ico .pcx .psd .qoi .sgi .dds
    .ras""".split()
)
# A camera's raw file starts as a TIFF does, but Pillow would read only its thumbnail.
_RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")
_HEIF = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1|avi[fs])", re.DOTALL)
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}|P[56]\s+[\d#]|\0{3}\fjP  |"
    + _HEIF.pattern,
    re.DOTALL,
)
# Enough for the decoder's look-ahead and a few lost bytes, but not for a lost part of the image.
_JPEG_PADDING = bytes(12)
_END_OF_JPEG = b"\xff\xd9"
_UNSPECIFIED_BAND = 0


class UnreadableError(Exception):
    pass


class OpenedImage(NamedTuple):
    """A decoded file, its stored size, and its values if they have more than 8 bits."""

    image: Image.Image
    size: tuple[int, int]
    values: np.ndarray | None


def is_image(entry: os.DirEntry[str]) -> bool:
    suffix = os.path.splitext(entry.name)[1].lower()
    if suffix in SUFFIXES:
        return True
    if os.path.isfile(entry) and suffix not in _RAW_SUFFIXES:
        with contextlib.suppress(OSError), open(entry.path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(16)))
    return False


def open_image(file: IO[bytes], least_side: int) -> OpenedImage:
    """Decodes a file as a viewer shows it. A JPEG may be reduced, down to `least_side`."""
    image = identify(file)
    if isinstance(image, TiffImageFile):
        _refuse_pages(image)
    bits, _ = bit_depth.stored_depth(image, file)
    opened = load_image(image, file, least_side)
    return opened._replace(values=bit_depth.as_viewed(image, opened.values, bits))


def load_image(image: ImageFile, file: IO[bytes], least_side: int) -> OpenedImage:
    """Decodes what Pillow can of an image that `identify` gave."""
    size = image.size
    if size[0] * size[1] > MAX_PIXELS:
        raise UnreadableError(f"{size[0]} x {size[1]} is over {MAX_PIXELS:,} pixels")
    draft = least_side, least_side
    image.draft(None, draft)
    try:
        return OpenedImage(image, size, bit_depth.load(image, file, lambda: identify(file)))
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        return OpenedImage(_with_its_end(file, draft, "progressive" in image.info), size, None)


def refuse_extra_bands(image: Image.Image, file: IO[bytes]) -> None:
    """Refuses a TIFF with a band of data, such as infrared, beyond its colours and its opacity."""
    if not isinstance(image, TiffImageFile):
        return
    kinds = image.tag_v2.get(Tag.ExtraSamples, ())
    # Without that tag, Pillow takes a fourth band for opacity.
    has_extra = _UNSPECIFIED_BAND in kinds or (not kinds and image.mode == "RGBA")
    if has_extra and not bit_depth.is_padded(identify(file)):
        raise UnreadableError(
            f"it is a TIFF of {image.tag_v2[Tag.SamplesPerPixel]} bands, of which a model would "
            "see only three. Save the one or three bands that matter as a PNG or TIFF"
        )


def identify(file: IO[bytes]) -> ImageFile:
    Image.init()
    # TGA has no signature, so other files would pass for one.
    by_name = ["TGA"] if str(getattr(file, "name", "")).lower().endswith(".tga") else []
    try:
        return Image.open(file, formats=[x for x in (*_FORMATS, *by_name) if x in Image.OPEN])
    except Image.UnidentifiedImageError:
        bit_depth.refuse_unsupported_tiff(file)
        file.seek(0)
        if not _HEIF.match(file.read(12)):
            raise UnreadableError("not an image in a format that can be read") from None
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnreadableError('it needs the extra: pip install ".[heic]" in the checkout') from None
    file.seek(0)
    return HeifImageFile(file)


def _refuse_pages(image: TiffImageFile) -> None:
    """Refuses a TIFF of several pages. Smaller pages after the first are only its previews."""
    size = image.size
    if image.is_animated:
        image.seek(1)
        if image.width >= size[0] or image.height >= size[1]:
            raise UnreadableError("it is a TIFF of several pages. Save each page as a file")
        image.seek(0)


def _with_its_end(file: IO[bytes], draft: tuple[int, int], is_progressive: bool) -> Image.Image:
    """Decodes a JPEG that lacks only its last bytes, as those of some cameras do."""
    file.seek(0)
    data = file.read() + _JPEG_PADDING
    # Given its end marker, the decoder would fill in any amount with grey.
    if is_progressive and _reaches_last_scans(data):
        data += _END_OF_JPEG
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    image.draft(None, draft)
    image.load()
    image.info["was_mended"] = True
    return image


def _reaches_last_scans(data: bytes) -> bool:
    """Whether each component of a progressive JPEG has the scan of its finest detail."""
    frame = data[data.rfind(b"\xff\xc2") :]
    finest = re.findall(rb"\xff\xda\0\x08\x01(.)..\x3f[\x00\x10]", frame, re.DOTALL)
    return len(set(finest)) == frame[9]
