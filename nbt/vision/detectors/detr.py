"""DETR, the default detector, on an inference backend."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbt.io.hub import load_pretrained, read_model_config, resolve_model_directory
from nbt.io.images import LoadedImage
from nbt.runtime.backend import NetworkSpec
from nbt.runtime.factory import create_backend
from nbt.structures import Detections, convert_cxcywh_to_xyxy
from nbt.vision.detectors.base import Detector, DetectorSpec, LabelMap, apply_label_file

if TYPE_CHECKING:
    from nbt.runtime.network import FrozenNetwork

_ASPECT_OFFSET = 64  # The landscape and portrait inputs are this many pixels longer and shorter than the square one.


class DetrDetector(Detector):
    """A DETR from the hub or a directory. Each image is stretched to one of three static input shapes.

    Args:
        input_size: the width and height of the square input, in pixels.
        int8: whether OpenVINO may quantize the network.
    """

    def __init__(self, spec: DetectorSpec, input_size: int, device: str, int8: bool = True) -> None:
        directory = resolve_model_directory(spec.model)
        id_to_label = read_model_config(directory).get("id2label", {})
        class_names = [id_to_label.get(str(index), "") for index in range(len(id_to_label))]
        self._label_map = LabelMap(apply_label_file(spec, class_names), spec.model)
        self._input_size = input_size
        network_spec = NetworkSpec(
            name=spec.model,
            directory=directory,
            builder="nbt.vision.detectors.detr:DetrDetector.build_network",
            input_sizes=_list_input_sizes(input_size),
            int8=int8,
        )
        self._backend = create_backend(network_spec, device)
        self.labels = self._label_map.labels
        self.precision = self._backend.precision
        self.min_image_size = input_size - _ASPECT_OFFSET

    @staticmethod
    def build_network(directory: Path) -> "FrozenNetwork":
        """Return a network from pixels to class logits [B, Q, classes + 1] and cxcywh boxes [B, Q, 4]."""
        from nbt.vision.networks import IMAGENET_MEAN, IMAGENET_STD, Normalize, TransformersNetwork

        return TransformersNetwork(
            load_pretrained("AutoModelForObjectDetection", directory),
            Normalize(IMAGENET_MEAN, IMAGENET_STD),
            ["logits", "pred_boxes"],
            float_layers=("class_labels_classifier", "bbox_predictor"),  # Scores and boxes need the resolution.
            convolutional_layers=("backbone",),
        )

    def __call__(self, images: Sequence[LoadedImage]) -> list[Detections]:
        indices_by_size = defaultdict(list)  # Images of one input size share a batch, so none is padded.
        for index, image in enumerate(images):
            indices_by_size[select_input_size(image, self._input_size)].append(index)
        detections = {}
        for size, indices in indices_by_size.items():
            pixels = np.stack([images[index].resize_pixels(*size) for index in indices])
            for index, logits, boxes in zip(indices, *self._backend(pixels), strict=True):
                detections[index] = self._decode_queries(logits, boxes)
        return [detections[index] for index in range(len(images))]

    def _decode_queries(self, logits: np.ndarray, cxcywh: np.ndarray) -> Detections:
        """Convert one image's `logits` [Q, classes + 1] and boxes [Q, 4]. The last class is "no object"."""
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        probabilities = exponentials[:, :-1] / exponentials.sum(-1, keepdims=True)
        xyxy = convert_cxcywh_to_xyxy(cxcywh)
        return self._label_map.build_detections(xyxy, probabilities.argmax(-1), probabilities.max(-1))


def select_input_size(image: LoadedImage, square_size: int) -> tuple[int, int]:
    """Return the (width, height) of the landscape, square or portrait input that distorts `image` least."""

    def compute_distortion(size: tuple[int, int]) -> float:
        width, height = size
        return abs(math.log(width / height * image.height / image.width))

    return min(_list_input_sizes(square_size), key=compute_distortion)


def _list_input_sizes(square_size: int) -> tuple[tuple[int, int], ...]:
    long_size = square_size + _ASPECT_OFFSET
    short_size = square_size - _ASPECT_OFFSET
    return (long_size, short_size), (square_size, square_size), (short_size, long_size)
