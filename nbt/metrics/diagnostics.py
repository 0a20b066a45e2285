"""Rule-based checks of a caption: dangling endings, repetition, object counts and overall correctness."""

from collections.abc import Sequence

from more_itertools import all_unique, triplewise

from nbt.data.annotations import ImageAnnotation
from nbt.metrics.base import build_accuracy_metric, build_ratio_metric
from nbt.metrics.objects import find_present_categories
from nbt.metrics.scorer import Hypotheses, Scorer, ScorerResults
from nbt.text.english import (
    FUNCTION_WORDS,
    MAX_NUMBER_DISTANCE,
    NON_FINAL_WORDS,
    NON_OBJECT_SUFFIX,
    NUMBER_WORDS,
    REPEATABLE_WORDS,
    singularize_noun,
)
from nbt.text.lexicon import Lexicon, Token, get_default_lexicon

_MIN_SUPPORTED_FRACTION = 0.6


class DiagnosticScorer(Scorer):
    """Count accuracy, dangling endings and repeated words."""

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        if not self.references.has_exhaustive_boxes:
            return {}
        lexicon = get_default_lexicon()
        captions = [lexicon.parse_caption(text) for text in hypotheses.texts]
        count_hits = []
        for tokens, record in zip(captions, self.references.records, strict=True):
            count_hits.append(match_counts(tokens, record.ground_truth.labels, lexicon))
        metrics = {
            "Count accuracy": build_accuracy_metric(count_hits),
            "Dangling endings": build_ratio_metric(list(map(has_dangling_end, captions)), scale=100),
            "Repeated words": build_ratio_metric(list(map(has_repetition, captions)), scale=100),
        }
        return self.references.select_boxed_images(metrics)


def has_dangling_end(tokens: Sequence[Token]) -> bool:
    """Return whether `tokens` is empty or ends in mid-phrase, as in "a desk with a"."""
    return not tokens or tokens[-1].text in NON_FINAL_WORDS


def has_repetition(tokens: Sequence[Token]) -> bool:
    """Return whether `tokens` repeats a trigram, or any word but a color or a function word.

    The singular and plural of an object name count as the same word.
    """
    content_words = (token.name or token.text for token in tokens if token.text not in REPEATABLE_WORDS)
    return not (all_unique(content_words) and all_unique(triplewise(tokens)))


def match_counts(tokens: Sequence[Token], box_labels: Sequence[str], lexicon: Lexicon) -> list[bool]:
    """Return, for each plural in `tokens` that has a number word, whether the number matches the ground truth.

    `box_labels` has the label of each ground-truth box. A count of people may be too low, since captions omit
    bystanders. A plural with no box is skipped, because CHAIR counts it.
    """
    hits = []
    for index, token in enumerate(tokens):
        if not (token.name and token.plural):
            continue
        labels = lexicon.categories_by_name[token.name]
        stated_count = _find_stated_count(tokens, index)
        box_count = sum(label in labels for label in box_labels)
        if stated_count and box_count:
            hits.append(stated_count <= box_count if "person" in labels else stated_count == box_count)
    return hits


def is_caption_correct(caption: str, record: ImageAnnotation, lexicon: Lexicon) -> bool:
    """Return whether `caption` hallucinates no object and `record`'s references have 60% of its content words."""
    content_words = _find_content_words(caption, lexicon)
    reference_words = set().union(*(_find_content_words(reference, lexicon) for reference in record.captions))
    if len(content_words & reference_words) < _MIN_SUPPORTED_FRACTION * len(content_words):
        return False
    present = find_present_categories(record, lexicon.find_object_mentions)
    return not any(map(present.isdisjoint, lexicon.find_object_mentions(caption)))


def _find_stated_count(tokens: Sequence[Token], noun_index: int) -> int | None:
    """Return the value of the nearest number word before `tokens[noun_index]`, unless an object name intervenes."""
    for token in reversed(tokens[max(0, noun_index - MAX_NUMBER_DISTANCE) : noun_index]):
        if token.name:
            return None
        if token.text in NUMBER_WORDS:
            return NUMBER_WORDS.index(token.text) + 1
    return None


def _find_content_words(caption: str, lexicon: Lexicon) -> set[str]:
    """Return the singular form of each word of `caption` that is not a function word."""
    content_words = set()
    for token in lexicon.parse_caption(caption):
        for word in (token.name or token.text).split():
            if word not in FUNCTION_WORDS:
                content_words.add(singularize_noun(word.removesuffix(NON_OBJECT_SUFFIX)))
    return content_words
