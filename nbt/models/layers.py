"""Layers that the architectures share.

Shapes follow the legend in nbt/data/regions.py. In addition, A is the attention width and E the text encoder's width.
Submodule and parameter names are `state_dict` keys, and so part of the model file format.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nbt.data.regions import GEOMETRY_SIZE, RegionBatch

MASKED_LOGIT = -1e4  # Softmax maps it to 0, and unlike -inf it keeps float16 arithmetic finite.


class EncoderOutput(NamedTuple):
    """The visual features that the decoder reads at every step."""

    global_feature: Tensor  # [B, H], the paper's f
    cells: Tensor  # [B, G, H], the paper's a_j
    regions: Tensor  # [B, N, H], the paper's v_i
    keys: Tensor  # [B, N, A], shared by region attention and the pointer
    valid_mask: Tensor  # bool [B, N], False for padding
    label_ids: Tensor  # long [B, N]
    has_image: Tensor  # bool [B]


class PackedLinear:
    """An immutable affine map with its weight packed in float16 for FBGEMM.

    Beam search multiplies only a few rows at a time, so its speed is bound by reading weights. Packing halves the
    bytes read, and loses nothing for weights from a model file, which are float16.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._parameters = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    @staticmethod
    def can_pack(weight: Tensor) -> bool:
        has_fbgemm = torch.backends.quantized.engine in {"x86", "fbgemm"}
        return weight.is_cpu and has_fbgemm and hasattr(torch.ops.quantized, "linear_prepack_fp16")

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(inputs, self._parameters)

    def __deepcopy__(self, memo: dict[int, object]) -> "PackedLinear":
        return self


class Linear(nn.Linear):
    """`nn.Linear` that can switch to a `PackedLinear` for CPU inference."""

    packed: PackedLinear | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is not None:
            return self.packed(input)
        return F.linear(input, self.weight, self.bias)

    def pack_weight(self) -> None:
        """Pack the weight if the platform can. The original then only serves `state_dict`, so it becomes float16."""
        if self.packed is None and PackedLinear.can_pack(self.weight):
            self.packed = PackedLinear(self.weight, self.bias)
            self.weight.data = self.weight.data.half()


class VisualEncoder(nn.Module):
    """Projects the regions, the grid and the global embedding to the decoder's width."""

    def __init__(
        self, channels: int, cell_count: int, text_size: int, hidden_size: int, attention_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.appearance_dropout = nn.Dropout(dropout)
        self.location = _build_projection(GEOMETRY_SIZE, attention_size)
        self.region = _build_projection(channels + attention_size + text_size, hidden_size)
        self.key = Linear(hidden_size, attention_size)
        self.cell = _build_projection(channels, hidden_size)
        self.position = nn.Parameter(0.1 * torch.randn(cell_count, hidden_size))
        self.overall = _build_projection(channels + hidden_size, hidden_size)

    def forward(self, batch: RegionBatch, label_vectors: Tensor) -> EncoderOutput:
        """Encode `batch`, given `label_vectors` [L, E]. Padding and absent grids are skipped, and are zero."""
        valid_mask = batch.valid_mask
        appearance = self.appearance_dropout(batch.pooled[valid_mask])
        location = self.location(batch.geometry[valid_mask])
        label_embeddings = label_vectors[batch.label_ids[valid_mask]]
        valid_regions = self.region(torch.cat([appearance, location, label_embeddings], -1))
        regions = _scatter_rows(valid_regions, valid_mask)

        cells = self.cell(batch.grid[batch.has_image])
        cells = _scatter_rows(cells + self.position.to(cells.dtype), batch.has_image)

        mean_region = regions.sum(1) / valid_mask.sum(1, keepdim=True).clamp(min=1)
        global_feature = self.overall(torch.cat([self.appearance_dropout(batch.global_embedding), mean_region], -1))
        keys = _scatter_rows(self.key(valid_regions), valid_mask)
        return EncoderOutput(global_feature, cells, regions, keys, valid_mask, batch.label_ids, batch.has_image)


class SentinelLstm(nn.Module):
    """An LSTM layer that can also output the visual sentinel s_t = g_t * tanh(c_t)."""

    def __init__(self, input_size: int, hidden_size: int, has_sentinel: bool) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        gate_count = 5 if has_sentinel else 4  # candidate, input, forget, output, sentinel
        self.from_input = Linear(input_size, gate_count * hidden_size)
        self.from_hidden = Linear(hidden_size, gate_count * hidden_size, bias=False)

    def forward(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run over `inputs` [B, T, input_size] from the state `hidden` and `cell`, both [B, H].

        Returns:
            The outputs [B, T, 1 or 2, H], which are h_t and then s_t, and the final `hidden` and `cell`.
        """
        outputs = []
        for projected_input in self.from_input(inputs).unbind(1):
            gates = (projected_input + self.from_hidden(hidden)).unflatten(1, (-1, self.hidden_size))
            candidate, update_gates, output_gates = gates.split([1, 2, gates.shape[1] - 3], 1)
            input_gate, forget_gate = update_gates.sigmoid().unbind(1)
            cell = torch.addcmul(forget_gate * cell, input_gate, candidate.squeeze(1).tanh())
            output = output_gates.sigmoid() * cell.tanh().to(gates.dtype)[:, None]
            hidden = output[:, 0]
            outputs.append(output)
        return torch.stack(outputs, 1), hidden, cell


class AdditiveScore(nn.Module):
    """The additive attention logit w . tanh(k_i + U q) of each region, for region attention and for the pointer."""

    def __init__(self, hidden_size: int, attention_size: int) -> None:
        super().__init__()
        self.query = Linear(hidden_size, attention_size)
        self.weight = nn.Parameter(torch.randn(attention_size) * attention_size**-0.5)

    def forward(self, queries: Tensor, memory: EncoderOutput, sentinel_keys: Tensor | None = None) -> Tensor:
        """Map `queries` [B, T, H] to logits [B, T, N], or to [B, T, 1 + N] given `sentinel_keys` [B, T, A].

        Padding gets `MASKED_LOGIT`.
        """
        projected_queries = self.query(queries)
        step_count = queries.shape[1]
        if step_count == 1:  # For a single step, skipping the padding costs more than it saves.
            scores = self._compute_scores(projected_queries + memory.keys)
            logits = torch.where(memory.valid_mask, scores, MASKED_LOGIT)[:, None]
        else:
            rows, regions = memory.valid_mask.nonzero(as_tuple=True)
            scores = self._compute_scores(projected_queries.index_select(0, rows) + memory.keys[rows, regions, None])
            logits = scores.new_full((*memory.valid_mask.shape, step_count), MASKED_LOGIT)
            logits = logits.index_put_((rows, regions), scores).mT
        if sentinel_keys is None:
            return logits
        sentinel_logits = self._compute_scores(projected_queries + sentinel_keys)
        return torch.cat([sentinel_logits[..., None], logits], -1)

    def _compute_scores(self, query_key_sums: Tensor) -> Tensor:
        return (query_key_sums.tanh() @ self.weight).float()


class GridAttention(nn.Module):
    """Multi-head dot-product attention in which the grid cells are both keys and values."""

    def __init__(self, hidden_size: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query = Linear(hidden_size, hidden_size)

    def forward(self, queries: Tensor, cells: Tensor) -> Tensor:
        """Map `queries` [B, T, H] and `cells` [B, G, H] to [B, T, H]."""
        cell_heads = split_heads(cells, self.head_count)
        query_heads = split_heads(self.query(queries), self.head_count)
        return compute_attention(query_heads, cell_heads, cell_heads)


def split_heads(inputs: Tensor, head_count: int) -> Tensor:
    """Reshape `inputs` [B, T, H] to [B, head_count, T, H / head_count]."""
    return inputs.unflatten(-1, (head_count, -1)).transpose(1, 2).contiguous()


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    """Return scaled dot-product attention with its heads merged, [B, T, H].

    Args:
        queries: [B, heads, T, H / heads].
        keys: [B, heads, S, H / heads].
        values: [B, heads, S, H / heads].
        attention_mask: bool, broadcastable to [B, heads, T, S], True where a query may attend to a key.
    """
    if queries.is_cuda:
        attended = F.scaled_dot_product_attention(queries, keys, values, attention_mask)
    else:  # At these sizes a CPU trains the explicit form faster than the fused kernel.
        logits = queries * queries.shape[-1] ** -0.5 @ keys.mT
        if attention_mask is not None:
            logits = logits.masked_fill(~attention_mask, MASKED_LOGIT)
        attended = logits.softmax(-1) @ values
    return attended.transpose(1, 2).flatten(2)


def _build_projection(input_size: int, output_size: int) -> nn.Module:
    return nn.Sequential(Linear(input_size, output_size), nn.GELU(), nn.LayerNorm(output_size))


def _scatter_rows(rows: Tensor, mask: Tensor) -> Tensor:
    """Invert indexing by the bool `mask`: return `rows` where it is True, and zeros elsewhere."""
    return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put_((mask,), rows)
