from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from nbt.text.english import inflect_articles
from nbt.text.tokenization import detokenize_words, tokenize_caption

ARBITRARY_WORDS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1)
SPECIAL_WORDS = st.sampled_from([",", "'s", "tv", "hot dog"])


def test_tokenize_caption_matches_the_coco_scorers():
    expected = ["a", "man", "'s", "black-and-white", "dog", "rex", "it", "can", "not", "run"]
    assert tokenize_caption('A man\'s black-and-white dog, "Rex".\nIt cannot run!') == expected
    assert tokenize_caption(" A  plain one. ") == ["a", "plain", "one"]


def test_detokenize_words_restores_case_clitics_and_the_period():
    words = inflect_articles(["a", "elephant", "'s", "tv", ",", "a", "hot dog"], {"elephant"})
    text, spans = detokenize_words(words)
    assert text == "An elephant's TV, a hot dog."
    assert [text[start:end] for start, end in spans] == ["An", "elephant", "'s", "TV", ",", "a", "hot dog"]


@given(st.lists(ARBITRARY_WORDS | SPECIAL_WORDS, min_size=1))
def test_detokenize_words_returns_ordered_spans_of_the_words(words):
    text, spans = detokenize_words(words)
    assert [text[start:end].upper().casefold() for start, end in spans] == [word.upper().casefold() for word in words]
    assert all(previous_end <= next_start for (_, previous_end), (next_start, _) in pairwise(spans))
