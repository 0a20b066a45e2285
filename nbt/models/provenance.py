"""What a model file records about its training: the history of its stages, and the set of training images.

A model file is meant to be shared, so neither record is written with a file name, a store name or a local path.
"""

import hashlib
import json
import logging
import re
import unicodedata
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_serializer

from nbt.data.annotations import ImageAnnotation

logger = logging.getLogger(__name__)

_SALT_BYTES = 16
_HASH_BYTES = 8
_COCO_2014_NAME = re.compile(r"COCO_(?:train|val)2014_(\d{12})\.\w+", re.IGNORECASE)
_COCO_2017_NAME = re.compile(r"(\d{12})\.\w+")
# SHA-256 of `trained_ids` in the shipped models of formats 1 to 3, whose ids are known to be COCO's.
_SHIPPED_IDS_DIGEST = "4aa33ec93e0509b8e9a181f8df1caa0cd409ca68c911b79407e160cb7fdbce22"
# The only text settings that a history is written with. Any other text could be a path.
_PUBLIC_TEXT_SETTINGS = frozenset({"optimizer", "task"})


class _HistoryRecord(BaseModel):
    """Unknown keys are ignored: formats 1 to 3 also list the names of the training stores."""

    model_config = ConfigDict(extra="ignore", frozen=True, populate_by_name=True)


def _map_stored_key(key: str, **field_options: Any) -> Any:
    """Declare a field that the header stores under `key`."""
    return Field(validation_alias=key, serialization_alias=key, **field_options)


class ConsensusHistory(_HistoryRecord):
    """The fit of a model's consensus reranker."""

    image_count: int = _map_stored_key("photos")
    validation_scores: dict[str, int | float | None] = _map_stored_key("val")


class TrainingHistory(_HistoryRecord):
    """One training stage, stored as the header's `training`.

    Attributes:
        held_out: Categories that no training caption of this or an earlier stage mentions.
        dataset_statistics: Record, caption and object word counts for each kind of record.
        config: The stage's training settings. Settings that were added after the model's release are absent.
        step: The step of the saved checkpoint.
        loss: The mean training loss between the previous validation and `step`.
        validation_scores: The scores at `step`.
        base: The history of the model that this stage started from.
        consensus: The fit of the reranker, if the model has one.
    """

    held_out: list[str] = _map_stored_key("held_out", default_factory=list)
    dataset_statistics: dict[str, dict[str, int]] = _map_stored_key("data", default_factory=dict)
    config: dict[str, Any] = _map_stored_key("config", default_factory=dict)
    step: int | None = _map_stored_key("step", default=None)
    loss: float | None = _map_stored_key("loss", default=None)
    validation_scores: dict[str, int | float | None] = _map_stored_key("val", default_factory=dict)
    base: "TrainingHistory | None" = _map_stored_key("from", default=None)
    consensus: ConsensusHistory | None = _map_stored_key("consensus", default=None)

    @field_serializer("config")
    def _serialize_config(self, config: dict[str, Any]) -> dict[str, Any]:
        return _remove_text_settings(config)


@dataclass(frozen=True)
class SaltedHashSet:
    """A set of strings that supports membership tests but does not list its members."""

    salt: bytes
    hashes: bytes  # sorted and concatenated, `_HASH_BYTES` each

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        """Hash `strings`. The salt is a digest of the whole set: unique to it, yet the same in a repeated run."""
        members = sorted(set(strings))
        salt = hashlib.blake2b(json.dumps(members).encode(), digest_size=_SALT_BYTES).digest()
        return cls(salt, b"".join(sorted(_hash_string(member, salt) for member in members)))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) < _SALT_BYTES or len(data) % _HASH_BYTES:
            raise ValueError(f"a hash set has {len(data)} bytes; expected a salt and {_HASH_BYTES}-byte hashes")
        return cls(data[:_SALT_BYTES], data[_SALT_BYTES:])

    def to_bytes(self) -> bytes:
        return self.salt + self.hashes

    def __contains__(self, string: str) -> bool:
        return _hash_string(string, self.salt) in self._hash_index

    @cached_property
    def _hash_index(self) -> frozenset[bytes]:
        return frozenset(self.hashes[start : start + _HASH_BYTES] for start in range(0, len(self.hashes), _HASH_BYTES))


@dataclass(frozen=True)
class TrainingSet:
    """The images that a model was trained on, for the train/test overlap check. docs/formats.md has the rules.

    Attributes:
        packed_ids: A zlib-compressed JSON list of ids, which is unpacked only on demand.
        has_private_ids: False if `packed_ids` holds only ids of public COCO images. True for a user's model of
            formats 1 to 3, whose ids may be file names.
        hash_sets: The salted hashes of every other image's keys, one set for each training stage.
    """

    packed_ids: bytes = zlib.compress(b"[]")
    has_private_ids: bool = False
    hash_sets: tuple[SaltedHashSet, ...] = ()

    @cached_property
    def listed_ids(self) -> frozenset[str]:
        """The ids that are recorded without hashing."""
        return frozenset(json.loads(zlib.decompress(self.packed_ids)))

    def add_images(self, annotations: Iterable[ImageAnnotation]) -> "TrainingSet":
        """Return a training set that also holds the images of `annotations`."""
        training_set = self._hash_private_ids()
        coco_ids = set(training_set.listed_ids)
        keys: set[str] = set()
        for annotation in annotations:
            if coco_id := _parse_coco_id(annotation.file, _COCO_2014_NAME):
                coco_ids.add(coco_id)
            else:
                keys.update(_build_stored_keys(annotation))
        packed_ids = zlib.compress(json.dumps(sorted(coco_ids)).encode())
        return replace(training_set, packed_ids=packed_ids)._add_keys(keys)

    def find_overlap(self, annotations: Iterable[ImageAnnotation]) -> list[str]:
        """Return the ids of the `annotations` whose images are in this training set, in their given order."""
        training_set = self._hash_private_ids()
        overlap_ids = []
        unverified_count = 0
        for annotation in annotations:
            if training_set._contains_image(annotation):
                overlap_ids.append(annotation.id)
            elif training_set._contains_key(f"id:{annotation.id}"):
                unverified_count += 1
        if unverified_count:
            logger.warning(
                "%d images have the numeric id of a training image whose file name the model does not record; "
                "they are treated as different images, because ids from separate files need not agree",
                unverified_count,
            )
        return overlap_ids

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the uint8 arrays of format 4, in which every private id is hashed."""
        training_set = self._hash_private_ids()
        buffers = {"coco_ids": training_set.packed_ids}
        for index, hash_set in enumerate(training_set.hash_sets):
            buffers[f"hashes.{index}"] = hash_set.to_bytes()
        return {name: np.frombuffer(buffer, np.uint8) for name, buffer in buffers.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Invert `to_arrays`."""
        hash_sets = (SaltedHashSet.from_bytes(arrays[f"hashes.{index}"].tobytes()) for index in range(len(arrays) - 1))
        return cls(arrays["coco_ids"].tobytes(), hash_sets=tuple(hash_sets))

    @classmethod
    def from_packed_ids(cls, packed_ids: bytes) -> Self:
        """Read the `trained_ids` tensor of formats 1 to 3."""
        return cls(packed_ids, has_private_ids=hashlib.sha256(packed_ids).hexdigest() != _SHIPPED_IDS_DIGEST)

    def _hash_private_ids(self) -> "TrainingSet":
        """Return an equivalent training set whose `listed_ids` are all COCO's."""
        if not self.has_private_ids:
            return self
        return TrainingSet(hash_sets=self.hash_sets)._add_keys({f"id:{image_id}" for image_id in self.listed_ids})

    def _add_keys(self, keys: set[str]) -> "TrainingSet":
        new_keys = [key for key in keys if not self._contains_key(key)]
        if not new_keys:
            return self
        return replace(self, hash_sets=(*self.hash_sets, SaltedHashSet.from_strings(new_keys)))

    def _contains_key(self, key: str) -> bool:
        return any(key in hash_set for hash_set in self.hash_sets)

    def _contains_image(self, annotation: ImageAnnotation) -> bool:
        coco_id = _parse_coco_id(annotation.file, _COCO_2014_NAME) or _parse_coco_id(annotation.file, _COCO_2017_NAME)
        return coco_id in self.listed_ids or any(map(self._contains_key, _build_query_keys(annotation, coco_id)))


def _remove_text_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the numbers, booleans and nulls of nested `settings`, and the text of `_PUBLIC_TEXT_SETTINGS`."""
    public_settings: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            public_settings[key] = _remove_text_settings(value)
        elif isinstance(value, int | float | None) or key in _PUBLIC_TEXT_SETTINGS:
            public_settings[key] = value
    return public_settings


def _hash_string(string: str, salt: bytes) -> bytes:
    data = unicodedata.normalize("NFC", string).encode(errors="surrogatepass")
    return hashlib.blake2b(data, key=salt, digest_size=_HASH_BYTES).digest()


def _list_path_suffixes(file_name: str) -> list[str]:
    """Return ["a/b/c.jpg", "b/c.jpg", "c.jpg"] for "a/b/c.jpg", and [] for an empty name."""
    parts = PurePosixPath(file_name.replace("\\", "/").lstrip("/")).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _parse_coco_id(file_name: str, pattern: re.Pattern[str]) -> str | None:
    match = pattern.fullmatch(file_name.replace("\\", "/").rpartition("/")[2])
    return str(int(match[1])) if match else None


def _build_stored_keys(annotation: ImageAnnotation) -> list[str]:
    """Return the keys of a training image: its path and that path's suffixes, or its id if it has no file name."""
    suffixes = _list_path_suffixes(annotation.file)
    if not suffixes:
        return [f"id:{annotation.id}"]
    return [f"path:{suffixes[0]}", *(f"suffix:{suffix}" for suffix in suffixes[1:])]


def _build_query_keys(annotation: ImageAnnotation, coco_id: str | None) -> list[str]:
    """Return the stored keys of which any one identifies `annotation` as a training image.

    Two paths match if one is a suffix of the other, so the choice of the image directory does not matter, and
    "train/1.jpg" still differs from "test/1.jpg".
    """
    suffixes = _list_path_suffixes(annotation.file)
    if coco_2014_id := _parse_coco_id(annotation.file, _COCO_2014_NAME):
        suffixes = [f"{coco_2014_id:0>12}.jpg"]  # the same image's name in COCO 2017
    keys = [f"path:{suffix}" for suffix in suffixes]
    keys += [f"suffix:{path}" for path in suffixes[:1]]

    # Images that were recorded by id alone. The id of a table's or a directory's image is its file name.
    keys += [f"id:{suffix}" for suffix in suffixes if not suffix.isdecimal()]
    if coco_id:
        keys.append(f"id:{coco_id}")
    if annotation.is_training or not annotation.id.isdecimal():
        keys.append(f"id:{annotation.id}")
    return keys
