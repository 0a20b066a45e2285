"""`Captioner`, the public entry point: images to grounded captions."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from nbt.decoding.config import DecodeConfig
from nbt.decoding.generation import BATCH_SIZE, CaptionGenerator
from nbt.decoding.request import CaptionRequest, parse_beam_size, parse_flag, parse_options
from nbt.errors import NbtError
from nbt.io.boxes import BoxFile
from nbt.io.images import ImageSource
from nbt.io.paths import expand_directory
from nbt.models.file import TrainedModel, load_model
from nbt.models.header import read_extractor_config
from nbt.results import Caption
from nbt.runtime.device import select_device
from nbt.structures import ImageFeatures, LabelledBox
from nbt.vision.extractor import FeatureExtractor, create_extractor


class CaptionOptions(TypedDict, total=False):
    """The steering options of `CaptionRequest`, except that `boxes` may also be a file. See docs/steering.md."""

    mention: str | int | Sequence[str | int]
    drop: int | Sequence[int]
    boxes: str | Path | BoxFile | Sequence[LabelledBox] | None
    avoid: str | Sequence[str]
    neutral: bool
    top: int


class _RequestBuilder(NamedTuple):
    """Validated options that apply to every image of one call."""

    options: dict[str, Any]
    box_file: BoxFile | None

    def build_request(self, features: ImageFeatures) -> CaptionRequest:
        if self.box_file is None:
            return CaptionRequest(features, **self.options)
        return CaptionRequest(features, boxes=self.box_file.get_boxes(features.name), **self.options)


class Captioner:
    """A trained model together with its feature extractor. Create one with `load` or `from_extractor`.

    Args:
        model: A model whose network is already prepared for inference.
        extractor: The detector and the image encoder.
        decoding: The search settings.
    """

    def __init__(self, model: TrainedModel, extractor: FeatureExtractor, decoding: DecodeConfig) -> None:
        self.model = model
        self.extractor = extractor
        self._generator = CaptionGenerator(model.network, decoding, model.reranker, model.calibrator)

    @classmethod
    def load(
        cls,
        model: str | Path = "default",
        *,
        device: str = "auto",
        beam: int | None = None,
        ground_objects: bool = True,
        detector: str | None = None,
        encoder: str | None = None,
    ) -> Self:
        """Load a model with its detector and image encoder.

        Args:
            model: The path of a model file, or "default" for the shipped model.
            device: "auto", or a device name such as "cpu" or "cuda".
            beam: The beam width, from 1 to 100. The default is 5 for a model with a reranker, and otherwise 3.
            ground_objects: If False, the caption may also name an object without a box.
            detector: A detector to use instead of the model's own.
            encoder: A copy of the model's image encoder, with the same weights.
        """
        decoding = _build_decode_config(beam, ground_objects)
        extractor = create_extractor(read_extractor_config(model), device, detector, encoder)
        return cls(_prepare_model(model, extractor), extractor, decoding)

    @classmethod
    def from_extractor(
        cls,
        extractor: FeatureExtractor,
        model: str | Path | TrainedModel = "default",
        *,
        beam: int | None = None,
        ground_objects: bool = True,
    ) -> Self:
        """Load `model` onto the device of an existing `extractor`, which several captioners can share.

        `model` may also be a fresh result of `load_model`. The other parameters are those of `load`.
        """
        decoding = _build_decode_config(beam, ground_objects)
        return cls(_prepare_model(model, extractor), extractor, decoding)

    @property
    def decoding(self) -> DecodeConfig:
        """The search settings."""
        return self._generator.config

    def detect(self, photo: ImageSource) -> ImageFeatures:
        """Run only the detector and the encoder. `caption` and `CaptionRequest` accept the result repeatedly."""
        return self.extractor.extract(photo)

    def caption(self, photo: ImageSource | ImageFeatures, **options: Unpack[CaptionOptions]) -> Caption:
        """Caption a path, an open binary file, a PIL image, a uint8 RGB array or a result of `detect`.

        Raises:
            NbtError: An option is invalid, the image is unreadable, or no caption satisfies the options.
        """
        builder = self._create_request_builder(options)
        features = photo if isinstance(photo, ImageFeatures) else self.detect(photo)
        (caption,) = self._generator.stream_captions([builder.build_request(features)])
        return caption

    def caption_batch(self, requests: Sequence[CaptionRequest]) -> list[Caption | NbtError]:
        """Caption `requests`, each with its own options. A failed request gets an NbtError in its position."""
        return self._generator.generate_captions(requests)

    def caption_many(
        self,
        photos: Iterable[ImageSource] | str | Path,
        on_error: Callable[[NbtError], object] | None = None,
        **options: Unpack[CaptionOptions],
    ) -> Iterator[Caption]:
        """Stream the captions of many images, in order. Invalid `options` raise at once, before any image is read.

        Args:
            photos: Images and directories of images, or one path.
            on_error: Receives the error of each image that cannot be read or captioned, after which the stream
                continues. Without it, the iterator raises the error when it reaches that image.
            options: The steering options for every image.
        """
        builder = self._create_request_builder(options)
        inputs = [photos] if isinstance(photos, str | os.PathLike) else photos
        sources = (source for item in inputs for source in expand_directory(item))
        return self._stream_captions(sources, builder, on_error)

    def _create_request_builder(self, options: Mapping[str, Any]) -> _RequestBuilder:
        """Validate `options` as far as possible without an image, and read the file that `boxes` may name."""
        options = dict(options)
        box_file = None
        if isinstance(options.get("boxes"), BoxFile):
            box_file = options.pop("boxes")
        elif isinstance(options.get("boxes"), str | os.PathLike):
            box_file = BoxFile(options.pop("boxes"))
        parsed_options = parse_options(options)
        self._generator.check_options({"boxes": box_file} | parsed_options)
        return _RequestBuilder(parsed_options, box_file)

    def _stream_captions(
        self, sources: Iterable[ImageSource], builder: _RequestBuilder, on_error: Callable[[NbtError], object] | None
    ) -> Iterator[Caption]:
        for batch in batched(self._iterate_requests(sources, builder), BATCH_SIZE):
            captions = iter(self.caption_batch([item for item in batch if isinstance(item, CaptionRequest)]))
            for item in batch:
                result = next(captions) if isinstance(item, CaptionRequest) else item
                if isinstance(result, Caption):
                    yield result
                elif on_error is None:
                    raise result
                else:
                    on_error(result)

    def _iterate_requests(
        self, sources: Iterable[ImageSource], builder: _RequestBuilder
    ) -> Iterator[CaptionRequest | NbtError]:
        """Yield the request for each of `sources`, or the error from reading the image or looking up its boxes."""
        for features in self.extractor.extract_many(sources):
            try:
                yield features if isinstance(features, NbtError) else builder.build_request(features)
            except NbtError as error:
                yield error


def _build_decode_config(beam: int | None, ground_objects: bool) -> DecodeConfig:
    return DecodeConfig(
        beam=None if beam is None else parse_beam_size("beam", beam),
        ground_objects=parse_flag("ground_objects", ground_objects),
    )


def _prepare_model(model: str | Path | TrainedModel, extractor: FeatureExtractor) -> TrainedModel:
    """Load `model` if it is a path, and prepare its network for inference on the device of `extractor`."""
    trained_model = model if isinstance(model, TrainedModel) else load_model(model)
    channels = extractor.encoder.grid_shape[-1]
    if channels != trained_model.network.channels:
        raise NbtError(
            f"the encoder has {channels} channels, but the model expects {trained_model.network.channels}; "
            f"use a copy of its encoder, {trained_model.extractor_config.encoder}"
        )
    trained_model.network.prepare_for_inference(select_device(extractor.device))
    return trained_model
