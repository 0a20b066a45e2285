"""torchvision's detectors, with their published weights or the user's own."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection import ssdlite
from torchvision.transforms.functional import to_tensor

from nbt.errors import NbtError
from nbt.io.hub import describe_root_cause
from nbt.io.images import LoadedImage
from nbt.structures import Detections
from nbt.vision.detectors.base import DetectorSpec, LabelMap, SingleImageDetector, apply_label_file
from nbt.vision.detectors.weights import load_state_dict, read_state_dict

_SSDLITE_NAME = "ssdlite320_mobilenet_v3_large"
_SSDLITE_TAIL_TENSOR = "backbone.features.1.3.0.weight"  # the last convolution of its MobileNetV3
_SSDLITE_FULL_TAIL_CHANNELS = 960


class TorchvisionDetector(SingleImageDetector):
    precision = "torch f32"
    min_image_size = 800

    def __init__(self, spec: DetectorSpec, input_size: int, device: str) -> None:
        known_names = models.list_models(models.detection)
        if spec.model not in known_names:
            raise NbtError(f"torchvision has no detector named '{spec.model}'; choose from {', '.join(known_names)}")
        published_weights = models.get_model_weights(spec.model).DEFAULT
        published_names = published_weights.meta["categories"][1:]  # Class 0 is the background.
        if spec.weights:
            class_names = ["background", *(spec.read_labels() or published_names)]
            model = _load_custom_model(spec.model, Path(spec.weights), len(class_names))
        else:
            class_names = ["background", *apply_label_file(spec, published_names)]
            model = _load_published_model(spec.model, published_weights)
        self._model = model.eval().to(device)
        self._device = device
        self._label_map = LabelMap(class_names, spec.model)
        self.labels = self._label_map.labels

    @torch.inference_mode()
    def detect_objects(self, image: LoadedImage) -> Detections:
        (output,) = self._model([to_tensor(image.image).to(self._device)])
        return self._label_map.build_detections(
            output["boxes"].cpu(), output["labels"].cpu(), output["scores"].cpu(), image.image.size
        )


def _load_published_model(name: str, weights: models.WeightsEnum) -> nn.Module:
    try:
        return models.get_model(name, weights=weights)
    except (OSError, RuntimeError) as error:
        raise NbtError(
            f"{name}: cannot fetch {weights.url} ({describe_root_cause(error)}); "
            "download it, and add ',weights=FILE' to the detector's name"
        ) from error


def _load_custom_model(name: str, weights_path: Path, class_count: int) -> nn.Module:
    state_dict = read_state_dict(weights_path)
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=class_count)
    if name == _SSDLITE_NAME and _has_full_tail(state_dict):
        _use_full_tail(model, class_count)
    load_state_dict(model, state_dict, weights_path)
    return model


def _has_full_tail(state_dict: dict[str, Tensor]) -> bool:
    tail_weight = state_dict.get(_SSDLITE_TAIL_TENSOR)
    return tail_weight is not None and tail_weight.shape[:1] == (_SSDLITE_FULL_TAIL_CHANNELS,)


def _use_full_tail(model: ssdlite.SSD, class_count: int) -> None:
    """Give an SSDlite the wider backbone that torchvision builds only when it also downloads ImageNet weights."""
    norm_layer = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    mobilenet = models.mobilenet_v3_large(norm_layer=norm_layer, reduced_tail=False)
    model.backbone = ssdlite._mobilenet_extractor(mobilenet, 0, norm_layer)
    channel_counts = ssdlite.det_utils.retrieve_out_channels(model.backbone, (320, 320))
    anchor_counts = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead(channel_counts, anchor_counts, class_count, norm_layer)
