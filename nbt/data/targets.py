"""Training targets: grounding a caption's object words in an image's regions, and encoding it as token ids.

Shapes follow the legend in nbt/data/regions.py.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbt.data.annotations import ImageAnnotation
from nbt.structures import MIN_IOU, Detections, compute_box_iou
from nbt.text.english import singularize_noun
from nbt.text.lexicon import Lexicon, Token
from nbt.text.tokenization import tokenize_caption
from nbt.text.vocabulary import END, UNKNOWN, Vocabulary

PADDING = -1


class GroundedCaption(NamedTuple):
    """A parsed caption with the regions that ground its object words."""

    tokens: list[Token]
    regions: dict[int, list[int]]  # region indices by the index of each object word in `tokens`


class CaptionTarget(NamedTuple):
    """One encoded caption."""

    tokens: np.ndarray  # int32 [T], including the final END
    positive_pairs: np.ndarray  # int16 [pairs, 2]: the step of a slot, and the index of a region that grounds it


class TargetBatch(NamedTuple):
    """Collated `CaptionTarget`s."""

    tokens: Tensor  # long [B, T]: words and slots, then END, then PADDING
    positive_mask: Tensor  # bool [B, T, N], True for the regions that ground each slot

    def to(self, device: torch.device) -> "TargetBatch":
        return TargetBatch(*(tensor.to(device) for tensor in self))


def match_regions(regions: Detections, ground_truth: Detections, detectable_labels: Container[str]) -> np.ndarray:
    """Return bool [N, len(ground_truth)]: whether each of `regions` matches each `ground_truth` box.

    They match if their IoU is over `MIN_IOU` and their labels agree. A box whose label is not among the
    `detectable_labels` matches regions of any label.
    """
    is_match = compute_box_iou(regions.xyxy, ground_truth.xyxy) > MIN_IOU
    for region, box in np.argwhere(is_match).tolist():
        label = ground_truth.labels[box]
        if label != regions.labels[region] and label in detectable_labels:
            is_match[region, box] = False
    return is_match


def ground_by_label(
    captions: Sequence[str],
    regions: Detections,
    ground_truth: Detections,
    lexicon: Lexicon,
    detectable_labels: Container[str],
) -> list[GroundedCaption]:
    """Ground each object word of `captions` in the `regions` that match a `ground_truth` box of its category."""
    regions_by_label = defaultdict(set)
    for region, box in np.argwhere(match_regions(regions, ground_truth, detectable_labels)).tolist():
        regions_by_label[ground_truth.labels[box]].add(region)

    grounded_captions = []
    for caption in captions:
        tokens = lexicon.parse_caption(caption)
        regions_by_step = {}
        for step, token in enumerate(tokens):
            if token.name:
                region_sets = (regions_by_label[label] for label in lexicon.categories_by_name[token.name])
                regions_by_step[step] = sorted(set().union(*region_sets))
        grounded_captions.append(GroundedCaption(tokens, regions_by_step))
    return grounded_captions


def ground_by_phrase(annotation: ImageAnnotation, regions: Detections, lexicon: Lexicon) -> list[GroundedCaption]:
    """Ground the head noun of each phrase of `annotation` in the `regions`, of any label, that overlap its boxes."""
    is_match = compute_box_iou(annotation.ground_truth.xyxy, regions.xyxy) > MIN_IOU
    grounded_captions = [GroundedCaption(lexicon.parse_caption(caption), {}) for caption in annotation.captions]
    for phrase in annotation.phrases:
        tokens, regions_by_step = grounded_captions[phrase.caption]
        head = annotation.get_head_noun(phrase)
        step = _find_last_token(tokens, annotation.captions[phrase.caption][: phrase.end])
        if step == len(tokens) or not tokens[step].text.endswith(head):
            continue  # The tokenizer split the noun, or the lexicon parsed it in a non-object sense.
        if not tokens[step].name:
            tokens[step] = _build_noun_token(tokens[step].text, head)
        regions_by_step[step] = np.flatnonzero(is_match[list(phrase.boxes)].any(0)).tolist()
    return grounded_captions


def encode_target(caption: GroundedCaption, region_labels: Sequence[str], vocabulary: Vocabulary) -> CaptionTarget:
    """Encode `caption`. An object word becomes a slot if `vocabulary` allows its name on a region that grounds it.

    Decoding uses each region once, so a slot-optional name cannot use the only region of an earlier slot.
    """
    token_ids = [vocabulary.word_ids.get(token.text, UNKNOWN) for token in caption.tokens]
    positive_pairs: list[tuple[int, int]] = []
    reserved_regions: set[int] = set()
    for step, regions in sorted(caption.regions.items()):
        token = caption.tokens[step]
        name = str(token.name)
        candidates = [region for region in regions if (region_labels[region], name) in vocabulary.label_name_pairs]
        if name not in vocabulary.slot_only_names:
            candidates = [region for region in candidates if region not in reserved_regions]
        if not candidates:
            continue
        token_ids[step] = vocabulary.get_slot_id(name, token.plural)
        positive_pairs += [(step, region) for region in candidates]
        if len(candidates) == 1:
            reserved_regions.add(candidates[0])
    return CaptionTarget(np.array([*token_ids, END], np.int32), np.array(positive_pairs, np.int16).reshape(-1, 2))


def collate_targets(targets: Sequence[CaptionTarget], region_count: int) -> TargetBatch:
    """Pad `targets` to one batch, for a `RegionBatch` with N = `region_count`."""
    step_count = max(len(target.tokens) for target in targets)
    tokens = np.full((len(targets), step_count), PADDING)
    positive_mask = np.zeros((len(targets), step_count, region_count), bool)
    for row, target in enumerate(targets):
        tokens[row, : len(target.tokens)] = target.tokens
        steps, regions = target.positive_pairs.T
        positive_mask[row, steps, regions] = True
    return TargetBatch(torch.from_numpy(tokens), torch.from_numpy(positive_mask))


def _find_last_token(tokens: Sequence[Token], prefix: str) -> int:
    """Return the index of the token that contains the last word of the caption's `prefix`, or `len(tokens)`."""
    word_count = len(tokenize_caption(prefix, keep_commas=True))
    token_ends = accumulate(token.text.count(" ") + 1 for token in tokens)
    return sum(end < word_count for end in token_ends)


def _build_noun_token(text: str, head: str) -> Token:
    """Return `text`, which ends with the noun `head` and is not in the lexicon, as an object name."""
    singular_head = singularize_noun(head)
    return Token(text, text.removesuffix(head) + singular_head, plural=singular_head != head)
