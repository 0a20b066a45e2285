"""Seeded synthetic out-of-distribution images: blanks, noise, pages, charts, windows and doodles."""

from collections.abc import Callable, Iterator
from random import Random
from string import ascii_lowercase

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_IMAGE_SIZES = ((640, 480), (480, 640), (1280, 720), (512, 512))


def generate_ood_images(count_per_type: int, seed: int) -> Iterator[tuple[str, Image.Image]]:
    """Yield `(image type, RGB image)` pairs, `count_per_type` for each type. `seed` determines every pixel."""
    renderers: dict[str, Callable[[Image.Image, Random], None]] = {
        "blank": _draw_blank,
        "noise": _draw_noise,
        "page": _draw_page,
        "chart": _draw_chart,
        "window": _draw_window,
        "doodle": _draw_doodle,
    }
    rng = Random(seed)
    for image_type, render in renderers.items():
        for _ in range(count_per_type):
            image = Image.new("RGB", rng.choice(_IMAGE_SIZES), "white")
            render(image, rng)
            yield image_type, image


def _sample_color(rng: Random) -> tuple[int, int, int]:
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def _sample_text(rng: Random, word_count: int) -> str:
    words = []
    for _ in range(word_count):
        letters = rng.choices(ascii_lowercase, k=rng.randint(2, 9))
        words.append("".join(letters))
    return " ".join(words)


def _draw_blank(image: Image.Image, rng: Random) -> None:
    color = rng.choice([(0, 0, 0), (255, 255, 255), _sample_color(rng), _sample_color(rng)])
    image.paste(color, (0, 0, *image.size))


def _draw_noise(image: Image.Image, rng: Random) -> None:
    noise_rng = np.random.default_rng(rng.randrange(2**32))
    mean = _sample_color(rng)
    standard_deviation = rng.uniform(5, 90)
    pixels = noise_rng.normal(mean, standard_deviation, (image.height, image.width, 3))
    image.paste(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)))


def _draw_page(image: Image.Image, rng: Random) -> None:
    font_size = rng.randint(11, 28)
    lines = [_sample_text(rng, rng.randint(4, 14)) for _ in range(image.height // font_size)]
    ImageDraw.Draw(image).text((30, 20), "\n".join(lines), "black", ImageFont.load_default(font_size))


def _draw_chart(image: Image.Image, rng: Random) -> None:
    canvas = ImageDraw.Draw(image)
    width, height = image.size
    bar_count = rng.randint(3, 12)
    bar_spacing = (width - 70) // bar_count
    canvas.line([(40, 20), (40, height - 40), (width - 20, height - 40)], "black", 2)
    for left in range(50, width - 60, bar_spacing):
        top = rng.randint(30, height - 60)
        canvas.rectangle((left, top, left + 0.7 * bar_spacing, height - 40), _sample_color(rng))
        canvas.text((left, height - 32), _sample_text(rng, 1), "black")


def _draw_window(image: Image.Image, rng: Random) -> None:
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(14)
    width, height = image.size
    sidebar_width = width // 4
    canvas.rectangle((0, 0, sidebar_width, height), (235, 235, 240))
    canvas.rectangle((0, 0, width, 40), _sample_color(rng))
    for top in range(60, height - 40, 44):
        canvas.text((12, top), _sample_text(rng, 1), "black", font)
        right = rng.randint(width // 2, width - 20)
        canvas.rounded_rectangle((sidebar_width + 20, top, right, top + 30), 5, outline=_sample_color(rng))
        canvas.text((sidebar_width + 30, top + 7), _sample_text(rng, 2), "black", font)


def _draw_doodle(image: Image.Image, rng: Random) -> None:
    canvas = ImageDraw.Draw(image)
    for _ in range(rng.randint(3, 12)):
        points = [(rng.randrange(image.width), rng.randrange(image.height)) for _ in range(4)]
        canvas.line(points, _sample_color(rng), rng.randint(2, 6), "curve")
        radius = rng.randint(10, 90)
        fill = rng.choice([None, _sample_color(rng)])
        canvas.circle(points[0], radius, fill, "black", 3)
