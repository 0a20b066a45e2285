"""Options, message output and output-path validation that several commands share."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from tqdm import tqdm
from typer import Option

from nbt import NbtError
from nbt.output.formats import escape_control_characters

Device = Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")]
Model = Annotated[str, Option("--model", metavar="FILE", help="A model file, or 'default' for the shipped model.")]
Beam = Annotated[
    int | None,
    Option("--beam", min=1, max=100, help="The beam width. Default: 5 for a model with a consensus reranker, else 3."),
]
GroundObjects = Annotated[
    bool, Option("--ground-objects/--no-ground-objects", help="Name an object only if it has a box.")
]
SplitFile = Annotated[Path | None, Option("--split-file", metavar="FILE", help="A robust or novel-object split.")]
Instances = Annotated[
    list[Path] | None,
    Option("--instances", metavar="FILE", help="A COCO instances file. Default: those next to the annotations."),
]
Entities = Annotated[
    Path | None,
    Option(
        "--entities",
        metavar="DIR",
        help="The directory of Flickr30k Entities' Sentences/ and Annotations/. Default: that of the annotations.",
    ),
]
Detector = Annotated[
    str | None,
    Option(
        "--detector",
        metavar="NAME",
        help="A transformers detector (hub name or directory), torchvision:NAME, detectron2:NAME, or a box file.",
    ),
]


def print_message(message: str) -> None:
    """Print one line to standard error without breaking an active progress bar."""
    tqdm.write(f"nbt: {escape_control_characters(message)}", file=sys.stderr)


def check_output_path(output_path: Path | None, input_paths: Iterable[str | Path | None]) -> None:
    """Raise NbtError if `output_path` is a directory, one of `input_paths`, or an existing image, model or store."""
    from nbt.io.paths import IMAGE_SUFFIXES

    if output_path is None or not output_path.exists():
        return
    if output_path.is_dir():
        raise NbtError(f"{output_path}: is a directory; give the path of a file")
    if output_path.suffix.lower() in {*IMAGE_SUFFIXES, ".safetensors", ".h5"}:
        raise NbtError(f"{output_path}: this would overwrite an image, a model or a store; choose another file")
    for input_path in input_paths:
        if input_path and os.path.exists(input_path) and output_path.samefile(input_path):
            raise NbtError(f"{output_path}: this would overwrite the input {input_path}; choose another file")
