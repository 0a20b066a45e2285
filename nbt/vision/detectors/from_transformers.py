"""Any object-detection model of transformers, with its own image processor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nbt.errors import NbtError
from nbt.io.hub import WEIGHT_FILES, describe_root_cause, load_pretrained, resolve_model_directory
from nbt.io.images import LoadedImage
from nbt.structures import Detections
from nbt.vision.detectors.base import MIN_SCORE, DetectorSpec, LabelMap, SingleImageDetector, apply_label_file


class TransformersDetector(SingleImageDetector):
    precision = "torch f32"
    min_image_size = 800

    def __init__(self, spec: DetectorSpec, input_size: int, device: str) -> None:
        directory = resolve_model_directory(spec.model, (*WEIGHT_FILES, "preprocessor_config.json"))
        self._model = load_pretrained("AutoModelForObjectDetection", directory).to(device)

        from transformers import AutoImageProcessor

        try:
            self._processor = AutoImageProcessor.from_pretrained(
                directory, local_files_only=True, trust_remote_code=False
            )
        except (ValueError, OSError) as error:
            raise NbtError(
                f"{spec.model}: transformers cannot load its image processor ({describe_root_cause(error)}); "
                "save the processor with save_pretrained, or choose another detector"
            ) from error
        id_to_label = self._model.config.id2label
        class_names = [id_to_label.get(index, "") for index in range(max(id_to_label) + 1)]
        self._label_map = LabelMap(apply_label_file(spec, class_names), spec.model)
        self.labels = self._label_map.labels

    @torch.inference_mode()
    def detect_objects(self, image: LoadedImage) -> Detections:
        inputs = self._processor(images=image.image, return_tensors="pt").to(self._model.device)
        (output,) = self._processor.post_process_object_detection(self._model(**inputs), threshold=MIN_SCORE)
        return self._label_map.build_detections(
            output["boxes"].cpu(), output["labels"].cpu(), output["scores"].cpu(), _measure_unpadded_size(inputs)
        )


def _measure_unpadded_size(inputs: Mapping[str, Tensor]) -> tuple[float, float]:
    """Return the image's width and height as fractions of the input's.

    A processor pads on the right and at the bottom, and normalizes its training boxes by the padded size.
    """
    if "pixel_mask" not in inputs:
        return 1, 1
    valid_mask = inputs["pixel_mask"][0].bool()  # [H, W]
    height, width = valid_mask.shape
    return int(valid_mask[0].sum()) / width, int(valid_mask[:, 0].sum()) / height
