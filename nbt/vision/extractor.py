"""Feature extraction: a detector and an image encoder, applied to one image or to a stream of images."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

from nbt.config import BaseConfig
from nbt.errors import NbtError
from nbt.io.hub import (
    compute_weights_digest,
    find_weights_digest,
    is_same_weights,
    make_absolute_name,
    make_shareable_name,
    resolve_model_directory,
)
from nbt.io.images import ImageSource, LoadedImage, load_image
from nbt.runtime.backend import BackendError
from nbt.runtime.device import get_cpu_count, resolve_device_name
from nbt.runtime.openvino_backend import use_throughput_hint
from nbt.structures import Detections, ImageEmbedding, ImageFeatures
from nbt.vision.detectors import owlvit
from nbt.vision.detectors.base import DetectorSpec
from nbt.vision.detectors.factory import is_box_file, load_detector, parse_detector_name
from nbt.vision.encoders.factory import get_encoder_class
from nbt.vision.encoders.siglip import SiglipEncoder
from nbt.vision.naming import classifier
from nbt.vision.naming.namer import RegionNamer
from nbt.vision.naming.pooling import MaskedAttentionPooling

log = logging.getLogger(__name__)

_GPU_BATCH_SIZE = 16
_MAX_GPU_WORKERS = 4
_MAX_CPU_WORKERS = 16
# Up to this core count, concurrent inferences only compete with one another and with the beam search.
_MAX_CORES_FOR_SERIAL_INFERENCE = 4

type _LoadResult = LoadedImage | NbtError
type _ExtractionResult = ImageFeatures | NbtError


class FeatureExtractorConfig(BaseConfig):
    """The detector and the encoder of a feature store or a model. The field names are stored in those files."""

    detector: str = "facebook/detr-resnet-50"
    detector_side: int = 512  # the input size of a DETR; other detectors resize images in their own ways
    encoder: str = "facebook/dinov2-small"
    encoder_side: int = 224
    noun_detector: str | None = None  # an OWL-ViT; if set, `RegionNamer` makes the detections open-vocabulary
    encoder_digest: str | None = None  # of the encoder's weights; absent in files of release 0.5.0 and earlier

    @property
    def encoder_signature(self) -> str:
        """A description of the encoder for messages. To compare encoders, use `has_same_encoder`."""
        weights = f" (weights {self.encoder_digest[:8]})" if self.encoder_digest else ""
        return f"{self.encoder} at {self.encoder_side} px{weights}"

    def find_encoder_digest(self) -> str | None:
        """Return the recorded digest, or else that of the encoder's name if it is known without a download."""
        return self.encoder_digest or find_weights_digest(self.encoder)

    def has_same_encoder(self, other: "FeatureExtractorConfig") -> bool:
        """Return whether the embeddings of the two configs are interchangeable. The detectors may differ.

        Encoders are compared by input size and weights, and by name only if the weights of one are unknown.
        """
        if self.encoder_side != other.encoder_side:
            return False
        digest = self.find_encoder_digest()
        other_digest = other.find_encoder_digest()
        if digest is None or other_digest is None:
            return self.encoder == other.encoder
        return is_same_weights(digest, other_digest)

    def apply_overrides(self, detector: str | None, encoder: str | None) -> "FeatureExtractorConfig":
        """Return a copy with the `detector` and `encoder` that are given. Paths become absolute, to be stored.

        The labels of a given `detector` are final, so it replaces the noun detector too.
        """
        update: dict[str, str | None] = {}
        if detector:
            update["detector"] = str(parse_detector_name(detector).map_paths(make_absolute_name))
            update["noun_detector"] = None
        if encoder:
            update["encoder"] = make_absolute_name(encoder)
            update["encoder_digest"] = None
        return self.model_copy(update=update)

    def replace_file_detector(self) -> "FeatureExtractorConfig":
        """Return a copy with the default detector in place of a box file, which covers its own images only."""
        if not is_box_file(parse_detector_name(self.detector)):
            return self
        return self.model_copy(update={"detector": FeatureExtractorConfig().detector})

    def remove_local_paths(self) -> "FeatureExtractorConfig":
        """Return the config for a shareable model file: no box file, and an opaque name in place of each path."""
        detector = parse_detector_name(self.replace_file_detector().detector)
        update = {
            "detector": str(detector.map_paths(make_shareable_name)),
            "encoder": make_shareable_name(self.encoder),
            "encoder_digest": self.find_encoder_digest(),
        }
        return self.model_copy(update=update)


class FeatureExtractor:
    """Runs a detector and an image encoder and, for an open vocabulary, SigLIP 2 and a `RegionNamer`.

    Args:
        config: the models. If it has an `encoder_digest`, an encoder with other weights is refused.
        device: a result of `resolve_device_name`.

    Attributes:
        config: the same config, with the digest of the encoder that is loaded.
        labels: every label that a detection can have.
    """

    def __init__(self, config: FeatureExtractorConfig, device: str) -> None:
        # The other models are fetched and checked first, so that no download or refusal comes after a compilation.
        encoder_directory = resolve_model_directory(config.encoder)
        encoder_class = get_encoder_class(encoder_directory)
        encoder_digest = _verify_encoder_weights(encoder_directory, config.encoder_digest)
        if config.noun_detector:
            _verify_encoder_weights(resolve_model_directory(classifier.ENCODER_NAME), classifier.ENCODER_DIGEST)
            resolve_model_directory(config.noun_detector, owlvit.MODEL_FILES)
        self.config = config.model_copy(update={"encoder_digest": encoder_digest})
        self.device = device
        self.detector = load_detector(config.detector, config.detector_side, device)
        self.encoder = encoder_class(config.encoder, config.encoder_side, device)
        self.labels = self.detector.labels
        self._encoders = [self.encoder]  # With a namer, the last one is SigLIP 2.
        self._namer = self._load_namer(config.noun_detector) if config.noun_detector else None
        self._encoder_thread = ThreadPoolExecutor(1)

    def load(self, source: ImageSource) -> LoadedImage:
        """Decode an image, at a reduced size if it is larger than the networks need."""
        return load_image(source, max(self.detector.min_image_size, 2 * self.config.encoder_side))

    def extract(self, source: ImageSource) -> ImageFeatures:
        """Return the features of one image, with the lowest latency."""
        return self._extract_for_latency([self.load(source)])[0]

    def extract_many(self, sources: Iterable[ImageSource]) -> Iterator[ImageFeatures | NbtError]:
        """Yield each image's features, or that image's error, in order. Only a few images are in memory at a time."""
        is_cpu = self.device == "cpu"
        batches = batched(sources, 1 if is_cpu else _GPU_BATCH_SIZE)
        worker_count = min(get_cpu_count() + 1, _MAX_CPU_WORKERS if is_cpu else _MAX_GPU_WORKERS)
        if is_cpu and get_cpu_count() <= _MAX_CORES_FOR_SERIAL_INFERENCE:
            loaded_batches = _map_with_prefetch(self._load_batch, batches, worker_count)
            return chain.from_iterable(_extract_batch(self._extract_for_latency, batch) for batch in loaded_batches)

        def process_batch(batch: Sequence[ImageSource]) -> list[_ExtractionResult]:
            return _extract_batch(self._extract_for_throughput, self._load_batch(batch))

        return chain.from_iterable(_map_with_prefetch(process_batch, batches, worker_count))

    def _load_namer(self, noun_detector_name: str) -> RegionNamer:
        """Build the namer, and extend the labels and, unless the encoder is SigLIP 2 already, the encoders."""
        name = classifier.ENCODER_NAME
        size = classifier.ENCODER_INPUT_SIZE
        if not self.config.has_same_encoder(FeatureExtractorConfig(encoder=name, encoder_side=size)):
            self._encoders.append(SiglipEncoder(name, size, self.device))
        noun_detector = owlvit.OwlVitDetector(DetectorSpec(noun_detector_name), owlvit.INPUT_SIZE, self.device)
        self.labels = list(dict.fromkeys([*self.detector.labels, *noun_detector.labels]))
        pooling = MaskedAttentionPooling(resolve_model_directory(name))
        return RegionNamer(self.detector.labels, classifier.get_default_classifier(), pooling, noun_detector)

    def _load_batch(self, sources: Sequence[ImageSource]) -> list[_LoadResult]:
        results: list[_LoadResult] = []
        for source in sources:
            try:
                results.append(self.load(source))
            except NbtError as error:
                results.append(error)
        return results

    def _extract_for_latency(self, images: list[LoadedImage]) -> list[ImageFeatures]:
        """Run the detector beside the encoders, which raises CPU utilization and overlaps their lazy initialization."""
        pending_embeddings = self._encoder_thread.submit(self._encode_images, images)
        detections = self.detector(images)
        return list(map(self._build_features, images, detections, pending_embeddings.result()))

    def _extract_for_throughput(self, images: list[LoadedImage]) -> list[ImageFeatures]:
        """Run the networks in turn, while other threads do the same for other images."""
        with use_throughput_hint():
            return list(map(self._build_features, images, self.detector(images), self._encode_images(images)))

    def _encode_images(self, images: list[LoadedImage]) -> list[tuple[ImageEmbedding, ...]]:
        """Return, for each image, its embedding by each encoder."""
        return list(zip(*(encoder(images) for encoder in self._encoders), strict=True))

    def _build_features(
        self, image: LoadedImage, detections: Detections, embeddings: tuple[ImageEmbedding, ...]
    ) -> ImageFeatures:
        zero_shot_embedding = None
        if self._namer:
            detections = self._namer.name_regions(image, embeddings[-1], detections)
            zero_shot_embedding = embeddings[-1].global_embedding
        return ImageFeatures(image.width, image.height, detections, embeddings[0], image.name, zero_shot_embedding)


def create_extractor(
    config: FeatureExtractorConfig, device: str, detector: str | None = None, encoder: str | None = None
) -> FeatureExtractor:
    """Build the extractor of a trained model.

    Args:
        config: the config that the model file holds.
        device: "auto", "cpu" or a torch device name.
        detector: any other detector.
        encoder: a copy of the model's encoder. One with other weights is refused.
    """
    expected_digest = config.find_encoder_digest()
    if encoder and expected_digest is None:
        log.warning("Cannot verify that %s is a copy of %s: the model records no digest", encoder, config.encoder)
    config = config.apply_overrides(detector, encoder).model_copy(update={"encoder_digest": expected_digest})
    return FeatureExtractor(config, resolve_device_name(device))


def _verify_encoder_weights(directory: Path, expected_digest: str | None) -> str:
    """Return the digest of the encoder in `directory`, which must match `expected_digest` if that is given."""
    digest = compute_weights_digest(directory)
    if expected_digest is None or is_same_weights(digest, expected_digest):
        return digest
    get_encoder_class(directory).build_network(directory)  # If it does not even load, that error is the more precise.
    raise NbtError(
        f"{directory}: this encoder has weights {digest[:8]}, but the model was trained on weights "
        f"{expected_digest[:8]}; give a copy of the encoder that it was trained on"
    )


def _extract_batch(
    extract_features: Callable[[list[LoadedImage]], list[ImageFeatures]], batch: list[_LoadResult]
) -> list[_ExtractionResult]:
    """Return a result for each item of `batch`. If the batch fails, retry its images singly to isolate the error."""
    images = [item for item in batch if isinstance(item, LoadedImage)]
    try:
        features = iter(extract_features(images) if images else ())
    except BackendError:  # It would recur for every image.
        raise
    except NbtError as error:
        if len(batch) == 1:
            return [error]
        return [_extract_batch(extract_features, [item])[0] for item in batch]
    return [next(features) if isinstance(item, LoadedImage) else item for item in batch]


def _map_with_prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Yield `function(item)` in order, from threads that run at most `2 * worker_count` items ahead."""
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(worker_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
