"""Measure how often constrained beam search satisfies a constraint, on the val images of a COCO store.

python eval/steering.py STORE.h5 --out eval/results/steering.json

There are two trials. "required region" requires a random detection, of any score, that the unconstrained caption
omits. "unseen label" gives an out-of-vocabulary label to the ground-truth boxes of the largest object that is not a
person, and requires that label in the correct grammatical number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from reporting import add_output_argument, create_parser, print_report, report_errors

from nbt import Caption, LabelledBox, NbtError
from nbt.data.store import FeatureStore
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import CaptionRequest
from nbt.models.file import load_model
from nbt.structures import Detections, ImageFeatures

SAMPLE_COUNT = 30

# Groups of COCO labels, each with out-of-vocabulary labels of the same kind of object.
_SUBSTITUTE_LABELS = {
    ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"): (
        ["capybara", "okapi", "armadillo", "wombat", "emu", "sea otter"]
    ),
    ("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"): (
        ["forklift", "excavator", "hovercraft", "snowplow", "steamroller"]
    ),
    ("banana", "apple", "sandwich", "orange", "broccoli", "carrot", "pizza", "donut", "cake"): (
        ["empanada", "lychee", "baklava", "tamale", "samosa"]
    ),
    ("bench", "chair", "couch", "bed"): ["divan", "pew", "workbench", "sawhorse"],
}
_DEFAULT_SUBSTITUTE_LABELS = ["accordion", "abacus", "gramophone", "hourglass", "metronome", "sextant"]


@dataclass(frozen=True)
class Trial:
    """The outcome of one constraint on one image."""

    constraint: str  # a description, for the report
    caption: Caption
    is_satisfied: bool


def run_required_region_trials(
    generator: CaptionGenerator, image_features: Sequence[ImageFeatures], rng: Random
) -> Iterator[Trial]:
    """For each image, require a random region whose label its unconstrained caption does not mention."""
    unconstrained_captions = generator.stream_captions(CaptionRequest(features) for features in image_features)
    for features, unconstrained in zip(image_features, unconstrained_captions, strict=True):
        mentioned_labels = {mention.label for mention in unconstrained.mentions}
        omitted_regions = [region for region in unconstrained.regions if region.label not in mentioned_labels]
        if not omitted_regions:
            continue
        region = rng.choice(omitted_regions)
        (caption,) = generator.stream_captions([CaptionRequest(features, mention=[region.number])])
        is_satisfied = any(mention.boxes[0] == region.box for mention in caption.mentions)
        yield Trial(f"{region.label} {region.score:.2f}", caption, is_satisfied)


def run_unseen_label_trials(
    generator: CaptionGenerator,
    image_features: Sequence[ImageFeatures],
    ground_truths: Sequence[Detections],
    rng: Random,
) -> Iterator[Trial]:
    """For each image, require an out-of-vocabulary label on all ground-truth boxes of its largest object's category."""
    known_words = generator.network.vocabulary.word_ids
    for features, ground_truth in zip(image_features, ground_truths, strict=True):
        original_label = _find_largest_object_label(ground_truth)
        if original_label is None:
            continue
        label = rng.choice([name for name in _get_substitute_labels(original_label) if name not in known_words])
        boxes = _build_relabeled_boxes(ground_truth, original_label, label)
        (caption,) = generator.stream_captions([CaptionRequest(features, boxes=boxes)])

        stem = label[:-1]  # The plural may change the last letter.
        mentions = [mention for mention in caption.mentions if mention.label == label and stem in mention.text.lower()]
        is_satisfied = len(mentions) == 1 and mentions[0].plural == (len(boxes) > 1)
        yield Trial(f"{len(boxes)} {label} for {original_label}", caption, is_satisfied)


def summarize_trials(trials: Sequence[Trial], rng: Random) -> dict[str, Any]:
    """Return the number of `trials`, the percentage that are satisfied, and a random sample of their captions."""
    satisfied_count = sum(trial.is_satisfied for trial in trials)
    samples = rng.sample(trials, min(SAMPLE_COUNT, len(trials)))
    return {
        "photos": len(trials),
        "obeyed (%)": round(100 * satisfied_count / len(trials), 1) if trials else None,
        "samples": [f"{trial.constraint}: {trial.caption.text}" for trial in samples],
    }


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("store", type=Path, help="a feature store of COCO")
    parser.add_argument("--model", default="default")
    parser.add_argument("--photos", dest="image_count", type=int, metavar="N", help="use only the first N val images")
    parser.add_argument("--seed", type=int, default=0)
    add_output_argument(parser)
    args = parser.parse_args()

    with FeatureStore(args.store) as store:
        rows = [row for row in store.image_rows.values() if store.records[row].split == "val"][: args.image_count]
        image_features = [store.read_features(row) for row in rows]
        ground_truths = [store.records[row].ground_truth for row in rows]
    if not rows:
        raise NbtError(f"{args.store}: has no val images; use a store of COCO with the Karpathy split")

    model = load_model(args.model)
    network = model.network.prepare_for_inference(torch.device("cpu"))
    generator = CaptionGenerator(network, reranker=model.reranker, calibrator=model.calibrator)
    rng = Random(args.seed)
    report = {}
    region_trials = list(run_required_region_trials(generator, image_features, rng))
    report["required region"] = summarize_trials(region_trials, rng)
    label_trials = list(run_unseen_label_trials(generator, image_features, ground_truths, rng))
    report["unseen label"] = summarize_trials(label_trials, rng)
    print_report(report, args.output_path)


def _find_largest_object_label(ground_truth: Detections) -> str | None:
    """Return the label of the largest box that is not a person, or None if there is none."""
    areas = (ground_truth.xyxy[:, 2:] - ground_truth.xyxy[:, :2]).prod(-1)
    for index in np.argsort(areas)[::-1]:
        if ground_truth.labels[index] != "person":
            return ground_truth.labels[index]
    return None


def _get_substitute_labels(label: str) -> list[str]:
    for coco_labels, substitutes in _SUBSTITUTE_LABELS.items():
        if label in coco_labels:
            return substitutes
    return _DEFAULT_SUBSTITUTE_LABELS


def _build_relabeled_boxes(ground_truth: Detections, original_label: str, new_label: str) -> list[LabelledBox]:
    """Return the non-empty boxes of `ground_truth` that have `original_label`, with `new_label` instead."""
    boxes = []
    for label, (x1, y1, x2, y2) in zip(ground_truth.labels, ground_truth.xyxy.tolist(), strict=True):
        if label == original_label and x2 > x1 and y2 > y1:
            boxes.append(LabelledBox(new_label, (x1, y1, x2, y2)))
    return boxes


if __name__ == "__main__":
    main()
