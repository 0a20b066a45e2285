"""Train, val and test splits: the dataset's own, a seeded one, and the paper's robust and novel-object splits."""

import hashlib
import json
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Literal

from nbt.data.annotations import ImageAnnotation
from nbt.errors import NbtError, format_truncated_list
from nbt.io.files import open_json, write_atomically
from nbt.io.paths import normalize_image_id
from nbt.text.lexicon import Lexicon

SUBSETS = ("train", "val", "test")
PAPER_HELD_OUT = ("bottle", "bus", "couch", "microwave", "pizza", "tennis racket", "suitcase", "zebra")
SPLIT_SOURCE = "the paper's are under data/robust_coco and data/noc_coco of github.com/jiasenlu/NeuralBabyTalk"

_MAX_SEEDED_SUBSET_SIZE = 1000  # images in a seeded val or test subset
_ROBUST_HELD_OUT_FRACTION = 15_000 / 123_287  # the paper's limit, as a fraction of COCO
_ROBUST_VAL_FRACTION = 0.3  # of the held-out images
# The JSON key of each subset in the paper's files. Despite their names, "val_train" and "test_train" are val and test.
_ROBUST_KEYS = {"train": "train_id", "val": "val_id", "test": "test_id"}
_NOVEL_KEYS = {"train": "train", "val": "val_train", "test": "test_train"}

CategoryPair = tuple[str, str]


@dataclass(frozen=True)
class Split:
    kind: Literal["standard", "robust", "novel"]
    ids: dict[str, frozenset[str]]  # the image IDs of each of SUBSETS
    held_out: tuple[str, ...] = ()  # the categories that are excluded from training

    @classmethod
    def from_annotations(cls, annotations: Sequence[ImageAnnotation]) -> "Split":
        """Return the split that `annotations` state. Karpathy's restval is part of train."""
        ids: dict[str, set[str]] = {subset: set() for subset in SUBSETS}
        for annotation in annotations:
            ids["train" if annotation.is_training else annotation.split].add(annotation.id)
        return cls("standard", {subset: frozenset(ids[subset]) for subset in SUBSETS})

    def move_to_val(self, image_ids: frozenset[str]) -> "Split":
        """Return this split with `image_ids` moved from train to val."""
        unknown_ids = image_ids - self.ids["train"] - self.ids["val"]
        if unknown_ids:
            raise NbtError(
                f"cannot move {format_truncated_list(sorted(unknown_ids))} to val: not the ID of a train or val "
                "record; remove it from the validation IDs"
            )
        moved_ids = {"train": self.ids["train"] - image_ids, "val": self.ids["val"] | image_ids}
        return replace(self, ids=self.ids | moved_ids)


def read_split(path: Path) -> Split:
    """Read a robust or a novel-object split in the layout of the paper's files."""
    with open_json(path, f"a robust or novel-object split file ({SPLIT_SOURCE})") as document:
        ids = {}
        if _ROBUST_KEYS["train"] in document:
            for subset, key in _ROBUST_KEYS.items():
                ids[subset] = frozenset(normalize_image_id(entry["img_id"]) for entry in document[key])
            split = Split("robust", ids)
        else:
            for subset, key in _NOVEL_KEYS.items():
                ids[subset] = frozenset(map(normalize_image_id, document[key]))
            split = Split("novel", ids, tuple(document.get("held_out", PAPER_HELD_OUT)))
        for first, second in combinations(SUBSETS, 2):
            shared_ids = ids[first] & ids[second]
            if shared_ids:
                raise ValueError(f"ID {min(shared_ids)} is in both {first} and {second}")
        return split


def write_split(split: Split, path: Path) -> None:
    """Write a robust or a novel-object split in the layout of the paper's files."""
    document: dict[str, object] = {}
    if split.kind == "robust":
        for subset, key in _ROBUST_KEYS.items():
            document[key] = [{"img_id": to_json_id(image_id)} for image_id in sorted(split.ids[subset])]
    else:
        for subset, key in _NOVEL_KEYS.items():
            document[key] = dict.fromkeys(sorted(split.ids[subset]), 1)
        document["held_out"] = split.held_out
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document))


def to_json_id(image_id: str) -> int | str:
    """Return `image_id` as an integer, which COCO's tools expect, if the conversion is lossless."""
    is_integer = image_id.isascii() and image_id.isdigit() and str(int(image_id)) == image_id
    return int(image_id) if is_integer else image_id


def sample_subsets(image_ids: Iterable[str], seed: int) -> dict[str, list[str]]:
    """Return a tenth of `image_ids` for val (at least two) and a tenth for test, regardless of their order."""
    shuffled = sorted(image_ids, key=lambda image_id: hashlib.sha256(ascii((seed, image_id)).encode()).digest())
    test_size = min(len(shuffled) // 10, _MAX_SEEDED_SUBSET_SIZE)
    val_size = min(max(test_size, 2), max(len(shuffled) - 1, 0))
    return {"val": shuffled[:val_size], "test": shuffled[val_size : val_size + test_size]}


def assign_seeded_split(
    annotations: Sequence[ImageAnnotation], ids_with_image: Set[str], seed: int
) -> list[ImageAnnotation]:
    """Give every annotation a split.

    If none has one, val and test are sampled from the captioned images in `ids_with_image`. All others go to train.
    """
    sampled_splits: dict[str, str] = {}
    if not any(annotation.split for annotation in annotations):
        captioned_ids = {annotation.id for annotation in annotations if annotation.captions}
        for subset, image_ids in sample_subsets(ids_with_image & captioned_ids, seed).items():
            sampled_splits |= dict.fromkeys(image_ids, subset)
    return [
        annotation if annotation.split else replace(annotation, split=sampled_splits.get(annotation.id, "train"))
        for annotation in annotations
    ]


def has_category_mention(annotation: ImageAnnotation, categories: Sequence[str], lexicon: Lexicon) -> bool:
    """Return whether a caption of `annotation` mentions one of `categories`."""
    return any(not lexicon.find_categories(caption).isdisjoint(categories) for caption in annotation.captions)


def build_novel_split(annotations: Sequence[ImageAnnotation], categories: Sequence[str], lexicon: Lexicon) -> Split:
    """Return the annotations' own split without the training images whose captions mention one of `categories`."""
    lexicon.check_categories(categories)
    ids = Split.from_annotations(annotations).ids
    excluded_ids = {
        annotation.id
        for annotation in annotations
        if annotation.is_training and has_category_mention(annotation, categories, lexicon)
    }
    return Split("novel", ids | {"train": ids["train"] - excluded_ids}, tuple(categories))


def find_named_categories(annotation: ImageAnnotation, lexicon: Lexicon) -> set[str]:
    """Return the categories that a caption of `annotation` mentions and that have a ground-truth box."""
    return set().union(*map(lexicon.find_categories, annotation.captions)) & set(annotation.ground_truth.labels)


def list_category_pairs(categories: Iterable[str]) -> set[CategoryPair]:
    return set(combinations(sorted(categories), 2))


def build_robust_split(annotations: Sequence[ImageAnnotation], lexicon: Lexicon, seed: int = 123) -> Split:
    """Hold out category pairs from the rarest up, skipping any that would take over half of a category's images."""
    categories_by_id = {annotation.id: find_named_categories(annotation, lexicon) for annotation in annotations}
    total_counts: Counter[str] = Counter()
    ids_by_pair = defaultdict(list)
    for image_id, categories in categories_by_id.items():
        total_counts.update(categories)
        for pair in list_category_pairs(categories):
            ids_by_pair[pair].append(image_id)

    held_out_counts: Counter[str] = Counter()
    held_out_ids: list[str] = []  # As in the paper, an image is counted once for each of its pairs.
    for pair in sorted(ids_by_pair, key=lambda pair: (len(ids_by_pair[pair]), pair)):
        pair_counts = Counter(category for image_id in ids_by_pair[pair] for category in categories_by_id[image_id])
        if all(held_out_counts[name] + count <= total_counts[name] / 2 for name, count in pair_counts.items()):
            held_out_counts += pair_counts
            held_out_ids += ids_by_pair[pair]
        if len(held_out_ids) > _ROBUST_HELD_OUT_FRACTION * len(annotations):
            break
    if not held_out_ids:
        raise NbtError(
            "no pair of categories can be held out; a robust split needs captions that mention two objects with boxes"
        )

    shuffled = sorted(set(held_out_ids))
    random.Random(seed).shuffle(shuffled)
    val_size = int(_ROBUST_VAL_FRACTION * len(shuffled))
    ids = {
        "train": frozenset(categories_by_id.keys() - shuffled),
        "val": frozenset(shuffled[:val_size]),
        "test": frozenset(shuffled[val_size:]),
    }
    return Split("robust", ids)
