"""Score a model from image files on a Karpathy split: language, hallucination, grounding and confidence.

python eval/quality.py COCO --split test --against RESULTS.json --out quality_test.json

By default it scores the images of the published results, which eval/ids/karpathy_SPLIT.txt lists. COCO must also
contain CHAIR's word list, chair_synonyms.txt. CIDEr is pycocoevalcap's, which needs Java.
"""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from coco_scorer import compute_coco_scores
from karpathy import IDS_DIRECTORY, add_coco_argument, select_available_images, select_listed_images
from reporting import add_output_argument, create_parser, print_report, report_errors
from synthetic_ood import generate_ood_images
from tqdm import tqdm

from nbt import Caption, Captioner
from nbt.data.annotations import ImageAnnotation
from nbt.decoding.medium import is_medium_caption
from nbt.evaluation.benchmark import Benchmark
from nbt.evaluation.evaluator import Evaluator
from nbt.evaluation.predictions import Predictions, read_predictions, write_predictions
from nbt.io.files import read_ids
from nbt.metrics.base import Metric, build_ratio_metric, compute_confidence_interval, sample_bootstrap
from nbt.metrics.diagnostics import is_caption_correct
from nbt.metrics.grounding import compute_box_accuracy
from nbt.metrics.scorer import MetricOptions
from nbt.results import NO_SCENE_CAPTION
from nbt.structures import ImageFeatures
from nbt.text.english import FEMALE_NOUNS, FEMALE_PRONOUNS, MALE_NOUNS, MALE_PRONOUNS, singularize_noun
from nbt.text.lexicon import get_default_lexicon
from nbt.text.tokenization import tokenize_caption

# An image has a scene type if it has a ground-truth box with one of its labels. They follow COCO's supercategories.
_SCENE_LABELS = {
    "people": {"person"},
    "food": {"banana", "apple", "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake"},
    "indoor": {
        *("couch", "bed", "toilet", "tv", "laptop", "keyboard"),
        *("microwave", "oven", "toaster", "sink", "refrigerator"),
    },
    "animals": {"bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"},
}
_SCENE_METRICS = ("CIDEr", "CHAIRi", "Objects a caption", "Box accuracy")
_GENDERED_WORDS = {"male": {*MALE_NOUNS, *MALE_PRONOUNS}, "female": {*FEMALE_NOUNS, *FEMALE_PRONOUNS}}
_OMITTED_METRIC_PREFIXES = ("BLEU-1", "BLEU-2", "BLEU-3", "F1")
_CONFIDENCE_BIN_STARTS = (0, 0.5, 0.7, 0.85)
_OOD_IMAGES_PER_TYPE = 10
_OOD_SEEDS = {"val": 1, "test": 2}


def create_captioners(model: str, baseline_model: str | None) -> dict[str, Captioner]:
    """Create the variants of `model` to score, by their names in the report. All share one feature extractor."""
    default = Captioner.load(model)
    captioners = {
        "default": default,
        "no-ground-objects": Captioner.from_extractor(default.extractor, model, ground_objects=False),
    }
    if baseline_model:
        captioners["before"] = Captioner.from_extractor(default.extractor, baseline_model)
    if default.model.reranker:
        without_reranker = replace(default.model, reranker=None)
        captioners["no consensus"] = Captioner(without_reranker, default.extractor, default.decoding)
    return captioners


def generate_predictions(
    captioners: Mapping[str, Captioner], annotations: Sequence[ImageAnnotation], image_paths: Sequence[str]
) -> dict[str, Predictions]:
    """Caption every image with each of `captioners`. Features are extracted once per image."""
    systems = {name: Predictions(name, {}) for name in captioners}
    feature_stream = tqdm(captioners["default"].extractor.extract_many(image_paths), total=len(image_paths))
    for annotation, features in zip(annotations, feature_stream, strict=True):
        if not isinstance(features, ImageFeatures):
            raise features
        for name, captioner in captioners.items():
            systems[name].captions[annotation.id] = captioner.caption(features)
    return systems


def compute_system_metrics(predictions: Predictions, evaluator: Evaluator) -> dict[str, Metric]:
    """Compute `evaluator`'s metrics with pycocoevalcap's CIDEr, plus two grounding metrics if there are boxes."""
    annotations = evaluator.benchmark.records
    all_metrics, _ = evaluator.compute_metrics(predictions)
    metrics = {name: metric for name, metric in all_metrics.items() if not name.startswith(_OMITTED_METRIC_PREFIXES)}

    hypotheses = {annotation.id: predictions.captions[annotation.id].text for annotation in annotations}
    references = {annotation.id: annotation.captions for annotation in annotations}
    _, cider_per_image = compute_coco_scores(hypotheses, references)
    metrics["CIDEr"] = build_ratio_metric(cider_per_image)
    metrics |= compute_gender_metrics(list(hypotheses.values()), list(references.values()))

    if predictions.is_grounded:
        captions = [predictions.captions[annotation.id] for annotation in annotations]
        metrics["Box accuracy, without people"] = _compute_box_accuracy_without_people(captions, annotations)
        metrics["Object words with a box"] = _compute_grounded_word_rate(captions)
    return metrics


def compute_gender_metrics(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, Metric]:
    """Compute the percentage of `hypotheses` that state a gender, and of those that their `references` contradict.

    The references contradict a gender if they state the other one only.
    """
    is_gendered = []
    is_contradicted = []
    for hypothesis, image_references in zip(hypotheses, references, strict=True):
        genders = _find_genders(hypothesis)
        reference_genders = _find_genders(" ".join(image_references))
        is_gendered.append(bool(genders))
        is_contradicted.append(bool(reference_genders and genders - reference_genders))
    metrics = {"Gendered captions": build_ratio_metric(is_gendered, scale=100)}
    if any(is_gendered):
        metrics["Contradicted genders"] = build_ratio_metric(is_contradicted, is_gendered, scale=100)
    return metrics


def summarize_metric(metric: Metric) -> list[float]:
    """Return the value of `metric` and the lower and upper bounds of its 95% confidence interval."""
    lower, upper = compute_confidence_interval(sample_bootstrap([metric])[0])
    return [round(value, 2) for value in (metric.value, lower, upper)]


def summarize_systems(metrics_by_system: Mapping[str, Mapping[str, Metric]]) -> dict[str, Any]:
    """Summarize each system's metrics, and the paired CIDEr difference between "default" and each other system."""
    default_cider = metrics_by_system["default"]["CIDEr"].stats[:, 0]
    summaries = {}
    for system_name, metrics in metrics_by_system.items():
        summary = {name: summarize_metric(metric) for name, metric in metrics.items()}
        if system_name != "default":
            difference = build_ratio_metric(default_cider - metrics["CIDEr"].stats[:, 0])
            summary["CIDEr, default less this"] = summarize_metric(difference)
        summaries[system_name] = summary
    return summaries


def summarize_scene_types(metrics: Mapping[str, Metric], annotations: Sequence[ImageAnnotation]) -> dict[str, Any]:
    """Summarize the main `metrics` over the images of each scene type that occurs in `annotations`."""
    masks = {}
    for scene_type, labels in _SCENE_LABELS.items():
        masks[scene_type] = np.array([not labels.isdisjoint(item.ground_truth.labels) for item in annotations])
    masks["no people"] = ~masks["people"]

    summaries = {}
    for scene_type, mask in masks.items():
        if mask.any():
            scores = {name: summarize_metric(metrics[name].select_images(mask)) for name in _SCENE_METRICS}
            summaries[scene_type] = {"photos": int(mask.sum()), **scores}
    return summaries


def summarize_confidence(captions: Sequence[Caption], annotations: Sequence[ImageAnnotation]) -> dict[str, Any]:
    """Report how well the confidences of `captions` predict their correctness: the AUROC and a reliability table."""
    lexicon = get_default_lexicon()
    confidences = np.array([caption.confidence for caption in captions], float)
    pairs = zip(captions, annotations, strict=True)
    is_correct = np.array([is_caption_correct(caption.text, annotation, lexicon) for caption, annotation in pairs])

    bin_indices = np.digitize(confidences, _CONFIDENCE_BIN_STARTS) - 1
    bins = {}
    for bin_index in np.unique(bin_indices):
        mask = bin_indices == bin_index
        bins[f"from {_CONFIDENCE_BIN_STARTS[bin_index]}"] = {
            "captions": int(mask.sum()),
            "mean confidence": round(confidences[mask].mean(), 3),
            "sound": round(is_correct[mask].mean(), 3),
        }
    auroc = compute_auroc(confidences, is_correct)
    return {
        "AUROC": None if auroc is None else round(auroc, 3),
        "no scene": sum(map(_is_rejected, captions)),
        "bands": bins,
    }


def compute_auroc(scores: np.ndarray, is_positive: np.ndarray) -> float | None:
    """Compute the probability that a positive outscores a negative, where a tie counts half.

    Args:
        scores: `[N]` floats.
        is_positive: `[N]` booleans.

    Returns:
        The area under the ROC curve, or None if either class is empty.
    """
    differences = scores[is_positive, None] - scores[None, ~is_positive]
    if not differences.size:
        return None
    return float((np.sign(differences).mean() + 1) / 2)


def count_ood_outcomes(captioner: Captioner, seed: int) -> dict[str, dict[str, int]]:
    """Caption synthetic out-of-distribution images, and count the outcomes for each image type."""
    image_types, images = zip(*generate_ood_images(_OOD_IMAGES_PER_TYPE, seed), strict=True)
    counts: dict[str, dict[str, int]] = defaultdict(lambda: {"no scene": 0, "low confidence": 0, "confident": 0})
    for image_type, caption in zip(image_types, captioner.caption_many(images), strict=True):
        if _is_rejected(caption):
            outcome = "no scene"
        elif caption.doubtful:
            outcome = "low confidence"
        else:
            outcome = "confident"
        counts[image_type][outcome] += 1
    return counts


@report_errors()
def main() -> None:
    args = _parse_arguments()
    if args.all_images:
        annotations, image_paths = select_available_images(args.coco, args.split)
    else:
        image_ids = read_ids(args.ids or IDS_DIRECTORY / f"karpathy_{args.split}.txt")
        annotations, image_paths = select_listed_images(args.coco, image_ids, args.split)
    options = MetricOptions(chair_words=args.coco / "chair_synonyms.txt", java=False)
    evaluator = Evaluator(Benchmark.from_records(args.split, annotations), options)
    external_systems = {path.stem: read_predictions(path) for path in args.against}

    captioners = create_captioners(args.model, args.before)
    systems = generate_predictions(captioners, annotations, image_paths) | external_systems
    if args.captions:
        write_predictions(systems["default"], args.captions)

    metrics = {name: compute_system_metrics(predictions, evaluator) for name, predictions in systems.items()}
    report = {"split": args.split, "photos": len(annotations), **summarize_systems(metrics)}
    report["by kind of scene"] = summarize_scene_types(metrics["default"], annotations)
    if captioners["default"].model.calibrator:
        report["confidence"] = summarize_confidence(list(systems["default"].captions.values()), annotations)
        report["pictures without a scene"] = count_ood_outcomes(captioners["default"], _OOD_SEEDS[args.split])
    print_report(report, args.output_path)


def _parse_arguments() -> argparse.Namespace:
    parser = create_parser(__doc__)
    add_coco_argument(parser)
    add_output_argument(parser)
    parser.add_argument("--split", choices=["val", "test"], default="val")
    selection = parser.add_mutually_exclusive_group()
    selection.add_argument("--ids", type=Path, metavar="FILE", help="score these ids instead of the published ones")
    selection.add_argument("--all-images", action="store_true", help="score every available image of the split")
    parser.add_argument("--model", default="default")
    parser.add_argument("--before", metavar="MODEL", help="also score this model, such as the first training stage")
    parser.add_argument("--against", type=Path, nargs="+", default=[], metavar="FILE", help="also score these results")
    parser.add_argument("--captions", type=Path, metavar="FILE", help="save the model's captions")
    return parser.parse_args()


def _find_genders(text: str) -> set[str]:
    words = {singularize_noun(word) for word in tokenize_caption(text)}
    return {gender for gender, gendered_words in _GENDERED_WORDS.items() if words & gendered_words}


def _is_rejected(caption: Caption) -> bool:
    """Return whether `caption` says that its image is not a photograph of a scene."""
    return caption.text == NO_SCENE_CAPTION or is_medium_caption(caption)


def _compute_box_accuracy_without_people(captions: Sequence[Caption], annotations: Sequence[ImageAnnotation]) -> Metric:
    filtered_captions = []
    for caption in captions:
        mentions = tuple(mention for mention in caption.mentions if mention.label != "person")
        filtered_captions.append(replace(caption, mentions=mentions))
    ground_truth = [annotation.ground_truth for annotation in annotations]
    return compute_box_accuracy(filtered_captions, ground_truth)["Box accuracy"]


def _compute_grounded_word_rate(captions: Sequence[Caption]) -> Metric:
    """Compute the percentage of object words that have a box."""
    lexicon = get_default_lexicon()
    word_counts = [len(lexicon.find_object_mentions(caption.text)) for caption in captions]
    grounded_counts = np.minimum(word_counts, [len(caption.mentions) for caption in captions])
    return build_ratio_metric(grounded_counts, word_counts, scale=100)


if __name__ == "__main__":
    main()
