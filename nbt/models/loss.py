"""The cross-entropy loss: the negative log-likelihood of each step, averaged over the steps of a batch.

    text step:  -log(pi_0 * P(word))
    slot step:  -log(mean over the regions i that ground the slot of pi_i * P(plurality | i) * P(name | i))

pi is the pointer's distribution, and pi_0 the sentinel's probability. As in decoding, a region that an earlier slot
used is excluded from it. Shapes follow the legend in nbt/data/regions.py.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from nbt.data.regions import RegionBatch
from nbt.data.targets import PADDING, TargetBatch
from nbt.models.base import CaptionModel, compute_pointer_log_probs
from nbt.models.layers import MASKED_LOGIT, EncoderOutput
from nbt.text.vocabulary import END


def compute_caption_loss(
    network: CaptionModel, regions: RegionBatch, targets: TargetBatch, label_smoothing: float = 0.0
) -> Tensor:
    """Return the scalar loss of `targets` under teacher forcing. `label_smoothing` applies to text words only."""
    tokens, positive_mask = targets
    memory = network.encode(regions)
    previous_tokens = F.pad(tokens[:, :-1].clamp(min=END), (1, 0), value=END)
    decoded = network(memory, previous_tokens, network.init_state(memory))
    is_slot = positive_mask.any(-1)
    is_text = (tokens != PADDING) & ~is_slot

    refinement_log_probs = _compute_refinement_log_probs(network, memory, decoded.output, targets)
    used_mask = _find_used_regions(decoded.pointer[..., 1:] + refinement_log_probs, positive_mask)
    pointer_log_probs = compute_pointer_log_probs(decoded.pointer, used_mask)

    candidate_counts = (positive_mask & ~used_mask)[is_slot].sum(-1)
    candidate_log_probs = (pointer_log_probs[..., 1:] + refinement_log_probs)[is_slot]
    slot_log_probs = candidate_log_probs.logsumexp(-1) - candidate_counts.log()

    sentinel_log_probs = pointer_log_probs[..., 0][is_text]
    word_losses = compute_word_loss(network, decoded.output[is_text], tokens[is_text], label_smoothing)
    return -torch.cat([sentinel_log_probs - word_losses, slot_log_probs]).mean()


def compute_word_loss(network: CaptionModel, output: Tensor, word_ids: Tensor, label_smoothing: float) -> Tensor:
    """Return the label-smoothed cross-entropy [S] of `word_ids` [S], given the decoder's `output` [S, H].

    The smoothing term is `label_smoothing * (target logit - mean logit)`, which needs no pass over the logits [S, V].
    Those passes are a fifth of a CPU training step, so the remaining ones keep the logits' own precision.
    """
    queries = network.word_query(output)
    vectors = network.word_vectors
    bias = network.word_bias
    logits = F.linear(queries, vectors, bias)
    with torch.autocast(output.device.type, enabled=False):
        losses = F.cross_entropy(logits, word_ids, reduction="none").float()
    centered_vectors = F.embedding(word_ids, vectors) - vectors.mean(0)
    centered_logits = (queries * centered_vectors).sum(1) + bias.gather(0, word_ids) - bias.mean()
    return losses + label_smoothing * centered_logits


def _compute_refinement_log_probs(
    network: CaptionModel, memory: EncoderOutput, output: Tensor, targets: TargetBatch
) -> Tensor:
    """Return [B, T, N]: log P(plurality | i) + log P(name | i) where region i grounds a slot, else `MASKED_LOGIT`."""
    tokens, positive_mask = targets
    log_probs = torch.full(positive_mask.shape, MASKED_LOGIT, device=output.device)
    rows, steps, regions = positive_mask.nonzero(as_tuple=True)
    if not len(rows):
        return log_probs
    plurality_log_probs, name_log_probs = network.refine_slots(
        output[rows, steps], memory.regions[rows, regions], memory.label_ids[rows, regions]
    )
    name_ids, plurality = network.vocabulary.decode_slots(tokens[rows, steps, None])
    target_log_probs = plurality_log_probs.gather(1, plurality) + name_log_probs.gather(1, name_ids)
    return log_probs.index_put((rows, steps, regions), target_log_probs.squeeze(1))


@torch.no_grad()
def _find_used_regions(region_scores: Tensor, positive_mask: Tensor) -> Tensor:
    """Return a bool mask [B, T, N] of the regions that are excluded at each step.

    Each slot uses the unused region in its `positive_mask` [B, T, N] with the highest `region_scores` [B, T, N].
    A slot whose regions are all used mentions the same object again, so they are not excluded at its step.
    """
    used_mask = torch.zeros_like(positive_mask[:, 0])
    step_masks = []
    for scores, is_positive in zip(region_scores.unbind(1), positive_mask.unbind(1), strict=True):
        is_available = is_positive & ~used_mask
        step_masks.append(used_mask & (is_available.any(-1, keepdim=True) | ~is_positive))
        best_region = scores.masked_fill(~is_available, -torch.inf).argmax(-1)
        used_mask = used_mask | (is_available & F.one_hot(best_region, is_available.shape[1]).bool())
    return torch.stack(step_masks, 1)
