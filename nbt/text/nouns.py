"""The noun taxonomy: every noun that nbt can name, with its synonyms, countability and hypernym."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from nbt.io.files import read_text

NOUNS_PATH = Path(__file__).with_name("nouns.txt")
OBJECT_ROOT = "object"
SCENE_ROOT = "scene"

Countability = Literal["count", "mass", "plural", "abstract"]

_COUNTABILITY_MARKS: dict[str, Countability] = {"*": "mass", "+": "plural", "~": "abstract"}


@dataclass(frozen=True)
class Noun:
    """One entry of the taxonomy.

    Attributes:
        name: The word that a caption uses.
        spellings: `name`, then its synonyms.
        hypernym: The name of the parent entry, `OBJECT_ROOT` or `SCENE_ROOT`.
        countability: "count" (a tiger), "mass" (bread), "plural" (jeans), or "abstract" (a group, never said).
    """

    name: str
    spellings: tuple[str, ...]
    hypernym: str
    countability: Countability

    def build_phrases(self) -> list[str]:
        """Return each spelling as an indefinite noun phrase, such as "an otter" or "bread", for a text prompt."""
        if self.countability in {"mass", "plural"}:
            return list(self.spellings)
        return [f"{'an' if spelling[0] in 'aeiou' else 'a'} {spelling}" for spelling in self.spellings]


class Taxonomy:
    """A tree of K nouns. Arrays of length K follow the order of `names`.

    Attributes:
        object_names: The nouns that can label a box: all but the scenes and the abstract groups.
        hyponym_indices: The children of each noun and root.
    """

    def __init__(self, nouns: list[Noun]) -> None:
        self.nouns = {noun.name: noun for noun in nouns}
        self.names = list(self.nouns)
        self.indices = {name: index for index, name in enumerate(self.names)}
        self.is_scene = np.array([noun.hypernym == SCENE_ROOT for noun in nouns])  # [K]
        self.object_names = [
            noun.name for noun in nouns if noun.hypernym != SCENE_ROOT and noun.countability != "abstract"
        ]
        self.hyponym_indices: dict[str, list[int]] = defaultdict(list)
        pairs = []
        for index, noun in enumerate(nouns):
            self.hyponym_indices[noun.hypernym].append(index)
            pairs += [(index, self.indices[ancestor]) for ancestor in self.list_ancestors(noun.name)]
        self._descendants, self._ancestors = np.array(pairs).T

    def list_ancestors(self, name: str) -> list[str]:
        """Return `name` and its hypernyms below the root, most specific first. An unknown `name` gives none."""
        ancestors = []
        while name in self.nouns:
            ancestors.append(name)
            name = self.nouns[name].hypernym
        return ancestors

    def find_category(self, name: str, categories: Container[str]) -> str | None:
        """Return the most specific of `name` and its hypernyms that is in `categories`, or None."""
        return next((ancestor for ancestor in self.list_ancestors(name) if ancestor in categories), None)

    def map_categories(self, categories: Container[str]) -> dict[str, str]:
        """Map each object noun that is not in `categories` to the category above it or, if there is none, to itself."""
        nouns = (name for name in self.object_names if name not in categories)
        return {name: self.find_category(name, categories) or name for name in nouns}

    def get_subtree_mask(self, name: str) -> np.ndarray:
        """Return the bool mask [K] of `name` and all its hyponyms. It is empty for an unknown `name`."""
        mask = np.zeros(len(self.names), bool)
        mask[self._descendants[self._ancestors == self.indices.get(name, -1)]] = True
        return mask

    def sum_subtrees(self, probabilities: np.ndarray) -> np.ndarray:
        """Return, for each noun, the sum [K] of `probabilities` [K] over the noun and its hyponyms."""
        return np.bincount(self._ancestors, probabilities[self._descendants], len(self.names))


def read_taxonomy(path: Path) -> Taxonomy:
    """Read lines of the form `hypernym: hyponym, hyponym|synonym, mass noun*, plural noun+, abstract group~`."""
    nouns = []
    for line in read_text(path).splitlines():
        if line.startswith("#"):
            continue
        hypernym, entries = line.split(": ")
        for entry in entries.split(", "):
            marked_name, *synonyms = entry.split("|")
            name = marked_name.rstrip("".join(_COUNTABILITY_MARKS))
            countability = _COUNTABILITY_MARKS.get(marked_name[-1], "count")
            nouns.append(Noun(name, (name, *synonyms), hypernym, countability))
    return Taxonomy(nouns)


@cache
def get_default_taxonomy() -> Taxonomy:
    """Return the taxonomy that ships in the package."""
    return read_taxonomy(NOUNS_PATH)
