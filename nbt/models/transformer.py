"""The baseline encoder-decoder transformer, with a key-value cache and no pointer.

The encoder attends over the global feature and the regions. The decoder cross-attends to its output and to the grid.
Shapes follow the legend in nbt/data/regions.py; S is the number of attended positions. Submodule names are
`state_dict` keys.
"""

from itertools import batched

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nbt.models.base import CaptionModel, DecoderOutput, DecoderState, ModelConfig, build_sentinel_logits
from nbt.models.layers import EncoderOutput, Linear, compute_attention, split_heads
from nbt.text.vocabulary import Vocabulary

_POSITION_DIM = 3  # of keys and values [B, 2, heads, S, H / heads]


class AttentionBlock(nn.Module):
    """Pre-norm multi-head attention with a residual connection."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.norm = nn.LayerNorm(config.hidden)
        self.query = Linear(config.hidden, config.hidden)
        self.key = Linear(config.hidden, config.hidden)
        self.value = Linear(config.hidden, config.hidden)
        self.out = Linear(config.hidden, config.hidden)
        self.dropout = nn.Dropout(config.dropout)

    def project_keys_values(self, source: Tensor) -> Tensor:
        """Map `source` [B, S, H] to stacked keys and values [B, 2, heads, S, H / heads]."""
        keys = split_heads(self.key(source), self.head_count)
        values = split_heads(self.value(source), self.head_count)
        return torch.stack([keys, values], 1)

    def forward(self, inputs: Tensor, keys_values: Tensor, attention_mask: Tensor) -> Tensor:
        """Update `inputs` [B, T, H]. `attention_mask` broadcasts to [B, heads, T, S], and is True where allowed."""
        keys, values = keys_values.unbind(1)
        queries = split_heads(self.query(self.norm(inputs)), self.head_count)
        return inputs + self.dropout(self.out(compute_attention(queries, keys, values, attention_mask)))


class TransformerLayer(nn.Module):
    """Self-attention (`own`), cross-attention in a decoder layer (`scene`), and a feed-forward block."""

    def __init__(self, config: ModelConfig, has_cross_attention: bool) -> None:
        super().__init__()
        self.own = AttentionBlock(config)
        if has_cross_attention:
            self.scene = AttentionBlock(config)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(config.hidden),
            Linear(config.hidden, 2 * config.hidden),
            nn.GELU(),
            Linear(2 * config.hidden, config.hidden),
        )

    def project_self_attention(self, inputs: Tensor) -> Tensor:
        """Return the self-attention keys and values [B, 2, heads, T, H / heads] of `inputs` [B, T, H]."""
        return self.own.project_keys_values(self.own.norm(inputs))


class Transformer(CaptionModel):
    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, name_vectors: Tensor, channels: int) -> None:
        super().__init__(config, vocabulary, name_vectors, channels)
        self._encoder = [TransformerLayer(config, has_cross_attention=False) for _ in range(config.encoder_layers)]
        self._decoder = [TransformerLayer(config, has_cross_attention=True) for _ in range(config.decoder_layers)]
        self.layers = nn.ModuleList(self._encoder + self._decoder)
        self.word_input = Linear(config.embedding, config.hidden)
        self.encoder_norm = nn.LayerNorm(config.hidden)
        self.output_norm = nn.LayerNorm(config.hidden)

    def init_state(self, memory: EncoderOutput) -> DecoderState:
        """Run the encoder.

        Returns:
            The cross-attention mask [B, 1, 1, S], followed for each decoder layer by its cross-attention keys and
            values and by its empty self-attention cache.
        """
        hidden = torch.cat([memory.global_feature[:, None], memory.regions], 1)
        encoder_mask = F.pad(memory.valid_mask, (1, 0), value=True)
        for layer in self._encoder:
            hidden = layer.own(hidden, layer.project_self_attention(hidden), encoder_mask[:, None, None])
            hidden = hidden + layer.feed_forward(hidden)

        visual_tokens = torch.cat([self.encoder_norm(hidden), memory.cells], 1)
        cell_mask = memory.has_image[:, None].expand(memory.cells.shape[:2])
        state = [torch.cat([encoder_mask, cell_mask], 1)[:, None, None]]
        for layer in self._decoder:
            cross_keys_values = layer.scene.project_keys_values(visual_tokens)
            empty_cache = cross_keys_values.narrow(_POSITION_DIM, 0, 0)
            state += [cross_keys_values, empty_cache]
        return tuple(state)

    def forward(self, memory: EncoderOutput, previous_tokens: Tensor, state: DecoderState) -> DecoderOutput:
        cross_mask = state[0]
        cached_length = state[2].shape[_POSITION_DIM]
        positions = torch.arange(cached_length + previous_tokens.shape[1], device=previous_tokens.device)
        new_positions = positions[cached_length:]
        causal_mask = new_positions[:, None] >= positions

        hidden = self.dropout(self.word_input(self.embed_tokens(previous_tokens)))
        hidden = hidden + _encode_positions(new_positions, hidden.shape[-1]).to(hidden.dtype)
        next_state = [cross_mask]
        for layer, (cross_keys_values, cache) in zip(self._decoder, batched(state[1:], 2), strict=True):
            cache = torch.cat([cache, layer.project_self_attention(hidden)], _POSITION_DIM)
            hidden = layer.own(hidden, cache, causal_mask)
            hidden = layer.scene(hidden, cross_keys_values, cross_mask)
            hidden = hidden + layer.feed_forward(hidden)
            next_state += [cross_keys_values, cache]
        output = self.output_norm(hidden)
        return DecoderOutput(output, build_sentinel_logits(output, memory), tuple(next_state))


def _encode_positions(positions: Tensor, width: int) -> Tensor:
    """Map `positions` [T] to sinusoidal encodings [T, width]."""
    angles = positions[:, None] * torch.logspace(0, -2, width // 2, device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)
