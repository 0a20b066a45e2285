"""Collating the search spaces of a batch into the masks that beam search and sampling apply."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbt.decoding.constraints import SearchSpace
from nbt.models.base import CaptionModel
from nbt.text.vocabulary import UNKNOWN, Vocabulary

ANY_PLURALITY, SINGULAR, PLURAL = -1, 0, 1  # The last two are the classes of the network's plurality head.

_REPEATABLE_LABEL = "person"  # Its names differ ("a man and a woman"); other labels would give "a cup and a cup".


class ConstraintTensors(NamedTuple):
    """The search spaces of B requests, padded to N regions and J constraints."""

    banned_words: Tensor  # bool [B, V]
    banned_regions: Tensor  # bool [B, N]: the regions without an allowed name, including padding
    allowed_names: Tensor  # bool [B, N, K]: the names that may fill each region's slot
    exclusion_mask: Tensor  # bool [B, N, N]: pointing at region i makes the regions in row i unavailable
    required_regions: Tensor  # bool [B, J, N]: each constraint's regions; an empty row is satisfied from the start
    plurality: Tensor  # long [B, N]: SINGULAR, PLURAL or ANY_PLURALITY
    is_neutral: Tensor  # bool [B]
    word_penalties: Tensor  # [B, V]
    has_evidence: Tensor  # bool [B]: whether the request has word penalties
    subject_words: Tensor  # bool [B, V]
    supported_genders: Tensor  # bool [B, 2]


def build_constraint_tensors(
    network: CaptionModel, spaces: Sequence[SearchSpace], ground_objects: bool = True
) -> ConstraintTensors:
    """Collate `spaces` on the device of `network`, whose vocabulary must include all of their labels.

    With `ground_objects`, the text words that name an object are banned, provided that the network has a pointer.
    """
    vocabulary = network.vocabulary
    batch_size = len(spaces)
    region_count = max(1, *(len(space.regions) for space in spaces))
    constraint_count = max(len(space.constraints) for space in spaces)

    banned_words = np.zeros((batch_size, len(vocabulary.words)), bool)
    allowed_names = np.zeros((batch_size, region_count, len(vocabulary.names)), bool)
    exclusion_mask = np.tile(np.eye(region_count, dtype=bool), (batch_size, 1, 1))
    required_regions = np.zeros((batch_size, constraint_count, region_count), bool)
    plurality = np.full((batch_size, region_count), ANY_PLURALITY)
    word_penalties = np.zeros(banned_words.shape, np.float32)
    subject_words = np.zeros_like(banned_words)
    for row, space in enumerate(spaces):
        subject_words[row, list(space.subject_word_ids)] = True
        if space.word_penalties is not None:
            word_penalties[row] = space.word_penalties
        banned_words[row, [UNKNOWN, *space.vocabulary_filter.banned_word_ids]] = True
        if not network.has_pointer:
            continue
        if ground_objects:
            banned_words[row, vocabulary.object_word_ids] = True
            banned_words[row, vocabulary.get_word_ids(space.regions.labels)] = True
        _fill_allowed_names(allowed_names[row], space, vocabulary)
        _fill_exclusion_mask(exclusion_mask[row], space)
        for index, label in enumerate(space.regions.labels):
            if label in vocabulary.uncountable_nouns:
                plurality[row, index] = PLURAL if vocabulary.uncountable_nouns[label] else SINGULAR
        for constraint_index, constraint in enumerate(space.constraints):
            required_regions[row, constraint_index, constraint.region_indices] = True
            if constraint.count is not None:
                plurality[row, constraint.region_indices] = SINGULAR if constraint.count == 1 else PLURAL

    banned_regions = ~allowed_names.any(-1)
    is_neutral = np.array([bool(space.vocabulary_filter.neutral_words) for space in spaces])
    has_evidence = np.array([space.word_penalties is not None for space in spaces])
    supported_genders = np.array([space.supported_genders for space in spaces])
    masks = (banned_words, banned_regions, allowed_names, exclusion_mask, required_regions)
    arrays = (*masks, plurality, is_neutral, word_penalties, has_evidence, subject_words, supported_genders)
    return ConstraintTensors(*(torch.from_numpy(array).to(network.device) for array in arrays))


def _fill_allowed_names(mask: np.ndarray, space: SearchSpace, vocabulary: Vocabulary) -> None:
    """Fill `mask` [N, K]. An unconstrained region gets no name if a constraint covers another region of its label."""
    required_names: dict[int, str | None] = {}
    for constraint in space.constraints:
        required_names |= dict.fromkeys(constraint.region_indices, constraint.name)
    reserved_labels = {space.regions.labels[index] for index in required_names} - {_REPEATABLE_LABEL}

    indices_by_slot_type: dict[tuple[str, str | None], list[int]] = {}
    for index, label in enumerate(space.regions.labels):
        if index in required_names or label not in reserved_labels:
            indices_by_slot_type.setdefault((label, required_names.get(index)), []).append(index)
    for (label, required_name), indices in indices_by_slot_type.items():
        names = space.vocabulary_filter.get_allowed_names(vocabulary, label, required_name)
        mask[np.ix_(indices, [vocabulary.name_ids[name] for name in names])] = True


def _fill_exclusion_mask(mask: np.ndarray, space: SearchSpace) -> None:
    """Fill `mask` [N, N]. A slot excludes the other regions of its label, and those that its count includes."""
    labels = np.array(space.regions.labels, str)
    mask[: len(labels), : len(labels)] |= (labels[:, None] == labels) & (labels != _REPEATABLE_LABEL)
    for constraint in space.constraints:
        if constraint.count is not None:
            mask[np.ix_(constraint.region_indices, constraint.region_indices)] = True
