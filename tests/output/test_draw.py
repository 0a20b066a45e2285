from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageColor

from nbt import Caption, Mention, NbtError
from nbt.output.draw import BOX_COLORS, draw, save_drawings

DOG = Mention("dog", (2, 5), "dog", False, 0.9, ((100, 100, 300, 300),))
CAT = Mention("cat", (12, 15), "cat", False, 0.8, ((400, 50, 600, 200),))
CAPTION = Caption("a.jpg", 640, 400, "A dog and a cat.", "A <dog> and a <cat>.", (DOG, CAT))
IMAGE = Image.new("RGB", (640, 400), "gray")


def write_images(directory, *file_names):
    paths = [str(directory / file_name) for file_name in file_names]
    for path in paths:
        IMAGE.save(path, "JPEG")
    return paths


def save_all_drawings(paths, output_directory, **options):
    captions = [replace(CAPTION, image=path) for path in paths]
    return list(save_drawings(captions, output_directory, paths, **options))


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def draw_label(label):
    mention = replace(DOG, text=label, span=(0, len(label)))
    return np.asarray(draw(IMAGE, replace(CAPTION, text=label, mentions=(mention,))))


def test_draw_colors_each_word_like_its_box():
    pixels = np.asarray(draw(IMAGE, CAPTION))
    dog_mask = (pixels == ImageColor.getrgb(BOX_COLORS[0])).all(-1)
    cat_mask = (pixels == ImageColor.getrgb(BOX_COLORS[1])).all(-1)
    assert dog_mask[299, 100:300].all()
    assert cat_mask[199, 400:600].all()
    assert 0 < dog_mask[400:].nonzero()[1].max() < cat_mask[400:].nonzero()[1].min()


@pytest.mark.parametrize("letter", ["ñ", "ł", "ệ", "λ", "ш"])
def test_draw_has_glyphs_for_latin_greek_and_cyrillic(letter):
    pixels = draw_label(letter)
    missing_glyph = draw_label("\U0010fffd")
    assert (pixels[:400] != missing_glyph[:400]).any()  # The label at the box.
    assert (pixels[400:] != missing_glyph[400:]).any()  # The caption.


def test_draw_composes_combining_accents():
    assert (draw_label("pin\u0303ata") == draw_label("piñata")).all()


def test_save_drawings_numbers_repeated_stems(tmp_path):
    paths = write_images(tmp_path, "a.jpeg", "a-2.jpg", "a.jpe")
    assert len(save_all_drawings(paths, tmp_path / "out")) == 3
    assert list_file_names(tmp_path / "out") == {"a.boxes.jpg", "a-2.boxes.jpg", "a-3.boxes.jpg"}


def test_save_drawings_never_overwrites_input(tmp_path):
    paths = write_images(tmp_path, "a.jpg", "a.boxes.jpg", "x" * 250 + ".jpg")
    save_all_drawings(paths, tmp_path)
    with Image.open(tmp_path / "a.boxes.jpg") as image:
        assert image.size == IMAGE.size
    assert len(list_file_names(tmp_path)) == 6


def test_save_drawings_reports_failures_and_continues(tmp_path):
    paths = write_images(tmp_path, "deleted.jpg", "blocked.jpg", "good.jpg")
    (tmp_path / "deleted.jpg").unlink()
    (tmp_path / "out/blocked.boxes.jpg").mkdir(parents=True)
    errors = []
    captions = save_all_drawings(paths, tmp_path / "out", on_error=errors.append)
    assert [caption.image for caption in captions] == paths
    assert [str(error).partition(": ")[0] for error in errors] == paths[:2]
    assert list_file_names(tmp_path / "out") == {"blocked.boxes.jpg", "good.boxes.jpg"}


def test_save_drawings_raises_without_error_callback(tmp_path):
    with pytest.raises(NbtError, match=r"missing\.jpg"):
        save_all_drawings([str(tmp_path / "missing.jpg")], tmp_path)
