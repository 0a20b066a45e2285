"""The masks and penalties that beam search applies to the network's log-probabilities.

To add a rule, subclass `LogitsProcessor` and list the subclass in `build_logits_processors`.
"""

import math
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from nbt.decoding.beam_state import SLOT_MARKER, BeamState
from nbt.decoding.constraint_tensors import ANY_PLURALITY, PLURAL, SINGULAR, ConstraintTensors
from nbt.decoding.grammar import GRAMMAR_PENALTY, INDEFINITE_ARTICLE, NO_ARTICLE, SAME_ARTICLE, GrammarTables
from nbt.decoding.person_tables import PersonAttribute, PersonTables
from nbt.decoding.vocabulary_filter import find_neutral_id_pairs
from nbt.models.base import CaptionModel
from nbt.models.layers import MASKED_LOGIT
from nbt.text.vocabulary import END, Vocabulary

_MIN_END_LOG_PROB = math.log(0.01)  # Below this log P(end), a caption is incomplete.
_COMPLETE_PHRASE_LOG_PROB = math.log(0.05)  # Above this log P(end), the last noun phrase is complete.
_EARLY_END_LOG_PROB = -2.9  # Just below `_COMPLETE_PHRASE_LOG_PROB`.
_MIXED_NAMES_PENALTY = -4.0  # "A man and a person" should lose to "Two people".
_MISSING_ARTICLE_PENALTY = -4.0  # Small, because a mass noun such as "grass" takes no article.


@dataclass
class StepLogits:
    """The log-domain scores of every continuation of R hypotheses."""

    hidden: Tensor  # [R, H], the decoder's output
    sentinel: Tensor  # [R, 1]
    words: Tensor  # [R, V], given the sentinel
    regions: Tensor  # [R, N]; initially a view of the network's output, so assign to it and do not modify it in place
    end_penalties: Tensor | float = 0.0  # [R], added to the score of a hypothesis that ends in this step

    def compute_end_log_probs(self) -> Tensor:
        """Return log P(end) [R], without `end_penalties`."""
        return self.sentinel[:, 0] + self.words[:, END]


@dataclass
class SlotLogits:
    """The log-domain scores of the ways to fill the M slots that a step has selected."""

    rows: Tensor  # long [M]: the hypothesis that each slot extends
    regions: Tensor  # long [M]
    plurality: Tensor  # [M, 2]
    names: Tensor  # [M, K]


class LogitsProcessor:
    """A decoding rule. It keeps no state between steps: the history of each hypothesis is in `BeamState`."""

    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        """Update `logits` before the search selects the next words and regions."""

    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        """Update `logits` before the search selects the names and pluralities of the selected regions."""


def build_logits_processors(
    network: CaptionModel, constraints: ConstraintTensors, grammar: GrammarTables, request_indices: Tensor
) -> list[LogitsProcessor]:
    """Return the processors that a batch needs, in order. `request_indices` [R] maps rows to requests."""
    processors: list[LogitsProcessor] = []
    if constraints.is_neutral.any():  # First, because it needs unmasked probabilities.
        processors.append(NeutralWordProcessor(constraints, network.vocabulary, request_indices))
    if constraints.has_evidence.any():  # Likewise.
        processors.append(SubjectProcessor(constraints, request_indices))
    processors.append(MaskProcessor(constraints, request_indices))
    if grammar.person_tables is not None:
        processors.append(PersonBackoffProcessor(constraints, grammar.person_tables))
    processors.append(EndPenaltyProcessor(grammar))
    processors.append(RepetitionPenaltyProcessor(grammar, network.vocabulary))
    processors.append(TrigramPenaltyProcessor())
    if constraints.required_regions.any():
        processors.append(ConstraintPositionProcessor(constraints, grammar, request_indices))
    if (constraints.plurality != ANY_PLURALITY).any():
        processors.append(FixedPluralityProcessor(constraints, network, request_indices))
    return processors


class NeutralWordProcessor(LogitsProcessor):
    """For neutral requests, adds the probability of each gendered word or name to that of its replacement."""

    def __init__(self, constraints: ConstraintTensors, vocabulary: Vocabulary, request_indices: Tensor) -> None:
        self._is_neutral = constraints.is_neutral[request_indices, None]  # [R, 1]
        self._word_pairs = request_indices.new_tensor(find_neutral_id_pairs(vocabulary.word_ids)).reshape(-1, 2)
        self._name_pairs = request_indices.new_tensor(find_neutral_id_pairs(vocabulary.name_ids)).reshape(-1, 2)

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        logits.words = _transfer_probability_mass(logits.words, self._word_pairs, self._is_neutral)

    @override
    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        logits.names = _transfer_probability_mass(logits.names, self._name_pairs, self._is_neutral[logits.rows])


class SubjectProcessor(LogitsProcessor):
    """Fits an open-vocabulary subject into a sentence of a network that was not trained on it.

    Its regions gain the probability of the text words that would name it, as in "a cup of coffee" for espresso. The
    caption may end after a slot, as the alternative to an unsupported setting.
    """

    def __init__(self, constraints: ConstraintTensors, request_indices: Tensor) -> None:
        self._has_evidence = constraints.has_evidence[request_indices]  # [R]
        self._is_subject_region = constraints.required_regions.any(1)[request_indices] & self._has_evidence[:, None]
        self._is_subject_word = constraints.subject_words[request_indices]  # [R, V]

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        word_log_prob = logits.words.masked_fill(~self._is_subject_word, -torch.inf).logsumexp(1, keepdim=True)
        merged = torch.logaddexp(logits.regions, logits.sentinel + word_log_prob)
        logits.regions = torch.where(self._is_subject_region, merged, logits.regions)

        shortfall = (_EARLY_END_LOG_PROB - logits.compute_end_log_probs()).clamp(min=0)
        logits.words[:, END] += torch.where(self._has_evidence & (state.word_ids[:, -1] == SLOT_MARKER), shortfall, 0.0)


class MaskProcessor(LogitsProcessor):
    """Removes banned words and banned or used regions, adds the word penalties, and renormalizes a slot's names."""

    def __init__(self, constraints: ConstraintTensors, request_indices: Tensor) -> None:
        self._word_bias = torch.where(constraints.banned_words, -torch.inf, constraints.word_penalties)[
            request_indices
        ]  # [R, V]
        self._banned_regions = constraints.banned_regions[request_indices]  # [R, N]
        self._allowed_names = constraints.allowed_names  # [B, N, K]

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        logits.words += self._word_bias
        logits.regions = logits.regions.masked_fill(self._banned_regions | state.used_regions, -torch.inf)

    @override
    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        is_allowed = self._allowed_names[state.request_indices[logits.rows], logits.regions]
        # A required name can have MASKED_LOGIT from the network, so the other names need a lower value.
        logits.names = logits.names.masked_fill(~is_allowed, 2 * MASKED_LOGIT).log_softmax(-1)


class PersonBackoffProcessor(LogitsProcessor):
    """States a gender or an age only if the evidence is nearly unanimous, and allows no pronoun without its gender.

    Otherwise each such name's probability goes to its general form: "boy" to "child", "man" and "child" to "person".
    """

    def __init__(self, constraints: ConstraintTensors, tables: PersonTables) -> None:
        self._allowed_names = constraints.allowed_names  # [B, N, K]
        self._genders = constraints.supported_genders  # [B, 2]
        self._tables = tables

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        has_antecedent = self._tables.token_genders[state.tokens].any(1)  # [R, 2]
        is_banned = ~has_antecedent[:, self._tables.pronoun_genders]
        logits.words[:, self._tables.pronoun_ids] += torch.where(is_banned, -torch.inf, 0.0)

    @override
    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        request_indices = state.request_indices[logits.rows]
        is_allowed = self._allowed_names[request_indices, logits.regions]
        names = _generalize_names(logits.names, self._tables.age, is_allowed, is_supported=True)
        names = _generalize_names(names, self._tables.gender, is_allowed, self._genders[request_indices])
        has_gendered_name = self._tables.token_genders[state.tokens[logits.rows]].flatten(1).any(1)  # [M]
        is_mixed = has_gendered_name & (names.argmax(1) == self._tables.person_name_id)
        logits.names = names + _MIXED_NAMES_PENALTY * is_mixed[:, None]


class EndPenaltyProcessor(LogitsProcessor):
    """Penalizes ending after a word such as "with", or where P(end) is low: "A red." could outscore a full sentence."""

    def __init__(self, grammar: GrammarTables) -> None:
        self._penalties = grammar.end_penalties

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        penalties = self._penalties[state.word_ids[:, -1]]
        is_incomplete = logits.compute_end_log_probs() < _MIN_END_LOG_PROB
        logits.end_penalties += torch.where(is_incomplete, penalties + GRAMMAR_PENALTY, penalties)


class RepetitionPenaltyProcessor(LogitsProcessor):
    """Penalizes a second use of a word, except function and color words, and of a name in either plurality."""

    def __init__(self, grammar: GrammarTables, vocabulary: Vocabulary) -> None:
        self._penalties = grammar.repetition_penalties
        self._vocabulary = vocabulary

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        logits.words.scatter_add_(1, state.word_ids, self._penalties[state.word_ids])

    @override
    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        is_slot = state.word_ids[logits.rows] == SLOT_MARKER  # [M, 1 + T]
        name_ids, _ = self._vocabulary.decode_slots(state.tokens[logits.rows])
        logits.names.scatter_add_(1, name_ids.where(is_slot, 0), torch.where(is_slot, GRAMMAR_PENALTY, 0.0))


class TrigramPenaltyProcessor(LogitsProcessor):
    """Penalizes a word that would complete a trigram that the hypothesis already contains."""

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        tokens = state.tokens
        if tokens.shape[1] <= 3:  # END and up to two tokens
            return
        follows_last_bigram = (tokens[:, :-2] == tokens[:, -2:-1]) & (tokens[:, 1:-1] == tokens[:, -1:])
        logits.words.scatter_add_(1, state.word_ids[:, 2:], torch.where(follows_last_bigram, GRAMMAR_PENALTY, 0.0))


class ConstraintPositionProcessor(LogitsProcessor):
    """Penalizes a required region directly after a slot or a complete phrase, or after the wrong article."""

    def __init__(self, constraints: ConstraintTensors, grammar: GrammarTables, request_indices: Tensor) -> None:
        self._grammar = grammar
        self._is_required = constraints.required_regions.any(1)[request_indices]  # [R, N]
        self._is_singular = constraints.plurality[request_indices] == SINGULAR  # [R, N]
        self._is_plural = constraints.plurality[request_indices] == PLURAL  # [R, N]

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        last_words = state.word_ids[:, -1]
        can_end = self._grammar.end_penalties[last_words] == 0
        is_phrase_complete = can_end & (logits.compute_end_log_probs() > _COMPLETE_PHRASE_LOG_PROB)
        is_wrong_position = (is_phrase_complete | (last_words == SLOT_MARKER))[:, None]

        articles = self._find_pending_articles(state.word_ids)
        has_wrong_article = self._is_plural & (articles == INDEFINITE_ARTICLE)
        lacks_article = self._is_singular & (articles == NO_ARTICLE)

        penalties = torch.where(self._is_required & (is_wrong_position | has_wrong_article), GRAMMAR_PENALTY, 0.0)
        penalties += torch.where(lacks_article, _MISSING_ARTICLE_PENALTY, 0.0)
        logits.regions = logits.regions + penalties

    def _find_pending_articles(self, word_ids: Tensor) -> Tensor:
        """Return the last entry [R, 1] other than SAME_ARTICLE for `word_ids` [R, 1 + T]. The initial END has one."""
        articles = self._grammar.pending_articles[word_ids]
        last_change = (articles != SAME_ARTICLE).cumsum(1).argmax(1, keepdim=True)  # the first maximal index
        return articles.gather(1, last_change)


class FixedPluralityProcessor(LogitsProcessor):
    """Forces a constraint's plurality, and adds its log-probability to the region so that preceding words agree."""

    def __init__(self, constraints: ConstraintTensors, network: CaptionModel, request_indices: Tensor) -> None:
        self._network = network
        self._plurality = constraints.plurality[request_indices]  # [R, N]
        self._rows, self._regions = (self._plurality != ANY_PLURALITY).nonzero(as_tuple=True)
        self._fixed_plurality = self._plurality[self._rows, self._regions, None]
        self._classes = request_indices.new_tensor([SINGULAR, PLURAL])

    @override
    def process_step(self, state: BeamState, logits: StepLogits) -> None:
        plurality_log_probs, _ = state.refine_slots(self._network, logits.hidden, self._rows, self._regions)
        agreement = plurality_log_probs.gather(1, self._fixed_plurality)[:, 0]
        logits.regions = logits.regions.index_put((self._rows, self._regions), agreement, accumulate=True)

    @override
    def process_slots(self, state: BeamState, logits: SlotLogits) -> None:
        plurality = self._plurality[logits.rows, logits.regions, None]
        is_excluded = (plurality != ANY_PLURALITY) & (plurality != self._classes)
        logits.plurality = logits.plurality.masked_fill(is_excluded, -torch.inf)


def _generalize_names(
    log_probs: Tensor, attribute: PersonAttribute, is_allowed: Tensor, is_supported: Tensor | bool
) -> Tensor:
    """Move the probability of the names that state `attribute` to their general forms, where it is uncertain.

    Args:
        log_probs: [M, K], of each slot's names.
        is_allowed: bool [M, K]. A name whose general form is not allowed, such as a required one, stays.
        is_supported: bool [M, 2], the classes that other evidence allows.
    """
    probs = log_probs.exp()
    class_probs = probs @ attribute.classes  # [M, 2]
    is_certain = (class_probs >= attribute.min_agreement * class_probs.sum(1, keepdim=True)) & is_supported
    is_replaced = (
        ~is_certain.any(1, keepdim=True) & attribute.classes.any(1) & is_allowed[:, attribute.general_name_ids]
    )
    merged = probs.index_add(1, attribute.general_name_ids, probs * is_replaced).log()
    return torch.maximum(merged, log_probs).masked_fill(is_replaced, 2 * MASKED_LOGIT)


def _transfer_probability_mass(log_probs: Tensor, pairs: Tensor, row_mask: Tensor) -> Tensor:
    """In the rows where `row_mask` [rows, 1] is set, add the probability of columns `pairs[:, 0]` to `pairs[:, 1]`."""
    if not len(pairs):
        return log_probs
    sources, targets = pairs.unbind(1)
    probs = log_probs.exp()
    merged = probs.index_add(1, targets, probs[:, sources]).log()
    return torch.where(row_mask, torch.maximum(merged, log_probs), log_probs)  # The maximum undoes underflow in exp.
