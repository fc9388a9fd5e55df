"""Getting the stored values of an image of more than 8 bits out of Pillow.

Pillow decodes such a file well, but may then unpack the bytes in the wrong order or keep only the
high ones. An image's tiles name the raw mode that it unpacks by, so we correct that before loading.
"""

from __future__ import annotations

import re
from typing import IO, Any, Callable, Tuple

import numpy as np
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from ipu_train.errors import counted

#: A part of a file: its decoder's name, its box, its offset, and the decoder's arguments.
Tile = Tuple[str, object, int, Any]

_16_BIT_COLOUR = re.compile(r"((?:RGB[AX]?|[RGBA]);16)([BLN])")
_16_BIT_GREY_ALPHA = "LA;16B"
_SIGNED = 2
_FLOAT = 3
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_JPEG_2000_DEPTH = 42
_WHITE_IS_ZERO = 0
_REMEDY = (
    "Save it as a PNG or TIFF with grey or interleaved RGB of 8 or 16 unsigned bits, or as a TIFF "
    "with one channel of 32-bit floats"
)


class UnsupportedError(Exception):
    def __init__(self, kind: str) -> None:
        super().__init__(f"Pillow cannot give the values of {kind}. {_REMEDY}")


def load(image: ImageFile, file: IO[bytes], reopen: Callable[[], ImageFile]) -> np.ndarray | None:
    """Loads an image that was just opened. Gives its values if they have more than 8 bits.

    AVIF and HEIC fill their range, so their top 8 bits are what a viewer shows.
    """
    bits, is_signed = stored_depth(image, file)
    if image.format == "JPEG2000" and bits > (16 if image.mode.startswith("I") else 8):
        # The brightest values would overflow to black.
        raise UnsupportedError(
            f"a JPEG 2000 with {counted(len(image.getbands()), 'channel')} of {bits} bits"
        )
    _correct_tiles(image)
    is_unpacked = bits > 8 and image.format in ("PNG", "PPM", "TIFF")
    raw_modes = [_raw_mode(tile) for tile in image.tile] if is_unpacked else []
    try:
        image.load()
    except ValueError as error:
        if isinstance(image, TiffImageFile) and "raw mode" in str(error):
            raise UnsupportedError(_described(image.tag_v2)) from None
        raise
    if image.mode.startswith(("I", "F")):
        return _grey_values(image, bits, is_signed)
    if raw_modes == [_16_BIT_GREY_ALPHA]:
        again = reopen()
        _set_raw_modes(again, lambda _: "RGBA")  # This gives each of a pixel's four bytes.
        return np.asarray(again).view(">u2")[..., :1].repeat(3, -1).astype(np.uint16)
    if raw_modes and all(map(_16_BIT_COLOUR.fullmatch, raw_modes)) and _obeys_raw_modes(image):
        again = reopen()
        _correct_tiles(again)
        _set_raw_modes(again, lambda x: x[:-1] + ("L" if x.endswith("B") else "B"))
        # In the other byte order, the bytes that Pillow keeps are the low ones.
        return np.asarray(image, np.uint16)[..., :3] << 8 | np.asarray(again)[..., :3]
    if image.format == "TIFF" and is_signed:
        image.paste(image.point(lambda value: value ^ 128))
    return None


def as_viewed(image: ImageFile, values: np.ndarray | None, bits: int) -> np.ndarray | None:
    """Inverts loaded `values` in which 0 is white. Refuses an image that has lost its low bits."""
    if values is None:
        if bits > 8:
            raise UnsupportedError(f"this kind of {bits}-bit {image.format} ({image.mode})")
        return None
    if getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) != _WHITE_IS_ZERO:
        return values
    return -values if image.mode == "F" else ~values


def is_padded(image: ImageFile) -> bool:
    """Whether a TIFF that was just opened has a fourth byte in each pixel, with just one value."""
    if {_raw_mode(tile) for tile in image.tile} - {"RGBX", "RGBA"}:
        return False
    # In the reverse order, the fourth byte becomes the first band.
    _set_raw_modes(image, lambda mode: mode[::-1])
    least, most = image.getchannel(0).getextrema()
    return least == most


def refuse_unsupported_tiff(file: IO[bytes]) -> None:
    """Raises an error that describes a file which Pillow cannot open, if it is a whole TIFF."""
    try:
        file.seek(0)
        header = file.read(8)
        is_big_tiff = header[2] == ord("+")
        tags = ImageFileDirectory_v2(header + file.read(8) if is_big_tiff else header)
        file.seek(tags.next)
        tags.load(file)
        kind = _described(tags) if Tag.ImageWidth in tags else None
    except Exception:  # Pillow's parsers fail on a damaged header in many ways.
        return
    if kind:
        raise UnsupportedError(kind)


def stored_depth(image: ImageFile, file: IO[bytes]) -> tuple[int, bool]:
    """Reads the bits of a sample in the file, and whether it is a signed integer."""
    if isinstance(image, TiffImageFile):
        bits, kind = _tiff_sample(image.tag_v2)
        return bits, kind == _SIGNED
    if image.format == "PNG":
        return 16 if any(";16" in _raw_mode(tile) for tile in image.tile) else 8, False
    if image.format == "PPM":
        return 16 if _ppm_white(image) > 255 else 8, False
    if image.format not in ("JPEG2000", "SGI"):
        return 8, False
    place = file.tell()
    file.seek(0)
    data = file.read()
    file.seek(place)
    if image.format == "JPEG2000":
        depth = data[data.index(_JPEG_2000_START) + _JPEG_2000_DEPTH]
        return depth % 128 + 1, depth >= 128
    return 8 * data[3], False


def _grey_values(image: ImageFile, bits: int, is_signed: bool) -> np.ndarray:
    values = np.asarray(image)
    if image.format == "JPEG2000":  # Pillow has shifted them to fill 16 unsigned bits.
        return (values.astype(np.int32) - (2**15 if is_signed else 0)) >> max(16 - bits, 0)
    if image.format == "TIFF" and image.mode == "I" and not is_signed:
        return values.view(np.uint32)
    return values


def _correct_tiles(image: ImageFile) -> None:
    if isinstance(image, TiffImageFile):
        _correct_tiff(image)
    elif image.format == "PPM" and _ppm_white(image) > 255:
        # Pillow would stretch the values from the file's white to its own.
        codec, extent, offset, _ = tile = image.tile[0]
        if codec == "ppm":
            image.tile = [_like(tile, "raw", extent, offset, f"{image.mode};16B")]
        elif image.mode == "I":
            image.tile = [_like(tile, codec, extent, offset, (_raw_mode(tile), 65535))]


def _correct_tiff(image: TiffImageFile) -> None:
    tags = image.tag_v2
    is_grey = image.mode in ("L", "I", "F", "I;16", "I;16B")
    bits, _ = _tiff_sample(tags)
    has_more_channels = is_grey and tags.get(Tag.SamplesPerPixel, 1) > 1
    if has_more_channels or (_is_planar(tags) and image.mode in ("LA", "La", "PA")):
        raise UnsupportedError(_described(tags))
    # libtiff, which decodes whatever is compressed, hands over the machine's own byte order.
    order = "N" if image.use_load_libtiff else "B" if tags.prefix == b"MM" else "L"
    if image.mode in ("I", "F"):
        kind = "F" if image.mode == "F" else "S"
        _set_raw_modes(image, lambda _: f"{image.mode};{bits}{order.strip('L')}{kind}")
    elif _is_planar(tags) and bits == 16 and not image.use_load_libtiff:
        _set_raw_modes(image, lambda band: image.mode if is_grey else f"{band};16{order}")


def _obeys_raw_modes(image: ImageFile) -> bool:
    """Tells whether Pillow heeds the tiles' raw modes, which it does not for compressed planes."""
    if not isinstance(image, TiffImageFile):
        return True
    return not (image.use_load_libtiff and _is_planar(image.tag_v2))


def _is_planar(tags: ImageFileDirectory_v2) -> bool:
    return tags.get(Tag.PlanarConfiguration) == 2


def _tiff_sample(tags: ImageFileDirectory_v2) -> tuple[int, int]:
    return max(tags.get(Tag.BitsPerSample, (1,))), max(tags.get(Tag.SampleFormat, (1,)))


def _described(tags: ImageFileDirectory_v2) -> str:
    bits, kind = _tiff_sample(tags)
    count = tags.get(Tag.SamplesPerPixel, 1)
    numbers = {_SIGNED: "signed integers", _FLOAT: "floats"}.get(kind, "unsigned integers")
    is_grey = tags.get(Tag.PhotometricInterpretation, 0) < 2
    order = "big-endian " if tags.prefix == b"MM" else ""
    layout = "planar " if count > 1 and _is_planar(tags) else ""
    channels = counted(count, layout + ("grey channel" if is_grey else "channel"))
    return f"a {order}TIFF with {channels} of {bits}-bit {numbers}"


def _ppm_white(image: ImageFile) -> int:
    """The stored value of white, if Pillow is going to scale by it."""
    tile: Tile = image.tile[0]
    return tile[3][-1] if tile[0] != "raw" and image.mode != "1" else 255


def _raw_mode(tile: Tile) -> str:
    return tile[3] if isinstance(tile[3], str) else str(tile[3][0])


def _set_raw_modes(image: ImageFile, changed: Callable[[str], str]) -> None:
    def corrected(tile: Tile) -> Any:
        others = () if isinstance(tile[3], str) else tile[3][1:]
        return _like(tile, *tile[:3], (changed(_raw_mode(tile)), *others))

    image.tile = list(map(corrected, image.tile))


def _like(tile: Tile, *fields: object) -> Any:
    """Makes a tile of the same type: a plain tuple in Pillow 10, and a named one since."""
    return getattr(tile, "_make", tuple)(fields)
