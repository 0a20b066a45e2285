"""The words and names that the `avoid` and `neutral` options exclude from a caption."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from nbt.errors import NbtError
from nbt.structures import normalize_label
from nbt.text.english import NON_OBJECT_SUFFIX, get_neutral_words, pluralize_noun, singularize_noun
from nbt.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class VocabularyFilter:
    """The lexical restrictions of one request. The default instance allows everything.

    Attributes:
        avoided_words: The avoided words and names, in singular and plural.
        neutral_words: Each gendered word with its neutral replacement, or None if it has none.
        banned_word_ids: The ids of the text words that `is_allowed` rejects.
    """

    avoided_words: frozenset[str] = frozenset()
    neutral_words: Mapping[str, str | None] = field(default_factory=dict)
    banned_word_ids: tuple[int, ...] = ()

    @property
    def is_active(self) -> bool:
        return bool(self.avoided_words or self.neutral_words)

    def is_allowed(self, text: str) -> bool:
        """Return whether neither `text` nor any word within it is avoided or gendered."""
        parts = {text, *text.replace("-", " ").split()}
        return self.avoided_words.isdisjoint(parts) and self.neutral_words.keys().isdisjoint(parts)

    def get_replacement(self, text: str) -> str:
        """Return the neutral replacement of `text`, or `text` itself if there is none."""
        return self.neutral_words.get(text) or text

    def get_allowed_names(self, vocabulary: Vocabulary, label: str, required_name: str | None = None) -> list[str]:
        """Return the names that may fill a slot on `label`: at most `required_name`, if that is given."""
        names = [required_name] if required_name else vocabulary.categories.get(label, [label])
        return list(filter(self.is_allowed, names)) if self.is_active else names


def build_vocabulary_filter(vocabulary: Vocabulary, avoid: Iterable[str], neutral: bool) -> VocabularyFilter:
    """Build the filter for a request's `avoid` and `neutral` options.

    Raises:
        NbtError: An item of `avoid` has several words and is not a single token of `vocabulary`.
    """
    avoided_words: set[str] = set()
    for text in filter(None, map(normalize_label, avoid)):
        avoided_words |= _expand_avoided_word(text, vocabulary)
    vocabulary_filter = VocabularyFilter(frozenset(avoided_words), get_neutral_words() if neutral else {})
    if not vocabulary_filter.is_active:
        return vocabulary_filter
    banned_word_ids = tuple(
        word_id
        for word_id, word in enumerate(vocabulary.words)
        if not vocabulary_filter.is_allowed(word.removesuffix(NON_OBJECT_SUFFIX))
    )
    return replace(vocabulary_filter, banned_word_ids=banned_word_ids)


def find_neutral_id_pairs(ids: Mapping[str, int]) -> list[tuple[int, int]]:
    """Return the id of each gendered word with that of its neutral replacement, where `ids` has both."""
    return [
        (ids[gendered], ids[neutral])
        for gendered, neutral in get_neutral_words().items()
        if neutral is not None and gendered in ids and neutral in ids
    ]


def _expand_avoided_word(text: str, vocabulary: Vocabulary) -> set[str]:
    """Return `text` in singular and plural and, if it is a label, all of that label's fine-grained names too."""
    singular = "a" if text == "an" else singularize_noun(text)  # "a" and "an" are one token.
    if " " in singular and singular not in vocabulary.name_ids and singular not in vocabulary.word_ids:
        raise NbtError(f"cannot avoid '{text}': expected one word or an object name; give each word by itself")
    label_names = [name for name in vocabulary.categories.get(singular, ()) if name in vocabulary.slot_only_names]
    words = {text, singular, *label_names}
    return words | set(map(pluralize_noun, words))
