"""Object categories with their fine-grained names, and a parser that finds those names in a caption."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

from nbt.errors import NbtError
from nbt.io.files import read_text
from nbt.text.english import COLOR_WORDS, NON_OBJECT_SUFFIX, pluralize_noun
from nbt.text.tokenization import tokenize_caption

_CATEGORIES_PATH = Path(__file__).with_name("categories.txt")
_COMPOUNDS_PATH = Path(__file__).with_name("compounds.txt")

# Word sense disambiguation looks at this many tokens before a name, and at as many words after it.
_CONTEXT_SIZE = 2
_SINGULAR_DETERMINERS = {"a", "an", "one", "single", "lone", "another"}
_COORDINATORS = {"and", ",", "or", "&"}
_NOUN_FOLLOWERS = {  # Before these words "orange" is a noun. The empty string is the end of the caption.
    *_COORDINATORS,
    *("", "are", "at", "by", "cut", "in", "is", "next", "of", "on", "sits", "sitting", "that", "to", "with"),
    *("half", "halves", "peel", "slice", "slices", "wedges"),
}
_VERB_HOMOGRAPHS = {"skis", "skateboards", "snowboards", "bikes"}  # verbs if they follow a person


@dataclass(frozen=True, slots=True)
class Token:
    """One decoding step of a caption: a word, or a multi-word name or compound."""

    text: str
    name: str | None = None  # the singular of `text`, such as "puppy", if it names an object
    plural: bool = False


_intern_word_token = lru_cache(100_000)(Token)  # A training set has millions of tokens, but few distinct ones.


class Lexicon:
    """Categories with their fine-grained names. A name can have several categories, as "bike" has.

    Attributes:
        categories: Each category's names.
        plurals: Each name's plural.
        categories_by_name: Each name's categories.
    """

    def __init__(self, categories: Mapping[str, Sequence[str]]) -> None:
        """Index `categories`. A name that is only the plural of another name is dropped."""
        all_plurals = {name: pluralize_noun(name) for names in categories.values() for name in names}
        redundant_names = {plural for name, plural in all_plurals.items() if plural != name} - set(categories)
        self.plurals = {name: plural for name, plural in all_plurals.items() if name not in redundant_names}

        self.categories: dict[str, list[str]] = {}
        self.categories_by_name: dict[str, set[str]] = {name: set() for name in self.plurals}
        for category, names in categories.items():
            self.categories[category] = [name for name in dict.fromkeys(names) if name in self.plurals]
            for name in self.categories[category]:
                self.categories_by_name[name].add(category)
        self._person_names = set(self.categories.get("person", ()))

        self._phrase_tokens = {compound: Token(compound) for compound in _load_compounds()}
        self._phrase_tokens |= {plural: Token(plural, name, plural=True) for name, plural in self.plurals.items()}
        self._phrase_tokens |= {name: Token(name, name) for name in self.plurals}
        self._max_phrase_lengths: dict[str, int] = {}  # in words, by first word
        for words in sorted(map(str.split, self._phrase_tokens), key=len):
            self._max_phrase_lengths[words[0]] = len(words)

    @classmethod
    def load(cls, path: str | Path | None = None) -> Self:
        """Read the category file at `path`, or the built-in one.

        Each line is a category's name and then its other names, separated by commas, semicolons or tabs.
        """
        path = Path(path or _CATEGORIES_PATH)
        categories = {}
        for line in read_text(path).lower().splitlines():
            names = [" ".join(cell.split()) for cell in re.split("[,;\t]", line) if cell.strip()]
            if names:
                categories[names[0]] = names
        if not categories:
            raise NbtError(f"{path}: lists no category; write one per line, followed by its other names after commas")
        return cls(categories)

    def merge_categories(self, categories: Mapping[str, Sequence[str]]) -> "Lexicon":
        """Return a lexicon that also has the new `categories`, and their additional names for existing ones."""
        merged = {category: list(names) for category, names in self.categories.items()}
        for category, names in categories.items():
            merged.setdefault(category, []).extend(names)
        return Lexicon(merged)

    def get_category(self, label: str) -> str:
        """Return the category that `label` names, such as "dog" for "puppies", or else `label` itself."""
        token = self._phrase_tokens.get(label)
        if label in self.categories or token is None or token.name is None:
            return label
        return min(self.categories_by_name[token.name])

    def check_categories(self, categories: Iterable[str]) -> None:
        """Raise `NbtError` if one of `categories` is not in the lexicon."""
        if unknown := sorted(set(categories) - set(self.categories)):
            raise NbtError(f"no category is named {', '.join(unknown)}; choose from {', '.join(self.categories)}")

    def parse_caption(self, caption: str) -> list[Token]:
        """Tokenize `caption` by longest match, so that each name or compound is one token. "an" becomes "a"."""
        words = ["a" if word == "an" else word for word in tokenize_caption(caption, keep_commas=True)]
        tokens: list[Token] = []
        start = 0
        while start < len(words):
            token, end = self._match_phrase(words, start)
            if token.name is not None:
                token = self._resolve_sense(token, tokens[-_CONTEXT_SIZE:], words[end : end + _CONTEXT_SIZE])
            tokens.append(token)
            start = end
        return tokens

    def find_object_mentions(self, caption: str) -> list[set[str]]:
        """Return for each object mention in `caption` the categories that it can refer to."""
        return [self.categories_by_name[token.name] for token in self.parse_caption(caption) if token.name]

    def find_categories(self, caption: str) -> set[str]:
        """Return every category that a mention in `caption` can refer to."""
        return set().union(*self.find_object_mentions(caption))

    def _match_phrase(self, words: Sequence[str], start: int) -> tuple[Token, int]:
        """Return the longest phrase at `words[start]`, or else that word, and the index at which it ends."""
        if max_length := self._max_phrase_lengths.get(words[start]):
            for end in range(min(start + max_length, len(words)), start, -1):
                if token := self._phrase_tokens.get(" ".join(words[start:end])):
                    return token, end
        return _intern_word_token(words[start]), start + 1

    def _resolve_sense(self, token: Token, preceding_tokens: list[Token], following_words: list[str]) -> Token:
        """Return the object name `token`, corrected if its context shows a color, a verb or an unmarked plural."""
        second_previous, previous = [Token(""), Token(""), *preceding_tokens][-_CONTEXT_SIZE:]
        next_word, second_next_word = [*following_words, "", ""][:_CONTEXT_SIZE]
        is_color = token.text == "orange" and (
            next_word not in _NOUN_FOLLOWERS
            or (next_word in _COORDINATORS and second_next_word in COLOR_WORDS)
            or (previous.text in _COORDINATORS and second_previous.text in COLOR_WORDS)
        )
        is_verb = token.text in _VERB_HOMOGRAPHS and previous.name in self._person_names
        if is_color or is_verb:
            return Token(token.text + NON_OBJECT_SUFFIX)
        if token.name and self.plurals[token.name] == token.name:  # "a sheep" or "some sheep"
            is_singular = previous.text in _SINGULAR_DETERMINERS or second_previous.text in _SINGULAR_DETERMINERS
            return Token(token.text, token.name, plural=not is_singular)
        return token


@cache
def get_default_lexicon() -> Lexicon:
    """Return the built-in lexicon of COCO's 80 categories."""
    return Lexicon.load()


@cache
def _load_compounds() -> tuple[str, ...]:
    """Return the compounds, singular and plural, that start with a name but do not name it: "train station"."""
    compounds = []
    for line in read_text(_COMPOUNDS_PATH).splitlines():
        modifier, heads = line.split(": ")
        for head in heads.split(", "):
            compounds += [f"{modifier} {head}", f"{modifier} {pluralize_noun(head)}"]
    return tuple(compounds)
