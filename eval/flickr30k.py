"""Train NBT on Flickr30k Entities, once on detected boxes and once on ground-truth boxes, and print the scores.

The data directory must also contain the Sentences/ and Annotations/ directories of Entities.
"""

import numpy as np
from pipeline import Experiment, run_experiment

from nbt.data.readers.entities import ENTITIES_SOURCE
from nbt.data.regions import RegionConfig, select_regions
from nbt.data.store import FeatureStore
from nbt.data.targets import ground_by_phrase
from nbt.errors import NbtError
from nbt.evaluation.benchmark import Benchmark
from nbt.metrics.grounding import find_common_nouns
from nbt.text.lexicon import get_default_lexicon


def describe_detector_coverage(store: FeatureStore, benchmark: Benchmark) -> list[str]:
    """Return report notes on the fraction of `benchmark`'s phrases that a detector of COCO's categories can ground."""
    lexicon = get_default_lexicon()
    has_coco_label = []
    has_detection = []
    for annotation in benchmark.records:
        regions = select_regions(store.read_detections(store.image_rows[annotation.id]), RegionConfig())
        for tokens, regions_by_step in ground_by_phrase(annotation, regions, lexicon):
            for step, region_indices in regions_by_step.items():
                has_coco_label.append(tokens[step].name in lexicon.categories_by_name)
                has_detection.append(bool(region_indices))
    if not has_detection:
        raise NbtError(
            f"{store.path}: has no phrases; unpack {ENTITIES_SOURCE} in the data directory, and delete the store"
        )

    has_both = np.logical_and(has_coco_label, has_detection)
    classes = find_common_nouns(benchmark.records_by_id.values())
    coco_classes = classes & lexicon.categories_by_name.keys()
    return [
        f"Of these images' {len(has_detection):,} phrases with a box, {np.mean(has_coco_label):.1%} have a head noun "
        f"that names one of COCO's categories, a detection overlaps {np.mean(has_detection):.1%}, "
        f"and both hold for {np.mean(has_both):.1%}.",
        f"{len(coco_classes)} of the {len(classes)} classes name one of COCO's categories.",
    ]


EXPERIMENT = Experiment(
    "flickr30k",
    dataset="flickr30k",
    annotation_file="dataset_flickr30k.json",
    models=["flickr30k", "flickr30k-true-boxes"],
    build_notes=describe_detector_coverage,
)

if __name__ == "__main__":
    run_experiment(EXPERIMENT, __doc__)
