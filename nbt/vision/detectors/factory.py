"""The registries of detectors, and the parser of detector names. docs/detectors.md lists the forms of a name."""

import os
import pkgutil
import re
from pathlib import Path

from nbt.errors import NbtError
from nbt.io.boxes import BOX_FILE_SUFFIXES
from nbt.io.hub import read_model_config, resolve_model_directory, resolve_opaque_name
from nbt.vision.detectors.base import Detector, DetectorSpec

# The prefix of a name such as "torchvision:ssd300_vgg16", and the Detector subclass for it.
DETECTORS_BY_FRAMEWORK = {
    "detectron2": "nbt.vision.detectors.from_detectron2:Detectron2Detector",
    "torchvision": "nbt.vision.detectors.from_torchvision:TorchvisionDetector",
}
# The `model_type` in the config.json of a hub model or directory, and the Detector subclass for it.
DETECTORS_BY_MODEL_TYPE = {
    "detr": "nbt.vision.detectors.detr:DetrDetector",
    "owlvit": "nbt.vision.detectors.owlvit:OwlVitDetector",
}

_TRANSFORMERS_DETECTOR = "nbt.vision.detectors.from_transformers:TransformersDetector"  # for any other model type
_FILE_DETECTOR = "nbt.vision.detectors.from_file:FileDetector"
_OPTION_SEPARATOR = re.compile(r",\s*(weights|labels)=")


def parse_detector_name(name: str) -> DetectorSpec:
    """Parse `[FRAMEWORK:]MODEL[,weights=FILE][,labels=FILE]`."""
    model, *keys_and_values = _OPTION_SEPARATOR.split(name)
    options = dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))
    prefix, separator, remainder = model.partition(":")
    framework = prefix if separator and prefix in DETECTORS_BY_FRAMEWORK else None
    return DetectorSpec(remainder if framework else model, framework, options.get("weights"), options.get("labels"))


def is_box_file(spec: DetectorSpec) -> bool:
    """Return whether `spec` names a file of precomputed boxes."""
    has_suffix = Path(spec.model).suffix.lower() in BOX_FILE_SUFFIXES
    return spec.framework is None and has_suffix and not os.path.isdir(spec.model)


def load_detector(name: str, input_size: int, device: str) -> Detector:
    """Load the detector called `name` onto `device`. `input_size` applies to a DETR only."""
    spec = parse_detector_name(name).map_paths(resolve_opaque_name)
    detector_class = pkgutil.resolve_name(_select_class_path(spec))
    return detector_class(spec, input_size, device)


def _select_class_path(spec: DetectorSpec) -> str:
    if spec.framework:
        return DETECTORS_BY_FRAMEWORK[spec.framework]
    if is_box_file(spec):
        if spec.weights or spec.labels:
            raise NbtError(f"{spec}: a box file takes no options; give its path alone")
        return _FILE_DETECTOR
    if spec.weights:
        raise NbtError(f"{spec}: a transformers model takes no weights option; save them into its directory")
    model_type = read_model_config(resolve_model_directory(spec.model)).get("model_type")
    return DETECTORS_BY_MODEL_TYPE.get(str(model_type), _TRANSFORMERS_DETECTOR)
