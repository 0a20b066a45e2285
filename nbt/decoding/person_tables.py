"""Lookup tables of the names and pronouns that state a person's gender or age."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from nbt.text.english import (
    ADULT_NOUNS,
    CHILD_NOUNS,
    FEMALE_NOUNS,
    FEMALE_PRONOUNS,
    MALE_NOUNS,
    MALE_PRONOUNS,
    NEUTRAL_NOUNS,
)
from nbt.text.vocabulary import Vocabulary

MIN_GENDER_AGREEMENT = 0.9
MIN_AGE_AGREEMENT = 0.7

_PERSON = "person"


class PersonAttribute(NamedTuple):
    """A binary attribute that some of the K names state."""

    classes: Tensor  # [K, 2]: one-hot for a name that states it, and zero for any other
    general_name_ids: Tensor  # long [K]: the name to use if the attribute is uncertain
    min_agreement: float  # the fraction of the two classes' probability that one needs, to be stated


class PersonTables(NamedTuple):
    age: PersonAttribute  # child, adult
    gender: PersonAttribute  # male, female
    token_genders: Tensor  # bool [V + 2 * K, 2]: whether each token is a male or a female noun
    person_name_id: int
    pronoun_ids: Tensor  # long [P]: the gendered pronouns among the text words
    pronoun_genders: Tensor  # long [P]


def build_person_tables(vocabulary: Vocabulary, device: torch.device) -> PersonTables:
    """Build the tables for `vocabulary` on `device`."""
    age_classes = _encode_classes(vocabulary.names, CHILD_NOUNS, ADULT_NOUNS).to(device)
    gender_classes = _encode_classes(vocabulary.names, MALE_NOUNS, FEMALE_NOUNS).to(device)
    ageless_ids = _map_name_ids(vocabulary, dict.fromkeys(CHILD_NOUNS | ADULT_NOUNS, _PERSON)).to(device)
    neutral_ids = _map_name_ids(vocabulary, NEUTRAL_NOUNS).to(device)

    token_genders = torch.zeros(vocabulary.token_count, 2, dtype=torch.bool, device=device)
    token_genders[: len(vocabulary.words)] = _encode_classes(vocabulary.words, MALE_NOUNS, FEMALE_NOUNS).to(device)
    name_ids = torch.arange(len(vocabulary.names), device=device)
    for plurality in (torch.zeros_like(name_ids), torch.ones_like(name_ids)):
        token_genders[vocabulary.encode_slots(name_ids, plurality)] = gender_classes

    pronouns = _encode_classes(vocabulary.words, MALE_PRONOUNS, FEMALE_PRONOUNS).to(device)
    age = PersonAttribute(age_classes.float(), ageless_ids, MIN_AGE_AGREEMENT)
    gender = PersonAttribute(gender_classes.float(), neutral_ids, MIN_GENDER_AGREEMENT)
    return PersonTables(
        age, gender, token_genders, vocabulary.name_ids.get(_PERSON, -1), *pronouns.nonzero(as_tuple=True)
    )


def _encode_classes(words: list[str], first: Container[str], second: Container[str]) -> Tensor:
    """Return bool [len(words), 2]: whether each word is in `first`, and whether it is in `second`."""
    return torch.tensor([[word in first for word in words], [word in second for word in words]]).T


def _map_name_ids(vocabulary: Vocabulary, replacements: Mapping[str, str]) -> Tensor:
    """Return long [K]: the id of each name's replacement, or its own id if the vocabulary has no replacement."""
    name_ids = vocabulary.name_ids
    return torch.tensor([name_ids.get(replacements.get(name, name), index) for name, index in name_ids.items()])
