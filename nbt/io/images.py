"""Image decoding: any supported source becomes an upright 8-bit sRGB image, whatever the state of its metadata."""

import io
import os
import warnings
import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nbt.errors import NbtError
from nbt.io.color import convert_to_opaque_8bit, convert_to_srgb

MAX_PIXELS = 250_000_000

_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM"]  # Not EPS, which runs Ghostscript.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = {5, 6, 7, 8}

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_AVIF_BRAND = b"ftypavif"
_JPEG_SIGNATURE = b"\xff\xd8"
_JPEG_START_OF_SCAN = 0xDA
_JPEG_APP_MARKERS = range(0xE0, 0xF0)
# The APP segments that give the color space or the orientation: identifier -> minimum payload length.
_JPEG_KEPT_SEGMENTS = {b"JFIF\0": 14, b"Adobe": 12, b"Exif\0\0": 14, b"ICC_PROFILE\0": 14}

with suppress(ModuleNotFoundError):  # The conda environment has no pillow-heif.
    from pillow_heif import register_heif_opener

    register_heif_opener()
    _FORMATS.insert(3, "HEIF")

# Pillow warns above MAX_IMAGE_PIXELS and raises above twice that. Its default would reject a 200-megapixel phone image.
if 0 < (Image.MAX_IMAGE_PIXELS or 0) < MAX_PIXELS // 2:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# Pillow's format plugins warn about each malformed tag. The filter is process-wide because images are decoded in
# threads, where `warnings.catch_warnings` is unsafe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.\w+ImagePlugin")


@dataclass(frozen=True)
class LoadedImage:
    """An upright sRGB image. `width` and `height` are its full size; `image` may be a reduced copy."""

    image: Image.Image
    width: int
    height: int
    name: str | None = None  # The path as given.

    def resize_pixels(self, width: int, height: int) -> np.ndarray:
        """Resize the whole image to uint8 [height, width, 3]. A crop would misalign boxes and the feature grid."""
        return np.asarray(self.image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=3.0))


ImageFile = str | os.PathLike[str] | BinaryIO
ImageSource = ImageFile | Image.Image | np.ndarray | LoadedImage


def get_source_name(source: ImageSource) -> str | None:
    """Return the path as given, or None for an image in memory."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def load_image(source: ImageSource, min_side: int | None = None) -> LoadedImage:
    """Load `source`: a path, an open binary file, a PIL image or a uint8 array.

    With `min_side`, a file may be decoded at a reduced size that keeps at least that many pixels on each side.
    """
    if isinstance(source, LoadedImage):
        return source
    if isinstance(source, np.ndarray):
        source = _convert_array(source)
    if not isinstance(source, str | os.PathLike | Image.Image) and not hasattr(source, "read"):
        raise NbtError(f"image: got a {type(source).__name__}; give a path, an open file, a PIL image or an array")

    path = get_source_name(source)
    name = path or "image"
    try:
        if isinstance(source, Image.Image):
            return _decode_image(source)
        return _read_file(source, lambda image: _decode_image(image, min_side, path))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise NbtError(f"{name}: {str(error.strerror).lower()}; check the path") from error
    except UnidentifiedImageError as error:
        raise NbtError(f"{name}: not an image in a supported format; save it as JPEG or PNG") from error
    except Image.DecompressionBombError as error:
        raise NbtError(f"{name}: has over {MAX_PIXELS // 10**6} megapixels; scale it down") from error
    except Exception as error:  # Each decoder raises its own exception types for a damaged file.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise NbtError(f"{name}: cannot decode the image ({cause}); check that the file is complete") from error


def read_image_size(path: str) -> tuple[int, int] | None:
    """Return the upright (width, height) from the header of the file at `path`, or None if it is unreadable."""

    def get_upright_size(image: Image.Image) -> tuple[int, int]:
        if image.format == "TIFF":  # Pillow has already applied the orientation to the size.
            return image.size
        return _apply_orientation_to_size(image.size, _read_orientation(image))

    with suppress(Exception):
        return _read_file(path, get_upright_size)
    return None


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in {(), (3,), (4,)} or not array.size:
        raise NbtError(
            f"image: got a {array.dtype} array of shape {array.shape}; give uint8 [height, width] or [height, width, 3]"
        )
    return Image.fromarray(array)


def _decode_image(image: Image.Image, min_side: int | None = None, name: str | None = None) -> LoadedImage:
    """Return an upright sRGB copy of `image` without metadata. The ICC profile is applied after the reduction."""
    full_size = image.size
    if min_side:
        image.draft("RGB", (min_side, min_side))
    image.load()  # First: reading a PNG's orientation also decodes it, and would hide a decoding error.
    icc_profile = image.info.get("icc_profile")

    # `ImageOps.exif_transpose` also serializes the EXIF block again, which fails on any malformed tag.
    orientation = _read_orientation(image)
    if orientation is not None:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])

    reduction_factor = max(1, min(image.size) // (2 * min_side)) if min_side else 1
    image = convert_to_opaque_8bit(image).reduce(reduction_factor)  # A copy, even with a factor of 1.
    image = convert_to_srgb(image, icc_profile)
    image.info = {}
    return LoadedImage(image, *_apply_orientation_to_size(full_size, orientation), name)


def _read_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation from 2 to 8, or None if the image is upright or the tag is unreadable."""
    with suppress(Exception):  # Pillow's EXIF parser raises many exception types.
        orientation = int(image.getexif()[ExifTags.Base.Orientation])
        return orientation if orientation in _TRANSPOSE_BY_ORIENTATION else None
    return None


def _apply_orientation_to_size(size: tuple[int, int], orientation: int | None) -> tuple[int, int]:
    width, height = size
    return (height, width) if orientation in _AXIS_SWAPPING_ORIENTATIONS else (width, height)


def _read_file[Result](source: ImageFile, read: Callable[[Image.Image], Result]) -> Result:
    """Open `source` and call `read` on it.

    Pillow rejects a whole PNG, JPEG or AVIF file for one malformed metadata block, and has no option to skip
    metadata. After a failure, such a file is therefore read once more without those blocks.
    """
    try:
        with Image.open(source, formats=_FORMATS) as image:
            return read(image)
    except (OSError, SyntaxError, ValueError):
        content = _strip_metadata(source)
        if content is None:
            raise
    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        return read(image)


def _strip_metadata(source: ImageFile) -> bytes | None:
    """Return the file's content with only the metadata that affects its pixels; None for other formats."""
    if isinstance(source, str | os.PathLike) and not os.path.isfile(source):
        return None  # Opening a pipe a second time would block.
    with (
        suppress(OSError),
        open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source) as file,
    ):
        file.seek(0)
        header = file.read(12)
        if header.startswith(_PNG_SIGNATURE):
            return _strip_png_metadata(header + file.read())
        if header.startswith(_JPEG_SIGNATURE):
            return _strip_jpeg_metadata(header + file.read())
        if header.endswith(_AVIF_BRAND):  # The decoder skips an item of unknown type. Orientation is stored apart.
            return header + file.read().replace(b"\0\0Exif", b"\0\0skip", 1)
    return None


def _strip_png_metadata(content: bytes) -> bytes:
    """A chunk is a 4-byte payload length, a 4-byte type, the payload and a CRC of the type and payload."""
    kept = [_PNG_SIGNATURE]
    offset = len(_PNG_SIGNATURE)
    while offset < len(content):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        chunk = content[offset:end]
        chunk_type = chunk[4:8]
        is_valid_exif = chunk_type == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type in _PNG_PIXEL_CHUNKS or is_valid_exif:
            kept.append(chunk)
        offset = end
    return b"".join(kept)


def _strip_jpeg_metadata(content: bytes) -> bytes:
    """A segment is 0xFF, a marker byte, a 2-byte length that includes itself, and the payload."""
    kept = [_JPEG_SIGNATURE]
    offset = len(_JPEG_SIGNATURE)
    while offset + 4 <= len(content) and content[offset] == 0xFF and content[offset + 1] != _JPEG_START_OF_SCAN:
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        payload = content[offset + 4 : end]
        if content[offset + 1] not in _JPEG_APP_MARKERS or _is_usable_app_payload(payload):
            kept.append(content[offset:end])
        offset = end
    return b"".join([*kept, content[offset:]])


def _is_usable_app_payload(payload: bytes) -> bool:
    for identifier, min_length in _JPEG_KEPT_SEGMENTS.items():
        if payload.startswith(identifier):
            return len(payload) >= min_length
    return False
