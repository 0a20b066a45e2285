"""BLEU, ROUGE-L and CIDEr-D (Vedantam et al. 2015), equal to pycocoevalcap's and multiplied by 100.

Shapes: I images, K hypotheses, N = MAX_ORDER n-gram orders.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from nbt.errors import NbtError
from nbt.io.files import write_atomically
from nbt.metrics.base import Metric, build_ratio_metric
from nbt.metrics.scorer import Hypotheses, MetricOptions, NotRun, References, Scorer, ScorerResults
from nbt.text.ngrams import CIDER_SCALE, MAX_ORDER, Ngrams, Words

MIN_CIDER_IMAGES = 20  # Fewer images give no usable document frequencies.

_CIDER_SIGMA = 6.0
_ROUGE_BETA = 1.2


@dataclass(frozen=True)
class DocumentFrequencies:
    """For each n-gram, the number of images whose references contain it."""

    keys: np.ndarray  # Sorted n-gram hashes.
    counts: np.ndarray
    image_count: int

    @classmethod
    def from_ngrams(cls, ngrams: Ngrams) -> "DocumentFrequencies":
        in_references = ngrams.document_frequencies > 0
        return cls(ngrams.hashes[in_references], ngrams.document_frequencies[in_references], ngrams.image_count)

    @classmethod
    def load(cls, path: Path) -> "DocumentFrequencies":
        try:
            arrays = load_file(path)
            return cls(arrays["keys_v1"], arrays["counts"], int(arrays["images"][0]))
        except (OSError, SafetensorError, KeyError) as error:
            raise NbtError(f"{path}: not a file of n-gram frequencies; create one with nbt frequencies") from error

    def save(self, path: Path) -> None:
        arrays = {"keys_v1": self.keys, "counts": self.counts, "images": np.array([self.image_count])}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(arrays))

    def compute_idf(self, keys: np.ndarray) -> np.ndarray:
        """Return the inverse document frequency of each hash in `keys`. An unseen n-gram counts as seen once."""
        indices = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        counts = np.where(self.keys[indices] == keys, self.counts[indices], 1)
        return np.log(self.image_count / counts)


class LanguageScorer(Scorer):
    """BLEU-1 to BLEU-4, ROUGE-L and CIDEr."""

    def __init__(self, references: References, options: MetricOptions) -> None:
        super().__init__(references, options)
        self._frequencies = DocumentFrequencies.load(options.frequencies) if options.frequencies else None

    def compute_metrics(self, hypotheses: Hypotheses) -> ScorerResults:
        ngrams = Ngrams(hypotheses.words, self.references.words)
        rouge_scores = list(map(compute_rouge_l, hypotheses.words, self.references.words))
        results: dict[str, Metric | NotRun] = {**compute_bleu(ngrams), "ROUGE-L": build_ratio_metric(rouge_scores)}
        if self._frequencies or len(hypotheses.words) >= MIN_CIDER_IMAGES:
            results["CIDEr"] = build_ratio_metric(compute_cider(ngrams, self._frequencies))
        else:
            results["CIDEr"] = NotRun(
                f"needs {MIN_CIDER_IMAGES} images to estimate document frequencies; "
                "give a file that nbt frequencies made from more references"
            )
        return results

    def get_notes(self) -> list[str]:
        if self._frequencies is None:
            return []
        return [f"CIDEr uses stored frequencies, of {self._frequencies.image_count:,} images."]


def compute_length_penalty(length_difference: np.ndarray) -> np.ndarray:
    """Return CIDEr-D's Gaussian factor for sentences whose lengths differ by `length_difference` words."""
    return np.asarray(np.exp(-(length_difference**2) / (2 * _CIDER_SIGMA**2)))


def compute_cider(ngrams: Ngrams, frequencies: DocumentFrequencies | None = None) -> np.ndarray:
    """Return each hypothesis's CIDEr-D, [K]. `frequencies` defaults to those of the references in `ngrams`."""
    frequencies = frequencies or DocumentFrequencies.from_ngrams(ngrams)
    tf_idf = ngrams.entry_counts * frequencies.compute_idf(ngrams.hashes)[ngrams.entry_ngrams]
    norms = ngrams.compute_norms(tf_idf)

    # One pair of entries for each n-gram that a hypothesis shares with one of its references.
    hypothesis_entries = ngrams.matched_hypothesis_entries
    reference_entries = ngrams.matched_reference_entries
    clipped_products = np.minimum(tf_idf[hypothesis_entries], tf_idf[reference_entries]) * tf_idf[reference_entries]
    similarities = clipped_products / (norms[hypothesis_entries] * norms[reference_entries])

    hypothesis_indices = ngrams.entry_sentences[hypothesis_entries]
    reference_indices = ngrams.entry_sentences[reference_entries]
    penalties = compute_length_penalty(
        ngrams.sentence_lengths[hypothesis_indices] - ngrams.sentence_lengths[reference_indices]
    )
    hypothesis_count = ngrams.hypothesis_count
    totals = np.bincount(hypothesis_indices, similarities * penalties, hypothesis_count)
    reference_counts = np.bincount(ngrams.sentence_images[hypothesis_count:])[ngrams.sentence_images[:hypothesis_count]]
    return CIDER_SCALE * totals / MAX_ORDER / reference_counts


def compute_bleu(ngrams: Ngrams) -> dict[str, Metric]:
    """Return corpus BLEU-1 to BLEU-4. `ngrams` must have one hypothesis per image."""
    image_count = ngrams.image_count
    entry_count = ngrams.hypothesis_entry_count  # The entries of the hypotheses come first.
    max_reference_counts = np.zeros(entry_count, int)
    np.maximum.at(
        max_reference_counts, ngrams.matched_hypothesis_entries, ngrams.entry_counts[ngrams.matched_reference_entries]
    )
    clipped_counts = np.minimum(ngrams.entry_counts[:entry_count], max_reference_counts)
    bins = ngrams.entry_sentences[:entry_count] * MAX_ORDER + ngrams.entry_orders[:entry_count]
    match_counts = np.bincount(bins, clipped_counts, image_count * MAX_ORDER).reshape(image_count, MAX_ORDER)

    hypothesis_lengths = ngrams.sentence_lengths[:image_count]
    ngram_counts = (hypothesis_lengths[:, None] - np.arange(MAX_ORDER)).clip(min=0)  # [I, N]

    # The brevity penalty uses each image's reference of the closest length, and the shorter one in a tie.
    reference_lengths = ngrams.sentence_lengths[image_count:]
    reference_images = ngrams.sentence_images[image_count:]
    distances = abs(reference_lengths - hypothesis_lengths[reference_images])
    sorted_lengths = reference_lengths[np.lexsort((reference_lengths, distances, reference_images))]
    closest_lengths = sorted_lengths[np.searchsorted(reference_images, np.arange(image_count))]

    stats = np.column_stack([match_counts, ngram_counts, closest_lengths]).astype(float)
    orders = range(1, MAX_ORDER + 1)
    return {f"BLEU-{order}": Metric(stats, partial(_compute_bleu_from_totals, order)) for order in orders}


def compute_rouge_l(hypothesis: Words, references: Sequence[Words]) -> float:
    """Return one image's ROUGE-L: the F-measure of the best precision and the best recall over `references`."""
    position_masks: dict[str, int] = {}
    for index, word in enumerate(hypothesis):
        position_masks[word] = position_masks.get(word, 0) | (1 << index)

    max_lcs_length = 0
    recall = 0.0
    for reference in references:
        lcs_length = _compute_lcs_length(position_masks, len(hypothesis), reference)
        if lcs_length:
            max_lcs_length = max(max_lcs_length, lcs_length)
            recall = max(recall, lcs_length / len(reference))
    if not max_lcs_length:
        return 0.0
    precision = max_lcs_length / len(hypothesis)
    return 100 * (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _compute_bleu_from_totals(order: int, totals: np.ndarray) -> np.ndarray:
    """`totals` [..., 2N + 1] has the match count and the n-gram count of each order, then the reference length."""
    match_counts = totals[..., :order]
    ngram_counts = totals[..., MAX_ORDER : MAX_ORDER + order].clip(min=1e-9)
    reference_length = totals[..., -1]
    brevity_penalty = np.exp(np.minimum(0, 1 - reference_length / ngram_counts[..., 0]))
    scores = 100 * brevity_penalty * (match_counts / ngram_counts).prod(-1) ** (1 / order)
    return np.where(reference_length > 0, scores, np.nan)


def _compute_lcs_length(position_masks: dict[str, int], hypothesis_length: int, reference: Words) -> int:
    """Return the length of the longest common subsequence, by the bit-parallel algorithm.

    `position_masks` maps each word of the hypothesis to a bit mask of its positions.
    """
    full_mask = (1 << hypothesis_length) - 1
    row = full_mask  # A row of the dynamic-programming table, with a 0 bit wherever the value increases.
    for word in reference:
        matches = row & position_masks.get(word, 0)
        if matches:
            row = ((row + matches) | (row - matches)) & full_mask
    return hypothesis_length - row.bit_count()
