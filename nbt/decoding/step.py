"""One step of the network's decoder, shared by beam search and sampling."""

from typing import NamedTuple

from torch import Tensor

from nbt.models.base import CaptionModel, DecoderState, compute_pointer_log_probs
from nbt.models.layers import EncoderOutput

NO_REGION = -1  # the region index of a step that emits a text word


class StepOutput(NamedTuple):
    """The network's prediction of the next token, for R rows."""

    hidden: Tensor  # [R, H], the input of `refine_slots`
    sentinel_log_probs: Tensor  # [R, 1]: the next token is a text word
    region_log_probs: Tensor  # [R, N]: the next token is a slot on this region
    word_log_probs: Tensor  # [R, V], given the sentinel
    decoder_state: DecoderState


def run_decoder_step(
    network: CaptionModel,
    encoder_output: EncoderOutput,
    previous_tokens: Tensor,
    decoder_state: DecoderState,
    used_regions: Tensor,
) -> StepOutput:
    """Predict the token after `previous_tokens` [R]. The pointer's softmax omits `used_regions` (bool [R, N])."""
    outputs, pointer_logits, decoder_state = network(encoder_output, previous_tokens[:, None], decoder_state)
    hidden = outputs[:, 0]
    pointer_log_probs = compute_pointer_log_probs(pointer_logits[:, 0], used_regions)
    word_log_probs = network.compute_word_log_probs(hidden)
    return StepOutput(hidden, pointer_log_probs[:, :1], pointer_log_probs[:, 1:], word_log_probs, decoder_state)


def select_rows(tensors: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor, ...]:
    """Index the first dimension of each of `tensors` with `rows`."""
    return tuple(tensor.index_select(0, rows) for tensor in tensors)
