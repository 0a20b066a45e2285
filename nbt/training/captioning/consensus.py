"""Fitting a consensus reranker to a trained model, from training images and the frequent n-grams of their captions."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbt.data.regions import select_regions
from nbt.data.splits import Split
from nbt.data.store import FeatureStore
from nbt.errors import NbtError
from nbt.metrics.language import compute_length_penalty
from nbt.models.base import CaptionModel
from nbt.models.file import TrainedModel
from nbt.models.provenance import ConsensusHistory
from nbt.postprocessing.consensus import FULL_WEIGHT, ConsensusReranker, compute_layout_features
from nbt.text.ngrams import Ngrams
from nbt.text.tokenization import tokenize_caption
from nbt.training.captioning.examples import RegionSource, StoreRow, partition_stores
from nbt.training.captioning.validation import CaptionValidationResult, CaptionValidator
from nbt.training.config import TrainConfig

logger = logging.getLogger(__name__)

MAX_CONSENSUS_IMAGES = 12_000  # Each image adds to the model's size and to every caption's latency.

_MIN_NGRAM_IMAGES = 5  # Rarer n-grams are not stored.
_MIN_LENGTH_TABLE_SIZE = 64
# The mean distance of each part of a key from its centroid, in int8 steps.
_EMBEDDING_SPREAD = 100
_LAYOUT_SPREAD = 70
_INHERITED_SETTINGS = ("seed", "max_val_photos", "data")


def fit_consensus(model: TrainedModel, stores: Sequence[FeatureStore], split: Split, weight: float) -> TrainedModel:
    """Return `model` with a new reranker, calibrator and history. `model` itself is not modified.

    The result holds a feature vector and n-gram weights for each of up to MAX_CONSENSUS_IMAGES training images.

    Args:
        weight: The log-probability that one point of expected CIDEr is worth.

    Raises:
        NbtError: If val CIDEr is lower than without a reranker, or than with the one that `model` has.
    """
    stores[0].check_encoder_compatibility(model.extractor_config, "the model")
    config = _restore_config(model)
    source = RegionSource(config, split.held_out, model.network.vocabulary)
    training_rows, validation_rows = partition_stores(stores, split, config.seed)
    rows = source.exclude_held_out([row for row in training_rows if row.has_image and row.record.captions])
    rows = sorted(rows, key=lambda row: -len(row.record.captions))[:MAX_CONSENSUS_IMAGES]
    reranker = _build_reranker(rows, source, model.network, weight)

    ood_detector = model.calibrator.ood_detector if model.calibrator else None
    validator = CaptionValidator(validation_rows, rows, config, source.lexicon, ood_detector)
    validation = _validate_reranker(reranker, model, validator, len(rows))

    history_changes = {
        "held_out": [name for name in model.history.held_out if name in split.held_out],
        "consensus": ConsensusHistory(image_count=len(rows), validation_scores=validation.to_dict()),
    }
    return replace(
        model,
        history=model.history.model_copy(update=history_changes),
        training_set=model.training_set.add_images(row.record for row in rows),
        reranker=reranker,
        calibrator=validation.calibrator or model.calibrator,
    )


def _restore_config(model: TrainedModel) -> TrainConfig:
    """Return the settings by which the model's last training stage selected its data and regions."""
    stored_settings = model.history.config
    settings = {key: stored_settings[key] for key in _INHERITED_SETTINGS if key in stored_settings}
    return TrainConfig(model=model.network.config, **settings)


def _validate_reranker(
    reranker: ConsensusReranker, model: TrainedModel, validator: CaptionValidator, image_count: int
) -> CaptionValidationResult:
    def compute_cider(baseline: ConsensusReranker | None) -> float:
        return validator.validate_model(model.network, baseline).scores["CIDEr"] or 0.0

    baseline_cider = compute_cider(None)
    if model.reranker:
        baseline_cider = max(baseline_cider, compute_cider(model.reranker))
    validation = validator.validate_model(model.network, reranker)
    cider = validation.scores["CIDEr"] or 0.0
    change = f"val CIDEr goes from {baseline_cider:.1f} to {cider:.1f} on {validation.image_count:,} images"
    if cider < baseline_cider:
        raise NbtError(
            f"with the consensus of {image_count:,} images, {change}, so the model would be worse; "
            "keep it as it is, or use more images or a lower weight"
        )
    logger.info("With the consensus of %s images, %s", f"{image_count:,}", change)
    return validation


def _build_reranker(
    rows: Sequence[StoreRow], source: RegionSource, network: CaptionModel, weight: float
) -> ConsensusReranker:
    image_count = len(rows)
    references = [list(map(tokenize_caption, row.record.captions)) for row in rows]
    ngrams = Ngrams([()] * image_count, references) if rows else None
    if ngrams is None or not (ngrams.document_frequencies >= _MIN_NGRAM_IMAGES).any():
        raise NbtError(
            f"no word occurs in the captions of {_MIN_NGRAM_IMAGES} of the {image_count} training images; "
            "give a store with more images"
        )
    is_frequent = ngrams.document_frequencies >= _MIN_NGRAM_IMAGES
    idf = np.log(image_count / ngrams.document_frequencies)
    caption_counts = np.array([len(captions) for captions in references])
    row_offsets, ngram_indices, ngram_weights = _compute_ngram_weights(ngrams, idf, is_frequent, caption_counts)

    labels = [label for label in network.vocabulary.categories if label not in network.vocabulary.noun_categories]
    keys, key_scales = _build_keys(rows, source, network, labels)

    reference_lengths = ngrams.sentence_lengths[image_count:]
    table_size = max(_MIN_LENGTH_TABLE_SIZE, network.config.max_words + 1)
    length_factors = [compute_length_penalty(reference_lengths - length).mean() for length in range(table_size)]
    return ConsensusReranker(
        weight=np.array(weight),
        labels=np.array(labels),
        scales=key_scales,
        keys=keys,
        caption_counts=caption_counts,
        hashes=ngrams.hashes[is_frequent],
        idf=idf[is_frequent].astype(np.float32),
        length_factors=np.array(length_factors),
        row_offsets=row_offsets,
        column_indices=ngram_indices,
        ngram_weights=ngram_weights,
    )


def _compute_ngram_weights(
    ngrams: Ngrams, idf: np.ndarray, is_frequent: np.ndarray, caption_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Average the normalized TF-IDF vectors of each image's captions, over the frequent n-grams.

    Returns:
        A matrix [images, frequent n-grams] in CSR form: row offsets, column indices and uint8 values.
    """
    column_count = int(is_frequent.sum())
    image_indices = ngrams.sentence_images[ngrams.entry_sentences]
    column_indices = is_frequent.cumsum()[ngrams.entry_ngrams] - 1
    tf_idf = ngrams.entry_counts * idf[ngrams.entry_ngrams]
    contributions = tf_idf / ngrams.compute_norms(tf_idf) / caption_counts[image_indices]

    is_kept = is_frequent[ngrams.entry_ngrams]
    flat_indices = (image_indices * column_count + column_indices)[is_kept]
    cells, cell_indices = np.unique(flat_indices, return_inverse=True)
    values = np.bincount(cell_indices, contributions[is_kept])

    row_offsets = np.searchsorted(cells // column_count, np.arange(len(caption_counts) + 1))
    columns = (cells % column_count).astype(np.min_scalar_type(column_count))
    return row_offsets, columns, np.rint(FULL_WEIGHT * values).astype(np.uint8)


def _build_keys(
    rows: Sequence[StoreRow], source: RegionSource, network: CaptionModel, labels: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's key, int8 [images, D], and the scales [D]. A key is a global embedding and a layout."""
    layout_rows = []
    for row in rows:
        if row.record.has_exhaustive_boxes:  # Ground truth is preferred, because it is valid for any detector.
            objects = source.get_ground_truth(row)
        else:
            objects = select_regions(source.read_candidates(row), network.config.regions)
        layout_rows.append(compute_layout_features(objects, labels))
    layouts = np.array(layout_rows)
    embeddings = np.array([row.read_global_embedding() for row in rows], np.float32)
    scales = np.concatenate([_compute_scales(embeddings, _EMBEDDING_SPREAD), _compute_scales(layouts, _LAYOUT_SPREAD)])
    keys = np.rint(np.hstack([embeddings, layouts]) * scales).clip(-127, 127).astype(np.int8)
    return keys, scales


def _compute_scales(vectors: np.ndarray, target_spread: float) -> np.ndarray:
    """Return [D] copies of the factor that puts `vectors` [images, D] at a mean distance of `target_spread` from
    their centroid."""
    spread = np.linalg.norm(vectors - vectors.mean(0), axis=1).mean()
    return np.full(vectors.shape[1], target_spread / max(spread, 0.1), np.float32)
