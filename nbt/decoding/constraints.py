"""Resolving a request into a `SearchSpace`: the regions that the network sees, and those that it must name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nbt.data.regions import select_region_indices
from nbt.decoding.request import CaptionRequest
from nbt.decoding.vocabulary_filter import VocabularyFilter
from nbt.errors import NbtError, format_truncated_list
from nbt.io.boxes import convert_to_detections
from nbt.models.base import CaptionModel
from nbt.structures import MIN_IOU, Detections, compute_box_iou, normalize_label
from nbt.text.english import pluralize_noun, singularize_noun
from nbt.text.nouns import get_default_taxonomy

MAX_CONSTRAINTS = 6  # The search keeps one beam for each subset of the constraints.
MAX_USER_REGIONS = 100  # The network sees at most this many of the user's boxes.
MIN_SUBJECT_SCORE = 0.8
UNKNOWN_COUNT = 0  # the `RegionConstraint.count` of one box with a plural label, such as "dogs"


@dataclass(frozen=True)
class RegionConstraint:
    """The caption must point at one of `region_indices`.

    Attributes:
        region_indices: Indices of regions that share a label.
        name: The name that must fill the slot, or None to let the network choose.
        count: The number of objects, which fixes the slot's plurality and makes the slot refer to all the regions.
            None lets the network choose the plurality.
    """

    region_indices: tuple[int, ...]
    name: str | None = None
    count: int | None = None


@dataclass(frozen=True)
class SearchSpace:
    """What one caption may and must contain. All indices refer to `regions`.

    Attributes:
        regions: The N regions that the network sees.
        constraints: The J constraints that the caption must satisfy.
        user_confirmed_indices: The regions that the user asserts to be correct, whatever their scores.
        vocabulary_filter: The words and names that the caption must not contain.
        subject: The open-vocabulary noun that is the only constraint, if the request had none of its own.
        word_penalties: Log-domain penalties [V] for the text words, if the image has such a subject or is unfamiliar.
        subject_word_ids: The text words that would be a second name for that subject.
        supported_genders: Whether the image's evidence allows male names, and female names.
    """

    regions: Detections
    constraints: tuple[RegionConstraint, ...] = ()
    user_confirmed_indices: tuple[int, ...] = ()
    vocabulary_filter: VocabularyFilter = field(default_factory=VocabularyFilter)
    subject: str | None = None
    word_penalties: np.ndarray | None = None
    subject_word_ids: tuple[int, ...] = ()
    supported_genders: tuple[bool, bool] = (True, True)

    @property
    def input_regions(self) -> Detections:
        """`regions` as the network's input, in which each user-confirmed region has a score of 1."""
        scores = self.regions.scores.copy()
        scores[list(self.user_confirmed_indices)] = 1
        return replace(self.regions, scores=scores)


def build_search_space(
    request: CaptionRequest, network: CaptionModel, vocabulary_filter: VocabularyFilter
) -> SearchSpace:
    """Select the regions of `request`, and turn its `boxes`, `mention` and `top_detections` into constraints.

    Raises:
        NbtError: No caption can satisfy the request. The message names the image.
    """
    return _SearchSpaceBuilder(request, network, vocabulary_filter).build_space()


def check_pointer_support(network: CaptionModel, subject: str) -> None:
    """Raise an NbtError about `subject` if `network` cannot satisfy region constraints."""
    if not network.has_pointer:
        raise NbtError(
            f"{subject}: the {network.config.arch} architecture has no pointer, so it cannot be constrained to name a "
            "region; remove mention and boxes, or use a model of the nbt architecture"
        )


class _SearchSpaceBuilder:
    """Works on indices into the candidates: all detections, followed by the user's boxes."""

    def __init__(self, request: CaptionRequest, network: CaptionModel, vocabulary_filter: VocabularyFilter) -> None:
        self._request = request
        self._network = network
        self._vocabulary = network.vocabulary
        self._filter = vocabulary_filter

        detections = request.features.detections
        user_boxes = self._select_user_boxes()
        user_labels = tuple(map(self._normalize_name, user_boxes.labels))
        self._candidates = Detections(
            xyxy=np.concatenate([detections.xyxy, user_boxes.xyxy]),
            labels=(*map(self._generalize_label, detections.labels), *user_labels),
            scores=np.concatenate([detections.scores, user_boxes.scores]),
        )
        self._user_indices = list(range(len(detections), len(self._candidates)))
        self._plural_user_labels = {
            label
            for label, original_label in zip(user_labels, user_boxes.labels, strict=True)
            if self._is_plural(original_label)
        }

    def build_space(self) -> SearchSpace:
        mentioned = self._convert_region_numbers(item for item in self._request.mention if isinstance(item, int))
        dropped = self._convert_region_numbers(self._request.drop)
        available = self._find_available_detections(mentioned, dropped)
        selected = self._select_detections(available, [*mentioned, *dropped])

        constraints = [*self._build_user_box_constraints(), *self._build_region_constraints(mentioned)]
        visible = list(dict.fromkeys([*self._user_indices, *mentioned, *selected]))
        words = (normalize_label(item) for item in self._request.mention if isinstance(item, str))
        for word in dict.fromkeys(words):
            self._merge_constraint(constraints, self._build_word_constraint(word, visible, available))
        confirmed = {*self._user_indices, *mentioned, *(constraint.region_indices[0] for constraint in constraints)}

        required = [index for constraint in constraints for index in constraint.region_indices]
        kept = list(dict.fromkeys([*self._user_indices, *required, *selected]))
        for constraint in self._build_top_detection_constraints(selected):
            self._merge_constraint(constraints, constraint)
        self._check_constraints(constraints)
        subject = None if constraints else self._find_subject(selected)
        if subject:
            indices = self._group_by_label(selected)[subject]
            is_singular = len(indices) == 1 and subject not in self._vocabulary.uncountable_nouns
            constraints = [RegionConstraint(indices, count=1 if is_singular else None)]
        return replace(self._build_reindexed_space(kept, constraints, confirmed), subject=subject)

    def _select_user_boxes(self) -> Detections:
        """Return up to `MAX_USER_REGIONS` of the request's boxes, by descending score and then area."""
        features = self._request.features
        boxes = convert_to_detections(self._request.boxes, features.width, features.height, self._request.image_name)
        order = np.lexsort((-boxes.areas, -boxes.scores))
        ranked = boxes.select_indices(order[boxes.scores[order] >= self._network.config.regions.min_score])

        # Keep the best box of each required label, so that many boxes of one label cannot displace another label.
        best_index_by_label: dict[str, int] = {}
        for index, label in enumerate(ranked.labels):
            best_index_by_label.setdefault(label, index)
        reserved_indices = list(best_index_by_label.values())[:MAX_CONSTRAINTS]
        by_priority = dict.fromkeys([*reserved_indices, *range(len(ranked))])
        return ranked.select_indices(sorted(list(by_priority)[:MAX_USER_REGIONS]))

    def _convert_region_numbers(self, numbers: Iterable[int]) -> list[int]:
        """Return the candidate index of each distinct region number."""
        region_count = len(self._request.features.detections)
        indices = []
        for number in dict.fromkeys(numbers):
            if not 1 <= number <= region_count:
                raise self._build_error(
                    f"has {region_count} regions, and none is number {number}; "
                    "use a number from the regions in the caption's details"
                )
            indices.append(number - 1)
        return indices

    def _find_available_detections(self, mentioned: list[int], dropped: list[int]) -> list[int]:
        """Return the detections that are neither `dropped` nor, unless `mentioned`, replaced by a user's box."""
        detections = self._request.features.detections
        overlaps = compute_box_iou(detections.xyxy, self._candidates.xyxy[self._user_indices])
        is_available = ~(overlaps > MIN_IOU).any(1)
        is_available[mentioned] = True
        is_available[dropped] = False
        return np.flatnonzero(is_available).tolist()

    def _select_detections(self, available: list[int], referenced: list[int]) -> list[int]:
        """Apply the network's region selection to `available`, and omit the duplicates of `referenced` regions."""
        positions = select_region_indices(self._candidates.select_indices(available), self._network.config.regions)
        selected = [available[position] for position in positions]
        return [index for index in selected if not self._is_duplicate(index, referenced)]

    def _is_duplicate(self, index: int, other_indices: list[int]) -> bool:
        """Return whether candidate `index` is a second detection of the same object as one of `other_indices`."""
        labels = self._candidates.labels
        same_label = [other for other in other_indices if other != index and labels[other] == labels[index]]
        if not same_label:
            return False
        overlaps = compute_box_iou(self._candidates.xyxy[[index]], self._candidates.xyxy[same_label])
        return bool((overlaps > MIN_IOU).any())

    def _build_user_box_constraints(self) -> list[RegionConstraint]:
        """Require the first `MAX_CONSTRAINTS` labels of the user's boxes, verbatim and with their box counts."""
        constraints = []
        for label, indices in self._group_by_label(self._user_indices).items():
            is_group_box = len(indices) == 1 and label in self._plural_user_labels
            constraints.append(RegionConstraint(indices, label, UNKNOWN_COUNT if is_group_box else len(indices)))
        return constraints[:MAX_CONSTRAINTS]

    def _build_region_constraints(self, mentioned: list[int]) -> list[RegionConstraint]:
        """Require the `mentioned` regions. Several regions of one label become one plural slot."""
        groups = self._group_by_label(mentioned).values()
        return [RegionConstraint(indices, count=len(indices) if len(indices) > 1 else None) for indices in groups]

    def _build_word_constraint(self, word: str, visible: list[int], available: list[int]) -> RegionConstraint:
        """Require a region whose label is `word` or a hyponym of it or, failing that, has `word` among its names."""
        name = self._normalize_name(word) if word else ""
        categories = self._vocabulary.categories
        indices = self._find_regions(lambda label: label == name or self._is_hyponym(label, name), visible, available)
        if indices:
            return RegionConstraint(indices)
        indices = self._find_regions(lambda label: name in categories.get(label, ()), visible, available)
        if indices:
            return RegionConstraint(indices, name)
        labels = dict.fromkeys(self._candidates.labels[index] for index in [*visible, *available])
        detected = format_truncated_list(list(labels)) or "nothing"
        raise self._build_error(f"no '{word}' was detected, only {detected}; mention one of those, or give it a box")

    def _is_hyponym(self, label: str, name: str) -> bool:
        return label in self._vocabulary.noun_categories and name in get_default_taxonomy().list_ancestors(label)

    def _find_regions(
        self, is_matching_label: Callable[[str], bool], visible: list[int], available: list[int]
    ) -> tuple[int, ...]:
        """Return all `visible` candidates with a matching label or, if there is none, the first `available` one."""
        labels = self._candidates.labels
        matches = [index for index in visible if is_matching_label(labels[index])]
        if not matches:
            matches = [index for index in available if is_matching_label(labels[index])][:1]
        return tuple(matches)

    def _build_top_detection_constraints(self, selected: list[int]) -> list[RegionConstraint]:
        if self._request.top_detections is None:
            return []
        groups = self._request.top_detections.select_region_groups(self._candidates.select_indices(selected))
        return [RegionConstraint(tuple(selected[position] for position in group)) for group in groups]

    def _find_subject(self, selected: list[int]) -> str | None:
        """Return the best-scoring noun from outside the detector's categories, unless the request avoids it."""
        for index in selected if self._network.has_pointer and self._vocabulary.is_zero_shot else ():
            label = self._candidates.labels[index]
            is_noun = self._vocabulary.noun_categories.get(label) == label
            if is_noun and self._filter.is_allowed(label) and self._candidates.scores[index] >= MIN_SUBJECT_SCORE:
                return label
        return None

    def _generalize_label(self, label: str) -> str:
        """Return a detection's `label`, or its category or neutral form if the request excludes the label itself.

        A network that was trained on named regions saw categories only, and chooses their names itself.
        """
        category = self._vocabulary.get_category(label)
        is_allowed = self._filter.is_allowed(label) and self._filter.is_allowed(category)
        if not is_allowed or not self._vocabulary.is_zero_shot:
            label = category
        return self._filter.get_replacement(label)

    def _merge_constraint(self, constraints: list[RegionConstraint], new: RegionConstraint) -> None:
        """Append `new` to `constraints`. If one of them shares a region with it, only give that one its name."""
        for position, existing in enumerate(constraints):
            if set(existing.region_indices).isdisjoint(new.region_indices):
                continue
            if existing.name and new.name and existing.name != new.name:
                raise self._build_error(f"'{existing.name}' and '{new.name}' could be the same region; give each a box")
            constraints[position] = replace(existing, name=existing.name or new.name)
            return
        constraints.append(new)

    def _check_constraints(self, constraints: list[RegionConstraint]) -> None:
        if constraints:
            check_pointer_support(self._network, self._request.image_name)
        if len(constraints) > MAX_CONSTRAINTS:
            raise self._build_error(
                f"requires {len(constraints)} objects, but the limit is {MAX_CONSTRAINTS}; remove a mention or a box"
            )
        for constraint in constraints:
            label = self._candidates.labels[constraint.region_indices[0]]
            if not self._filter.get_allowed_names(self._vocabulary, label, constraint.name):
                raise self._build_error(
                    f"'{constraint.name or label}' must be named, and is avoided; remove one of the two options"
                )

    def _build_reindexed_space(
        self, kept: list[int], constraints: list[RegionConstraint], confirmed: set[int]
    ) -> SearchSpace:
        """Build the space of the `kept` candidates, converting candidate indices to region indices."""
        region_index_of = {candidate_index: region_index for region_index, candidate_index in enumerate(kept)}
        reindexed = []
        for constraint in constraints:
            region_indices = tuple(region_index_of[index] for index in constraint.region_indices)
            reindexed.append(replace(constraint, region_indices=region_indices))
        return SearchSpace(
            regions=self._candidates.select_indices(kept),
            constraints=tuple(reindexed),
            user_confirmed_indices=tuple(region_index_of[index] for index in confirmed),
            vocabulary_filter=self._filter,
        )

    def _group_by_label(self, indices: Sequence[int]) -> dict[str, tuple[int, ...]]:
        groups = defaultdict(list)
        for index in indices:
            groups[self._candidates.labels[index]].append(index)
        return {label: tuple(group) for label, group in groups.items()}

    def _normalize_name(self, text: str) -> str:
        """Return the singular of a user's label or name, made gender-neutral if the request asks for that."""
        return self._filter.get_replacement(self._singularize_name(text))

    def _singularize_name(self, text: str) -> str:
        if text in self._vocabulary.name_ids:
            return text
        if text in self._vocabulary.plurals:
            return self._vocabulary.names[self._vocabulary.plurals.index(text)]
        *modifiers, head = text.split()
        return " ".join([*modifiers, singularize_noun(head)])

    def _is_plural(self, text: str) -> bool:
        """Return whether `text` is a plural such as "dogs", or a noun without a singular such as "skis"."""
        return self._singularize_name(text) != text or (text.endswith("s") and pluralize_noun(text) == text)

    def _build_error(self, message: str) -> NbtError:
        return NbtError(f"{self._request.image_name}: {message}")
