"""Batched constrained beam search (Anderson et al. 2017) over one distribution of V words and N regions.

A request with J constraints has S = 2 ** J beams of width W. Bit j of a beam's index is set if its hypotheses satisfy
constraint j, and only the last beam can finish. With J = 0, this is ordinary beam search.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.data.regions import RegionBatch
from nbt.decoding.beam_state import BeamState
from nbt.decoding.constraint_tensors import ConstraintTensors
from nbt.decoding.grammar import GrammarTables
from nbt.decoding.hypotheses import Hypothesis, HypothesisCollector, StepRecord
from nbt.decoding.logits_processors import SlotLogits, StepLogits, build_logits_processors
from nbt.decoding.step import NO_REGION, StepOutput, run_decoder_step
from nbt.models.base import CaptionModel
from nbt.text.vocabulary import END

_MAX_RECORDED_NAMES = 4  # per slot: the selected name and its runners-up


class SearchSettings(NamedTuple):
    """The settings of one search, with all defaults of `DecodeConfig` resolved."""

    beam_width: int
    max_words: int
    word_bonus: float


class _Continuations(NamedTuple):
    """The R continuations that one step selects."""

    parent_rows: Tensor  # long [R]
    tokens: Tensor  # long [R]; a slot's entry is set by `_fill_slots`
    regions: Tensor  # long [R]
    log_probs: Tensor  # [R], of this step alone
    scores: Tensor  # [R], of the extended hypotheses


@torch.inference_mode()
def run_beam_search(
    network: CaptionModel,
    batch: RegionBatch,
    constraints: ConstraintTensors,
    grammar: GrammarTables,
    settings: SearchSettings,
    top_counts: Sequence[int],
) -> list[Iterator[Hypothesis]]:
    """Search for the captions of B requests. The result for a request does not depend on the other requests.

    Args:
        network: The network, whose vocabulary includes all labels in `batch`.
        batch: The network's input, on its device.
        constraints: The requests' masks and required regions.
        grammar: The tables for the network's vocabulary.
        settings: The beam width, the maximum length and the length reward.
        top_counts: For each request, the number of distinct captions to find before stopping.

    Returns:
        For each request, its distinct hypotheses by descending score. There may be none.
    """
    search = _BeamSearch(network, batch, constraints, grammar, settings, top_counts)
    for _ in range(settings.max_words + 1):  # The last step can only add END.
        if not search.advance_beams():
            break
    return search.collector.finalize_hypotheses(network.vocabulary)


class _BeamSearch:
    """Connects the state, the logits processors and the collector of one search."""

    def __init__(
        self,
        network: CaptionModel,
        batch: RegionBatch,
        constraints: ConstraintTensors,
        grammar: GrammarTables,
        settings: SearchSettings,
        top_counts: Sequence[int],
    ) -> None:
        self._network = network
        self._settings = settings
        self._exclusion_mask = constraints.exclusion_mask
        # A beam holds W hypotheses, so it can use no more than the W best words of any one parent.
        self._candidate_word_count = min(settings.beam_width, len(network.vocabulary.words))
        self._transitions = _build_transition_mask(constraints.required_regions, self._candidate_word_count)

        initial_scores = _build_initial_scores(constraints.required_regions, settings.beam_width)
        batch_size, beam_count, beam_width = initial_scores.shape
        self._first_rows = torch.arange(batch_size, device=network.device)[:, None, None] * beam_count * beam_width
        self._state = BeamState.from_batch(network, batch, initial_scores.flatten(1))
        self._processors = build_logits_processors(network, constraints, grammar, self._state.request_indices)
        self.collector = HypothesisCollector(top_counts, beam_count, beam_width, network.device)

    def advance_beams(self) -> bool:
        """Extend every hypothesis by one token. Return False if all requests are done."""
        state = self._state
        output = run_decoder_step(
            self._network, state.encoder_output, state.tokens[:, -1], state.decoder_state, state.used_regions
        )
        logits = StepLogits(output.hidden, output.sentinel_log_probs, output.word_log_probs, output.region_log_probs)
        for processor in self._processors:
            processor.process_step(state, logits)

        self.collector.add_endings(state.scores + logits.compute_end_log_probs() + logits.end_penalties)
        logits.words[:, END] = -torch.inf  # A finished hypothesis takes no row in the beam.
        continuations = self._select_continuations(logits)
        if self.collector.update_done_flags(continuations.scores):
            return False
        self._apply_continuations(continuations, output)
        return True

    def _select_continuations(self, logits: StepLogits) -> _Continuations:
        """Select the W best candidates for each beam, from all beams that have a transition to it."""
        word_count = self._candidate_word_count
        word_log_probs, word_ids = logits.words.topk(word_count)
        log_probs = torch.cat([logits.sentinel + word_log_probs, logits.regions], 1)  # [R, C]: words, then regions
        batch_size, beam_count, _, _, candidate_count = self._transitions.shape

        totals = (self._state.scores[:, None] + log_probs).view(batch_size, 1, beam_count, -1, candidate_count)
        scores, indices = (totals + self._transitions).flatten(2).topk(self._settings.beam_width)  # [B, S, W]
        scores = scores.flatten() + self._settings.word_bonus
        parent_rows = (self._first_rows + indices // candidate_count).flatten()
        candidates = (indices % candidate_count).flatten()

        is_empty = scores.isinf()
        tokens = word_ids[parent_rows, candidates.clamp(max=word_count - 1)].masked_fill_(is_empty, END)
        regions = (candidates - word_count).clamp_(min=NO_REGION).masked_fill_(is_empty, NO_REGION)
        return _Continuations(parent_rows, tokens, regions, log_probs[parent_rows, candidates], scores)

    def _apply_continuations(self, continuations: _Continuations, output: StepOutput) -> None:
        """Fill the selected slots, update the state and record the step."""
        state = self._state
        parent_rows, tokens, regions, log_probs, scores = continuations
        name_count = min(_MAX_RECORDED_NAMES, len(self._network.vocabulary.names))
        name_ids = tokens.new_zeros(len(tokens), name_count)
        name_probs = scores.new_zeros(len(tokens), name_count)
        (slot_rows,) = (regions != NO_REGION).nonzero(as_tuple=True)
        if len(slot_rows):
            name_ids[slot_rows], name_probs[slot_rows] = self._fill_slots(continuations, slot_rows, output, name_count)

        state.scores = scores
        state.append_tokens(parent_rows, tokens, regions, output.decoder_state)
        if len(slot_rows):
            state.used_regions[slot_rows] |= self._exclusion_mask[state.request_indices[slot_rows], regions[slot_rows]]

        sentinel_probs = output.sentinel_log_probs[parent_rows, 0].exp()
        record = StepRecord(parent_rows, tokens, regions, log_probs.exp(), sentinel_probs, name_ids, name_probs)
        self.collector.add_step(record)

    def _fill_slots(
        self, continuations: _Continuations, slot_rows: Tensor, output: StepOutput, name_count: int
    ) -> tuple[Tensor, Tensor]:
        """Select a name and a plurality for `slot_rows` [M], and update those rows of `continuations` in place.

        Returns:
            The ids and the probabilities [M, name_count] of each slot's most probable names.
        """
        parent_rows = continuations.parent_rows[slot_rows]
        regions = continuations.regions[slot_rows]
        plurality, names = self._state.refine_slots(self._network, output.hidden, parent_rows, regions)
        logits = SlotLogits(parent_rows, regions, plurality, names)
        for processor in self._processors:
            processor.process_slots(self._state, logits)

        plurality_log_probs, is_plural = logits.plurality.max(1)
        name_log_probs, name_ids = logits.names.topk(name_count)
        region_log_probs = output.region_log_probs[parent_rows, regions]
        continuations.tokens[slot_rows] = self._network.vocabulary.encode_slots(name_ids[:, 0], is_plural)
        continuations.log_probs[slot_rows] = region_log_probs + plurality_log_probs + name_log_probs[:, 0]
        # The score loses the probability of penalized names; otherwise a slot would switch to a synonym at no cost.
        continuations.scores[slot_rows] += logits.names.logsumexp(1)
        return name_ids, name_log_probs.exp()


def _build_transition_mask(required_regions: Tensor, word_count: int) -> Tensor:
    """Return an additive mask [B, S to, S from, 1, word_count + N] for `required_regions` (bool [B, J, N]).

    An entry is 0 if the candidate moves a hypothesis from the one beam to the other, and -inf otherwise.
    """
    region_bits = _pack_constraint_bits(required_regions.mT)  # [B, N]
    candidate_bits = F.pad(region_bits, (word_count, 0))  # A word satisfies no constraint.
    beams = torch.arange(2 ** required_regions.shape[1], device=required_regions.device)
    target_beams = beams[:, None] | candidate_bits[:, None, None]  # [B, 1, S from, word_count + N]
    return torch.where(target_beams == beams[:, None, None], 0.0, -torch.inf)[:, :, :, None]


def _build_initial_scores(required_regions: Tensor, beam_width: int) -> Tensor:
    """Return scores [B, S, W] with one empty hypothesis per request, in the beam of its padding constraints."""
    batch_size, constraint_count, _ = required_regions.shape
    device = required_regions.device
    first_beams = _pack_constraint_bits(~required_regions.any(2))
    scores = torch.full((batch_size, 2**constraint_count, beam_width), -torch.inf, device=device)
    scores[torch.arange(batch_size, device=device), first_beams, 0] = 0
    return scores


def _pack_constraint_bits(is_satisfied: Tensor) -> Tensor:
    """Convert `is_satisfied` (bool [..., J]) to beam indices [...]."""
    bit_positions = torch.arange(is_satisfied.shape[-1], device=is_satisfied.device)
    return (is_satisfied.long() << bit_positions).sum(-1)
