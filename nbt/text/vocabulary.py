"""The tables that map a model's token, name and label ids to text, and the only definition of the token layout.

0                           END, which starts and ends a caption
1                           UNKNOWN
2 to V - 1                  the other text words
V + 2 * name_id + plural    a slot, filled with a name in the singular (0) or the plural (1)
"""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Self

from pydantic import ConfigDict, Field

from nbt.config import BaseConfig
from nbt.text.english import NON_OBJECT_SUFFIX, needs_article_an, pluralize_noun
from nbt.text.lexicon import Lexicon, Token
from nbt.text.nouns import Taxonomy

if TYPE_CHECKING:
    from torch import Tensor

END = 0
UNKNOWN = 1


class Vocabulary(BaseConfig):
    """A model's words, names and labels. The aliases are the keys in the model file's header.

    Attributes:
        words: The V text words.
        names: The K fine-grained names, in the singular. Each label is also a name.
        plurals: The plural of each name.
        categories: For each of the L labels, the names that may fill a slot on a region with that label.
        an_words: The words and names whose indefinite article is "an".
        slot_optional_names: The names that may also be generated as text words, without a box.
        noun_categories: For an open-vocabulary model, the labels that come from the taxonomy, each with the detector
            category that it belongs to ("beagle": "dog") or, if there is none, with itself.
        uncountable_nouns: Those of them that are mass nouns (False) or have only a plural (True).
        label_proxies: For nouns that the network was not trained on, a trained label whose embedding encodes them.
        is_zero_shot: Whether the nouns were added after training. Decoding then enforces the zero-shot evidence.
            Cross-entropy training clears it, so that the words of its captions take precedence.
    """

    model_config = ConfigDict(populate_by_name=True)

    words: list[str] = Field(validation_alias="words", serialization_alias="words")
    names: list[str] = Field(validation_alias="names", serialization_alias="names")
    plurals: list[str] = Field(validation_alias="plurals", serialization_alias="plurals")
    categories: dict[str, list[str]] = Field(validation_alias="categories", serialization_alias="categories")
    an_words: list[str] = Field(validation_alias="after_an", serialization_alias="after_an")
    slot_optional_names: list[str] = Field(default_factory=list, validation_alias="loose", serialization_alias="loose")
    noun_categories: dict[str, str] = Field(default_factory=dict, validation_alias="nouns", serialization_alias="nouns")
    uncountable_nouns: dict[str, bool] = Field(
        default_factory=dict, validation_alias="uncountable", serialization_alias="uncountable"
    )
    label_proxies: dict[str, str] = Field(
        default_factory=dict, validation_alias="proxies", serialization_alias="proxies"
    )
    is_zero_shot: bool = Field(default=False, validation_alias="zero_shot", serialization_alias="zero_shot")

    @classmethod
    def build(cls, captions: Iterable[list[Token]], lexicon: Lexicon, min_count: int) -> Self:
        """Build the vocabulary of the words that occur `min_count` times or more in `captions`.

        Each category of `lexicon` keeps its own name, and those of its other names that occur in `captions`.
        """
        counts = Counter(token.text for caption in captions for token in caption)
        words = sorted(word for word, count in counts.items() if count >= min_count)
        names = list(lexicon.plurals)
        plurals = list(lexicon.plurals.values())

        occurring_names = {name for name, plural in lexicon.plurals.items() if counts[name] or counts[plural]}
        categories = {}
        for label, label_names in lexicon.categories.items():
            categories[label] = [name for name in label_names if name == label or name in occurring_names]

        surface_forms = {word.removesuffix(NON_OBJECT_SUFFIX) for word in words}.union(names, plurals)
        return cls(
            words=["<end>", "<unknown>", *words],
            names=names,
            plurals=plurals,
            categories=categories,
            an_words=sorted(filter(needs_article_an, surface_forms)),
        )

    @cached_property
    def word_ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @cached_property
    def name_ids(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.categories)}

    @cached_property
    def label_name_pairs(self) -> set[tuple[str, str]]:
        """Each label with each name that may fill a slot on it."""
        return {(label, name) for label, names in self.categories.items() for name in names}

    @cached_property
    def slot_only_names(self) -> set[str]:
        """The names that grounded decoding generates only through a slot."""
        return set(self.names) - set(self.slot_optional_names)

    @cached_property
    def slot_only_categories(self) -> dict[str, list[str]]:
        """`categories`, restricted to the labels and names in `slot_only_names`."""
        categories = {}
        for label, names in self.categories.items():
            if label in self.slot_only_names and label not in self.noun_categories:
                categories[label] = [name for name in names if name in self.slot_only_names]
        return categories

    @cached_property
    def object_word_ids(self) -> list[int]:
        """The ids of the text words that spell one of `slot_only_names`."""
        return self.get_word_ids(self.slot_only_names)

    @cached_property
    def an_word_set(self) -> set[str]:
        """`an_words` as a set."""
        return set(self.an_words)

    @property
    def first_slot_id(self) -> int:
        """V: lower token ids are text words, and the others are slots."""
        return len(self.words)

    @property
    def token_count(self) -> int:
        """The number of token ids, V + 2 * K."""
        return self.encode_slots(len(self.names), 0)

    def get_category(self, label: str) -> str:
        """Return the detector category of a fine-grained noun such as "beagle". Any other `label` is returned as is."""
        return self.noun_categories.get(label, label)

    def encode_slots[Ids: (int, Tensor)](self, name_ids: Ids, plurality: Ids) -> Ids:
        """Return the token ids of slots with `name_ids` and `plurality` (0 or 1), as integers or integer tensors."""
        return self.first_slot_id + 2 * name_ids + plurality

    def decode_slots[Ids: (int, Tensor)](self, token_ids: Ids) -> tuple[Ids, Ids]:
        """Invert `encode_slots`: return the name ids and the plurality of the slots `token_ids`."""
        offsets = token_ids - self.first_slot_id
        return offsets // 2, offsets % 2

    def get_slot_id(self, name: str, plural: bool) -> int:
        """Return the token id of a slot that is filled with `name`."""
        return self.encode_slots(self.name_ids[name], int(plural))

    def get_word_ids(self, names: Iterable[str]) -> list[int]:
        """Return the sorted ids of the text words that spell one of `names` in the singular or the plural."""
        surface_forms: set[str] = set()
        for name in names:
            surface_forms.update((name, self.plurals[self.name_ids[name]]))
        return sorted(self.word_ids[text] for text in surface_forms if text in self.word_ids)

    def get_token(self, token_id: int) -> Token:
        """Return the text word or the filled slot with `token_id`."""
        if token_id < self.first_slot_id:
            return Token(self.words[token_id].removesuffix(NON_OBJECT_SUFFIX))
        name_id, plural = self.decode_slots(token_id)
        text = self.plurals[name_id] if plural else self.names[name_id]
        return Token(text, self.names[name_id], bool(plural))

    def add_names(self, label_name_pairs: Iterable[tuple[str, str]]) -> "Vocabulary":
        """Return a vocabulary in which each name of `label_name_pairs` may fill a slot on its label.

        New labels and names are appended, so existing ids are unchanged. New names are slot-optional.
        """
        ordered_names = {label: dict.fromkeys(names) for label, names in self.categories.items()}
        for label, name in label_name_pairs:
            ordered_names.setdefault(label, {label: None})[name] = None
        categories = {label: list(names) for label, names in ordered_names.items()}

        all_names = dict.fromkeys(name for names in categories.values() for name in names)
        new_names = [name for name in all_names if name not in self.name_ids]
        new_plurals = [pluralize_noun(name) for name in new_names]
        return Vocabulary(
            words=self.words,
            names=self.names + new_names,
            plurals=self.plurals + new_plurals,
            categories=categories,
            an_words=sorted({*self.an_words, *filter(needs_article_an, new_names + new_plurals)}),
            slot_optional_names=self.slot_optional_names + new_names,
            noun_categories=self.noun_categories,
            uncountable_nouns=self.uncountable_nouns,
            label_proxies=self.label_proxies,
            is_zero_shot=self.is_zero_shot,
        )

    def add_nouns(self, noun_categories: dict[str, str], taxonomy: Taxonomy) -> "Vocabulary":
        """Return an open vocabulary, in which each key of `noun_categories`, a noun of `taxonomy`, is a label."""
        extended = self.add_names((noun, noun) for noun in noun_categories)
        uncountable_nouns = {}
        for noun in noun_categories:
            if (countability := taxonomy.nouns[noun].countability) != "count":
                uncountable_nouns[noun] = countability == "plural"
        plurals = [
            name if name in uncountable_nouns else plural
            for name, plural in zip(extended.names, extended.plurals, strict=True)
        ]
        fields = {name: getattr(extended, name) for name in Vocabulary.model_fields}
        changes = {"plurals": plurals, "noun_categories": noun_categories, "uncountable_nouns": uncountable_nouns}
        return Vocabulary.model_validate(fields | changes)

    def merge_vocabulary(self, other: "Vocabulary") -> "Vocabulary":
        """Return this vocabulary with the additions of `other` appended, so that word and name ids are unchanged."""
        merged = self.add_names((label, name) for label, names in other.categories.items() for name in names)
        return Vocabulary(
            words=list(dict.fromkeys(self.words + other.words)),
            names=merged.names,
            plurals=merged.plurals,
            categories=merged.categories,
            an_words=sorted({*merged.an_words, *other.an_words}),
            slot_optional_names=[name for name in merged.slot_optional_names if name not in other.slot_only_names],
            noun_categories=other.noun_categories | self.noun_categories,
            uncountable_nouns=other.uncountable_nouns | self.uncountable_nouns,
            label_proxies=self.label_proxies,
        )
