"""Color conversion to 8-bit sRGB: bit depth, transparency and ICC profiles."""

import io
import itertools
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_INTEGER_WHITE_LEVELS = tuple(2**bit_depth - 1 for bit_depth in (1, 8, 10, 12, 14, 16))
_FLOAT_WHITE_LEVELS = (1, 255, 65535)
_FLOAT_OVERSHOOT = 0.1  # Resampling and sharpening leave floats slightly outside their nominal range.
_FLOAT_PERCENTILES = (0.1, 99.9)  # The range of a float image, without isolated outliers.

_MODE_BY_COLOR_SPACE = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
_SRGB_TOLERANCE = 1.0  # Mean absolute error, in 8-bit levels, below which a profile counts as sRGB.


def convert_to_opaque_8bit(image: Image.Image) -> Image.Image:
    """Return `image` in mode L, RGB or CMYK, composited onto white. Its color space does not change."""
    if image.mode[0] in "IF":
        return _scale_deep_grayscale(image)
    if image.mode == "CMYK":
        return image
    mode = "L" if image.mode in {"1", "L", "LA"} else "RGB"
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def convert_to_srgb(image: Image.Image, icc_profile: object) -> Image.Image:
    """Convert an L, RGB or CMYK `image` to sRGB.

    `icc_profile` is the embedded profile as Pillow reports it. It is ignored if it is missing, malformed or for another
    color space.
    """
    transform = _build_srgb_transform(icc_profile, image.mode) if isinstance(icc_profile, bytes) else None
    if transform is not None:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_deep_grayscale(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit or float samples to mode L. Pillow's own conversion would clip them at 255."""
    samples = np.asarray(image, np.float32)
    black, white = _find_sample_range(samples, is_float=image.mode == "F")
    scaled = (samples.clip(black, white) - black) * (255 / (white - black))
    return Image.fromarray(np.nan_to_num(scaled).astype(np.uint8))


def _find_sample_range(samples: np.ndarray, is_float: bool) -> tuple[float, float]:
    """Return the black and white levels: a nominal range that `samples` fill by over a quarter, else their own."""
    finite = samples[np.isfinite(samples)]
    if not finite.size:
        return 0, 1
    low, high = np.percentile(finite, _FLOAT_PERCENTILES if is_float else (0, 100)).tolist()
    overshoot = _FLOAT_OVERSHOOT if is_float else 0
    for white in _FLOAT_WHITE_LEVELS if is_float else _INTEGER_WHITE_LEVELS:
        if low >= -overshoot * white and white / 4 < high <= (1 + overshoot) * white:
            return 0, white
    return (low, high) if low < high else (0, max(high, 1))


@lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `icc_profile` to sRGB, or None if the profile is unusable or is itself sRGB."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if _MODE_BY_COLOR_SPACE.get(profile.profile.xcolor_space) != mode:
            return None
        transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    return None if _is_identity_transform(transform, mode) else transform


def _is_identity_transform(transform: ImageCms.ImageCmsTransform, mode: str) -> bool:
    """Test `transform` on a grid of colors. Profile names are no guide: sRGB has many, and so has linear "sRGB"."""
    colors = list(itertools.product(range(0, 256, 51), repeat=3))
    probe = Image.fromarray(np.array([colors], np.uint8)).convert(mode)
    error = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return bool(np.abs(error).mean() < _SRGB_TOLERANCE)
