"""Lookup tables of English word classes, indexed by text word id, for the logits processors."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from nbt.decoding.beam_state import SLOT_MARKER
from nbt.decoding.person_tables import PersonTables, build_person_tables
from nbt.text.english import DETERMINERS, LINKING_WORDS, NON_FINAL_WORDS, REPEATABLE_WORDS
from nbt.text.vocabulary import END, Vocabulary

GRAMMAR_PENALTY = -1e3  # Finite, so that a search with no grammatical hypothesis still returns one.

# The article that is pending (still without its noun) after a word. SAME_ARTICLE leaves the previous one pending.
SAME_ARTICLE, NO_ARTICLE, DEFINITE_ARTICLE, INDEFINITE_ARTICLE = range(4)

_DEFINITE_WORDS = (*DETERMINERS, "her")
_INDEFINITE_WORDS = ("a", "one", "another")
_QUANTIFIERS = ("few", "couple", "dozen")  # In "a few dogs", the article does not belong to the noun.


class GrammarTables(NamedTuple):
    """The tables of one vocabulary."""

    end_penalties: Tensor  # [V]: of ending a caption after each word
    repetition_penalties: Tensor  # [V]: of emitting each word again
    pending_articles: Tensor  # long [V]
    person_tables: PersonTables | None  # for an open-vocabulary model


def build_grammar_tables(vocabulary: Vocabulary, device: torch.device) -> GrammarTables:
    """Build the tables for `vocabulary` on `device`."""

    def get_ids(words: Iterable[str]) -> list[int]:
        return [vocabulary.word_ids[word] for word in words if word in vocabulary.word_ids]

    word_count = len(vocabulary.words)
    end_penalties = torch.zeros(word_count)
    end_penalties[get_ids(NON_FINAL_WORDS)] = GRAMMAR_PENALTY
    end_penalties[END] = -torch.inf  # END also starts a caption, so this forbids the empty caption.

    repetition_penalties = torch.full((word_count,), GRAMMAR_PENALTY)
    repetition_penalties[[END, *get_ids(REPEATABLE_WORDS)]] = 0

    pending_articles = torch.full((word_count,), SAME_ARTICLE)
    pending_articles[[END, SLOT_MARKER, *get_ids(LINKING_WORDS), *get_ids(_QUANTIFIERS)]] = NO_ARTICLE
    pending_articles[get_ids(_DEFINITE_WORDS)] = DEFINITE_ARTICLE
    pending_articles[get_ids(_INDEFINITE_WORDS)] = INDEFINITE_ARTICLE

    return GrammarTables(
        end_penalties=end_penalties.to(device),
        repetition_penalties=repetition_penalties.to(device),
        pending_articles=pending_articles.to(device),
        person_tables=build_person_tables(vocabulary, device) if vocabulary.noun_categories else None,
    )
