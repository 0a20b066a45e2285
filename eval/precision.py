"""Compare the int8 runtimes, with and without bfloat16, with torch in float32, from image files to scores.

python eval/precision.py COCO --ids eval/ids/tuning.txt --out eval/results/precision.json

It scores the images of eval/ids/karpathy_val.txt and of --ids. Each runtime's captions are cached under --work.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from karpathy import IDS_DIRECTORY, add_coco_argument, select_listed_images
from reporting import add_output_argument, create_parser, report_errors, write_report
from tqdm import tqdm

from nbt import Captioner
from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.evaluator import Evaluator
from nbt.evaluation.predictions import Predictions, read_predictions, write_predictions
from nbt.evaluation.report import compare_systems
from nbt.io.files import read_ids
from nbt.metrics.scorer import MetricOptions

# Values of NBT_RUNTIME. The first is the reference, and "float32" is the int8 path of a CPU without bfloat16.
RUNTIMES = ("torch", "default", "float32")


def generate_predictions(runtime: str, image_ids: Sequence[str], image_paths: Sequence[str]) -> Predictions:
    """Caption `image_paths` with the shipped model on `runtime`, and key the captions by `image_ids`."""
    os.environ["NBT_RUNTIME"] = runtime
    captions = tqdm(Captioner.load(device="cpu").caption_many(image_paths), total=len(image_paths))
    return Predictions(runtime, dict(zip(image_ids, captions, strict=True)))


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    add_coco_argument(parser)
    add_output_argument(parser)
    parser.add_argument("--ids", type=Path, metavar="FILE", help="further ids that the model was not trained on")
    parser.add_argument("--work", type=Path, metavar="DIR", default=Path("runs/precision"), help="the caption cache")
    args = parser.parse_args()

    selected_ids = read_ids(IDS_DIRECTORY / "karpathy_val.txt")
    if args.ids:
        selected_ids |= read_ids(args.ids)
    annotations, image_paths = select_listed_images(args.coco, selected_ids)
    image_ids = [annotation.id for annotation in annotations]

    systems = []
    for runtime in RUNTIMES:
        cache_path = args.work / f"{runtime}.json"
        if not cache_path.exists():
            write_predictions(generate_predictions(runtime, image_ids, image_paths), cache_path)
        systems.append(read_predictions(cache_path))

    evaluator = Evaluator(Benchmark.from_records("val and --ids", annotations), MetricOptions(java=False))
    report = compare_systems(systems, evaluator)
    print(report.to_text())
    if args.output_path:
        write_report(report.to_dict(), args.output_path)


if __name__ == "__main__":
    main()
