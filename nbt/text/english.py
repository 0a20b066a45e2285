"""English grammar: closed word classes, noun inflection, articles, number words and gender-neutral replacements."""

import re
from collections.abc import Container, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

NON_OBJECT_SUFFIX = "~"  # marks an object name that is used in another sense: the color "orange", the verb "skis"
MAX_NUMBER_DISTANCE = 3  # the most words by which a number word precedes its noun: "two small brown dogs"

DETERMINERS = ("a", "the", "his", "its", "their", "'s")
_CONJUNCTIONS = ("and", "or")
_PREPOSITIONS = ("of", "with", "in", "on", "at", "to", "for", "from", "by", "into", "near")
LINKING_WORDS = (*_CONJUNCTIONS, *_PREPOSITIONS, "that", "while", ",")
NON_FINAL_WORDS = frozenset({*DETERMINERS, *LINKING_WORDS, "an", "next", "is", "are", "has", "as", "some", "two"})
FUNCTION_WORDS = (NON_FINAL_WORDS - {"next"}) | {"her", "it"}
COLOR_WORDS = {"black", "blue", "brown", "gray", "green", "grey", "pink", "purple", "red", "silver", "white", "yellow"}
REPEATABLE_WORDS = FUNCTION_WORDS | COLOR_WORDS | {f"orange{NON_OBJECT_SUFFIX}"}  # "a blue shirt and blue jeans"
RELATION_FILLER_WORDS = ("top", "piece", "photo", "picture")  # "on top of", "a piece of", "a photo of"
QUANTITY_WORDS = ("group", "couple", "bunch", "pair", "pile", "two", "three")
POSITION_WORDS = ("close", "up", "next", "front", "parked")
NUMBER_WORDS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")

_INFLECTION_CACHE_SIZE = 50_000
_INFLECTABLE_WORD = re.compile(r"(\w+-)*\w*[^\W\d_]")  # inflect raises an exception on some other strings.

# Overrides for words on which inflect is wrong, or differs from the usage in captions.
_PLURAL_OVERRIDES = {
    "broccoli": "broccoli",
    "cattle": "cattle",
    "flamingo": "flamingos",
    "gentleman": "gentlemen",
    "luggage": "luggage",
    "person": "people",
    "skis": "skis",
}
_SINGULAR_OVERRIDES = {
    **{plural: singular for singular, plural in _PLURAL_OVERRIDES.items()},
    "feet": "foot",
    "geese": "goose",
    "mice": "mouse",
    "teeth": "tooth",
}
_ARTICLE_OVERRIDES = {"suv": "an", "lcd": "an", "rv": "an", "led": "an"}
_INVARIANT_NOUNS = {
    *("clothes", "glasses", "goggles", "goods", "jeans", "overalls", "pajamas", "pants", "scissors", "shorts"),
    *("slacks", "sunglasses", "tights", "trousers"),
    *("canvas", "christmas", "gas", "lens"),  # singulars that inflect takes for plurals
}

# Each gender-neutral noun, with the nouns that it replaces.
_GENDERED_NOUNS = {
    "person": (
        *("man", "woman", "guy", "gal", "dude", "lady", "gentleman", "male", "female"),
        *("businessman", "businesswoman", "salesman", "bride", "groom"),
        *("mother", "father", "mom", "dad", "mum", "husband", "wife", "boyfriend", "girlfriend"),
        *("grandmother", "grandfather", "grandma", "grandpa", "brother", "sister", "aunt", "uncle"),
        *("nun", "monk", "king", "queen", "prince", "princess"),
        *("fisherman", "cameraman", "workman", "actress", "ballerina"),
    ),
    "child": ("boy", "girl", "son", "daughter", "schoolboy", "schoolgirl"),
    "officer": ("policeman", "policewoman"),
    "firefighter": ("fireman",),
    "rider": ("cowboy", "cowgirl", "horseman"),
    "player": ("baseman", "batsman"),
    "worker": ("waiter", "waitress"),
    "baby": ("baby boy", "baby girl"),
}
NEUTRAL_NOUNS = {noun: neutral_noun for neutral_noun, nouns in _GENDERED_NOUNS.items() for noun in nouns}
FEMALE_NOUNS = frozenset(
    {
        *("woman", "gal", "lady", "female", "businesswoman", "bride", "mother", "mom", "mum", "wife", "girlfriend"),
        *("grandmother", "grandma", "sister", "aunt", "nun", "queen", "princess", "actress", "ballerina"),
        *("girl", "daughter", "schoolgirl", "policewoman", "cowgirl", "waitress", "baby girl"),
    }
)
MALE_NOUNS = frozenset(NEUTRAL_NOUNS) - FEMALE_NOUNS
CHILD_NOUNS = frozenset({*_GENDERED_NOUNS["child"], *_GENDERED_NOUNS["baby"], "child", "kid", "baby", "toddler"})
ADULT_NOUNS = frozenset(_GENDERED_NOUNS["person"])
MALE_PRONOUNS = ("he", "his", "him", "himself")
FEMALE_PRONOUNS = ("she", "her", "hers", "herself")
_NEUTRAL_PRONOUNS = {"his": "their", "her": "their", "him": "them", "himself": "themselves", "herself": "themselves"}
_IRREPLACEABLE_WORDS = ("he", "she", "hers", "mr", "mrs", "ms")  # "They" would also need another verb form.


@lru_cache(_INFLECTION_CACHE_SIZE)
def pluralize_noun(name: str) -> str:
    """Return `name` with its last word in the plural."""
    *modifiers, head = name.split()
    if head in _INVARIANT_NOUNS or not _INFLECTABLE_WORD.fullmatch(head):
        return name
    plural_head = _PLURAL_OVERRIDES.get(head) or _get_inflect_engine().plural_noun(head)
    return " ".join([*modifiers, plural_head])


@lru_cache(_INFLECTION_CACHE_SIZE)
def singularize_noun(noun: str) -> str:
    """Return the singular of `noun`, or `noun` itself if it is singular or, like "jeans", has no singular."""
    if noun in _SINGULAR_OVERRIDES:
        return _SINGULAR_OVERRIDES[noun]
    has_plural_ending = noun.endswith(("s", "men", "children")) and not noun.endswith(("ss", "us", "is"))
    if noun in _INVARIANT_NOUNS or not has_plural_ending or not _INFLECTABLE_WORD.fullmatch(noun):
        return noun
    singular = _get_inflect_engine().singular_noun(noun)
    return singular if singular and pluralize_noun(singular) == noun else noun


def needs_article_an(text: str) -> bool:
    """Return whether the indefinite article before `text` is "an"."""
    first_word = text.split()[0]
    if not first_word[0].isalnum():
        return False
    article = _ARTICLE_OVERRIDES.get(first_word) or _get_inflect_engine().a(first_word).split()[0]
    return article == "an"


def inflect_articles(words: Sequence[str], an_words: Container[str]) -> list[str]:
    """Return `words` with each "a" that precedes one of `an_words` replaced by "an"."""
    return ["an" if word == "a" and next_word in an_words else word for word, next_word in pairwise([*words, ""])]


def replace_indefinite_article(preceding_words: Sequence[str]) -> list[str]:
    """Return the `preceding_words` of an uncountable noun, with "some" in place of an "a" that belongs to that noun."""
    words = list(preceding_words)
    for index in reversed(range(max(0, len(words) - MAX_NUMBER_DISTANCE), len(words))):
        if words[index] in FUNCTION_WORDS:
            if words[index] == "a":
                words[index] = "some"
            break
    return words


def replace_number_word(preceding_words: Sequence[str], count: int) -> list[str]:
    """Return the `preceding_words` of a plural noun with its number word, if it has one, set to `count`.

    A `count` of 0 (unknown) or over ten gives "several". A `count` of 1 changes nothing, as one box may hold a group.
    """
    words = list(preceding_words)
    if count == 1:
        return words
    for index in reversed(range(max(0, len(words) - MAX_NUMBER_DISTANCE), len(words))):
        if words[index] in NUMBER_WORDS or words[index].isdigit():
            words[index] = NUMBER_WORDS[count - 1] if 0 < count <= len(NUMBER_WORDS) else "several"
            break
    return words


@cache
def get_neutral_words() -> dict[str, str | None]:
    """Return each gendered word, singular and plural, with its neutral replacement, or None if it has none."""
    plurals = {pluralize_noun(gendered): pluralize_noun(neutral) for gendered, neutral in NEUTRAL_NOUNS.items()}
    return {**NEUTRAL_NOUNS, **plurals, **_NEUTRAL_PRONOUNS, **dict.fromkeys(_IRREPLACEABLE_WORDS)}


@cache
def _get_inflect_engine() -> Any:
    import inflect  # slow to import

    return inflect.engine()
