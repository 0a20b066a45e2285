"""The active hypotheses of a beam search."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nbt.data.regions import RegionBatch
from nbt.decoding.step import NO_REGION, select_rows
from nbt.models.base import CaptionModel, DecoderState
from nbt.models.layers import EncoderOutput
from nbt.text.vocabulary import END, UNKNOWN

SLOT_MARKER = UNKNOWN  # Marks a slot in `BeamState.word_ids`. The search never emits UNKNOWN, so the id is unused.


@dataclass
class BeamState:
    """R hypotheses after T steps. Rows are ordered by request, then beam, then rank; a row never changes request."""

    request_indices: Tensor  # long [R]
    encoder_output: EncoderOutput  # one copy per row
    decoder_state: DecoderState
    scores: Tensor  # [R]; -inf for a row that holds no hypothesis
    tokens: Tensor  # long [R, 1 + T], starting with END
    word_ids: Tensor  # long [R, 1 + T]: `tokens` with each slot replaced by SLOT_MARKER
    used_regions: Tensor  # bool [R, N]: the regions that are no longer available, including padding

    @classmethod
    def from_batch(cls, network: CaptionModel, batch: RegionBatch, initial_scores: Tensor) -> Self:
        """Encode `batch` and create the empty hypotheses, with `initial_scores` [B, S * W]."""
        batch_size, rows_per_request = initial_scores.shape
        request_indices = torch.arange(batch_size, device=initial_scores.device).repeat_interleave(rows_per_request)
        encoder_output = network.encode(batch)
        start_tokens = torch.full_like(request_indices, END)[:, None]
        return cls(
            request_indices=request_indices,
            encoder_output=EncoderOutput(*select_rows(encoder_output, request_indices)),
            decoder_state=select_rows(network.init_state(encoder_output), request_indices),
            scores=initial_scores.flatten(),
            tokens=start_tokens,
            word_ids=start_tokens,
            used_regions=~encoder_output.valid_mask[request_indices],
        )

    def append_tokens(self, parent_rows: Tensor, tokens: Tensor, regions: Tensor, decoder_state: DecoderState) -> None:
        """Replace the hypotheses by those in `parent_rows` [R], each extended by one of `tokens` [R].

        `regions` [R] has each slot's region. `decoder_state` is the state after this step, in the old row order.
        """
        word_ids = tokens.masked_fill(regions != NO_REGION, SLOT_MARKER)
        self.decoder_state = select_rows(decoder_state, parent_rows)
        self.tokens = torch.cat([self.tokens.index_select(0, parent_rows), tokens[:, None]], 1)
        self.word_ids = torch.cat([self.word_ids.index_select(0, parent_rows), word_ids[:, None]], 1)
        self.used_regions = self.used_regions.index_select(0, parent_rows)

    def refine_slots(
        self, network: CaptionModel, hidden: Tensor, rows: Tensor, regions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of plurality [M, 2] and name [M, K] if `rows` [M] point at `regions` [M].

        `hidden` [R, H] is the decoder's output in the current step.
        """
        region_features = self.encoder_output.regions[rows, regions]
        return network.refine_slots(hidden[rows], region_features, self.encoder_output.label_ids[rows, regions])
