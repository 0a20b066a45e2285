"""The `caption` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from nbt.output.formats import OutputFormat

from .options import Beam, Detector, Device, GroundObjects, Model
from .signals import handle_termination_signals


def run_caption(
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Images, or directories to search for images.")],
    model: Model = "default",
    output_format: Annotated[
        OutputFormat, Option("--format", case_sensitive=False, help="The format of the results.")
    ] = OutputFormat.TEXT,
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="Write the results here. Default: standard output.")
    ] = None,
    drawing_directory: Annotated[
        Path | None, Option("--draw", metavar="DIR", help="Save each image with its boxes and caption.")
    ] = None,
    mention: Annotated[
        list[str] | None,
        Option("--mention", metavar="LABEL", help="Require a label, or a region by its number from --details."),
    ] = None,
    drop: Annotated[
        list[int] | None, Option("--drop", metavar="REGION", help="Ignore a region, by its number from --details.")
    ] = None,
    avoid: Annotated[list[str] | None, Option("--avoid", metavar="WORD", help="Exclude a word.")] = None,
    boxes_path: Annotated[
        Path | None, Option("--boxes", metavar="FILE", help="Labeled boxes that the caption must name.")
    ] = None,
    neutral: Annotated[bool, Option("--neutral", help="Use gender-neutral words: person, child, their.")] = False,
    top: Annotated[int, Option("--top", min=1, max=100, help="List this many captions; implies --details.")] = 1,
    details: Annotated[bool, Option("--details", help="List each word's confidence, and every region.")] = False,
    beam: Beam = None,
    ground_objects: GroundObjects = True,
    detector: Detector = None,
    encoder: Annotated[
        str | None, Option("--encoder", metavar="DIR", help="A copy of the model's image encoder.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Caption images and directories of images."""
    from .caption_job import CaptionJob, CaptionSettings, OutputSettings

    settings = CaptionSettings(
        model=model,
        detector=detector,
        encoder=encoder,
        beam=beam,
        ground_objects=ground_objects,
        mention=[int(item) if item.isdecimal() else item for item in mention or ()],
        drop=drop or [],
        avoid=avoid or [],
        boxes_path=boxes_path,
        neutral=neutral,
        top=top,
        details=details or top > 1,
    )
    job = CaptionJob(paths, settings, OutputSettings(output_format, output_path, drawing_directory), device)
    with handle_termination_signals():
        job.run()
    if job.has_errors:
        raise typer.Exit(1)
