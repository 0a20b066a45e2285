"""The two-layer attention LSTM: Up-Down (Anderson et al. 2018), and with a pointer Neural Baby Talk (Lu et al. 2018).

Shapes follow the legend in nbt/data/regions.py. Submodule and parameter names are `state_dict` keys.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nbt.models.base import (
    CaptionModel,
    DecoderOutput,
    DecoderState,
    ModelConfig,
    build_sentinel_logits,
    scale_embeddings,
)
from nbt.models.layers import MASKED_LOGIT, AdditiveScore, EncoderOutput, GridAttention, Linear, SentinelLstm
from nbt.text.vocabulary import Vocabulary


class UpDown(CaptionModel):
    """An attention LSTM whose output queries the regions and the grid, followed by a language LSTM."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, name_vectors: Tensor, channels: int) -> None:
        super().__init__(config, vocabulary, name_vectors, channels)
        hidden_size = config.hidden
        self.overall_input = Linear(hidden_size, config.embedding)
        self.attention_lstm = SentinelLstm(2 * config.embedding, hidden_size, has_sentinel=False)
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.grid_attention = GridAttention(hidden_size, config.heads)
        self.region_attention = AdditiveScore(hidden_size, config.attention)
        self.language_lstm = SentinelLstm(2 * hidden_size, hidden_size, has_sentinel=self.has_pointer)
        self.output_norm = nn.LayerNorm(hidden_size)

    def init_state(self, memory: EncoderOutput) -> DecoderState:
        """Return zeros [B, H] for the hidden and cell states of the attention LSTM and of the language LSTM."""
        return (torch.zeros_like(memory.global_feature, dtype=torch.float32),) * 4

    def forward(self, memory: EncoderOutput, previous_tokens: Tensor, state: DecoderState) -> DecoderOutput:
        token_embeddings = self.dropout(self.embed_tokens(previous_tokens))
        global_input = self.overall_input(memory.global_feature)[:, None].expand_as(token_embeddings)
        attention_input = torch.cat([global_input, token_embeddings], -1)
        attention_output, *attention_state = self.attention_lstm(attention_input, *state[:2])
        queries = self.attention_norm(attention_output[:, :, 0])

        language_input = torch.cat([self._compute_context(queries, memory), queries], -1)
        if self.training:  # Variational dropout: all steps share one mask.
            language_input = language_input * self.dropout(torch.ones_like(language_input[:, :1]))
        language_output, *language_state = self.language_lstm(language_input, *state[2:])

        output = self.dropout(self.output_norm(language_output[:, :, 0] + attention_output[:, :, 0]))
        pointer_logits = self._compute_pointer_logits(output, language_output, memory)
        return DecoderOutput(output, pointer_logits, (*attention_state, *language_state))

    def _compute_context(self, queries: Tensor, memory: EncoderOutput) -> Tensor:
        """Return the sum [B, T, H] of region attention and grid attention for `queries` [B, T, H]."""
        region_weights = self.region_attention(queries, memory).softmax(-1)
        context = region_weights.to(memory.regions.dtype) @ memory.regions  # zero without regions, as padding is zero
        has_image = memory.has_image
        if has_image.all():
            return context + self.grid_attention(queries, memory.cells)
        grid_context = self.grid_attention(queries[has_image], memory.cells[has_image])
        return context.index_put((has_image,), grid_context, accumulate=True)

    def _compute_pointer_logits(self, output: Tensor, language_output: Tensor, memory: EncoderOutput) -> Tensor:
        """Map `output` [B, T, H] and `language_output` [B, T, 1 or 2, H] to logits [B, T, 1 + N]."""
        return build_sentinel_logits(output, memory)


class PointerLstm(UpDown):
    """Up-Down with a pointer over the sentinel and the regions, and heads for a slot's plurality and name."""

    has_pointer = True

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, name_vectors: Tensor, channels: int) -> None:
        super().__init__(config, vocabulary, name_vectors, channels)
        hidden_size = config.hidden
        text_size = name_vectors.shape[1]
        self.name_feedback = Linear(text_size, config.embedding)
        self.plurality_feedback = nn.Parameter(0.5 * torch.randn(2, config.embedding))
        self.sentinel_key = nn.Sequential(nn.LayerNorm(hidden_size), Linear(hidden_size, config.attention))
        self.pointer = AdditiveScore(hidden_size, config.attention)
        self.refinement = nn.Sequential(Linear(2 * hidden_size, hidden_size), nn.GELU(), nn.Dropout(config.dropout))
        self.plurality = Linear(hidden_size, 2)
        self.name_query = Linear(hidden_size, text_size)

    def refine_slots(self, output: Tensor, region_features: Tensor, label_ids: Tensor) -> tuple[Tensor, Tensor]:
        slot_features = self.refinement(torch.cat([output, region_features], -1))
        name_logits = (self.name_query(slot_features) @ self.name_vectors.T).float()
        name_logits = name_logits.masked_fill(~self.label_name_mask[label_ids], MASKED_LOGIT)
        plurality_logits = self.plurality(slot_features).float()
        return plurality_logits.log_softmax(-1), name_logits.log_softmax(-1)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [B, T] to embeddings. A slot token is embedded as the sum of its name and its plurality."""
        first_slot_id = self.vocabulary.first_slot_id
        # Most decoding steps have no slot. On a GPU, the synchronization for this test would cost more than it saves.
        if tokens.is_cpu and tokens.max() < first_slot_id:
            return super().embed_tokens(tokens)
        name_ids, plurality = self.vocabulary.decode_slots(tokens.clamp(min=first_slot_id))
        slot_embeddings = self.name_feedback(scale_embeddings(self.name_vectors[name_ids]))
        slot_embeddings = slot_embeddings + F.embedding(plurality, self.plurality_feedback)
        word_embeddings = super().embed_tokens(tokens.clamp(max=first_slot_id - 1))
        return torch.where((tokens < first_slot_id)[..., None], word_embeddings, slot_embeddings)

    def _compute_pointer_logits(self, output: Tensor, language_output: Tensor, memory: EncoderOutput) -> Tensor:
        sentinel_keys = self.sentinel_key(language_output[:, :, 1])
        logits: Tensor = self.pointer(output, memory, sentinel_keys)
        return logits
