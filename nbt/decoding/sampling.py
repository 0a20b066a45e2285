"""Sampling captions with differentiable log-probabilities, for self-critical training.

Each of B images gets `count` samples. Samples with the same prefix share one of the network's R rows, and a finished
sample has none, so `count` samples cost much less than `count` separate captions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.data.regions import RegionBatch
from nbt.decoding.constraint_tensors import build_constraint_tensors
from nbt.decoding.constraints import SearchSpace
from nbt.decoding.step import NO_REGION, StepOutput, run_decoder_step, select_rows
from nbt.models.base import CaptionModel
from nbt.models.layers import EncoderOutput
from nbt.structures import Detections
from nbt.text.vocabulary import END

_TOP_K_WORDS = 32  # Each step samples from the available regions and this many of the most probable words.


class Samples(NamedTuple):
    """B * count sampled captions, with those of one image in adjacent rows. T is `max_words + 1`."""

    tokens: Tensor  # long [B * count, T], padded with END; a truncated sample contains no END
    regions: Tensor  # long [B * count, T]: each slot's region, and NO_REGION elsewhere
    log_prob: Tensor  # [B * count]: the joint log-probability of words, regions, pluralities and names


def sample_captions(
    network: CaptionModel,
    region_batch: RegionBatch,
    regions: Sequence[Detections],
    count: int,
    temperature: float,
    max_words: int,
) -> Samples:
    """Sample with the masks of beam search but without its grammar penalties, so that a reward can teach grammar.

    Args:
        network: The policy.
        region_batch: The network's input for B images, on its device.
        regions: The regions from which `region_batch` was collated.
        count: The number of samples per image.
        temperature: The softmax temperature of every choice.
        max_words: The maximum number of tokens before END.
    """
    constraints = build_constraint_tensors(network, [SearchSpace(image_regions) for image_regions in regions])
    encoder_output = network.encode(region_batch)
    # The per-row gradient of the grid cells would cost more than the rest of the backward pass.
    encoder_output = encoder_output._replace(cells=encoder_output.cells.detach())

    # One entry for each distinct prefix: [R].
    image_indices = torch.arange(len(regions), device=network.device)
    previous_tokens = torch.full_like(image_indices, END)
    decoder_state = network.init_state(encoder_output)
    used_regions = ~encoder_output.valid_mask

    # One entry for each unfinished sample: [A].
    rows = image_indices.repeat_interleave(count)
    sample_indices = torch.arange(len(rows), device=network.device)

    all_tokens = rows.new_full((len(rows), max_words + 1), END)
    all_regions = torch.full_like(all_tokens, NO_REGION)
    total_log_probs = torch.zeros(len(rows), device=network.device)
    for step in range(max_words + 1):
        row_encoder_output = EncoderOutput(*select_rows(encoder_output, image_indices))
        output = run_decoder_step(network, row_encoder_output, previous_tokens, decoder_state, used_regions)
        banned_words = constraints.banned_words[image_indices]
        banned_regions = constraints.banned_regions[image_indices] | used_regions
        tokens, slot_regions, log_probs = _sample_tokens(output, banned_words, banned_regions, rows, temperature)

        (slots,) = (slot_regions != NO_REGION).nonzero(as_tuple=True)
        if len(slots):
            region_index = (image_indices[rows[slots]], slot_regions[slots])
            plurality_logits, name_logits = network.refine_slots(
                output.hidden[rows[slots]], encoder_output.regions[region_index], encoder_output.label_ids[region_index]
            )
            is_plural, plurality_log_probs = _sample_columns(plurality_logits, temperature)
            name_ids, name_log_probs = _sample_columns(name_logits, temperature)
            tokens[slots] = network.vocabulary.encode_slots(name_ids, is_plural)
            log_probs = log_probs.index_add(0, slots, plurality_log_probs + name_log_probs)
        all_tokens[sample_indices, step] = tokens
        all_regions[sample_indices, step] = slot_regions
        total_log_probs = total_log_probs.index_add(0, sample_indices, log_probs)

        is_unfinished = tokens != END
        if not is_unfinished.any():
            break
        sample_indices = sample_indices[is_unfinished]
        prefixes, rows = torch.stack([rows, tokens, slot_regions], 1)[is_unfinished].unique(dim=0, return_inverse=True)
        parent_rows, previous_tokens, previous_regions = prefixes.unbind(1)
        image_indices = image_indices[parent_rows]
        decoder_state = select_rows(output.decoder_state, parent_rows)
        is_slot = (previous_regions != NO_REGION)[:, None]
        excluded_regions = constraints.exclusion_mask[image_indices, previous_regions] & is_slot
        used_regions = used_regions[parent_rows] | excluded_regions
    return Samples(all_tokens, all_regions, total_log_probs)


def _sample_tokens(
    output: StepOutput, banned_words: Tensor, banned_regions: Tensor, rows: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Sample a word or a region for each of `rows` [A], except `banned_words` [R, V] and `banned_regions` [R, N].

    Returns:
        Word ids [A], which are arbitrary for slots; region indices [A]; and the log-probabilities [A] of the choices.
    """
    word_count = min(_TOP_K_WORDS, banned_words.shape[1])
    allowed_log_probs = output.word_log_probs.detach().masked_fill(banned_words, -torch.inf)
    word_ids = allowed_log_probs.topk(word_count, sorted=False).indices
    word_logits = output.sentinel_log_probs + output.word_log_probs.gather(1, word_ids)
    logits = torch.cat([word_logits, output.region_log_probs], 1)
    is_banned = torch.cat([banned_words.gather(1, word_ids), banned_regions], 1)
    logits = logits.masked_fill(is_banned, -torch.inf)
    candidates, log_probs = _sample_columns(logits.index_select(0, rows), temperature)
    tokens = word_ids[rows, candidates.clamp(max=word_count - 1)]
    regions = (candidates - word_count).clamp(min=NO_REGION)
    return tokens, regions, log_probs


def _sample_columns(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Sample one column for each row of `logits` [rows, columns]. Return the columns and their log-probabilities."""
    log_probs = F.log_softmax(logits / temperature, 1)
    columns = torch.multinomial(log_probs.detach().exp(), 1)
    return columns[:, 0], log_probs.gather(1, columns)[:, 0]
