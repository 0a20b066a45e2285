"""Consensus reranking (after Mao et al. 2015): a caption's expected CIDEr-D, from the captions of similar images.

CIDEr-D is nearly linear in the references' normalized TF-IDF weights. A kernel ridge regression on the nearest training
images predicts those weights for a new image, which makes this a form of minimum Bayes risk reranking.

Shapes: P indexed training images, D key dimensions, M retained n-grams, K neighbors.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.structures import Detections
from nbt.text.ngrams import CIDER_SCALE, MAX_ORDER, Ngrams, Words

FULL_WEIGHT = 255  # the stored uint8 value of an n-gram weight of 1
# The cost of one hallucinated object in self-critical training and in reranking, in units of 100 CIDEr points.
HALLUCINATION_PENALTY = 1.5

_NEIGHBOR_COUNT = 256
_SHORTLIST_SIZE = _NEIGHBOR_COUNT + 32  # The surplus absorbs the rounding errors of the float16 search.
_NORM_BLOCK_SIZE = 250  # keys converted to float32 at a time
_KERNEL_SHARPNESS = 1.5
_RIDGE = 1.25  # for an image with one caption; it is divided by the caption count
_SALIENT_SIZE = 0.18  # An object counts in full from this sqrt(area), as a fraction of the image.


class _KeyIndex(NamedTuple):
    keys: Tensor  # float16 [P, D], which represents int8 exactly
    mean: Tensor  # [D]
    norms: Tensor  # [P], each key's distance from `mean`


class _Neighbors(NamedTuple):
    indices: np.ndarray  # [K]
    directions: Tensor  # [K, D], centered and normalized keys
    similarities: Tensor  # [K], cosines with the query


@dataclass(frozen=True)
class ConsensusReranker:
    """An index of training images, with the n-gram weights of their captions as a CSR matrix [P, M]."""

    weight: np.ndarray  # scalar: the log-probability that one point of expected CIDEr is worth
    labels: np.ndarray  # the labels of the layout features
    scales: np.ndarray  # [D]; a key is the concatenated global embedding and layout features, times these
    keys: np.ndarray  # int8 [P, D]
    caption_counts: np.ndarray  # [P], each image's caption count
    hashes: np.ndarray  # [M], sorted n-gram hashes
    idf: np.ndarray  # [M]
    length_factors: np.ndarray  # for each caption length, CIDEr-D's mean length penalty against the indexed captions
    row_offsets: np.ndarray  # [P + 1], the CSR row offsets
    column_indices: np.ndarray  # the CSR column indices
    ngram_weights: (
        np.ndarray
    )  # uint8, the CSR values: an n-gram's normalized weight, averaged over the image's captions

    def estimate_cider(
        self,
        global_embedding: np.ndarray,
        regions: Detections,
        hypotheses: Sequence[Words],
        reference_weights: np.ndarray,
    ) -> np.ndarray:
        """Return the expected CIDEr-D, times 100, of each of an image's `hypotheses`.

        Args:
            global_embedding: [C], the image encoder's output.
            regions: The image's detections.
            hypotheses: The tokenized candidate captions.
            reference_weights: For each hypothesis, the weight with which it also counts as a reference.
        """
        ngrams = Ngrams(hypotheses, [()], [0] * len(hypotheses))
        entry_hashes = ngrams.hashes[ngrams.entry_ngrams]
        columns = np.searchsorted(self.hashes, entry_hashes).clip(max=len(self.hashes) - 1)
        is_indexed = self.hashes[columns] == entry_hashes
        idf = np.where(is_indexed, self.idf[columns], np.log(len(self.keys)))
        normalized_idf = idf / ngrams.compute_norms(ngrams.entry_counts * idf)

        layout_features = compute_layout_features(regions, self.labels.tolist())
        query = np.concatenate([global_embedding, layout_features]) * self.scales
        neighbor_tfidf = np.where(is_indexed, self._predict_ngram_weights(query)[columns], 0)
        weighted_tfidf = reference_weights[ngrams.entry_sentences] * ngrams.entry_counts * normalized_idf
        reference_tfidf = neighbor_tfidf + np.bincount(ngrams.entry_ngrams, weighted_tfidf)[ngrams.entry_ngrams]

        # CIDEr-D clips a repeated n-gram to the reference's count, which the square root approximates.
        hypothesis_tfidf = np.sqrt(ngrams.entry_counts) * normalized_idf
        similarities = np.bincount(ngrams.entry_sentences, hypothesis_tfidf * reference_tfidf, len(hypotheses))
        length_penalties = self.length_factors.take(ngrams.sentence_lengths, mode="clip")
        return np.asarray(CIDER_SCALE / MAX_ORDER * similarities * length_penalties)

    def to_bytes(self) -> bytes:
        """Return the `.npz` archive that a model file stores. The keyword names are part of the file format."""
        buffer = io.BytesIO()
        np.savez_compressed(
            buffer,
            weight=self.weight,
            labels=self.labels,
            scales=self.scales,
            keys=self.keys,
            captions=self.caption_counts,
            hashes=self.hashes,
            idf=self.idf,
            length_factors=self.length_factors,
            starts=self.row_offsets,
            grams=self.column_indices,
            shares=self.ngram_weights,
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, archive: bytes) -> Self:
        """Invert `to_bytes`."""
        with np.load(io.BytesIO(archive), allow_pickle=False) as arrays:
            return cls(
                weight=arrays["weight"],
                labels=arrays["labels"],
                scales=arrays["scales"],
                keys=arrays["keys"],
                caption_counts=arrays["captions"],
                hashes=arrays["hashes"],
                idf=arrays["idf"],
                length_factors=arrays["length_factors"],
                row_offsets=arrays["starts"],
                column_indices=arrays["grams"],
                ngram_weights=arrays["shares"],
            )

    @cached_property
    def _key_index(self) -> _KeyIndex:
        keys = torch.from_numpy(self.keys).half()
        mean = torch.from_numpy(self.keys.mean(0)).float()
        norms = torch.cat([(block - mean).norm(dim=1) for block in keys.split(_NORM_BLOCK_SIZE)])
        return _KeyIndex(keys, mean, norms.clamp(min=1e-6))

    def _find_neighbors(self, query: np.ndarray) -> _Neighbors:
        """Return the K images nearest to the key `query` [D], by the cosine of centered keys.

        Reading all keys dominates the time, so a shortlist is found in float16 and rescored in float32.
        """
        keys, mean, norms = self._key_index
        direction = F.normalize(torch.tensor(query).float() - mean, dim=0)
        approximate_similarities = ((keys @ direction.half()).float() - mean @ direction) / norms
        shortlist = approximate_similarities.topk(min(_SHORTLIST_SIZE, len(keys))).indices
        directions = F.normalize(keys[shortlist] - mean)
        similarities, nearest = (directions @ direction).topk(min(_NEIGHBOR_COUNT, len(keys)))
        return _Neighbors(shortlist[nearest].numpy(), directions[nearest], similarities)

    def _predict_ngram_weights(self, query: np.ndarray) -> np.ndarray:
        """Return the predicted n-gram weights [M] of the references of an image with the key `query` [D]."""
        rows, directions, similarities = self._find_neighbors(query)
        kernel = _compute_kernel(directions @ directions.T)
        kernel.diagonal().add_(torch.tensor(_RIDGE / self.caption_counts[rows]))
        coefficients = torch.cholesky_solve(_compute_kernel(similarities[:, None]), torch.linalg.cholesky(kernel))

        # The sum of the neighbors' CSR rows, weighted by `coefficients`.
        row_ends = self.row_offsets[rows + 1]
        row_lengths = row_ends - self.row_offsets[rows]
        entries = np.arange(row_lengths.sum()) + np.repeat(row_ends - row_lengths.cumsum(), row_lengths)
        values = np.repeat(coefficients.numpy()[:, 0] / FULL_WEIGHT, row_lengths) * self.ngram_weights[entries]
        return np.bincount(self.column_indices[entries], values, len(self.hashes))


def compute_layout_features(detections: Detections, labels: Sequence[str]) -> np.ndarray:
    """Return [3 * len(labels)]: each label's maximum salience, then its maximum size, then its log count.

    A box's size is the square root of its area, and its salience is `min(size / _SALIENT_SIZE, 1)`. The count is the
    sum of the saliences.
    """
    has_label = np.array(labels, str)[:, None] == np.array(detections.labels, str)  # [labels, N]
    sizes = np.where(has_label, np.sqrt(detections.areas), 0)
    saliences = np.minimum(sizes / _SALIENT_SIZE, 1)
    log_counts = np.log(saliences.sum(1).clip(min=1))
    return np.concatenate([saliences.max(1, initial=0), sizes.max(1, initial=0), log_counts])


def _compute_kernel(cosines: Tensor) -> Tensor:
    return (_KERNEL_SHARPNESS * (cosines - 1)).exp()
