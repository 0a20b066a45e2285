"""`Captioner` with the shipped model, on the example images."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from factories import EXAMPLES, NEEDS_AVIF, NEEDS_HEIF, make_model
from PIL import ExifTags, Image

from nbt import Caption, Captioner, NbtError

CAT_PATH = EXAMPLES / "cat.jpg"
COFFEE_PATH = EXAMPLES / "coffee.jpg"


def test_package_has_version_without_importing_numpy_or_torch():
    code = "import sys, nbt; print(nbt.__version__, 'numpy' in sys.modules, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert re.fullmatch(r"\d+\.\d+\.\d+ False False\n", output)


def test_caption_is_equal_for_path_pil_image_and_array(captioner, cat):
    image = Image.open(CAT_PATH)
    assert cat.image == str(CAT_PATH)
    assert captioner.caption(image) == captioner.caption(np.asarray(image)) == replace(cat, image=None)


def test_caption_boxes_are_in_pixels_of_upright_full_size_image(captioner, cat, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # The viewer rotates the image 90 degrees clockwise.
    large_image = Image.open(CAT_PATH).resize((4 * cat.width, 4 * cat.height))
    large_image.rotate(90, expand=True).convert("CMYK").save(tmp_path / "rotated.jpg", exif=exif, quality=95)
    caption = captioner.caption(tmp_path / "rotated.jpg")
    assert (caption.width, caption.height, caption.mentions[0].label) == (*large_image.size, "cat")
    assert np.array(caption.mentions[0].boxes[0]) / 4 == pytest.approx(cat.mentions[0].boxes[0], abs=25)


def test_caption_without_detections_is_sentence_without_objects(captioner):
    features = captioner.detect(COFFEE_PATH)
    caption = captioner.caption(replace(features, detections=features.detections.select_indices([])))
    assert re.fullmatch(r"[A-Z]\w*( \S+){2,}\.", caption.text)
    assert not caption.mentions
    assert not {"cup", "table", "spoon"} & set(re.findall(r"\w+", caption.text))


@pytest.mark.parametrize("size", [(1, 1), (1, 900), (9000, 300)])
def test_caption_accepts_extreme_image_sizes(captioner, size):
    caption = captioner.caption(Image.new("RGB", size, "skyblue"))
    assert (caption.width, caption.height, caption.text[-1]) == (*size, ".")


@pytest.mark.parametrize(
    ("mode", "file_name", "image_format"),
    [
        ("L", "a.jpg", "JPEG"),
        ("P", "a.GIF", "GIF"),
        ("RGBA", "a.jpg", "PNG"),
        pytest.param("RGB", "a.heic", "HEIF", marks=NEEDS_HEIF),
        pytest.param("RGB", "a.avif", "AVIF", marks=NEEDS_AVIF),
    ],
)
def test_caption_finds_same_object_in_other_formats(captioner, cat, tmp_path, mode, file_name, image_format):
    Image.open(CAT_PATH).convert(mode).save(tmp_path / file_name, image_format)
    mention = captioner.caption(tmp_path / file_name).mentions[0]
    assert (mention.label, mention.boxes[0]) == ("cat", pytest.approx(cat.mentions[0].boxes[0], abs=40))


def test_caption_round_trips_through_json(captioner):
    caption = captioner.caption(COFFEE_PATH, top=2)
    assert Caption.from_dict(json.loads(json.dumps(caption.to_dict(details=True)))) == caption


def test_caption_text_is_independent_of_top(captioner):
    for path in sorted(EXAMPLES.glob("*.jpg")):
        features = captioner.detect(path)
        assert len({captioner.caption(features, top=top).text for top in (1, 3, 5)}) == 1


def test_caption_many_equals_single_captions(captioner):
    captions = list(captioner.caption_many(EXAMPLES))
    assert len(captions) == 4
    assert [caption.text for caption in captions] == [captioner.caption(caption.image).text for caption in captions]


def test_caption_many_raises_for_unreadable_image_in_order(captioner, cat):
    stream = captioner.caption_many([CAT_PATH, "missing.jpg"])
    assert next(stream).text == cat.text
    with pytest.raises(NbtError, match=r"missing\.jpg: no such file"):
        next(stream)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"avoid": "red car"}, NbtError, "each word by itself"),
        ({"boxes": "missing.json"}, NbtError, r"missing\.json"),
        ({"mention": 1, "drop": 1}, NbtError, "both required and dropped"),
        ({"top": "3"}, NbtError, "expected an integer"),
        ({"mentions": "dog"}, TypeError, "mentions"),
    ],
)
def test_caption_many_validates_options_before_iteration(captioner, options, error_type, message):
    with pytest.raises(error_type, match=message):
        captioner.caption_many([CAT_PATH], **options)


@pytest.mark.parametrize("beam", [0, 10**9, 2.5, "3", True])
def test_load_rejects_invalid_beam(beam):
    with pytest.raises(NbtError, match=r"beam is .*; expected an integer from 1 to 100"):
        Captioner.load(device="cpu", beam=beam)


def test_from_extractor_accepts_numpy_settings(captioner):
    other = Captioner.from_extractor(captioner.extractor, beam=np.int64(2), ground_objects=np.False_)
    assert (other.decoding.beam, other.decoding.ground_objects) == (2, False)
    assert other.extractor is captioner.extractor


def test_from_extractor_rejects_encoder_of_other_width(captioner):
    model = replace(captioner.model, network=make_model())
    with pytest.raises(NbtError, match="channels, but the model expects 6"):
        Captioner.from_extractor(captioner.extractor, model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_load_selects_available_gpu():
    captioner = Captioner.load()
    assert captioner.model.network.device.type == "cuda"
    assert [caption.mentions[0].label for caption in captioner.caption_many([CAT_PATH] * 20)] == ["cat"] * 20
