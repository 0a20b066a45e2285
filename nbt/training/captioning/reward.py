"""The reward of self-critical training: CIDEr-D / 100, with the end token as a word, minus a penalty per error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbt.metrics.diagnostics import has_dangling_end, has_repetition, match_counts
from nbt.metrics.language import DocumentFrequencies, compute_cider
from nbt.text.lexicon import Lexicon
from nbt.text.ngrams import Ngrams
from nbt.text.tokenization import tokenize_caption
from nbt.training.config import RewardPenalties

_END_WORD = "<end>"  # Without it, a caption gains by stopping inside a frequent n-gram, such as "with a".


class RewardTarget(NamedTuple):
    """What the captions of one image are scored against."""

    references: Sequence[str]
    present_categories: set[str]  # Mentioning any other category is a hallucination.
    expected_categories: set[str]  # The categories that the references mention.
    countable_labels: Sequence[str]  # The label of each ground-truth box, or none if the boxes are not exhaustive.
    correct_regions: np.ndarray  # bool [N]: whether each region matches a ground-truth box.


class SampledCaption(NamedTuple):
    text: str
    regions: tuple[int, ...]  # The region index of each slot.
    has_ended: bool  # False if it reached the length limit without an end token.


class CaptionReward:
    """Scores sampled captions. CIDEr's document frequencies come from `references`, one list per training image."""

    def __init__(self, references: Sequence[Sequence[str]], lexicon: Lexicon, penalties: RewardPenalties) -> None:
        self._lexicon = lexicon
        self._penalties = penalties
        tokenized = [_tokenize_references(captions) for captions in references]
        self._frequencies = DocumentFrequencies.from_ngrams(Ngrams([()] * len(references), tokenized))

    def compute_rewards(
        self, samples: Sequence[Sequence[SampledCaption]], targets: Sequence[RewardTarget]
    ) -> np.ndarray:
        """Return the rewards [B, S] of S `samples` for each of B `targets`. Duplicate samples are scored once."""
        keys = [(image_index, sample) for image_index, group in enumerate(samples) for sample in group]
        unique_keys = list(dict.fromkeys(keys))
        hypotheses = [_tokenize_sample(sample) for _, sample in unique_keys]
        references = [_tokenize_references(target.references) for target in targets]
        image_indices = [image_index for image_index, _ in unique_keys]
        scores = compute_cider(Ngrams(hypotheses, references, image_indices), self._frequencies) / 100
        penalties = [self._compute_penalty(sample, targets[image_index]) for image_index, sample in unique_keys]
        rewards = dict(zip(unique_keys, scores - penalties, strict=True))
        return np.reshape([rewards[key] for key in keys], (len(targets), -1))

    def _compute_penalty(self, sample: SampledCaption, target: RewardTarget) -> float:
        tokens = self._lexicon.parse_caption(sample.text)
        mentions = [self._lexicon.categories_by_name[token.name] for token in tokens if token.name]
        hallucinated_count = sum(map(target.present_categories.isdisjoint, mentions))
        missed_count = len(target.expected_categories.difference(*mentions))
        wrong_box_count = sum(not target.correct_regions[region] for region in sample.regions)
        wrong_number_count = match_counts(tokens, target.countable_labels, self._lexicon).count(False)
        penalty = (
            self._penalties.invented_object * hallucinated_count
            + self._penalties.missed_object * missed_count
            + self._penalties.wrong_box * wrong_box_count
            + self._penalties.wrong_count * wrong_number_count
        )
        if not sample.has_ended or has_dangling_end(tokens) or has_repetition(tokens):
            penalty += self._penalties.broken_sentence
        return float(penalty)


def _tokenize_references(captions: Sequence[str]) -> list[list[str]]:
    return [[*tokenize_caption(caption), _END_WORD] for caption in captions]


def _tokenize_sample(sample: SampledCaption) -> list[str]:
    words = tokenize_caption(sample.text)
    return [*words, _END_WORD] if sample.has_ended else words
