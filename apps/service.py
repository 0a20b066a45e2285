"""A thread-safe front end to a captioner, with a bounded request queue and a cache of image features."""

import base64
import io
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

from cachetools import TTLCache
from PIL import Image
from pydantic import Field

from nbt import Caption, Captioner, LabelledBox, NbtError
from nbt.captioner import CaptionOptions
from nbt.config import BaseConfig
from nbt.models.header import read_extractor_config
from nbt.structures import ImageFeatures

MAX_QUEUED_REQUESTS = 32
CACHE_TTL_SECONDS = 1800
_MAX_CACHED_IMAGES = 256
_PREVIEW_SIZE = 1280  # of the longer edge, in pixels
_PREVIEW_JPEG_QUALITY = 88
_ALTERNATIVE_COUNT = 3
_IMAGES_PER_TASK = 16  # A long list is queued in parts, so that other clients' requests run in between.
_WARM_UP_SIZES = ((4, 3), (4, 4), (3, 4))  # The detector is compiled once for each aspect ratio.


class SteeringRequest(BaseConfig):
    """Steering options for the image that `token` identifies. `avoid` is a comma-separated list of words."""

    token: str
    mention: list[int] = Field(default=[], max_length=100)
    drop: list[int] = Field(default=[], max_length=100)
    boxes: list[LabelledBox] = Field(default=[], max_length=100)
    avoid: str = Field(default="", max_length=1000)
    neutral: bool = False


class CaptionService:
    """Runs all inference on one worker thread, which uses every core and one set of buffers.

    Args:
        captioner: the main model.
        comparison_model: the path of a second model, which captions the features of the first.
    """

    def __init__(self, captioner: Captioner, comparison_model: str | None = None) -> None:
        self._captioner = captioner
        self._comparison = _ComparisonModel(comparison_model, captioner) if comparison_model else None
        self._worker = ThreadPoolExecutor(1)
        self._queue_slots = threading.BoundedSemaphore(MAX_QUEUED_REQUESTS)
        self._feature_cache: TTLCache[str, ImageFeatures] = TTLCache(_MAX_CACHED_IMAGES, CACHE_TTL_SECONDS)

    def warm_up(self) -> None:
        """Compile the vision networks and load the text encoder, so that no request waits for either."""
        boxes = [LabelledBox("out-of-vocabulary label", (0, 0, 1, 1))]
        for size in _WARM_UP_SIZES:
            self._run_task(self._captioner.caption, Image.new("RGB", size), boxes=boxes, neutral=True)

    def caption_image(self, image_path: str) -> Caption:
        return self._run_task(self._captioner.caption, image_path)

    def caption_images(
        self, image_paths: Sequence[str], neutral: bool, on_error: Callable[[NbtError], object]
    ) -> Iterator[Caption]:
        """Yield the captions of `image_paths` in order. The error of an image that fails goes to `on_error`."""

        def caption_batch(batch: Sequence[str]) -> list[Caption]:
            return list(self._captioner.caption_many(batch, on_error, neutral=neutral))

        for batch in batched(image_paths, _IMAGES_PER_TASK):
            yield from self._run_task(caption_batch, batch)

    def open_image(self, content: bytes, neutral: bool) -> dict[str, Any]:
        """Caption the image file in `content`, and cache its features but not its pixels.

        Returns the response of `steer_caption`, plus a `preview` and the secret `token` of the features.
        """
        return self._run_task(self._open_image, content, neutral)

    def steer_caption(self, request: SteeringRequest) -> dict[str, Any]:
        """Caption cached features. Returns the record as `result`, and the second model's as `comparison`."""
        return self._run_task(self._steer_caption, request)

    def _run_task[Result](self, task: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        """Run `task` on the worker thread and wait for its result. Raises NbtError if the queue is full."""
        if not self._queue_slots.acquire(blocking=False):
            raise NbtError(f"the demo is busy with {MAX_QUEUED_REQUESTS} requests; try again in a moment")
        try:
            return self._worker.submit(task, *arguments, **options).result()
        finally:
            self._queue_slots.release()

    def _open_image(self, content: bytes, neutral: bool) -> dict[str, Any]:
        loaded_image = self._captioner.extractor.load(io.BytesIO(content))
        token = secrets.token_urlsafe()
        self._feature_cache[token] = self._captioner.detect(loaded_image)
        response = self._steer_caption(SteeringRequest(token=token, neutral=neutral))
        return {"token": token, "preview": _encode_preview(loaded_image.image), **response}

    def _steer_caption(self, request: SteeringRequest) -> dict[str, Any]:
        features = self._feature_cache.get(request.token)
        if features is None:
            raise NbtError("the demo no longer has this image; choose it again")
        self._feature_cache[request.token] = features  # Restarts the entry's time to live.
        options = _build_options(request, with_constraints=True) | CaptionOptions(top=_ALTERNATIVE_COUNT)
        response = {"result": self._captioner.caption(features, **options).to_dict(details=True)}
        if self._comparison:
            response["comparison"] = self._comparison.build_record(features, request)
        return response


class _ComparisonModel:
    """A second model that shares the feature extractor of `main_captioner`."""

    def __init__(self, model_path: str, main_captioner: Captioner) -> None:
        required = read_extractor_config(model_path)
        available = main_captioner.extractor.config
        if not required.has_same_encoder(available):
            raise NbtError(
                f"{model_path}: was trained on {required.encoder_signature}, but the first model on "
                f"{available.encoder_signature}; compare models that share an encoder"
            )
        self._captioner = Captioner.from_extractor(main_captioner.extractor, model_path)
        self._file_name = Path(model_path).name

    def build_record(self, features: ImageFeatures, request: SteeringRequest) -> dict[str, Any]:
        """Return the model's caption record for `features`, with its `name` and whether it `has_pointer`."""
        network = self._captioner.model.network
        caption = self._captioner.caption(features, **_build_options(request, with_constraints=network.has_pointer))
        name = f"{self._file_name} ({network.config.arch})"
        return {"name": name, "has_pointer": network.has_pointer, **caption.to_dict()}


def _build_options(request: SteeringRequest, with_constraints: bool) -> CaptionOptions:
    """Convert `request`. Required regions and boxes are constraints, which only a model with a pointer accepts."""
    options = CaptionOptions(drop=request.drop, avoid=request.avoid.split(","), neutral=request.neutral)
    if with_constraints:
        options["mention"] = request.mention
        options["boxes"] = request.boxes
    return options


def _encode_preview(image: Image.Image) -> str:
    """Return a downscaled copy of the RGB `image`, without metadata, as a JPEG data URL."""
    preview = Image.frombytes("RGB", image.size, image.tobytes())
    preview.thumbnail((_PREVIEW_SIZE, _PREVIEW_SIZE))
    buffer = io.BytesIO()
    preview.save(buffer, "JPEG", quality=_PREVIEW_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
