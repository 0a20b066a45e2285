"""The interface of a captioning network, with the config and the layers that every architecture has.

Shapes follow the legend in nbt/data/regions.py; E is the text encoder's width. Submodule, parameter and buffer names
are `state_dict` keys, and so part of the model file format.
"""

import copy
from typing import ClassVar, NamedTuple, Self

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from nbt.config import BaseConfig
from nbt.data.regions import RegionBatch, RegionConfig
from nbt.models.layers import MASKED_LOGIT, EncoderOutput, Linear, PackedLinear, VisualEncoder
from nbt.text.vocabulary import Vocabulary

MAX_CAPTION_WORDS = 1000

_MAX_WIDTH = 8192
_MAX_LAYERS = 64

DecoderState = tuple[Tensor, ...]  # Every tensor is batch-first, so that beam search can reorder it.


class ModelConfig(BaseConfig):
    """The `model` section of a training config, which the model file stores."""

    arch: str = "nbt"  # a key of `nbt.models.factory.ARCHITECTURES`
    hidden: int = Field(default=512, ge=1, le=_MAX_WIDTH)  # H
    embedding: int = Field(default=256, ge=1, le=_MAX_WIDTH)  # the word embedding width
    attention: int = Field(default=192, ge=1, le=_MAX_WIDTH)  # the additive attention width
    heads: int = Field(default=8, ge=1, le=_MAX_WIDTH)
    encoder_layers: int = Field(default=1, ge=1, le=_MAX_LAYERS)  # transformer only
    decoder_layers: int = Field(default=2, ge=1, le=_MAX_LAYERS)  # transformer only
    dropout: float = Field(default=0.15, ge=0, lt=1)
    max_words: int = Field(default=20, ge=1, le=MAX_CAPTION_WORDS)  # the maximum caption length in decoding
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    regions: RegionConfig = RegionConfig()

    @field_validator("arch")
    @classmethod
    def _check_architecture(cls, arch: str) -> str:
        from nbt.models.factory import ARCHITECTURES  # The registered architectures import this module.

        if arch not in ARCHITECTURES:
            raise ValueError(f"unknown architecture {arch!r}; choose from {', '.join(ARCHITECTURES)}")
        return arch

    @model_validator(mode="after")
    def _check_head_size(self) -> Self:
        if self.hidden % (2 * self.heads):
            raise ValueError(f"hidden must be an even multiple of heads, but hidden={self.hidden}, heads={self.heads}")
        return self


class DecoderOutput(NamedTuple):
    output: Tensor  # [B, T, H], the paper's o
    pointer: Tensor  # [B, T, 1 + N] logits: the sentinel, then the regions with padding masked
    state: DecoderState


class CaptionModel(nn.Module):
    """The base class of the architectures.

    A subclass implements `init_state` and `forward`. One that sets `has_pointer` also implements `refine_slots`;
    any other always selects the sentinel.
    """

    has_pointer: ClassVar[bool] = False
    name_vectors: Tensor  # [K, E], frozen
    label_vectors: Tensor  # [L, E]
    label_name_mask: Tensor  # bool [L, K], True for the names that may fill a slot on each label

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, name_vectors: Tensor, channels: int) -> None:
        """Build the shared layers for `name_vectors` [K, E] and an image encoder with `channels` channels."""
        super().__init__()
        self.config = config
        self.channels = channels
        self._set_vocabulary(vocabulary, name_vectors)
        self.dropout = nn.Dropout(config.dropout)
        self.scene = VisualEncoder(
            channels=channels,
            cell_count=config.regions.grid_side**2,
            text_size=name_vectors.shape[1],
            hidden_size=config.hidden,
            attention_size=config.attention,
            dropout=config.dropout,
        )
        word_count = len(vocabulary.words)
        self.word_vectors = nn.Parameter(torch.randn(word_count, config.embedding) * config.embedding**-0.5)
        self.word_query = Linear(config.hidden, config.embedding)
        self.word_bias = nn.Parameter(torch.zeros(word_count))
        self._packed_word_projection: PackedLinear | None = None

    @property
    def device(self) -> torch.device:
        return self.name_vectors.device

    def prepare_for_inference(self, device: torch.device) -> Self:
        """Move a network that was loaded from a file to `device`, and pack its weights in place if that is a CPU.

        A packed network can be run and saved, but not trained or moved again.
        """
        self.to(device).eval()
        if PackedLinear.can_pack(self.word_vectors):
            self._packed_word_projection = PackedLinear(self.word_vectors, self.word_bias)
        for module in self.modules():
            if isinstance(module, Linear):
                module.pack_weight()
        return self

    def copy_with_vocabulary(self, vocabulary: Vocabulary, name_vectors: Tensor) -> Self:
        """Return a network that shares this one's weights, for a `vocabulary` with the same words and more names."""
        shared = [*self.modules(), *self.parameters(recurse=False), *self.buffers(recurse=False), self.vocabulary]
        network = copy.deepcopy(self, {id(member): member for member in shared if member is not self})
        network._set_vocabulary(vocabulary, name_vectors)
        return network

    def encode(self, batch: RegionBatch) -> EncoderOutput:
        """Compute the visual features of `batch`."""
        memory: EncoderOutput = self.scene(batch, scale_embeddings(self.label_vectors))
        return memory

    def init_state(self, memory: EncoderOutput) -> DecoderState:
        """Return the decoder's state before its first step."""
        raise NotImplementedError

    def forward(self, memory: EncoderOutput, previous_tokens: Tensor, state: DecoderState) -> DecoderOutput:
        """Run T decoder steps from `state`, where `previous_tokens` [B, T] holds each step's input token."""
        raise NotImplementedError

    def refine_slots(self, output: Tensor, region_features: Tensor, label_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the words that fill S slots.

        Args:
            output: [S, H], the decoder's output at each slot.
            region_features: [S, H], the feature of the region that each slot points at.
            label_ids: long [S], that region's label.

        Returns:
            The log-probabilities of the plurality [S, 2] and of the name [S, K].
        """
        raise NotImplementedError

    def compute_word_log_probs(self, output: Tensor) -> Tensor:
        """Map `output` [..., H] to log P(word | sentinel) [..., V]."""
        queries = self.word_query(output)
        if self._packed_word_projection is not None:
            logits = self._packed_word_projection(queries)
        else:
            logits = F.linear(queries, self.word_vectors, self.word_bias)
        return logits.float().log_softmax(-1)

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [B, T] to embeddings [B, T, config.embedding]."""
        return scale_embeddings(F.embedding(tokens, self.word_vectors))

    def _set_vocabulary(self, vocabulary: Vocabulary, name_vectors: Tensor) -> None:
        """Set `vocabulary` and `name_vectors` [K, E], and derive the label tables from them."""
        label_ids = []
        name_ids = []
        for label_id, names in enumerate(vocabulary.categories.values()):
            label_ids += [label_id] * len(names)
            name_ids += [vocabulary.name_ids[name] for name in names]
        label_name_mask = torch.zeros(len(vocabulary.categories), len(vocabulary.name_ids), dtype=torch.bool)
        label_name_mask[label_ids, name_ids] = True
        # The encoder sees a fine-grained noun such as "beagle" as its category.
        encoded_labels = vocabulary.noun_categories | vocabulary.label_proxies
        encoded_ids = [vocabulary.name_ids[encoded_labels.get(label, label)] for label in vocabulary.categories]
        label_vectors = name_vectors[encoded_ids]

        self.vocabulary = vocabulary
        self.register_buffer("name_vectors", name_vectors)
        self.register_buffer("label_name_mask", label_name_mask.to(name_vectors.device), persistent=False)
        self.register_buffer("label_vectors", label_vectors, persistent=False)


def scale_embeddings(unit_vectors: Tensor) -> Tensor:
    """Scale `unit_vectors` [..., width] by sqrt(width), so that their entries have a mean square of 1."""
    return unit_vectors * unit_vectors.shape[-1] ** 0.5


def build_sentinel_logits(output: Tensor, memory: EncoderOutput) -> Tensor:
    """Return pointer logits [B, T, 1 + N] that always select the sentinel, for `output` [B, T, H]."""
    sentinel_logits = torch.zeros(*output.shape[:2], 1, device=output.device)
    return F.pad(sentinel_logits, (0, memory.valid_mask.shape[1]), value=MASKED_LOGIT)


def compute_pointer_log_probs(pointer_logits: Tensor, used_mask: Tensor) -> Tensor:
    """Normalize `pointer_logits` [..., 1 + N], excluding the regions in the bool `used_mask` [..., N]."""
    return pointer_logits.masked_fill(F.pad(used_mask, (1, 0)), MASKED_LOGIT).log_softmax(-1)
