"""detectron2's detectors: one from its model zoo, or the user's config and weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from nbt.errors import NbtError
from nbt.io.hub import describe_root_cause
from nbt.io.images import LoadedImage
from nbt.structures import Detections
from nbt.vision.detectors.base import DetectorSpec, LabelMap, SingleImageDetector
from nbt.vision.detectors.weights import load_state_dict, read_state_dict

try:
    from detectron2.config import get_cfg
    from detectron2.data import MetadataCatalog
    from detectron2.data.transforms import ResizeShortestEdge
    from detectron2.modeling import build_model
    from detectron2.utils.file_io import PathManager
except ModuleNotFoundError as import_error:
    raise NbtError(
        f"{import_error.name} is not installed, and detectron2 is not on PyPI; "
        "in a clone of nbt, run 'conda env create -f environment.yml' (see docs/install.md)"
    ) from import_error

# Built-in components that do not map an image to axis-aligned, labeled boxes.
_UNSUPPORTED_ARCHITECTURES = {"PanopticFPN", "ProposalNetwork", "SemanticSegmentor"}
_UNSUPPORTED_PROPOSAL_GENERATORS = {"PrecomputedProposals", "RRPN"}


class Detectron2Detector(SingleImageDetector):
    precision = "detectron2 f32"

    def __init__(self, spec: DetectorSpec, input_size: int, device: str) -> None:
        PathManager.set_logging(False)  # iopath's telemetry is a stub that prints a traceback.
        config = _read_config(spec)
        _check_architecture(config, spec.model)
        config.MODEL.DEVICE = device
        config.MODEL.MASK_ON = False
        config.MODEL.KEYPOINT_ON = False
        self._label_map = LabelMap(_get_class_names(config, spec), spec.model)
        weights_path = _fetch_weights(spec.weights or config.MODEL.WEIGHTS, spec.model)
        self._model = _build_network(config, spec.model)
        load_state_dict(self._model, read_state_dict(weights_path), weights_path)
        self._is_bgr = config.INPUT.FORMAT == "BGR"
        self._max_image_size = config.INPUT.MAX_SIZE_TEST
        self.min_image_size = config.INPUT.MIN_SIZE_TEST  # 0 turns resizing off.
        self.labels = self._label_map.labels

    @torch.inference_mode()
    def detect_objects(self, image: LoadedImage) -> Detections:
        width, height = self._compute_input_size(image)
        pixels = image.resize_pixels(width, height)
        if self._is_bgr:
            pixels = pixels[:, :, ::-1]
        (output,) = self._model([{"image": torch.from_numpy(pixels.transpose(2, 0, 1).astype(np.float32))}])
        instances = output["instances"].to("cpu")
        return self._label_map.build_detections(
            instances.pred_boxes.tensor, instances.pred_classes, instances.scores, (width, height)
        )

    def _compute_input_size(self, image: LoadedImage) -> tuple[int, int]:
        if not self.min_image_size:
            return image.width, image.height
        height, width = ResizeShortestEdge.get_output_shape(
            image.height, image.width, self.min_image_size, self._max_image_size
        )
        return max(width, 1), max(height, 1)


def _read_config(spec: DetectorSpec) -> Any:
    try:
        if Path(spec.model).is_file():
            config = get_cfg()
            config.merge_from_file(spec.model, allow_unsafe=False)
            return config

        from detectron2 import model_zoo

        return model_zoo.get_config(spec.model.removesuffix(".yaml") + ".yaml", trained=not spec.weights)
    except (RuntimeError, KeyError, ValueError, AssertionError, OSError, yaml.YAMLError) as error:
        raise NbtError(
            f"{spec.model}: cannot read it as a detectron2 config ({' '.join(str(error).split())}); "
            "give a YAML file, or a model-zoo name such as COCO-Detection/faster_rcnn_R_50_FPN_3x"
        ) from error


def _check_architecture(config: Any, name: str) -> None:
    if config.MODEL.META_ARCHITECTURE in _UNSUPPORTED_ARCHITECTURES:
        setting = f"MODEL.META_ARCHITECTURE is {config.MODEL.META_ARCHITECTURE}"
    elif config.MODEL.PROPOSAL_GENERATOR.NAME in _UNSUPPORTED_PROPOSAL_GENERATORS:
        setting = f"MODEL.PROPOSAL_GENERATOR.NAME is {config.MODEL.PROPOSAL_GENERATOR.NAME}"
    else:
        return
    raise NbtError(
        f"{name}: {setting}, which nbt cannot use as an object detector; "
        "choose a Faster R-CNN, Mask R-CNN or RetinaNet config"
    )


def _get_class_names(config: Any, spec: DetectorSpec) -> list[str]:
    """Return the lines of the `labels` file, or else the classes of the config's first training set."""
    class_names = spec.read_labels() or []
    if not class_names and config.DATASETS.TRAIN:
        class_names = MetadataCatalog.get(config.DATASETS.TRAIN[0]).get("thing_classes") or []
    head = config.MODEL.RETINANET if config.MODEL.META_ARCHITECTURE == "RetinaNet" else config.MODEL.ROI_HEADS
    if len(class_names) != head.NUM_CLASSES:
        raise NbtError(
            f"{spec.model}: has {head.NUM_CLASSES} classes, but {len(class_names)} names are known; "
            "add ',labels=FILE' to the detector's name, with a line for each class"
        )
    return class_names


def _fetch_weights(location: str, name: str) -> Path:
    remedy = "add ',weights=FILE' to the detector's name"
    if not location:
        raise NbtError(f"{name}: the config names no weights; {remedy}")
    try:
        return Path(PathManager.get_local_path(location))
    except OSError as error:
        raise NbtError(
            f"{name}: cannot fetch {location} ({describe_root_cause(error)}); download it, and {remedy}"
        ) from error


def _build_network(config: Any, name: str) -> torch.nn.Module:
    try:
        return build_model(config).eval()
    except (KeyError, ValueError, AssertionError) as error:
        raise NbtError(
            f"{name}: detectron2 cannot build this config ({describe_root_cause(error)}); "
            "use its built-in components only"
        ) from error
