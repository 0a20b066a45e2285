"""Training targets for the nouns of the taxonomy that are not detector categories."""

from collections.abc import Container
from functools import cache

from nbt.data.targets import GroundedCaption
from nbt.structures import Detections
from nbt.text.english import pluralize_noun
from nbt.text.lexicon import Token
from nbt.text.nouns import get_default_taxonomy

_MAX_PHRASE_TOKENS = 3


def ground_nouns(caption: GroundedCaption, regions: Detections, nouns: Container[str]) -> GroundedCaption:
    """For each label of `regions` that is in `nouns`, make one mention of it in `caption` a slot.

    A synonym or a hypernym counts as a mention, and becomes a name for the label.
    """
    for label in dict.fromkeys(regions.labels):
        if label in nouns:
            region_indices = [index for index, other in enumerate(regions.labels) if other == label]
            caption = _ground_noun(caption, label, region_indices)
    return caption


def _ground_noun(caption: GroundedCaption, noun: str, region_indices: list[int]) -> GroundedCaption:
    """Replace the longest ungrounded mention of `noun` by one slot token."""
    tokens = caption.tokens
    slots_by_phrase = _list_mention_tokens(noun)
    for length in range(_MAX_PHRASE_TOKENS, 0, -1):
        for start in range(len(tokens) - length + 1):
            end = start + length
            phrase = " ".join(token.text for token in tokens[start:end])
            if phrase not in slots_by_phrase or any(caption.regions.get(step) for step in range(start, end)):
                continue
            regions_by_step = {start: region_indices}
            for step, indices in caption.regions.items():
                if not start <= step < end:
                    regions_by_step[step if step < start else step - length + 1] = indices
            return GroundedCaption([*tokens[:start], slots_by_phrase[phrase], *tokens[end:]], regions_by_step)
    return caption


@cache
def _list_mention_tokens(noun: str) -> dict[str, Token]:
    """Return the slot token of each phrase that mentions `noun`."""
    taxonomy = get_default_taxonomy()
    tokens = []
    for name in taxonomy.list_ancestors(noun):
        entry = taxonomy.nouns[name]
        for spelling in entry.spellings:
            tokens.append(Token(pluralize_noun(spelling), spelling, True))
            tokens.append(Token(spelling, spelling, entry.countability == "plural"))
    return {token.text: token for token in tokens}
