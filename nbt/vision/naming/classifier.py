"""Zero-shot classification of SigLIP 2 embeddings, with text embeddings that ship in the package.

Shapes: K nouns, in the order of the taxonomy; C channels. `eval/embed_nouns.py` writes the table.
"""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from nbt.io.hub import PINNED_MODELS
from nbt.runtime.blas import limit_blas_threads
from nbt.text.nouns import OBJECT_ROOT, Taxonomy, get_default_taxonomy

ENCODER_NAME = "google/siglip2-base-patch16-224"
ENCODER_DIGEST = PINNED_MODELS[ENCODER_NAME].weights_digest
ENCODER_INPUT_SIZE = 224
EMBEDDING_SIZE = 768
TABLE_PATH = Path(__file__).with_name("text_embeddings.safetensors")

DRAWING = "a drawing"
# The noun phrase for each kind of image that is not a photograph, with the prompts that recognize it.
MEDIUM_PROMPTS = {
    "a screenshot": (
        "a screenshot.",
        "a screenshot of a website.",
        "a screenshot of a computer program.",
        "a screenshot of a phone app.",
        "a screenshot of source code.",
    ),
    "a page of text": ("a page of text.", "a scanned document."),
    "a chart": ("a chart.", "a bar chart.", "a line graph.", "a pie chart."),
    "a diagram": ("a diagram.",),
    DRAWING: ("a drawing.", "a cartoon illustration.", "a pencil sketch.", "clip art."),
    "a logo": ("a logo.",),
    "a blank image": ("a blank image.", "a solid color background.", "a color gradient."),
    "an abstract pattern": ("random noise.", "an abstract pattern."),
}

_PERSON = "person"
# A noun is replaced by its most probable hyponym if that has this fraction of the noun's probability.
_MIN_FRACTION_OF_ABSTRACT_GROUP = 0.3
_MIN_FRACTION_OF_TOP_LEVEL_NOUN = 0.45
_MIN_FRACTION_OF_OTHER_NOUN = 0.8


class Subject(NamedTuple):
    """The most prominent object of an image, other than a person."""

    noun: str
    probability: float  # among the object nouns
    salience: float  # its probability when people and scenes compete too
    logit: float  # the absolute evidence: the highest logit of the noun and its hyponyms


class Medium(NamedTuple):
    """The kind of an image that is not a photograph."""

    phrase: str  # a key of `MEDIUM_PROMPTS`
    probability: float  # against the other media and the best-fitting photograph


class ZeroShotClassifier:
    """Scores embeddings against the nouns of `taxonomy` and against `MEDIUM_PROMPTS`.

    Args:
        table: The unit embeddings `nouns` [K, C] and `media` [prompts, C], and SigLIP's `logit_scale` and `logit_bias`.
    """

    def __init__(self, taxonomy: Taxonomy, table: dict[str, np.ndarray]) -> None:
        self.taxonomy = taxonomy
        self._noun_weights = table["nouns"].astype(np.float32) * table["logit_scale"]
        self._medium_weights = table["media"].astype(np.float32) * table["logit_scale"]
        self._bias = table["logit_bias"]
        self._medium_phrases = np.array([phrase for phrase, prompts in MEDIUM_PROMPTS.items() for _ in prompts])
        self._is_subject_candidate = ~taxonomy.is_scene & ~taxonomy.get_subtree_mask(_PERSON)

    @limit_blas_threads()
    def compute_logits(self, embeddings: np.ndarray) -> np.ndarray:
        """Map `embeddings` [..., C] to noun logits [..., K]."""
        return np.asarray(_normalize_vectors(embeddings) @ self._noun_weights.T + self._bias)

    def find_subject(self, logits: np.ndarray) -> Subject | None:
        """Descend the taxonomy while one hyponym dominates, given an image's `logits` [K].

        Split evidence thus gives a general noun. The result is None if the descent ends at an abstract group.
        """
        taxonomy = self.taxonomy
        masses = taxonomy.sum_subtrees(compute_softmax(np.where(self._is_subject_candidate, logits, -np.inf)))
        index = max(taxonomy.hyponym_indices[OBJECT_ROOT], key=masses.__getitem__)
        while hyponym_indices := taxonomy.hyponym_indices.get(taxonomy.names[index]):
            hyponym_index = max(hyponym_indices, key=masses.__getitem__)
            if masses[hyponym_index] < self._get_min_fraction(taxonomy.names[index]) * masses[index]:
                break
            index = hyponym_index

        noun = taxonomy.names[index]
        if taxonomy.nouns[noun].countability == "abstract":
            return None
        subtree_mask = taxonomy.get_subtree_mask(noun)
        salience = compute_softmax(logits)[subtree_mask].sum()
        return Subject(noun, float(masses[index]), float(salience), float(logits[subtree_mask].max()))

    def find_medium(self, embedding: np.ndarray) -> Medium | None:
        """Return the medium that fits `embedding` [C] better than a photograph of any noun does, if any."""
        medium_logits = self._medium_weights @ _normalize_vectors(embedding) + self._bias
        photograph_logit = self.compute_logits(embedding).max()
        if medium_logits.max() <= photograph_logit:
            return None
        phrase = str(self._medium_phrases[medium_logits.argmax()])
        probabilities = compute_softmax(np.append(medium_logits, photograph_logit))[:-1]
        return Medium(phrase, float(probabilities[self._medium_phrases == phrase].sum()))

    def compute_coverage(self, embedding: np.ndarray, nouns: Iterable[str]) -> float:
        """Return the probability that what an image with `embedding` [C] shows, scenes aside, is one of `nouns`."""
        probabilities = compute_softmax(np.where(self.taxonomy.is_scene, -np.inf, self.compute_logits(embedding)))
        is_named = np.zeros(len(probabilities), bool)
        for noun in nouns:
            is_named |= self.taxonomy.get_subtree_mask(noun)
        return float(probabilities[is_named].sum())

    def _get_min_fraction(self, name: str) -> float:
        noun = self.taxonomy.nouns[name]
        if noun.countability == "abstract":
            return _MIN_FRACTION_OF_ABSTRACT_GROUP
        return _MIN_FRACTION_OF_TOP_LEVEL_NOUN if noun.hypernym == OBJECT_ROOT else _MIN_FRACTION_OF_OTHER_NOUN


@cache
def get_default_classifier() -> ZeroShotClassifier:
    """Return the classifier of the shipped taxonomy, for embeddings of `ENCODER_NAME`."""
    return ZeroShotClassifier(get_default_taxonomy(), load_file(TABLE_PATH))


def compute_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax over the last axis."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(-1, keepdims=True))


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-6))
