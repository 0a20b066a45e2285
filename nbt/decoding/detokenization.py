"""Token ids to text: the one conversion that search, reranking, results and self-critical training share."""

from collections.abc import Iterable, Mapping

from nbt.text.english import inflect_articles, replace_indefinite_article, replace_number_word
from nbt.text.vocabulary import END, Vocabulary


def decode_words(
    vocabulary: Vocabulary, token_ids: Iterable[int], object_counts: Mapping[int, int] | None = None
) -> list[str]:
    """Return the lowercase text of each token except END, with "a" inflected to "an" where needed.

    Before an uncountable noun, "a" becomes "some".

    Args:
        vocabulary: The vocabulary that defines `token_ids`.
        token_ids: Text words and filled slots.
        object_counts: The number of objects for the slots at these positions. A number word between such a slot and
            the previous slot is replaced to agree with it.
    """
    words: list[str] = []
    phrase_start = 0
    for position, token_id in enumerate(token_ids):
        if token_id == END:
            continue
        token = vocabulary.get_token(token_id)
        if object_counts and position in object_counts:
            words[phrase_start:] = replace_number_word(words[phrase_start:], object_counts[position])
        if token.name in vocabulary.uncountable_nouns:
            words[phrase_start:] = replace_indefinite_article(words[phrase_start:])
        words.append(token.text)
        if token.name is not None:
            phrase_start = len(words)
    return inflect_articles(words, vocabulary.an_word_set)


def decode_text(vocabulary: Vocabulary, token_ids: Iterable[int]) -> str:
    """Return the result of `decode_words` joined by spaces, which is the form that the metrics compare."""
    return " ".join(decode_words(vocabulary, token_ids))
