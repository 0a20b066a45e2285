"""Tokenization of captions as in the COCO caption scorers, and detokenization of generated words."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

TOKENIZER = "NLTK Treebank, lower case, no punctuation"  # as score reports state it

_PLAIN_CAPTION = re.compile(r"[a-z0-9 ]*\.?")
_TREEBANK_CONTRACTION = re.compile(r"cannot|gonna|gotta|wanna|gimme|lemme")
_INNER_PERIOD = re.compile(r"(?<=\w\w)\.(?=\s)")  # NLTK splits off only the final period.
_CLITICS = {",", "'s", "n't", "'re", "'m", "'ve", "'ll", "'d"}  # written without a preceding space
_CASED_SPELLINGS = {"i": "I", "tv": "TV", "tvs": "TVs", "suv": "SUV", "wii": "Wii", "nintendo": "Nintendo"}


def tokenize_caption(caption: str, keep_commas: bool = False) -> list[str]:
    """Return the lowercase Treebank tokens of `caption`, without punctuation other than "&" and optionally commas."""
    text = caption.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").strip()
    if _PLAIN_CAPTION.fullmatch(text) and not _TREEBANK_CONTRACTION.search(text):
        return text.rstrip(".").split()  # Most captions take this path, which is about 50 times faster than NLTK.
    kept_punctuation = ("&", ",") if keep_commas else ("&",)
    tokens = _get_treebank_tokenizer().tokenize(_INNER_PERIOD.sub(" ", text))
    return [token for token in tokens if any(map(str.isalnum, token)) or token in kept_punctuation]


def detokenize_words(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """Return `words` as a capitalized sentence with a final period, and each word's character span in it."""
    text = ""
    spans = []
    for word in words:
        spelling = " ".join(_CASED_SPELLINGS.get(part, part) for part in word.split())
        if not text:
            spelling = spelling[0].title() + spelling[1:]
        elif word not in _CLITICS:
            text += " "
        spans.append((len(text), len(text) + len(spelling)))
        text += spelling
    if not text.endswith("."):
        text += "."
    return text, spans


@cache
def _get_treebank_tokenizer() -> Any:
    from nltk.tokenize import NLTKWordTokenizer  # slow to import

    return NLTKWordTokenizer()
