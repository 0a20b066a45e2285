"""A detector that reads the boxes which another program has written to a file."""

from nbt.io.boxes import BoxFile, convert_to_detections
from nbt.io.images import LoadedImage
from nbt.structures import Detections
from nbt.vision.detectors.base import DetectorSpec, SingleImageDetector, sort_detections


class FileDetector(SingleImageDetector):
    precision = "a file"
    min_image_size = 0

    def __init__(self, spec: DetectorSpec, input_size: int, device: str) -> None:
        self.box_file = BoxFile(spec.model)
        self.labels = self.box_file.labels

    def detect_objects(self, image: LoadedImage) -> Detections:
        boxes = self.box_file.get_boxes(image.name)
        return sort_detections(convert_to_detections(boxes, image.width, image.height, image.name))
