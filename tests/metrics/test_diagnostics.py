import pytest
from factories import make_annotation

from nbt.metrics.diagnostics import has_dangling_end, has_repetition, is_caption_correct, match_counts
from nbt.text.lexicon import get_default_lexicon

LEXICON = get_default_lexicon()


@pytest.mark.parametrize(
    ("text", "is_dangling", "is_repetitive"),
    [
        ("A desk with a.", True, False),
        ("A dog sitting next to an", True, False),
        ("", True, False),
        ("A toilet with a toilet.", False, True),
        ("A bed and two beds.", False, True),
        ("A black and white photo of a black and white cow.", False, True),
        ("A man in a blue shirt and blue jeans in a park.", False, False),
        ("A train at a train station.", False, False),
    ],
)
def test_fluency_checks_detect_dangling_endings_and_repetition(text, is_dangling, is_repetitive):
    tokens = LEXICON.parse_caption(text)
    assert has_dangling_end(tokens) == is_dangling
    assert has_repetition(tokens) == is_repetitive


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two small brown dogs.", [True]),
        ("Three dogs and two men.", [False, True]),
        ("Four women with dogs.", [False]),
        ("Two cats.", []),
    ],
)
def test_match_counts_compares_number_words_with_boxes(text, expected):
    assert match_counts(LEXICON.parse_caption(text), ["dog"] * 2 + ["person"] * 3, LEXICON) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A brown dog on the lawn.", True),
        ("Dogs running on a lawn with a cat.", False),
        ("A dog asleep indoors.", False),
    ],
)
def test_is_caption_correct_requires_reference_support_and_no_hallucination(text, expected):
    record = make_annotation("1", "Two dogs running on lawns.", "dog")
    assert is_caption_correct(text, record, LEXICON) == expected
