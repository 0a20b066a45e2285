"""Object hallucination (CHAIR, Rohrbach et al. 2018) and object recall."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from nbt.data.annotations import ImageAnnotation
from nbt.errors import NbtError
from nbt.metrics.base import Metric, build_ratio_metric
from nbt.metrics.scorer import Hypotheses, MetricOptions, NotRun, References, Scorer, ScorerResults
from nbt.text.lexicon import Lexicon, get_default_lexicon
from nbt.text.tokenization import tokenize_caption

ObjectFinder = Callable[[str], list[set[str]]]  # Maps a caption to the candidate categories of each object mention.

CHAIR_SOURCE = "CHAIR's synonyms.txt, from github.com/LisaAnne/Hallucination"

# CHAIR's rules for two-word expressions, from its script.
_COMPOUNDS = (
    "motor bike, motor cycle, air plane, traffic light, street light, traffic signal, stop light, fire hydrant, "
    "stop sign, parking meter, suit case, sports ball, baseball bat, baseball glove, tennis racket, wine glass, "
    "hot dog, cell phone, mobile phone, teddy bear, hair drier, potted plant, laptop computer, home plate, train track"
)
_ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
_WORD_BY_BIGRAM = {
    **{compound: compound for compound in _COMPOUNDS.split(", ")},
    **{f"baby {animal}": animal for animal in _ANIMALS},
    **{f"adult {animal}": animal for animal in _ANIMALS},
    "passenger jet": "jet",
    "passenger train": "train",
    "bow tie": "tie",
    "toilet seat": "toilet",
}


class ChairScorer(Scorer):
    """CHAIRs, CHAIRi, objects per caption and object recall."""

    def __init__(self, references: References, options: MetricOptions) -> None:
        super().__init__(references, options)
        self._chair_finder = load_chair_finder(options.chair_words) if options.chair_words else None

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        if not self.references.box_mask.any():
            return {"CHAIR and box scores": NotRun("no ground-truth boxes; give a COCO instances file")}
        if self.references.has_phrases:
            return {"CHAIR": NotRun("only the objects that captions name have boxes")}
        present = []
        for record, mentioned in zip(self.references.records, self._mentioned_categories, strict=True):
            present.append(mentioned | set(record.ground_truth.labels))
        metrics = compute_chair(hypotheses.texts, present, self._finder)
        metrics["Object recall"] = compute_object_recall(hypotheses.texts, self._mentioned_categories, self._finder)
        return self.references.select_boxed_images(metrics)

    def get_notes(self) -> list[str]:
        if not self.references.has_exhaustive_boxes:
            return []
        if self._chair_finder:
            return ["CHAIR uses the word list that was given."]
        return [f"CHAIR uses nbt's own word list; to compare with published figures, use {CHAIR_SOURCE}."]

    @property
    def _finder(self) -> ObjectFinder:
        return self._chair_finder or get_default_lexicon().find_object_mentions

    @cached_property
    def _mentioned_categories(self) -> list[set[str]]:
        return [find_unambiguous_categories(record.captions, self._finder) for record in self.references.records]


def load_chair_finder(path: Path) -> ObjectFinder:
    """Return a finder that uses CHAIR's own rules and its synonym list at `path`."""
    if not path.is_file():
        raise NbtError(f"{path}: no such file; give {CHAIR_SOURCE}")
    lexicon = Lexicon.load(path)
    category_by_name: dict[str, str] = {}
    for category, names in lexicon.categories.items():
        category_by_name |= dict.fromkeys(names, category)
    bigram_heads = Lexicon({"": [bigram.split()[-1] for bigram in _WORD_BY_BIGRAM]})
    plural_by_name = bigram_heads.plurals | lexicon.plurals
    singular_by_plural = {plural.split()[-1]: name.split()[-1] for name, plural in plural_by_name.items()}

    def find_objects(caption: str) -> list[set[str]]:
        tokens = tokenize_caption(caption, keep_commas=True)
        words = _merge_bigrams([singular_by_plural.get(token, token) for token in tokens])
        if "toilet" in words:  # A toilet's seat is not a chair.
            words = [word for word in words if word != "seat"]
        return [{category_by_name[word]} for word in words if word in category_by_name]

    return find_objects


def find_present_categories(record: ImageAnnotation, find_objects: ObjectFinder) -> set[str]:
    """Return the categories that have a ground-truth box in `record` or an unambiguous mention in its captions."""
    return set(record.ground_truth.labels) | find_unambiguous_categories(record.captions, find_objects)


def find_unambiguous_categories(captions: Sequence[str], find_objects: ObjectFinder) -> set[str]:
    """Return the categories of those object mentions in `captions` that have exactly one candidate category."""
    categories: set[str] = set()
    for caption in captions:
        for candidates in find_objects(caption):
            if len(candidates) == 1:
                categories |= candidates
    return categories


def compute_object_recall(captions: Sequence[str], expected: Sequence[set[str]], find_objects: ObjectFinder) -> Metric:
    """Return the percentage of each image's `expected` categories that its caption mentions."""
    hit_counts = []
    for caption, categories in zip(captions, expected, strict=True):
        mentioned = set().union(*find_objects(caption))
        hit_counts.append(len(mentioned & categories))
    return build_ratio_metric(hit_counts, list(map(len, expected)), scale=100)


def compute_chair(
    captions: Sequence[str], present: Sequence[set[str]], find_objects: ObjectFinder
) -> dict[str, Metric]:
    """Return CHAIR. A mention is hallucinated if none of its candidate categories is `present` in its image."""
    mention_counts = []
    hallucination_counts = []
    for caption, categories in zip(captions, present, strict=True):
        mentions = find_objects(caption)
        mention_counts.append(len(mentions))
        hallucination_counts.append(sum(map(categories.isdisjoint, mentions)))
    return {
        "CHAIRs": build_ratio_metric(np.array(hallucination_counts) > 0, scale=100),
        "CHAIRi": build_ratio_metric(hallucination_counts, mention_counts, scale=100),
        "Objects a caption": build_ratio_metric(mention_counts),
    }


def _merge_bigrams(words: list[str]) -> list[str]:
    """Replace each bigram of `_WORD_BY_BIGRAM` in `words`, from left to right."""
    merged = []
    index = 0
    while index < len(words):
        replacement = _WORD_BY_BIGRAM.get(" ".join(words[index : index + 2]))
        merged.append(replacement or words[index])
        index += 2 if replacement else 1
    return merged
