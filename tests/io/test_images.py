import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from factories import EXAMPLES, NEEDS_AVIF, NEEDS_HEIF
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms

from nbt import NbtError
from nbt.io.images import load_image, read_image_size

ORIGINAL = Image.fromarray(np.asarray(Image.open(EXAMPLES / "cat.jpg").convert("RGB")))
GRAY = np.asarray(ORIGINAL.convert("L"))
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
ROTATED = ORIGINAL.transpose(INVERSE_TRANSPOSES[6])
D50_WHITE = (0.9642, 1.0, 0.8249)
SRGB_PRIMARIES = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])  # XYZ, D50
DISPLAY_P3_PRIMARIES = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
SRGB_CURVE = (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)


def assert_similar(loaded, expected, tolerance=6):
    assert (loaded.width, loaded.height) == expected.size
    error = loaded.resize_pixels(*expected.size) - np.asarray(expected.convert("RGB"), float)
    assert np.abs(error).mean() < tolerance


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_exif(resolution_entry, data=b""):
    """Return EXIF with orientation 6 and an XResolution entry of (type, count, value or offset)."""
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, *resolution_entry)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4) + data


TEXT_RESOLUTION_EXIF = build_exif((2, 3, b"72"))
TWO_RESOLUTIONS_EXIF = build_exif((5, 2, struct.pack("<I", 38)), struct.pack("<4I", 72, 1, 72, 1))


def build_png_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def pack_fixed_point(values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def build_icc_profile(color_space, tags, connection_space=b"XYZ "):
    """Return a minimal ICC version 2 input profile."""
    table = struct.pack(">I", len(tags))
    data = b""
    data_offset = 128 + 4 + 12 * len(tags)
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, data_offset + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", data_offset + len(data), 0x02100000, b"scnr", color_space, connection_space, b"acsp"
    )
    return (header + pack_fixed_point(D50_WHITE)).ljust(128, b"\0") + table + data


def build_rgb_profile(primaries):
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags[channel + b"XYZ"] = b"XYZ " + bytes(4) + pack_fixed_point(primary)
        tags[channel + b"TRC"] = b"para" + struct.pack(">4xH2x", 3) + pack_fixed_point(SRGB_CURVE)
    return build_icc_profile(b"RGB ", tags)


def build_linear_gray_profile():
    return build_icc_profile(b"GRAY", {b"kTRC": b"curv" + bytes(8)})


def build_neutral_cmyk_profile():
    """Return a profile in which only the K channel matters: L* = 100 * (1 - K), with no chroma."""
    ramp = bytes(range(256))
    lookup_table = bytes([255, 128, 128, 0, 128, 128]) * 8
    header = b"mft1" + struct.pack(">4xBBBx", 4, 3, 2) + pack_fixed_point(np.eye(3).flat)
    return build_icc_profile(b"CMYK", {b"A2B0": header + ramp * 4 + lookup_table + ramp * 3}, b"Lab ")


def encode_srgb(linear):
    return 255 * (1.055 * linear ** (1 / 2.4) - 0.055)


def decode_srgb(levels):
    return ((np.array(levels) / 255 + 0.055) / 1.055) ** 2.4


@pytest.mark.parametrize(
    "suffix",
    ["jpg", "png", "tiff", "webp", pytest.param("heic", marks=NEEDS_HEIF), pytest.param("avif", marks=NEEDS_AVIF)],
)
@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSES)
def test_load_image_applies_exif_orientation(tmp_path, orientation, suffix):
    path = tmp_path / f"image.{suffix}"
    expected = ORIGINAL.reduce(2)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected.transpose(INVERSE_TRANSPOSES[orientation]).save(path, exif=exif.tobytes())
    assert_similar(load_image(path, 448), expected)
    assert_similar(load_image(Image.open(path)), expected)
    assert read_image_size(str(path)) == expected.size


def test_load_image_does_not_modify_pil_image_or_rotate_twice():
    source = Image.open(io.BytesIO(encode_image(ROTATED, "JPEG", exif=TEXT_RESOLUTION_EXIF)))
    assert_similar(load_image(load_image(source).image), ORIGINAL)
    assert source.size == ROTATED.size
    assert "exif" in source.info


@pytest.mark.filterwarnings("ignore:Metadata Warning")  # pytest resets the filter that nbt installs.
@pytest.mark.parametrize("exif", [TEXT_RESOLUTION_EXIF, TWO_RESOLUTIONS_EXIF], ids=["text", "two-values"])
def test_load_image_applies_orientation_despite_malformed_exif_tag(exif):
    content = encode_image(ROTATED, "JPEG", exif=exif)
    assert_similar(load_image(io.BytesIO(content), 448), ORIGINAL)
    assert_similar(load_image(Image.open(io.BytesIO(content))), ORIGINAL)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif",
    [repr(TEXT_RESOLUTION_EXIF).encode(), b"Exif\0\0" + TEXT_RESOLUTION_EXIF[12:]],
    ids=["saved-as-text", "no-tiff-header"],
)
def test_load_image_ignores_unparsable_exif(tmp_path, image_format, exif):
    path = tmp_path / "image"
    path.write_bytes(encode_image(ORIGINAL, image_format, exif=exif))
    assert_similar(load_image(path), ORIGINAL)
    assert_similar(load_image(Image.open(path)), ORIGINAL)
    assert read_image_size(str(path)) == ORIGINAL.size


@NEEDS_AVIF
def test_load_image_ignores_unparsable_avif_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.Base.Software] = "editor"
    content = encode_image(ROTATED, "AVIF", exif=exif.tobytes(), speed=10)
    assert b"MM\0*" in content
    assert_similar(load_image(io.BytesIO(content.replace(b"MM\0*", b"XXXX", 1))), ORIGINAL)


@pytest.mark.parametrize("offset", [33, -12], ids=["before-pixels", "after-pixels"])
@pytest.mark.parametrize(
    "chunk",
    [
        build_png_chunk(b"tEXt", b"Title\0cat")[:-4] + bytes(4),
        build_png_chunk(b"iCCP", b"truncated"),
        build_png_chunk(b"pHYs", b"\0"),
        build_png_chunk(b"gAMA", b"\0"),
        build_png_chunk(b"zTXt", b"History\0\0" + zlib.compress(bytes(2_000_000))),
    ],
    ids=["bad-crc", "truncated-profile", "truncated-resolution", "truncated-gamma", "oversized-text"],
)
def test_load_image_ignores_malformed_png_chunk(chunk, offset):
    content = encode_image(ROTATED, "PNG", exif=TEXT_RESOLUTION_EXIF, compress_level=1)
    assert_similar(load_image(io.BytesIO(content[:offset] + chunk + content[offset:])), ORIGINAL)


@pytest.mark.parametrize(
    ("marker", "payload"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\x008BIM\x04\x04"), (0xEE, b"Adobe")],
)
def test_load_image_ignores_truncated_jpeg_segment(tmp_path, marker, payload):
    content = encode_image(ROTATED, "JPEG", exif=TEXT_RESOLUTION_EXIF)
    path = tmp_path / "image.jpg"
    path.write_bytes(content[:2] + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + content[2:])
    assert_similar(load_image(path), ORIGINAL)
    assert read_image_size(str(path)) == ORIGINAL.size


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("RGBA", "png"), ("P", "gif"), ("L", "jpg")])
def test_load_image_converts_mode_to_rgb(tmp_path, mode, suffix):
    image = ORIGINAL.quantize() if mode == "P" else ORIGINAL.convert(mode)
    image.save(tmp_path / f"image.{suffix}")
    assert_similar(load_image(tmp_path / f"image.{suffix}"), image if mode == "L" else ORIGINAL)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_load_image_composites_transparency_onto_white(mode):
    assert_similar(load_image(Image.new(mode, (4, 4))), Image.new("RGB", (4, 4), "white"))


@pytest.mark.parametrize(
    ("mode", "color", "profile", "expected"),
    [
        (
            "RGB",
            (190, 110, 70),
            build_rgb_profile(DISPLAY_P3_PRIMARIES),
            encode_srgb(decode_srgb((190, 110, 70)) @ DISPLAY_P3_PRIMARIES @ np.linalg.inv(SRGB_PRIMARIES)),
        ),
        ("L", 64, build_linear_gray_profile(), [encode_srgb(64 / 255)] * 3),
        ("CMYK", (200, 0, 0, 102), build_neutral_cmyk_profile(), [encode_srgb(((60 + 16) / 116) ** 3)] * 3),
    ],
    ids=["wide-gamut", "gray", "cmyk"],
)
@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_load_image_applies_icc_profile(mode, color, profile, expected, image_format):
    content = encode_image(Image.new(mode, (64, 64), color), image_format, icc_profile=profile)
    for source in (io.BytesIO(content), Image.open(io.BytesIO(content))):
        assert load_image(source, 8).image.getpixel((0, 0)) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    "profile",
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        build_rgb_profile(SRGB_PRIMARIES),
        b"not a profile",
        build_rgb_profile(DISPLAY_P3_PRIMARIES)[:200],
        build_neutral_cmyk_profile(),
    ],
    ids=["srgb", "unnamed-srgb", "garbage", "truncated", "other-color-space"],
)
def test_load_image_keeps_pixels_for_srgb_or_unusable_profile(profile):
    content = encode_image(ORIGINAL, "TIFF", icc_profile=profile)
    assert load_image(io.BytesIO(content)).image.tobytes() == ORIGINAL.tobytes()


def test_load_image_transforms_only_reduced_pixels_and_skips_srgb(monkeypatch):
    large = Image.new("RGB", (800, 800))
    wide_gamut = io.BytesIO(encode_image(large, "PNG", icc_profile=build_rgb_profile(DISPLAY_P3_PRIMARIES)))
    srgb = io.BytesIO(encode_image(large, "PNG", icc_profile=build_rgb_profile(SRGB_PRIMARIES)))
    for source in (wide_gamut, srgb):  # Fill the transform cache.
        load_image(source, 50)

    transformed_sizes = []
    monkeypatch.setattr(
        ImageCms.ImageCmsTransform, "apply", lambda _, image: transformed_sizes.append(image.size) or image
    )
    for source in (wide_gamut, srgb):
        load_image(source, 50)
    assert transformed_sizes == [(100, 100)]


@pytest.mark.parametrize(
    ("file_name", "dtype", "white_level"),
    [
        ("16-bit.png", np.uint16, 65535),
        ("14-bit.tiff", np.uint16, 16383),
        ("12-bit.png", np.uint16, 4095),
        ("10-bit.png", np.uint16, 1023),
        ("8-bit.png", np.uint16, 255),
        ("16-bit.pgm", np.int32, 65535),
        ("unit.tiff", np.float32, 1),
        ("8-bit.tiff", np.float32, 255),
    ],
)
def test_load_image_scales_deep_grayscale_by_bit_depth(tmp_path, file_name, dtype, white_level):
    image = Image.fromarray((GRAY * (white_level / 255)).astype(dtype))
    image.save(tmp_path / file_name)
    assert_similar(load_image(tmp_path / file_name), Image.fromarray(GRAY), tolerance=1.1)
    assert_similar(load_image(image), Image.fromarray(GRAY), tolerance=1.1)


@pytest.mark.parametrize(("black", "white"), [(0, 1.01), (-0.02, 1), (0, 3), (0, 0.001), (-1, 1), (290, 310)])
def test_load_image_scales_float_grayscale_by_range(black, white):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (64, 1))
    samples = (black + ramp / 255 * (white - black)).astype(np.float32)
    samples[0, :3] = [np.nan, np.inf, 1e9]
    assert_similar(load_image(Image.fromarray(samples)), Image.fromarray(ramp), tolerance=4)


def test_load_image_reduces_large_jpeg_and_keeps_full_size(tmp_path):
    ORIGINAL.resize((4000, 3000)).save(tmp_path / "large.jpg")
    loaded = load_image(tmp_path / "large.jpg", 448)
    assert (loaded.width, loaded.height) == (4000, 3000)
    assert loaded.image.size == (1000, 750)


def test_load_image_returns_first_frame_regardless_of_extension(tmp_path):
    ORIGINAL.save(tmp_path / "animation.JPG", "GIF", save_all=True, append_images=[ORIGINAL.rotate(90)])
    assert_similar(load_image(tmp_path / "animation.JPG"), ORIGINAL)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an image"),
        (encode_image(ORIGINAL, "JPEG")[:5000], "complete"),
        (encode_image(ORIGINAL, "PNG")[:5000], "complete"),
    ],
    ids=["empty", "truncated-jpeg", "truncated-png"],
)
def test_load_image_explains_unreadable_file(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(NbtError, match=f"bad.jpg.*{cause}"):
        load_image(tmp_path / "bad.jpg")


@pytest.mark.parametrize("array", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((0, 8), np.uint8)])
def test_load_image_rejects_ambiguous_array(array):
    with pytest.raises(NbtError, match="give uint8"):
        load_image(array)


def test_load_image_enforces_pixel_limit_in_bounded_memory_without_warnings(tmp_path):
    Image.new("L", (16320, 12240), 128).save(tmp_path / "phone.jpg", exif=TWO_RESOLUTIONS_EXIF)
    header = build_png_chunk(b"IHDR", struct.pack(">IIBBBBB", 16000, 16000, 8, 2, 0, 0, 0))
    (tmp_path / "oversized.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + build_png_chunk(b"IDAT", b""))
    program = """if True:
        import resource
        from nbt.io.images import load_image
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        print(load_image("phone.jpg", 448).height)
        load_image("oversized.png", 448)
    """
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout == "16320\n"
    assert result.stderr.endswith("oversized.png: has over 250 megapixels; scale it down\n")
    assert "Warning" not in result.stderr


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"]), st.integers(0, 400), st.binary(max_size=4))
def test_load_image_decodes_or_rejects_corrupted_file(image_format, offset, replacement):
    content = encode_image(ORIGINAL.resize((24, 16)), image_format)
    corrupted = content[:offset] + replacement + content[offset + 2 :]
    try:
        outcome = load_image(io.BytesIO(corrupted), 8).image.mode
    except NbtError as error:
        outcome = str(error).partition(":")[0]
    assert outcome in {"RGB", "image"}
