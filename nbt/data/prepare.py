"""Filling a feature store: match annotations with image files, then extract the missing and outdated features."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from nbt.data.annotations import ImageAnnotation
from nbt.data.matching import drop_misaligned_boxes, locate_images
from nbt.data.splits import assign_seeded_split
from nbt.data.store import UNKNOWN_DIGEST, FeatureStore, compute_fingerprint, create_store
from nbt.errors import MAX_LISTED_NAMES, NbtError, format_truncated_list
from nbt.io.files import lock_output, write_atomically
from nbt.runtime.distributed import DistributedContext
from nbt.structures import ImageFeatures
from nbt.vision.extractor import FeatureExtractor, FeatureExtractorConfig, create_extractor

logger = logging.getLogger(__name__)

_GATHER_SIZE = 16  # Images that each process sends to the main process in one collective.
_FULL_CAPTION_COUNT = 5  # Further captions do not move an image forward in the store.
_SPOT_CHECK_COUNT = 8
_MIN_SAME_IMAGE_COSINE = 0.9  # Leaves room for another runtime's precision.


class _ExtractionResult(NamedTuple):
    row: int
    image_digest: bytes
    features: ImageFeatures | NbtError


def prepare_store(
    records: Sequence[ImageAnnotation],
    image_directory: Path,
    output_path: Path,
    config: FeatureExtractorConfig,
    context: DistributedContext,
    seed: int = 0,
) -> list[NbtError]:
    """Create the store `output_path`, or resume it. Images whose files have changed are extracted again.

    Every process extracts a shard of the images. Only the main process needs `records` and opens the store.

    Args:
        seed: Determines the split of records that have none.

    Returns:
        One error for each image that could not be extracted. Its record stays annotation-only.
    """
    failures = []
    pending_paths: dict[int, str] = {}
    with ExitStack() as stack:
        if context.is_main_process:
            stack.enter_context(lock_output(output_path))
            records, image_paths = _sort_records(records, image_directory, seed)
        extractor = create_extractor(_keep_noun_detector(config, output_path), str(context.device))
        if context.is_main_process:
            stale_rows = _create_or_check_store(output_path, records, image_paths, image_directory, extractor)
            _report_missing_images(records[len(image_paths) :], output_path)
            store = stack.enter_context(FeatureStore(output_path, writable=True))
            store.invalidate_rows(stale_rows)
            pending_paths = {row: image_paths[row] for row in np.flatnonzero(~store.done).tolist()}
            progress_bar = tqdm(total=len(image_paths), initial=int(store.done.sum()), unit="image", smoothing=0.01)
            stack.enter_context(progress_bar)
        for result in _extract_sharded(context.broadcast_object(pending_paths), extractor, context):
            if isinstance(result.features, NbtError):
                failures.append(result.features)
            else:
                store.write_features(result.row, result.features, result.image_digest)
            progress_bar.update()
    return failures


def _sort_records(
    records: Sequence[ImageAnnotation], image_directory: Path, seed: int
) -> tuple[list[ImageAnnotation], list[str]]:
    """Return the records in the store's order, and the image paths of the leading records that have one.

    Images with the most captions come first, and val and test before train, so that training can start early.
    """
    paths_by_id = locate_images(records, image_directory)
    records = drop_misaligned_boxes(records, paths_by_id)
    split_note = "" if all(record.split for record in records) else f", split by seed {seed}"
    records = assign_seeded_split(records, paths_by_id.keys(), seed)

    def get_sort_key(record: ImageAnnotation) -> tuple[bool, int, bool]:
        return record.id not in paths_by_id, -min(len(record.captions), _FULL_CAPTION_COUNT), record.is_training

    records.sort(key=get_sort_key)
    with_image = records[: len(paths_by_id)]
    split_counts = _format_split_counts(with_image) + split_note
    logger.info("%s records, %s with an image (%s)", f"{len(records):,}", f"{len(with_image):,}", split_counts)
    if uncaptioned := [record.file for record in with_image if not record.captions]:
        file_names = format_truncated_list(uncaptioned)
        logger.warning("These images have no caption, so they are neither trained on nor scored: %s", file_names)
    if unboxed_count := sum(not record.has_box_annotations for record in with_image):
        logger.info("%s images have no ground-truth boxes; confident detections replace them", f"{unboxed_count:,}")
    return records, [paths_by_id[record.id] for record in with_image]


def _report_missing_images(records: Sequence[ImageAnnotation], store_path: Path) -> None:
    """Warn about `records`, which have no image file. A long list goes into a file next to the store."""
    if not records:
        return
    file_names = [record.file for record in records]
    details = format_truncated_list(file_names)
    if len(file_names) > MAX_LISTED_NAMES:
        list_path = store_path.with_name(f"{store_path.name}.missing.txt")
        with write_atomically(list_path) as temporary_path:
            temporary_path.write_text("\n".join(file_names) + "\n", encoding="utf-8")
        details = f"see {list_path}"
    message = "%s records have no image and are kept as annotation-only (%s): %s"
    logger.warning(message, f"{len(records):,}", _format_split_counts(records), details)


def _format_split_counts(records: Sequence[ImageAnnotation]) -> str:
    counts = Counter(record.split for record in records)
    return ", ".join(f"{split} {count:,}" for split, count in sorted(counts.items()))


def _create_or_check_store(
    path: Path,
    records: Sequence[ImageAnnotation],
    image_paths: Sequence[str],
    image_directory: Path,
    extractor: FeatureExtractor,
) -> list[int]:
    """Create the store, or check without writing that it can be resumed. Return the done rows that are outdated."""
    if not path.exists():
        create_store(path, records, len(image_paths), extractor, image_directory)
        return []
    with FeatureStore(path) as store:
        if mismatch := _describe_mismatch(store, compute_fingerprint(records, len(image_paths)), extractor):
            raise NbtError(f"{path}: cannot resume: {mismatch}; use a new output path")
        done_paths = {row: image_paths[row] for row in np.flatnonzero(store.done).tolist()}
        stored_digests = store.read_image_digests()
        if stored_digests is None:
            stale_rows = _find_stale_rows_without_digests(store, done_paths, image_directory, extractor)
        else:
            stale_rows = _find_stale_rows(stored_digests, done_paths, extractor.config)
    if stale_rows:
        logger.info("The files of %s images have changed; extracting them again", f"{len(stale_rows):,}")
    return stale_rows


def _keep_noun_detector(config: FeatureExtractorConfig, store_path: Path) -> FeatureExtractorConfig:
    """Return `config` without its noun detector if the store at `store_path` was begun without one."""
    if not config.noun_detector or not store_path.exists():
        return config
    with FeatureStore(store_path) as store:
        return config.model_copy(update={"noun_detector": store.extractor_config.noun_detector})


def _describe_mismatch(store: FeatureStore, fingerprint: str, extractor: FeatureExtractor) -> str | None:
    stored = store.extractor_config
    requested = extractor.config
    if store.fingerprint != fingerprint:
        return "it was created with other annotations, another split or another set of image files"
    if not stored.has_same_encoder(requested):
        return f"its encoder is {stored.encoder_signature}, but {requested.encoder_signature} was requested"
    if (stored.detector, stored.detector_side) != (requested.detector, requested.detector_side):
        return (
            f"its detector is {stored.detector} at {stored.detector_side} px, "
            f"but {requested.detector} at {requested.detector_side} px was requested"
        )
    if stored.noun_detector != requested.noun_detector:
        return f"it has the noun detector {stored.noun_detector}, but a detector without one was requested"
    if new_labels := {label.lower() for label in extractor.labels}.difference(store.labels):
        return f"its detector did not have the label {min(new_labels)!r}"
    return None


def _find_stale_rows(
    stored_digests: np.ndarray, image_paths: dict[int, str], config: FeatureExtractorConfig
) -> list[int]:
    """Return the rows of `image_paths` whose file content differs from `stored_digests`."""
    hasher = _ImageHasher(config)
    with ThreadPoolExecutor() as pool:
        digests = pool.map(hasher.compute_digest, image_paths.values())
        return [
            row for row, digest in zip(image_paths, digests, strict=True) if digest != stored_digests[row].tobytes()
        ]


def _find_stale_rows_without_digests(
    store: FeatureStore, image_paths: dict[int, str], image_directory: Path, extractor: FeatureExtractor
) -> list[int]:
    """Return the rows of a format 1 store whose files changed after the store was last written.

    In the original directory, ctime also reveals a file that was replaced by an older one. Copying resets ctime, so
    in any other directory mtime is used, and a sample of the remaining images is compared with its stored features.
    """
    is_original_directory = image_directory.resolve() == store.image_directory
    store_time = store.path.stat().st_mtime_ns
    stale_rows = []
    unchanged_rows = []
    for row, path in image_paths.items():
        status = Path(path).stat()
        change_time = status.st_ctime_ns if is_original_directory else status.st_mtime_ns
        if change_time > store_time:
            stale_rows.append(row)
        else:
            unchanged_rows.append(row)
    if not is_original_directory:
        stride = max(1, len(unchanged_rows) // _SPOT_CHECK_COUNT)
        for row in unchanged_rows[::stride]:
            _check_same_image(store, row, image_paths[row], extractor)
    return stale_rows


def _check_same_image(store: FeatureStore, row: int, image_path: str, extractor: FeatureExtractor) -> None:
    (features,) = extractor.extract_many([image_path])
    if isinstance(features, NbtError) or features.embedding is None:
        return
    stored = store.read_global_embedding(row).astype(np.float32)
    current = features.embedding.global_embedding.astype(np.float32)
    if stored @ current < _MIN_SAME_IMAGE_COSINE * np.linalg.norm(stored) * np.linalg.norm(current):
        raise NbtError(
            f"{store.path}: cannot resume: {image_path} is not the image that was extracted under this name; "
            "use a new output path"
        )


class _ImageHasher:
    """Digests the files that determine a row's features: the image, and the box file if one is the detector."""

    def __init__(self, config: FeatureExtractorConfig) -> None:
        self._initial_state = hashlib.sha256()
        if Path(config.detector).is_file():
            with open(config.detector, "rb") as file:
                self._initial_state = hashlib.file_digest(file, "sha256")

    def compute_digest(self, image_path: str) -> bytes:
        """Return the digest, or UNKNOWN_DIGEST for an unreadable file, whose error the extractor reports."""
        try:
            with open(image_path, "rb") as file:
                return hashlib.file_digest(file, self._initial_state.copy).digest()
        except OSError:
            return UNKNOWN_DIGEST


def _extract_sharded(
    image_paths: dict[int, str], extractor: FeatureExtractor, context: DistributedContext
) -> Iterator[_ExtractionResult]:
    """Extract this process's shard of `image_paths`. The main process yields all results, and the others none."""
    rows = list(image_paths)[context.rank :: context.world_size]
    hasher = _ImageHasher(extractor.config)
    # Each file is hashed before it is read, so one that changes in between is extracted again by the next run.
    for_extractor, for_results = tee((row, hasher.compute_digest(image_paths[row])) for row in rows)
    all_features = extractor.extract_many(image_paths[row] for row, _ in for_extractor)
    results = (
        _ExtractionResult(row, digest, features)
        for (row, digest), features in zip(for_results, all_features, strict=True)
    )
    gather_size = _GATHER_SIZE if context.world_size > 1 else 1
    for _ in range(0, len(image_paths), gather_size * context.world_size):
        for rank_results in context.gather_object(list(islice(results, gather_size))):
            yield from rank_results
