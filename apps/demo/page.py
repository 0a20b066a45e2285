"""The demo's page: the editor for one image, the tab for many images, and the /caption endpoint."""

import html
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import gradio as gr

from nbt import Caption, NbtError
from nbt.output.draw import BOX_COLORS
from nbt.output.formats import OutputFormat, write_captions
from nbt.results import LOW_CONFIDENCE

from ..service import CACHE_TTL_SECONDS, MAX_QUEUED_REQUESTS, CaptionService
from .privacy import reject_urls
from .routes import EXAMPLE_PATHS, MAX_UPLOAD_MB

MAX_BATCH_IMAGES = 1000
_CACHE_CLEANUP_INTERVAL_SECONDS = 60
_EDITOR_SCRIPTS = ("render.js", "box_tool.js", "editor.js")  # Concatenated in this order into one scope.


def read_asset(name: str) -> str:
    """Return the text of a JavaScript, CSS or HTML file of this package."""
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def build_page(service: CaptionService, results_directory: Path) -> gr.Blocks:
    """Build the Gradio app. It writes downloadable results under `results_directory`."""
    delete_cache = (_CACHE_CLEANUP_INTERVAL_SECONDS, CACHE_TTL_SECONDS)
    with gr.Blocks(title="nbt", analytics_enabled=False, delete_cache=delete_cache) as page:
        gr.Markdown(
            "# nbt\nCaptions whose object words come with boxes. Point at a word or a box, and steer the sentence."
        )
        with gr.Tab("One image"):
            _add_editor()
        with gr.Tab("Many images"):
            _add_batch_form(service, results_directory)
        _add_caption_endpoint(service)
    page.queue(max_size=MAX_QUEUED_REQUESTS, api_open=False)
    return page


def _add_editor() -> None:
    settings = {
        "lowConfidence": LOW_CONFIDENCE,
        "colors": BOX_COLORS,
        "examples": sorted(EXAMPLE_PATHS),
        "maxUploadMegabytes": MAX_UPLOAD_MB,
    }
    script = "\n".join([f"const settings = {json.dumps(settings)};", *map(read_asset, _EDITOR_SCRIPTS)])
    gr.HTML(html_template=read_asset("editor.html"), js_on_load=script, apply_default_css=False)


def _add_caption_endpoint(service: CaptionService) -> None:
    # Gradio publishes the parameter's name as a keyword of the API, and the docstring as its description.
    def caption_image(photo: str | None) -> dict[str, Any]:
        """Caption an image. Returns its caption, its template, and each object word with its boxes."""
        if not photo:
            raise _build_gradio_error("No image was given; send one.")
        try:
            return _strip_cache_directory(service.caption_image(photo)).to_dict()
        except NbtError as error:
            raise _build_gradio_error(_format_upload_error(error, [photo])) from error

    upload = reject_urls(gr.File(label="image", visible=False))
    record = gr.JSON(visible=False)
    gr.Button(visible=False).click(caption_image, upload, record, api_name="caption", concurrency_limit=4)


def _add_batch_form(service: CaptionService, results_directory: Path) -> None:
    def caption_uploads(
        upload_paths: list[str] | None,
        neutral: bool,
        progress: Any = gr.Progress(),  # noqa: B008 (Gradio injects the tracker in place of this default.)
    ) -> tuple[None, gr.File, gr.Dataframe]:
        if not upload_paths or len(upload_paths) > MAX_BATCH_IMAGES:
            raise _build_gradio_error(f"Choose from 1 to {MAX_BATCH_IMAGES:,} images first. For more, use nbt caption.")
        errors: list[NbtError] = []
        stream = service.caption_images(upload_paths, neutral, errors.append)
        try:
            captions = list(map(_strip_cache_directory, progress.tqdm(stream, total=len(upload_paths), unit="images")))
        except NbtError as error:
            raise _build_gradio_error(str(error)) from error
        rows = [[caption.image, caption.text, _format_confidence(caption)] for caption in captions]
        for image_error in errors:
            file_name, _, reason = _format_upload_error(image_error, upload_paths).partition(": ")
            rows.append([file_name, reason, ""])
        download_paths = _write_downloads(captions, results_directory / secrets.token_urlsafe())
        return None, gr.File(download_paths, visible=True), gr.Dataframe(rows, visible=True)

    uploads = reject_urls(
        gr.File(label=f"Up to {MAX_BATCH_IMAGES:,} images", file_count="multiple", height=220, elem_id="uploads")
    )
    neutral_checkbox = gr.Checkbox(label="Neutral words about people")
    submit_button = gr.Button("Caption them", variant="primary")
    downloads = gr.File(label="Download", interactive=False, visible=False, elem_id="downloads")
    table = gr.Dataframe(
        headers=["Image", "Caption", "Confidence"],
        datatype="str",
        interactive=False,
        wrap=True,
        visible=False,
        latex_delimiters=[],
    )
    submit_button.click(
        caption_uploads,
        [uploads, neutral_checkbox],
        [uploads, downloads, table],
        api_visibility="undocumented",
        show_progress_on=uploads,
    )


def _write_downloads(captions: Sequence[Caption], output_directory: Path) -> list[str]:
    """Write `captions` as CSV and JSON Lines into the new `output_directory`, and return the two paths."""
    output_directory.mkdir(parents=True)
    paths = []
    for output_format in (OutputFormat.CSV, OutputFormat.JSONL):
        path = output_directory / f"captions.{output_format}"
        with path.open("w", encoding="utf-8") as file:
            write_captions(captions, output_format, file)
        paths.append(str(path))
    return paths


def _strip_cache_directory(caption: Caption) -> Caption:
    """Return `caption` with the upload's file name in place of its path in the cache."""
    return replace(caption, image=Path(str(caption.image)).name)


def _format_upload_error(error: NbtError, upload_paths: Sequence[str]) -> str:
    """Return the message of `error` with the upload's file name in place of its path in the cache."""
    message = str(error)
    for path in upload_paths:
        message = message.replace(f"{Path(path).parent}{os.sep}", "")
    return message


def _format_confidence(caption: Caption) -> str:
    if caption.confidence is None:
        return ""
    suffix = " (low)" if caption.doubtful else ""
    return f"{caption.confidence:.0%}{suffix}"


def _build_gradio_error(message: str) -> gr.Error:
    """Return an error that shows `message` as text. Gradio renders its messages as HTML."""
    return gr.Error(html.escape(message, quote=False), print_exception=False)
