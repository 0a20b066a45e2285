"""Measure the detector's box AP and latency at several input sizes and precisions, on Karpathy val images.

python eval/detector.py COCO --out eval/results/detector.json
"""

import contextlib
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median
from typing import Any

from karpathy import IDS_DIRECTORY, add_coco_argument, select_listed_images
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reporting import add_output_argument, create_parser, print_report, report_errors

from nbt.io.files import read_ids
from nbt.io.images import LoadedImage, load_image
from nbt.structures import Detections
from nbt.vision.detectors.base import DetectorSpec
from nbt.vision.detectors.detr import DetrDetector
from nbt.vision.extractor import FeatureExtractorConfig

VARIANTS = ((448, True), (512, True), (512, False), (576, True))  # (input size, whether to use int8)


def measure_detector(detector: DetrDetector, images: Mapping[int, LoadedImage], ground_truth: COCO) -> dict[str, Any]:
    """Return the precision, median latency, AP and AP50 of `detector` on `images`, which are keyed by COCO id."""
    category_ids = {category["name"]: category_id for category_id, category in ground_truth.cats.items()}
    results = []
    durations = []
    for image_id, image in images.items():
        start_time = time.perf_counter()
        (detections,) = detector([image])
        durations.append(time.perf_counter() - start_time)
        results += _convert_to_coco_results(detections, image_id, image, category_ids)

    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.params.imgIds = list(images)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {
        "precision": detector.precision,
        "ms": round(1000 * median(durations), 1),
        "AP": round(100 * evaluation.stats[0], 1),
        "AP50": round(100 * evaluation.stats[1], 1),
    }


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    add_coco_argument(parser)
    add_output_argument(parser)
    parser.add_argument(
        "--ids",
        type=Path,
        metavar="FILE",
        default=IDS_DIRECTORY / "detector_val.txt",
        help="ids of full-size val images; by default, those of the published results",
    )
    args = parser.parse_args()

    annotations, image_paths = select_listed_images(args.coco, read_ids(args.ids), "val")
    images = {int(item.id): load_image(path) for item, path in zip(annotations, image_paths, strict=True)}
    spec = DetectorSpec(FeatureExtractorConfig().detector)
    variants = []
    with contextlib.redirect_stdout(sys.stderr):  # pycocotools prints its progress.
        ground_truth = COCO(args.coco / "annotations" / "instances_val2014.json")
        for input_size, use_int8 in VARIANTS:
            detector = DetrDetector(spec, input_size, "cpu", int8=use_int8)
            variants.append({"side": input_size, **measure_detector(detector, images, ground_truth)})
    print_report({"photos": len(images), "variants": variants}, args.output_path)


def _convert_to_coco_results(
    detections: Detections, image_id: int, image: LoadedImage, category_ids: Mapping[str, int]
) -> list[dict[str, Any]]:
    """Convert `detections` to COCO results, with `[x, y, width, height]` in pixels. Other labels are dropped."""
    boxes = (detections.xyxy * [image.width, image.height, image.width, image.height]).tolist()
    results = []
    for label, score, (x1, y1, x2, y2) in zip(detections.labels, detections.scores.tolist(), boxes, strict=True):
        if label in category_ids:
            box = [x1, y1, x2 - x1, y2 - y1]
            results.append({"image_id": image_id, "category_id": category_ids[label], "score": score, "bbox": box})
    return results


if __name__ == "__main__":
    main()
