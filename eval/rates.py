"""Select each architecture's learning rate once for all three COCO benchmarks, by the val CIDEr of short runs.

python eval/rates.py COCO runs/coco.h5 --rates 0.0015 0.003 0.006 --out eval/results/rates.json

The benchmarks' splits overlap, so this script validates on the images that are in some benchmark's val split and in
no benchmark's test split.
"""

from pathlib import Path

from pipeline import CONFIG_DIRECTORY
from reporting import add_output_argument, create_parser, print_report, report_errors
from runs import TrainingRunner

from nbt.data.splits import Split, read_split
from nbt.data.store import FeatureStore
from nbt.models.factory import ARCHITECTURES
from nbt.runtime.device import select_device
from nbt.runtime.distributed import DistributedContext
from nbt.training.config import load_config


def build_tuning_split(standard: Split, *others: Split) -> Split:
    """Return `standard` with a val subset of the ids that some split validates on and none tests on."""
    val_ids: frozenset[str] = frozenset()
    test_ids: frozenset[str] = frozenset()
    for split in (standard, *others):
        val_ids |= split.ids["val"]
        test_ids |= split.ids["test"]
    val_ids -= test_ids
    return Split("standard", {"train": standard.ids["train"] - val_ids, "val": val_ids, "test": standard.ids["test"]})


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("coco", type=Path, help="the directory with split_robust_coco.json and split_noc_coco.json")
    parser.add_argument("store", type=Path, help="a feature store of COCO")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--rates", nargs="+", type=float, required=True, help="the learning rates to try")
    parser.add_argument("--steps", type=int, default=1000, help="the number of steps of each run")
    parser.add_argument("--work", type=Path, metavar="DIR", default=Path("runs/rates"), help="where to keep the runs")
    add_output_argument(parser)
    args = parser.parse_args()

    robust_split = read_split(args.coco / "split_robust_coco.json")
    novel_split = read_split(args.coco / "split_noc_coco.json")
    scores = {}
    with FeatureStore(args.store) as store:
        split = build_tuning_split(Split.from_annotations(store.records), robust_split, novel_split)
        runner = TrainingRunner(store, split, DistributedContext(select_device()))
        for name in args.models:
            config = load_config(CONFIG_DIRECTORY / f"{name}.yaml")
            scores[name] = runner.search_learning_rates(args.work / name, config, args.rates, args.steps)
    print_report({"steps": args.steps, "val CIDEr": scores}, args.output_path)


if __name__ == "__main__":
    main()
