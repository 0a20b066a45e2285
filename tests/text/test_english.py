import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nbt.structures import normalize_label
from nbt.text.english import needs_article_an, pluralize_noun, replace_number_word, singularize_noun


def test_pluralize_noun_handles_irregular_and_multi_word_names():
    names = ["person", "bus", "skis", "wine glass", "computer mouse", "gentleman"]
    assert list(map(pluralize_noun, names)) == ["people", "buses", "skis", "wine glasses", "computer mice", "gentlemen"]


def test_singularize_noun_handles_irregular_and_invariant_nouns():
    nouns = ["puppies", "men", "buses", "bus", "dress", "jeans", "feet", "people", "canvas"]
    expected = ["puppy", "man", "bus", "bus", "dress", "jeans", "foot", "person", "canvas"]
    assert list(map(singularize_noun, nouns)) == expected


def test_needs_article_an_follows_pronunciation():
    words = ["umbrella", "uniform", "hour", "suv", "air plane", "horse"]
    assert list(filter(needs_article_an, words)) == ["umbrella", "hour", "suv", "air plane"]


@pytest.mark.parametrize(
    ("words", "count", "expected"),
    [
        ("two brown", 3, "three brown"),
        ("two brown", 1, "two brown"),
        ("with 2", 40, "with several"),
        ("a herd of", 3, "a herd of"),
        ("two cats next to", 3, "two cats next to"),
    ],
)
def test_replace_number_word_sets_the_nearest_number_to_the_count(words, count, expected):
    assert replace_number_word(words.split(), count) == expected.split()


@example("-in-s")
@example("|per")
@given(st.text(min_size=1).map(normalize_label).filter(bool))
def test_inflection_accepts_any_label(label):
    assert len(pluralize_noun(label).split()) == len(label.split())
    assert singularize_noun(label.split()[-1]).strip()
    assert needs_article_an(label) in {True, False}
