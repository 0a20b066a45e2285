"""Zero-shot evidence for the words of a caption that no box can confirm: genders, and an unfamiliar image's setting."""

from dataclasses import replace

import numpy as np
from more_itertools import all_unique

from nbt.decoding.constraints import SearchSpace
from nbt.text.english import (
    COLOR_WORDS,
    FEMALE_NOUNS,
    FUNCTION_WORDS,
    MALE_NOUNS,
    POSITION_WORDS,
    QUANTITY_WORDS,
    RELATION_FILLER_WORDS,
)
from nbt.text.vocabulary import END, Vocabulary
from nbt.vision.naming.classifier import ZeroShotClassifier

MIN_GENDER_LOG_ODDS = 0.5

# A text word is penalized by the slope times the amount by which its noun's logit falls short of the threshold.
_LOGIT_THRESHOLD = -6.0
_SLOPE = 1.5
_SECOND_NAME_PENALTY = -5.0
_FILLER_PENALTY = -3.0
_COLOR_PENALTY = -4.0
_UNVERIFIABLE_PENALTY = -1.2  # for any other content word that is not in the taxonomy, except a verb in "-ing"
_QUANTITY_PENALTY = -5.0  # if the subject, and every other label, has one region


class WordEvidence:
    """Relates the text words of `vocabulary` to the nouns of the taxonomy."""

    def __init__(self, vocabulary: Vocabulary, classifier: ZeroShotClassifier) -> None:
        self._vocabulary = vocabulary
        self._classifier = classifier
        taxonomy = classifier.taxonomy
        self._is_male = np.array([name in MALE_NOUNS for name in taxonomy.names])  # [K]
        self._is_female = np.array([name in FEMALE_NOUNS for name in taxonomy.names])  # [K]
        noun_indices_by_word_id: dict[int, int] = {}
        for noun_index, noun in enumerate(taxonomy.nouns.values()):
            noun_indices_by_word_id |= dict.fromkeys(self._find_word_ids(noun.spellings), noun_index)
        self._word_ids = np.array(list(noun_indices_by_word_id), np.int64)
        self._noun_indices = np.array(list(noun_indices_by_word_id.values()), np.int64)
        self._fixed_penalties = self._build_fixed_penalties()  # [V]

    def add_evidence(
        self, space: SearchSpace, zero_shot_embedding: np.ndarray, is_out_of_distribution: bool = False
    ) -> SearchSpace:
        """Return `space` with the genders and word penalties that follow from `zero_shot_embedding` [C'].

        Words are penalized only if the image has a subject or `is_out_of_distribution`. The network was not trained
        on such images, so it guesses their settings and colors.
        """
        logits = self._classifier.compute_logits(zero_shot_embedding)
        male_log_odds = float(logits[self._is_male].max() - logits[self._is_female].max())
        genders = (male_log_odds >= MIN_GENDER_LOG_ODDS, -male_log_odds >= MIN_GENDER_LOG_ODDS)
        space = replace(space, supported_genders=genders)
        if space.subject is None and not is_out_of_distribution:
            return space

        subject_word_ids = self._find_second_names(space.subject) if space.subject else []
        penalties = self._fixed_penalties.copy()
        penalties[self._word_ids] += _SLOPE * np.minimum(logits[self._noun_indices] - _LOGIT_THRESHOLD, 0)
        penalties[subject_word_ids] += _SECOND_NAME_PENALTY
        if space.subject and space.constraints[0].count == 1 and all_unique(space.regions.labels):
            penalties[self._find_word_ids(QUANTITY_WORDS)] += _QUANTITY_PENALTY
        return replace(space, word_penalties=penalties, subject_word_ids=tuple(subject_word_ids))

    def _build_fixed_penalties(self) -> np.ndarray:
        """Return the penalties [V] that do not depend on the image."""
        penalties = np.full(len(self._vocabulary.words), _UNVERIFIABLE_PENALTY, np.float32)
        penalties[[END, *self._word_ids, *self._find_word_ids((*FUNCTION_WORDS, *POSITION_WORDS, *QUANTITY_WORDS))]] = 0
        penalties[[word.endswith("ing") for word in self._vocabulary.words]] = 0
        penalties[self._find_word_ids(RELATION_FILLER_WORDS)] = _FILLER_PENALTY
        penalties[self._find_word_ids(tuple(COLOR_WORDS))] = _COLOR_PENALTY
        return penalties

    def _find_second_names(self, subject: str) -> list[int]:
        """Return the ids of the text words that are a word of `subject` or a noun of its top-level group."""
        taxonomy = self._classifier.taxonomy
        word_ids = self._find_word_ids(tuple(subject.split()))
        for group in taxonomy.list_ancestors(subject)[-1:]:
            word_ids += self._word_ids[taxonomy.get_subtree_mask(group)[self._noun_indices]].tolist()
        return word_ids

    def _find_word_ids(self, nouns: tuple[str, ...]) -> list[int]:
        """Return the ids of the text words that are one of `nouns` or its regular plural."""
        word_ids = self._vocabulary.word_ids
        return [word_ids[noun + suffix] for noun in nouns for suffix in ("", "s", "es") if noun + suffix in word_ids]
