"""Measure the int8 activation ranges of the default vision networks, and write them into the nbt package.

python eval/calibrate.py COCO/val2014 --ids eval/ids/tuning.txt
"""

from pathlib import Path

import torch
from reporting import create_parser, report_errors
from safetensors.torch import save_file

from nbt.errors import NbtError
from nbt.io.files import read_ids, write_atomically
from nbt.io.hub import resolve_model_directory
from nbt.io.images import LoadedImage, load_image
from nbt.runtime.quantization import RANGES_PATH, measure_ranges
from nbt.vision.detectors import owlvit
from nbt.vision.detectors.detr import DetrDetector, select_input_size
from nbt.vision.encoders.dinov2 import Dinov2Encoder
from nbt.vision.encoders.siglip import SiglipEncoder
from nbt.vision.extractor import FeatureExtractorConfig
from nbt.vision.naming.classifier import ENCODER_INPUT_SIZE, ENCODER_NAME


def find_coco_image(image_directory: Path, image_id: int) -> Path:
    """Return the file in `image_directory` that has COCO's file name for `image_id`."""
    pattern = f"*{image_id:012d}.jpg"
    path = next(image_directory.glob(pattern), None)
    if path is None:
        raise NbtError(f"{image_directory}: has no file {pattern}; give the directory that has the images of --ids")
    return path


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("images", type=Path, help="a directory of COCO images")
    parser.add_argument("--ids", type=Path, metavar="FILE", required=True, help="COCO ids, none from val or test")
    parser.add_argument("--photos", dest="image_count", type=int, metavar="N", default=32, help="use the N lowest ids")
    args = parser.parse_args()

    image_ids = sorted(map(int, read_ids(args.ids)))[: args.image_count]
    images = [load_image(find_coco_image(args.images, image_id)) for image_id in image_ids]
    config = FeatureExtractorConfig()
    detector_batches = (_create_batch(image, *select_input_size(image, config.detector_side)) for image in images)
    encoder_batches = (_create_batch(image, config.encoder_side, config.encoder_side) for image in images)

    ranges = measure_ranges(DetrDetector.build_network(resolve_model_directory(config.detector)), detector_batches)
    ranges |= measure_ranges(Dinov2Encoder.build_network(resolve_model_directory(config.encoder)), encoder_batches)
    for build_network, name, size in [
        (SiglipEncoder.build_network, ENCODER_NAME, ENCODER_INPUT_SIZE),
        (owlvit.OwlVitDetector.build_network, owlvit.DEFAULT_NAME, owlvit.INPUT_SIZE),
    ]:
        network = build_network(resolve_model_directory(name))
        ranges |= measure_ranges(network, (_create_batch(image, size, size) for image in images))
    with write_atomically(RANGES_PATH) as temporary_path:
        save_file(ranges, temporary_path)


def _create_batch(image: LoadedImage, width: int, height: int) -> torch.Tensor:
    """Return `image` as uint8 pixels `[1, height, width, 3]`."""
    return torch.tensor(image.resize_pixels(width, height))[None]


if __name__ == "__main__":
    main()
