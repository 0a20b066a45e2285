"""The HDF5 feature store. docs/formats.md describes its layout.

`create_store` writes the annotations and allocates the space for all features. Extraction then changes only raw bytes,
never HDF5's metadata, so a crash cannot corrupt the file and readers may open it while it fills.
"""

import hashlib
import io
import json
import math
import os
import shutil
import time
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from nbt.data.annotations import ImageAnnotation, Phrase
from nbt.errors import NbtError
from nbt.io.files import write_atomically
from nbt.structures import Detections, ImageEmbedding, ImageFeatures
from nbt.vision.detectors.base import MAX_DETECTIONS
from nbt.vision.extractor import FeatureExtractor, FeatureExtractorConfig
from nbt.vision.naming.classifier import EMBEDDING_SIZE

FORMAT = "nbt-store"
FORMAT_VERSION = 2
UNKNOWN_DIGEST = bytes(hashlib.sha256().digest_size)

_COMMIT_INTERVAL_SECONDS = 1.0  # Rows are synced in batches, so that extraction does not wait for the disk.
_METADATA_BYTES = 65_536  # An upper bound on the HDF5 headers of the feature columns.

type _ColumnTypes = dict[str, tuple[tuple[int, ...], type[np.generic]]]  # The shape and dtype of each dataset.


class FeatureStore:
    """An open store. A row is an index into `records`. Features stay on disk until they are read.

    A writer must hold `lock_output(path)`; readers need no lock.

    Attributes:
        done: bool [records with an image file], the rows whose features were complete when the store was opened.
        labels: The detector's label names.
        extractor_config: The config of the feature extractor that filled the store.
        image_directory: The image directory at the time of creation.
        fingerprint: The result of `compute_fingerprint` for the annotations.
        channels: The width of the encoder's features.
    """

    def __init__(self, path: str | Path, writable: bool = False) -> None:
        self.path = Path(path)
        self._file = _open_store_file(self.path, writable)
        try:
            self._columns = dict(self._file["photos"])
            self.done: np.ndarray = self._columns["done"][:].astype(bool)
            self.labels: list[str] = [label.lower() for label in self._read_strings("photos/names")]
            self.extractor_config = FeatureExtractorConfig.model_validate_json(self._file.attrs["front_end"])
            self.image_directory = Path(self._file.attrs["images"])
            self.fingerprint: str = self._file.attrs["fingerprint"]
            self.channels: int = self._columns["grid"].shape[-1]
        except (KeyError, OSError, RuntimeError, ValueError) as error:
            self._file.close()
            raise NbtError(f"{self.path}: this store is damaged; copy it again, or prepare a new one") from error
        self._label_ids = {label: index for index, label in enumerate(self.labels)}
        self._uncommitted_rows: list[int] = []
        self._last_commit_time = time.monotonic()

    def __reduce__(self) -> tuple[type, tuple[Path], dict[str, Any]]:
        """Let a data loader worker open the file itself, with the same view of `done` as its parent."""
        return FeatureStore, (self.path,), {"done": self.done}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._commit_rows()
        finally:
            self._file.close()

    @cached_property
    def records(self) -> list[ImageAnnotation]:
        """All annotations, those with an image file first."""
        ids = self._read_strings("records/id")
        splits = self._read_strings("records/split")
        file_names = self._read_strings("records/file")
        has_boxes = self._file["records/boxed"][:]
        captions = self._split_by_record("captions/count", self._read_strings("captions/text"))
        all_labels = self._read_strings("truth/names")[self._file["truth/label"][:]]
        labels = self._split_by_record("truth/count", all_labels)
        boxes = self._split_by_record("truth/count", self._file["truth/xyxy"][:])
        phrases = self._read_phrases() if "phrases" in self._file else [()] * len(ids)
        return [
            ImageAnnotation(
                id=ids[row],
                split=splits[row],
                file=file_names[row],
                width=width,
                height=height,
                captions=tuple(captions[row]),
                ground_truth=Detections.from_ground_truth(boxes[row], tuple(labels[row])),
                has_box_annotations=bool(has_boxes[row]),
                phrases=phrases[row],
            )
            for row, (width, height) in enumerate(self._file["records/size"][:].tolist())
        ]

    @cached_property
    def image_rows(self) -> dict[str, int]:
        """The row of each record id for which `has_image` is true."""
        return {self.records[row].id: row for row in np.flatnonzero(self.done).tolist()}

    def has_image(self, row: int) -> bool:
        """Return whether `row` has features: false if it is annotation-only or was not yet extracted."""
        return row < len(self.done) and bool(self.done[row])

    def restrict_rows(self, done: np.ndarray) -> None:
        """Treat the rows where `done` is false as not yet extracted. The file is not changed."""
        self.done = self.done & done
        self.__dict__.pop("image_rows", None)

    def check_encoder_compatibility(self, other: FeatureExtractorConfig, owner: object) -> None:
        """Raise NbtError unless `other`, the config of the model or store `owner`, has this store's encoder."""
        if not self.extractor_config.has_same_encoder(other):
            raise NbtError(
                f"{self.path}: made with the encoder {self.extractor_config.encoder_signature}, but {owner} with "
                f"{other.encoder_signature}; prepare the store with that encoder"
            )

    def compute_content_digest(self) -> str:
        """Return a digest of the annotations and, in format 2, of the extracted image files."""
        image_digests = self.read_image_digests()
        if image_digests is None:
            return self.fingerprint
        return hashlib.sha256(self.fingerprint.encode() + image_digests[self.done].tobytes()).hexdigest()

    def read_image_digests(self) -> np.ndarray | None:
        """Return the SHA-256 of each image file, uint8 [len(done), 32], or None for a store of format 1."""
        return np.asarray(self._columns["digest"][:]) if "digest" in self._columns else None

    def read_features(self, row: int, true_boxes: bool = False) -> ImageFeatures:
        """Read a row that has an image. With `true_boxes`, its ground truth, if any, replaces the detections."""
        width, height = self._columns["size"][row].tolist()
        if true_boxes and self.records[row].has_box_annotations:
            detections = self.records[row].ground_truth
        else:
            detections = self.read_detections(row)
        zero_shot_embedding = self._columns["zero_shot"][row] if "zero_shot" in self._columns else None
        return ImageFeatures(width, height, detections, self.read_embedding(row), None, zero_shot_embedding)

    def read_detections(self, row: int) -> Detections:
        count = self._columns["count"][row]
        labels = tuple(self.labels[label_id] for label_id in self._columns["label"][row][:count])
        return Detections(self._columns["xyxy"][row][:count], labels, self._columns["score"][row][:count])

    def read_embedding(self, row: int) -> ImageEmbedding:
        return ImageEmbedding(self._columns["grid"][row], self._columns["scale"][row], self.read_global_embedding(row))

    def read_global_embedding(self, row: int) -> np.ndarray:
        """Read the encoder's class token, float16 [channels]."""
        return np.asarray(self._columns["summary"][row])

    def write_features(self, row: int, features: ImageFeatures, image_digest: bytes = UNKNOWN_DIGEST) -> None:
        """Write one image's features. The row is marked as done with the next batch, or when the store is closed."""
        detections = features.detections
        embedding = features.embedding
        if embedding is None:
            raise ValueError("features.embedding is None; a store needs the encoder's output")
        count = len(detections)
        self._columns["size"][row] = features.width, features.height
        self._columns["grid"][row] = embedding.grid
        self._columns["scale"][row] = embedding.scale
        self._columns["summary"][row] = embedding.global_embedding
        self._columns["count"][row] = count
        self._columns["xyxy"][row, :count] = detections.xyxy
        self._columns["label"][row, :count] = [self._label_ids[label] for label in detections.labels]
        self._columns["score"][row, :count] = detections.scores
        if "zero_shot" in self._columns:
            self._columns["zero_shot"][row] = features.zero_shot_embedding
        if "digest" in self._columns:
            self._columns["digest"][row] = np.frombuffer(image_digest, np.uint8)
        self._uncommitted_rows.append(row)
        if time.monotonic() - self._last_commit_time >= _COMMIT_INTERVAL_SECONDS:
            self._commit_rows()

    def invalidate_rows(self, rows: Sequence[int]) -> None:
        """Durably clear the `done` flags of `rows`, so that their features can be overwritten."""
        self._write_done_flags(rows, False)

    def _commit_rows(self) -> None:
        """Sync the rows written since the last commit, and only then mark them as done."""
        rows = self._uncommitted_rows
        self._uncommitted_rows = []
        if rows:
            self._sync_file()
            self._write_done_flags(rows, True)
        self._last_commit_time = time.monotonic()

    def _write_done_flags(self, rows: Sequence[int], is_done: bool) -> None:
        self.done[list(rows)] = is_done
        self._columns["done"][:] = self.done.astype(np.uint8)
        self._sync_file()

    def _sync_file(self) -> None:
        self._file.flush()
        os.fsync(self._file.id.get_vfd_handle())

    def _read_strings(self, name: str) -> np.ndarray:
        return np.asarray(self._file[name].asstr()[:])

    def _split_by_record(self, counts_name: str, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self._file[counts_name][:])[:-1])

    def _read_phrases(self) -> list[tuple[Phrase, ...]]:
        box_indices = iter(self._file["phrases/box"][:].tolist())
        phrases = (
            Phrase(caption_index, start, end, tuple(islice(box_indices, box_count)))
            for caption_index, start, end, box_count in self._file["phrases/head"][:].tolist()
        )
        return [tuple(islice(phrases, count)) for count in self._file["phrases/count"][:].tolist()]


def compute_fingerprint(records: Sequence[ImageAnnotation], image_count: int) -> str:
    """Return a digest of the annotations, which tells whether an existing store was created from them."""
    digest = hashlib.sha256(str(image_count).encode())
    for record in records:
        digest.update(json.dumps([record.id, record.split, record.captions, record.ground_truth.labels]).encode())
        digest.update(record.ground_truth.xyxy.tobytes())
        if record.phrases:
            digest.update(json.dumps(record.phrases).encode())
    return digest.hexdigest()


def create_store(
    path: Path,
    records: Sequence[ImageAnnotation],
    image_count: int,
    extractor: FeatureExtractor,
    image_directory: Path,
) -> None:
    """Write `records` to a new store, and allocate space for the features of the first `image_count` of them."""
    # HDF5 cannot recover from a failed write, so it builds the annotations in memory, and the space is checked first.
    annotations = io.BytesIO()
    with h5py.File(annotations, "w") as file:
        file.attrs.update(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            images=str(image_directory.resolve()),
            fingerprint=compute_fingerprint(records, image_count),
            front_end=extractor.config.model_dump_json(),
            runtime=f"detector: {extractor.detector.precision}; encoder: {extractor.encoder.precision}",
        )
        _write_records(file, records)
        _write_ground_truth(file, records)
        _write_phrases(file, records)
        file["photos/names"] = _to_string_array(extractor.labels)
        file["photos/done"] = np.zeros(image_count, np.uint8)
    columns = _describe_feature_columns(image_count, extractor)
    feature_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in columns.values())
    with write_atomically(path) as temporary_path:
        _check_space(path, temporary_path, len(annotations.getbuffer()) + feature_bytes + _METADATA_BYTES)
        temporary_path.write_bytes(annotations.getbuffer())
        with h5py.File(temporary_path, "r+", locking=False) as file:
            _allocate_columns(file, columns)


def _to_string_array(strings: Sequence[str]) -> np.ndarray:
    return np.array(strings, h5py.string_dtype())


def _write_records(file: h5py.File, records: Sequence[ImageAnnotation]) -> None:
    file["records/id"] = _to_string_array([record.id for record in records])
    file["records/split"] = _to_string_array([record.split for record in records])
    file["records/file"] = _to_string_array([record.file for record in records])
    file["records/size"] = np.array([(record.width, record.height) for record in records], np.int32)
    file["records/boxed"] = np.array([record.has_box_annotations for record in records], np.uint8)
    file["captions/count"] = np.array([len(record.captions) for record in records], np.int32)
    file["captions/text"] = _to_string_array([caption for record in records for caption in record.captions])


def _write_ground_truth(file: h5py.File, records: Sequence[ImageAnnotation]) -> None:
    labels = [label for record in records for label in record.ground_truth.labels]
    label_ids = {label: index for index, label in enumerate(sorted(set(labels)))}
    file["truth/names"] = _to_string_array(list(label_ids))
    file["truth/count"] = np.array([len(record.ground_truth) for record in records], np.int32)
    file["truth/label"] = np.array([label_ids[label] for label in labels], np.int32)
    file["truth/xyxy"] = np.concatenate([record.ground_truth.xyxy for record in records])


def _write_phrases(file: h5py.File, records: Sequence[ImageAnnotation]) -> None:
    phrases = [phrase for record in records for phrase in record.phrases]
    if not phrases:
        return
    heads = [(phrase.caption, phrase.start, phrase.end, len(phrase.boxes)) for phrase in phrases]
    file["phrases/count"] = np.array([len(record.phrases) for record in records], np.int32)
    file["phrases/head"] = np.array(heads, np.int32)
    file["phrases/box"] = np.array([box for phrase in phrases for box in phrase.boxes], np.int32)


def _describe_feature_columns(image_count: int, extractor: FeatureExtractor) -> _ColumnTypes:
    grid_shape = extractor.encoder.grid_shape
    row_types: _ColumnTypes = {
        "digest": ((len(UNKNOWN_DIGEST),), np.uint8),
        "size": ((2,), np.int32),
        "grid": (grid_shape, np.int8),
        "scale": (grid_shape[:2], np.float16),
        "summary": (grid_shape[2:], np.float16),
        "count": ((), np.int32),
        "xyxy": ((MAX_DETECTIONS, 4), np.float32),
        "label": ((MAX_DETECTIONS,), np.int32),
        "score": ((MAX_DETECTIONS,), np.float32),
    }
    if extractor.config.noun_detector:
        row_types["zero_shot"] = ((EMBEDDING_SIZE,), np.float16)
    return {name: ((image_count, *row_shape), dtype) for name, (row_shape, dtype) in row_types.items()}


def _check_space(path: Path, temporary_path: Path, byte_count: int) -> None:
    """Raise NbtError unless the disk and the file size limit allow `temporary_path` to have `byte_count` bytes."""
    requirement = f"{path}: the store needs {byte_count / 1e6:,.1f} MB"
    free_bytes = shutil.disk_usage(temporary_path.parent).free
    if free_bytes < byte_count:
        raise NbtError(f"{requirement}, but {free_bytes / 1e6:,.1f} MB are free; free space or use another disk")
    try:
        with temporary_path.open("wb") as file:
            file.truncate(byte_count)
    except OSError as error:
        raise NbtError(f"{requirement}, but cannot be written ({error.strerror}); use another output path") from error


def _allocate_columns(file: h5py.File, columns: _ColumnTypes) -> None:
    for name, (shape, dtype) in columns.items():
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        file.create_dataset(f"photos/{name}", shape, dtype, dcpl=properties, fill_time="never")


def _open_store_file(path: Path, writable: bool) -> h5py.File:
    """Open the HDF5 file and check its format. HDF5's own locking is off: it needs flock, and excludes readers."""
    remedy = "give a store that nbt prepare wrote"
    try:
        file = h5py.File(path, "r+" if writable else "r", locking=False)
    except FileNotFoundError as error:
        raise NbtError(f"{path}: no such store; create one with nbt prepare") from error
    except OSError as error:
        if "truncated" in str(error):
            raise NbtError(f"{path}: this store is truncated; copy it again, or prepare a new one") from error
        cause = os.strerror(error.errno) if error.errno else "not an HDF5 file, or a damaged one"
        raise NbtError(f"{path}: cannot open it as a store ({cause}); {remedy}") from error
    format_name = file.attrs.get("format")
    version = file.attrs.get("format_version")
    if format_name == FORMAT and version in range(1, FORMAT_VERSION + 1):
        return file
    file.close()
    if format_name != FORMAT:
        raise NbtError(f"{path}: an HDF5 file, but not a store; {remedy}")
    raise NbtError(f"{path}: store format {version} is newer than this release reads ({FORMAT_VERSION}); upgrade nbt")
