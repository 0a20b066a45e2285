"""N-gram counts of hypotheses and references as flat arrays, shared by BLEU, CIDEr-D and the consensus reranker."""

import hashlib
from collections.abc import Sequence
from itertools import chain

import numpy as np

Words = Sequence[str]

MAX_ORDER = 4
CIDER_SCALE = 1000  # CIDEr-D's own factor of 10, times the 100 with which papers report it

# Model files and frequency files store n-gram hashes, so the hash function is part of their formats.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ORDER_BITS = np.uint64(2)


class Ngrams:
    """The n-grams of K hypotheses for I images that have R references in total.

    Sentences 0 to K - 1 are the hypotheses, and the references follow. An entry is one distinct n-gram of one
    sentence; the E entries are sorted by sentence. There are M distinct n-grams.
    """

    hypothesis_count: int  # K
    image_count: int  # I
    sentence_images: np.ndarray  # [K + R], each sentence's image index
    sentence_lengths: np.ndarray  # [K + R], each sentence's word count
    hashes: np.ndarray  # uint64 [M], the sorted n-gram hashes, which are the same in every process
    document_frequencies: np.ndarray  # [M], the number of images whose references contain each n-gram
    entry_sentences: np.ndarray  # [E], each entry's sentence index
    entry_ngrams: np.ndarray  # [E], each entry's n-gram index
    entry_counts: np.ndarray  # [E], the occurrences of each entry's n-gram in its sentence
    entry_orders: np.ndarray  # [E], n - 1
    hypothesis_entry_count: int  # the number of hypothesis entries, which come first
    matched_hypothesis_entries: (
        np.ndarray
    )  # the hypothesis entry of each match: a pair of entries with the same image and n-gram
    matched_reference_entries: np.ndarray  # the reference entry of each match

    def __init__(
        self,
        hypotheses: Sequence[Words],
        references: Sequence[Sequence[Words]],
        image_indices: Sequence[int] | None = None,
    ) -> None:
        """Count and match the n-grams.

        Args:
            hypotheses: K tokenized captions.
            references: The tokenized references of each of I images.
            image_indices: Each hypothesis's image. By default hypothesis i belongs to image i.
        """
        sentences = [*hypotheses, *chain.from_iterable(references)]
        self.hypothesis_count = len(hypotheses)
        self.image_count = len(references)
        all_images = np.arange(self.image_count)
        hypothesis_images = all_images if image_indices is None else image_indices
        reference_images = np.repeat(all_images, [len(image_references) for image_references in references])
        self.sentence_images = np.concatenate([hypothesis_images, reference_images])
        self.sentence_lengths = np.array([len(words) for words in sentences])

        # A pair (a, n-gram index) is coded as the integer a * stride + n-gram index, so that NumPy can sort it.
        occurrence_sentences, occurrence_hashes = _hash_ngrams(sentences, self.sentence_lengths)
        self.hashes, occurrence_ngrams = np.unique(occurrence_hashes, return_inverse=True)
        stride = max(1, len(self.hashes))
        entry_codes, self.entry_counts = np.unique(
            occurrence_sentences * stride + occurrence_ngrams, return_counts=True
        )
        self.entry_sentences, self.entry_ngrams = np.divmod(entry_codes, stride)
        self.entry_orders = (self.hashes[self.entry_ngrams] % np.uint64(MAX_ORDER)).astype(int)

        self.hypothesis_entry_count = int(np.searchsorted(self.entry_sentences, self.hypothesis_count))
        image_codes = self.sentence_images[self.entry_sentences] * stride + self.entry_ngrams
        hypothesis_codes, reference_codes = np.split(image_codes, [self.hypothesis_entry_count])
        sort_order = np.argsort(reference_codes)
        reference_codes = reference_codes[sort_order]
        self.matched_hypothesis_entries, sorted_indices = _find_equal_pairs(hypothesis_codes, reference_codes)
        self.matched_reference_entries = self.hypothesis_entry_count + sort_order[sorted_indices]

        distinct_codes = reference_codes[np.diff(reference_codes, prepend=-1) > 0]
        self.document_frequencies = np.bincount(distinct_codes % stride, minlength=len(self.hashes))

    def compute_norms(self, weights: np.ndarray) -> np.ndarray:
        """Return for each entry the L2 norm [E] of `weights` [E] over the entries with its sentence and order."""
        groups = self.entry_sentences * MAX_ORDER + self.entry_orders
        group_norms = np.sqrt(np.bincount(groups, weights**2)).clip(min=1e-12)
        return np.asarray(group_norms[groups])


def _find_equal_pairs(queries: np.ndarray, sorted_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices i and j of every pair with `queries[i] == sorted_values[j]`, sorted by i."""
    starts = np.searchsorted(sorted_values, queries)
    ends = np.searchsorted(sorted_values, queries, "right")
    match_counts = ends - starts
    query_indices = np.repeat(np.arange(len(queries)), match_counts)
    offsets = ends - match_counts.cumsum()
    return query_indices, np.arange(len(query_indices)) + offsets[query_indices]


def _hash_word(word: str) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(word).encode(), digest_size=8).digest())


def _hash_ngrams(sentences: Sequence[Words], lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sentence index and the 64-bit hash of every n-gram occurrence. A hash's two low bits are n - 1."""
    words = list(chain.from_iterable(sentences))
    hash_by_word = {word: _hash_word(word) for word in set(words)}
    word_hashes = np.fromiter(map(hash_by_word.__getitem__, words), np.uint64, len(words))
    word_sentences = np.repeat(np.arange(len(sentences)), lengths)

    sentence_indices = []
    ngram_hashes = []
    window_hashes = word_hashes  # of the `order + 1` words that start at each position
    for order in range(MAX_ORDER):
        is_within_sentence = word_sentences[: len(window_hashes)] == word_sentences[order:]
        sentence_indices.append(word_sentences[order:][is_within_sentence])
        ngram_hashes.append((window_hashes[is_within_sentence] << _ORDER_BITS) | np.uint64(order))
        prefix_hashes = window_hashes[:-1]
        mixed_hashes = (prefix_hashes ^ (prefix_hashes >> np.uint64(32))) * _HASH_MULTIPLIER
        window_hashes = mixed_hashes + word_hashes[order + 1 :]
    return np.concatenate(sentence_indices), np.concatenate(ngram_hashes)
