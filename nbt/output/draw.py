"""Annotated images: the boxes on the image, and the caption below it with each object word in its box's color."""

import itertools
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from nbt.errors import NbtError
from nbt.io.files import write_atomically
from nbt.io.images import ImageSource, load_image
from nbt.io.paths import DRAWING_SUFFIX
from nbt.results import Caption, Mention

BOX_COLORS = ("#d7191c", "#0b6fd6", "#13873b", "#b0309f", "#c75f00", "#00838f")  # All are legible on white.

_TEXT_COLOR = "#1c1c1c"
_FONT_PATH = Path(__file__).with_name("DejaVuSans.ttf")  # Pillow's default font has little beyond ASCII.
_MIN_LONG_SIDE = 640
_MAX_LONG_SIDE = 1600
_MAX_STEM_BYTES = 220  # Leaves room for a number, the suffix and a temporary prefix in a 255-byte file name.
_JPEG_QUALITY = 90


def draw(photo: ImageSource, caption: Caption) -> Image.Image:
    """Draw `caption` and its boxes on the image `photo`.

    The image's long side is scaled to between 640 and 1600 pixels. The result has no metadata.
    """
    original_long_side = max(caption.width, caption.height)
    long_side = min(max(original_long_side, _MIN_LONG_SIDE), _MAX_LONG_SIDE)
    scale = long_side / original_long_side
    width = max(1, round(caption.width * scale))
    height = max(1, round(caption.height * scale))
    canvas = Image.new("RGB", (max(width, long_side // 2), height), "white")
    canvas.paste(load_image(photo, min_side=min(width, height)).image.resize((width, height)))

    color_by_offset: dict[int, str] = {}
    for mention, color in zip(caption.mentions, itertools.cycle(BOX_COLORS)):
        _draw_mention(canvas, mention, color, scale, long_side)
        start, end = mention.span
        color_by_offset |= dict.fromkeys(range(len(caption.text))[start:end], color)

    text = f"{caption.text} (low confidence)" if caption.doubtful else caption.text
    return _append_caption(canvas, text, color_by_offset, font_size=long_side // 28)


def save_drawings(
    captions: Iterable[Caption],
    output_directory: Path,
    image_paths: Sequence[str],
    is_drawn: Callable[[str, Path], bool] | None = None,
    on_error: Callable[[NbtError], None] | None = None,
) -> Iterator[Caption]:
    """Yield each caption after saving its drawing as STEM.boxes.jpg, or STEM-2.boxes.jpg for a repeated stem.

    Args:
        captions: Captions of some or all of `image_paths`.
        output_directory: The directory of the drawings.
        image_paths: All input images of the job. No drawing overwrites one of them.
        is_drawn: Given an image's path and its drawing's path, returns whether that drawing is up to date.
        on_error: Receives the error of a drawing that failed, after which its caption is still yielded. Without it,
            the error is raised.
    """
    allocator = _PathAllocator(output_directory, image_paths)
    for caption in captions:
        image_path = str(caption.image)
        drawing_path = allocator.allocate_path(image_path)
        # The number of a repeated stem can differ between runs, so such a drawing is never reused.
        can_reuse = is_drawn and allocator.has_unique_stem(image_path) and is_drawn(image_path, drawing_path)
        if not can_reuse:
            try:
                _save_drawing(image_path, caption, drawing_path)
            except NbtError as error:
                if on_error is None:
                    raise
                on_error(error)
        yield caption


class _PathAllocator:
    """Assigns each image a drawing path that is unique even on a case-insensitive file system."""

    def __init__(self, output_directory: Path, image_paths: Sequence[str]) -> None:
        self._output_directory = output_directory
        self._stem_counts = Counter(_get_stem(path).casefold() for path in image_paths)
        self._next_numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self._used_stems: set[str] = set()
        real_directory = os.path.realpath(output_directory)
        for path in image_paths:
            directory, file_name = os.path.split(os.path.realpath(path))
            if directory == real_directory:
                self._used_stems.add(file_name.casefold().removesuffix(DRAWING_SUFFIX))

    def has_unique_stem(self, image_path: str) -> bool:
        return self._stem_counts[_get_stem(image_path).casefold()] == 1

    def allocate_path(self, image_path: str) -> Path:
        stem = _get_stem(image_path)
        candidate = stem
        # A numbered stem must not be the stem of another image, whose drawing may come later.
        while candidate.casefold() in self._used_stems or (
            candidate != stem and candidate.casefold() in self._stem_counts
        ):
            candidate = f"{stem}-{next(self._next_numbers[stem])}"
        self._used_stems.add(candidate.casefold())
        return self._output_directory / f"{candidate}{DRAWING_SUFFIX}"


def _get_stem(image_path: str) -> str:
    return os.fsdecode(os.fsencode(Path(image_path).stem)[:_MAX_STEM_BYTES])


def _save_drawing(image_path: str, caption: Caption, drawing_path: Path) -> None:
    drawing = draw(image_path, caption)
    try:
        with write_atomically(drawing_path) as temporary_path:
            drawing.save(temporary_path, "JPEG", quality=_JPEG_QUALITY)
    except OSError as error:
        raise NbtError(
            f"{image_path}: cannot write its drawing {drawing_path} ({error.strerror or error}); "
            "check the path, its permissions and free space"
        ) from error


def _draw_mention(canvas: Image.Image, mention: Mention, color: str, scale: float, long_side: int) -> None:
    """Draw the boxes of `mention`, and its text at the first box. `scale` maps image pixels to canvas pixels."""
    drawer = ImageDraw.Draw(canvas)
    for box in mention.boxes:
        drawer.rectangle([coordinate * scale for coordinate in box], outline=color, width=long_side // 200)

    font_size = long_side // 40
    font = ImageFont.truetype(_FONT_PATH, font_size)
    text = unicodedata.normalize("NFC", " ".join(mention.text.split()))
    padding = long_side // 160
    box_left = mention.boxes[0][0] * scale
    box_top = mention.boxes[0][1] * scale
    x = min(box_left + padding, canvas.width - font.getlength(text) - padding)
    y = box_top - font_size - padding // 2  # Above the box: inside, the text would hide a small object.
    if y <= padding:
        y = box_top + padding
    left, top, right, bottom = drawer.textbbox((x, y), text, font, anchor="lt")
    drawer.rectangle((left - padding, top - padding, right + padding, bottom + padding), fill=color)
    drawer.text((x, y), text, "white", font, anchor="lt")


def _append_caption(canvas: Image.Image, text: str, color_by_offset: dict[int, str], font_size: int) -> Image.Image:
    """Return `canvas` with `text` wrapped below it. `color_by_offset` maps character offsets in `text` to colors."""
    font = ImageFont.truetype(_FONT_PATH, font_size)
    margin = font_size // 2
    line_height = round(1.3 * font_size)
    x = float(margin)
    y = canvas.height + margin
    layout = []
    for match in re.finditer(r"[\w\u0300-\u036f-]+|.", text):  # A word with its combining accents, or one character.
        token = unicodedata.normalize("NFC", match[0])
        token_width = font.getlength(token)
        if x + token_width > canvas.width - margin and token[0].isalnum():
            x = margin
            y += line_height
        layout.append(((x, y), token, color_by_offset.get(match.start(), _TEXT_COLOR)))
        x += token_width

    drawing = ImageOps.expand(canvas, (0, 0, 0, y + line_height + margin - canvas.height), "white")
    drawer = ImageDraw.Draw(drawing)
    for position, token, color in layout:
        drawer.text(position, token, color, font)
    return drawing
