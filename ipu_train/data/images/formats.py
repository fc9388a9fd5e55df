"""Which files are images, and opening each format with all the information that it holds."""

from __future__ import annotations

import contextlib
import io
import os
import re
from typing import IO

import numpy as np
from PIL import Image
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


class UnreadableError(Exception):
    pass


def is_image(entry: os.DirEntry[str]) -> bool:
    suffix = os.path.splitext(entry.name)[1].lower()
    if suffix in SUFFIXES:
        return True
    if os.path.isfile(entry) and suffix not in _RAW_SUFFIXES:
        with contextlib.suppress(OSError), open(entry.path, "rb") as file:
            return bool(_SIGNATURE.match(file.read(16)))
    return False


def open_image(
    file: IO[bytes], least_side: int | None, is_strict: bool = True
) -> tuple[Image.Image, tuple[int, int], np.ndarray | None]:
    """Decodes a file. Gives the image, its stored size, and its values if they are deep.

    A JPEG may be reduced, down to `least_side`. Unless it `is_strict`, it gives what Pillow makes
    of a file, as runs of earlier formats had it, even if that is not all that the file shows.
    """
    image = _identify(file)
    size = image.size
    if size[0] * size[1] > MAX_PIXELS:
        raise UnreadableError(f"{size[0]} x {size[1]} is over {MAX_PIXELS:,} pixels")
    if is_strict and isinstance(image, TiffImageFile):
        _refuse_pages(image)
    draft = (least_side, least_side) if least_side else size
    image.draft(None, draft)
    try:
        return image, size, bit_depth.load(image, file, lambda: _identify(file), is_strict)
    except OSError:
        if image.format not in ("JPEG", "MPO"):
            raise
        return _with_its_end(file, draft, "progressive" in image.info), size, None


def _identify(file: IO[bytes]) -> ImageFile:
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
